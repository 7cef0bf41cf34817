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

from tf_lossscale._tf.contexts import in_xla_context
from tf_lossscale._tf.tapes import on_backward_pass, tape_is_recording
from tf_lossscale.gradients.stats import GradientStats, largest
from tf_lossscale.rules import Identity
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step import scaled_twice, seeds
from tf_lossscale.step.replicas import copies_of, local_replica
from tf_lossscale.step.skipping import is_unscaled, values_of

_NAN = float("nan")
_SUPERSEDED = "_tfls_has_unscaled_twin"
_SOURCE = "_tfls_pass"
# The last call on a wrapper, and whose fault the step's bad gradients are, as notes hold them.
_APPLIED, _SCALED, _UNSCALED = 0.0, 1.0, 2.0
_SCALE_AT_FAULT, _LOSS_AT_FAULT = -1.0, 1.0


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

    def waiting(self) -> list[Any]:
        """The results of the calls here, and of those that another function has left to us."""
        here = self._here()
        tallies = [one for at, one in self._tallies.items() if at == here or not one.updates]
        return [result for tally in tallies for result in tally.results]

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
        return scaled_twice.mark_scaled(watched)


class _Notes(NamedTuple):
    """The float32 scalars in a replica's variable."""

    scale: Any
    loss: Any  # 0, or NaN if a loss that is still to be differentiated was not finite.
    amax: Any
    fault: Any  # 0 until a gradient is bad.
    last_call: Any


class _Pass(NamedTuple):
    """What one call found when it unscaled gradients, and their shapes."""

    stats: GradientStats
    shapes: list[Any]
    feeds_a_loss: bool


def _shape_of(grad: Any) -> Any:
    if grad is None:
        return None
    shape = list(values_of(grad).shape) if values_of(grad).shape.rank else []
    return shape[1:] if isinstance(grad, tf.IndexedSlices) else shape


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
        under_way = old.last_call > _APPLIED
        # The user may have dropped the earlier batch. If not, its NaN will show again in the
        # gradients that are applied, since only XLA's clipping loses one. An inf may not.
        amax_counts = under_way if in_xla_context() else under_way & ~tf.math.is_nan(old.amax)
        earlier_loss = tf.where(tf.equal(old.last_call, _SCALED), old.loss, 0.0)
        self._write(
            _Notes(
                scale=1.0 if scale is None else scale,
                loss=tf.where(seeds.is_finite(loss), earlier_loss, _NAN),
                amax=tf.where(amax_counts, old.amax, 0.0),
                fault=tf.where(under_way, old.fault, 0.0),
                last_call=_SCALED,
            )
        )
        scaled = _ScaledLoss(self._scaler.scale(loss, scale=scale))
        self._scaled.note(scaled)
        return scaled.values

    def _unscale(self, grads: Any, notes: _Notes) -> tuple[Any, GradientStats]:
        """Unscales by the scale that the loss got, even if there has been an update since."""
        self._scaled.require(lambda loss: not loss.unused)
        scale = None if isinstance(self._scaler.rule, Identity) else notes.scale
        if scale is not None:
            _supersede(grads)
        return self._scaler.unscale(grads, notes.loss, scale=scale)

    def unscale(self, grads: Any) -> tuple[Any, GradientStats]:
        """The gradients at their true size. What was found in them is kept for `finish`."""
        notes = self._read()
        grads, stats = self._unscale(grads, notes)
        amax = largest(tf.stack([notes.amax, stats.amax]))
        # An overflow comes first, as it may be what spoilt a later loss.
        fault = tf.where(stats.loss_finite | (notes.fault < 0), _SCALE_AT_FAULT, _LOSS_AT_FAULT)
        self._write(
            notes._replace(
                amax=tf.where(tf.math.is_inf(notes.amax), notes.amax, amax),
                fault=tf.where(stats.finite, notes.fault, fault),
                last_call=_UNSCALED,
            )
        )
        flat = tf.nest.flatten(grads)
        found = _Pass(stats, [*map(_shape_of, flat)], feeds_a_loss=tape_is_recording())
        for grad in flat:
            if grad is not None:
                setattr(values_of(grad), _SOURCE, found)
        self._unscaled.note(found)
        return grads, stats

    def finish(self, grads: Sequence[Any], variables: Sequence[Any]) -> GradientStats:
        """Ends the step, and gives what unscaling found, before any clipping could hide it."""
        if any(hasattr(values_of(grad), _SUPERSEDED) for grad in grads):
            raise missing_call(self._unscaled.name)
        self._scaled.spend(variables)
        passes = self._unscaled.spend(variables)
        notes = self._read()
        self._write(notes._replace(last_call=_APPLIED))
        # All that one graph computes is one step. Elsewhere, a pass may be of a dropped batch.
        if passes is not None and (len(passes) == 1 or not tf.executing_eagerly()):
            return GradientStats.combine(*(one.stats for one in passes))
        loss_finite = notes.fault < _LOSS_AT_FAULT
        if (source := self._sole_source(grads)) is not None:
            return source.stats._replace(loss_finite=loss_finite | source.stats.finite)
        return GradientStats.from_per_tensor_amax([notes.amax], loss_finite, notes.scale)

    def _sole_source(self, grads: Sequence[Any]) -> _Pass | None:
        """The pass that gave these very gradients, if all others were tries at the same ones."""
        sources = [getattr(values_of(grad), _SOURCE, None) for grad in grads if grad is not None]
        source = sources[0] if sources else None
        if source is None or any(other is not source for other in sources):
            return None
        others = [other for other in self._unscaled.waiting() if other is not source]
        alike = all(other.shapes == source.shapes and not other.feeds_a_loss for other in others)
        return source if alike else None

    def unscale_and_finish(self, grads: Any, variables: Sequence[Any]) -> tuple[Any, GradientStats]:
        """Both in one call, which leaves nothing to be noted in between."""
        notes = self._read()
        grads, stats = self._unscale(grads, notes)
        self._scaled.spend(variables)
        self._write(notes._replace(last_call=_APPLIED))
        return grads, stats
