"""Carrying a step's scale and findings from one call on an optimizer wrapper to the next.

A wrapper's user scales the loss, unscales the gradients and applies them in separate calls,
which may lie in separate functions. Tensors cannot cross from one to another, so a small
variable on each replica does.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_lossscale._tf.tapes import on_backward_pass
from tf_lossscale.gradients.stats import GradientStats, largest
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step import seeds
from tf_lossscale.step.replicas import copies_of, local_replica
from tf_lossscale.step.skipping import is_unscaled, values_of

_NAN = float("nan")
_SUPERSEDED = "_tfls_has_unscaled_twin"


def replica_local(name: str, shape: Sequence[int], dtype: tf.DType) -> tf.Variable:
    """A variable of zeros, which each replica writes on its own."""
    return tf.Variable(
        lambda: tf.zeros(shape, dtype),
        name=name,
        trainable=False,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
    )


def missing_call(name: str) -> ValueError:
    """The error for gradients that did not come through the wrapper's method `name`."""
    return ValueError(
        f"These gradients did not come through the LossScaleOptimizer's `{name}`, so they have "
        f"the wrong size or were never protected from underflow. Call `{name}` in every training "
        "step, before `apply_gradients`, and go on with what it returns."
    )


@dataclasses.dataclass(eq=False)
class _Tally:
    """The calls that one replica made in one graph, and the variables updated since."""

    results: list[Any] = dataclasses.field(default_factory=list)
    updates: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)


class _Calls:
    """Knows, while tracing, whether a method was called for the gradients being applied."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._tallies: dict[tuple[tf.Graph, int], _Tally] = {}

    @staticmethod
    def _here() -> tuple[tf.Graph, int]:
        return tf.compat.v1.get_default_graph(), local_replica()

    def note(self, result: Any) -> None:
        here = self._here()
        self._tallies = {at: tally for at, tally in self._tallies.items() if not tally.updates}
        self._tallies.setdefault(here, _Tally()).results.append(result)

    def unfinished(self) -> bool:
        """Whether any call is still waiting for its gradients to be applied."""
        return any(not tally.updates for tally in self._tallies.values())

    def _elsewhere(self) -> bool:
        """Whether another function calls the method and leaves the applying to its caller."""
        graph, _ = self._here()
        return any(at[0] is not graph and not one.updates for at, one in self._tallies.items())

    def require(self, counts: Callable[[Any], bool]) -> None:
        """Raises unless there was a call whose result `counts`."""
        results = self._tallies.get(self._here(), _Tally()).results
        if not any(map(counts, results)) and not self._elsewhere():
            raise missing_call(self.name)

    def spend(self, variables: Sequence[Any]) -> list[Any] | None:
        """The calls' results, or `None` if some are in another function.

        Each call pays for one update of each variable, so a later step cannot live off it.
        """
        tally = self._tallies.get(self._here(), _Tally())
        keys = [id(copies_of(variable)[0]) for variable in variables]
        paid = all(tally.updates[key] < len(tally.results) for key in keys)
        if paid:
            tally.updates.update(set(keys))
        if self._elsewhere():
            return None
        if not paid:
            raise missing_call(self.name)
        return tally.results


class _ScaledLoss:
    """A scaled loss, and whether a tape that watches it has yet to differentiate it."""

    def __init__(self, values: Any) -> None:
        self.unused = False
        self.values = tf.nest.map_structure(self._watch, values)

    def _watch(self, value: tf.Tensor) -> tf.Tensor:
        watched = on_backward_pass(value, lambda: setattr(self, "unused", False))
        if watched is None:
            return value
        self.unused = True
        return seeds.mark_scaled(watched)


class _Notes(NamedTuple):
    """The float32 scalars in a replica's variable."""

    scale: Any
    loss: Any  # 0, or NaN once a loss of this step was not finite.
    amax: Any
    loss_at_fault: Any  # 1 if the first bad gradient came from a non-finite loss.
    under_way: Any  # 1 from scaling a loss until applying gradients.


