"""Refusing a loss that is scaled already."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.tapes import (
    map_results,
    on_backward_pass,
    on_traced_function,
    tape_is_recording,
)

_SCALED = "_tfls_scaled"
_SCALINGS = "_tfls_scalings"
_NO_GRADIENT = ("StopGradient", "OnesLike", "ZerosLike")
_SCALED_TWICE = (
    "This loss is scaled already, and would be scaled twice but unscaled once. Pass the plain "
    "loss: `minimize`, `gradient`, `compute_gradients` and Keras's own training step scale it "
    "themselves."
)


def mark_scaled(tensor: tf.Tensor) -> tf.Tensor:
    """Notes that this very tensor is a product with the scale."""
    setattr(tensor, _SCALED, True)
    return tensor


def refuse_scaled(values: Any) -> None:
    """Raises if a nest holds a tensor that is about to be scaled for the second time."""
    if any(hasattr(value, _SCALED) for value in tf.nest.flatten(values)):
        raise ValueError(_SCALED_TWICE)


@dataclasses.dataclass(eq=False)
class _Scaling:
    """One scaling: whether it was unscaled again, and whether a tape recorded that."""

    unscaled: bool = False
    undone: bool = False


def _made_from(tensors: Iterable[tf.Tensor]) -> set[int]:
    """The ids of the tensors in a graph from which a gradient could reach these."""
    pending = list(tensors)
    found = set(map(id, pending))
    while pending:
        for op in pending.pop().consumers():
            if op.type not in _NO_GRADIENT:
                new = [one for one in op.outputs if one.dtype.is_floating and id(one) not in found]
                found.update(map(id, new))
                pending += new
    return found


def _watch_calls(function: Any) -> None:
    """A tape does not see inside a function, so each call counts as a scaling of its results."""
    noted = getattr(function.graph, _SCALINGS, ())
    scaled = _made_from(tensor for tensor, scaling in noted if not scaling.unscaled)
    if not scaled:
        return
    chosen = [id(one) in scaled for one in tf.nest.flatten(function.graph.structured_outputs)]

    def watch_results(results: Any) -> Any:
        if tf.executing_eagerly() and not tape_is_recording():
            return results
        watch, flat = scaled_on_tape.watcher(), tf.nest.flatten(results)
        if len(flat) != len(chosen):
            return results
        flat = [watch(one) if wanted else one for one, wanted in zip(flat, chosen, strict=True)]
        return tf.nest.pack_sequence_as(results, flat)

    if any(chosen):
        map_results(function, watch_results)


class _ScaledOnTape(threading.local):
    """Finds a scaled tensor further back in a loss, when a tape's backward pass comes to it."""

    def __init__(self) -> None:
        self._met: list[_Scaling] | None = None
        self._latest = _Scaling()

    def watcher(self) -> Callable[[tf.Tensor], tf.Tensor]:
        """A function that copies the results of one scaling, to hear of their backward pass."""
        scaling = self._latest = _Scaling()

        def meet() -> None:
            if self._met is not None:
                self._met.append(scaling)

        def watch(value: tf.Tensor) -> tf.Tensor:
            if tf.is_symbolic_tensor(value) and value.graph.building_function:
                noted = getattr(value.graph, _SCALINGS, ())
                setattr(value.graph, _SCALINGS, (*noted, (value, scaling)))
                on_traced_function(_watch_calls)
            copy = on_backward_pass(value, meet)
            return value if copy is None else copy

        return watch

    def undo(self) -> None:
        """Under a tape, the latest scaling was unscaled again, and may be part of a true loss."""
        self._latest.unscaled = True
        if tape_is_recording():
            self._latest.undone = True

    @contextlib.contextmanager
    def refusing(self, *, but_latest: bool = False) -> Iterator[None]:
        """Raises if a backward pass in this context went through a scaled tensor."""
        allowed = self._latest if but_latest else None
        outer, self._met = self._met, []
        try:
            yield
            if any(not scaling.undone and scaling is not allowed for scaling in self._met):
                raise ValueError(_SCALED_TWICE)
        finally:
            self._met = outer


scaled_on_tape = _ScaledOnTape()