def _supersede(grads: Any) -> None:
    """Marks scaled gradients as not to be applied, and refuses those that are not scaled."""
    for grad in tf.nest.flatten(grads):
        if is_unscaled(grad):
            raise ValueError(
                "These gradients are unscaled already, and would be divided by the scale twice. "
                "Pass the gradients of the scaled loss as they come from the tape."
            )
        if isinstance(values_of(grad), tf.Tensor):
            setattr(values_of(grad), _SUPERSEDED, True)


class Handover:
    """The scale, unscale and apply calls of one wrapper, joined into steps.

    Args:
        scaler: The wrapper's scaler.
        scale_call: The name of the method that a user has to call on the loss.
        unscale_call: The name of the one for the gradients.
    """

    def __init__(self, scaler: LossScaler, scale_call: str, unscale_call: str) -> None:
        self._scaler = scaler
        self._scaled, self._unscaled = _Calls(scale_call), _Calls(unscale_call)
        self._half_types: set[tf.DType] = set()
        with tf.init_scope():
            self.variable = replica_local("handover", [len(_Notes._fields)], tf.float32)

    def _read(self) -> _Notes:
        return _Notes(*tf.unstack(self.variable.read_value()))

    def _write(self, notes: _Notes) -> None:
        self.variable.assign(tf.stack(list(notes)), read_value=False)

    def scale(self, loss: Any) -> Any:
        """The loss, or a nest of them, times the scale."""
        loss = tf.nest.map_structure(tf.convert_to_tensor, loss)
        half_types = {one.dtype for one in tf.nest.flatten(loss)} & {tf.float16, tf.bfloat16}
        if half_types - self._half_types and self._scaled.unfinished():
            raise TypeError(
                "A half-precision loss limits the scale, which a wider loss of the same step has "
                "already used. Cast this loss to float32 before scaling it."
            )
        self._half_types |= half_types
        scale = self._scaler.scale_for(list(self._half_types))
        old = self._read()
        kept = _Notes(*(tf.where(old.under_way > 0, note, 0.0) for note in old))
        self._write(
            kept._replace(
                scale=1.0 if scale is None else scale,
                loss=tf.where(seeds.is_finite(loss), kept.loss, _NAN),
                under_way=1.0,
            )
        )
        scaled = _ScaledLoss(self._scaler.scale(loss, scale=scale))
        self._scaled.note(scaled)
        return scaled.values

    def unscale(self, grads: Any) -> tuple[Any, GradientStats]:
        """Unscales by the scale that the loss got, even if there has been an update since."""
        self._scaled.require(lambda loss: not loss.unused)
        notes = self._read()
        scale = None if self._scaler.scale_for(()) is None else notes.scale
        if scale is not None:
            _supersede(grads)
        grads, stats = self._scaler.unscale(grads, notes.loss, scale=scale)
        at_fault = tf.cast(~stats.loss_finite, tf.float32)
        self._write(
            notes._replace(
                amax=largest(tf.stack([notes.amax, stats.amax])),
                loss_at_fault=tf.where(
                    tf.math.is_finite(notes.amax), at_fault, notes.loss_at_fault
                ),
            )
        )
        self._unscaled.note(stats)
        return grads, stats

    def finish(self, grads: Sequence[Any], variables: Sequence[Any]) -> GradientStats:
        """Ends the step, and gives what unscaling found, before any clipping could hide it."""
        if any(hasattr(values_of(grad), _SUPERSEDED) for grad in grads):
            raise missing_call(self._unscaled.name)
        self._scaled.spend(variables)
        passes = self._unscaled.spend(variables)
        notes = self._read()
        self._write(notes._replace(under_way=0.0))
        if passes is not None:
            return GradientStats.combine(*passes)
        return GradientStats.from_per_tensor_amax(
            [notes.amax], notes.loss_at_fault < 0.5, notes.scale
        )
