"""Measuring gradients now, and unscaling each one only when its update needs it.

    early   half --> unscale and measure --> verdict --> float32 --> update

    late    half --> measure --> verdict --> unscale --> update

Early, all the float32 gradients wait in memory for the verdict, and XLA cannot fuse their division
into an update that lies in a branch. Which way is better shows only later: a program that reads
the unscaled gradients, say to clip them, needs them early anyway. So they are always made early,
and come with the means to make them again. If nothing has read them when the update is built,
`Postponed` does that, and TensorFlow prunes the first ones.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_lossscale._tf.ops import set_input
from tf_lossscale.gradients import backend, cast_folding, fused, stock
from tf_lossscale.gradients.grouping import Results, beside
from tf_lossscale.gradients.peaks import LONGEST_ROW

_MADE_BY = "_tfls_unscaled_by"
# Below this, an op of its own costs a tensor more time than its memory is worth. Under XLA a half
# may wait as it is only if it is longer than a row, since it is then measured as it is stored.
_FEWEST_LARGE = 4 * LONGEST_ROW


def _is_large(tensor: tf.Tensor) -> bool:
    return (tensor.shape.num_elements() or 0) >= _FEWEST_LARGE


def _is_large_half(tensor: tf.Tensor) -> bool:
    return _is_large(tensor) and tensor.dtype in (tf.float16, tf.bfloat16)


@dataclasses.dataclass(eq=False)
class _Unscaling:
    """One call's results, and how to do without them.

    Attributes:
        results: The tensors that were unscaled early.
        again: Makes those at some positions once more, in the graph that is then being built.
        measure_apart: Has the amaxes computed without `results`.
    """

    results: list[tf.Tensor]
    again: Callable[[list[int]], list[tf.Tensor]]
    measure_apart: Callable[[], None] = lambda: None

    def mark(self) -> None:
        for position, result in enumerate(self.results):
            setattr(result, _MADE_BY, _Origin(self, position))

    def is_unread(self) -> bool:
        # A read from a graph that is still being traced inside this one would not show.
        here = self.results[0].graph is tf.compat.v1.get_default_graph()
        return here and not any(result.consumers() for result in self.results)


class _Origin(NamedTuple):
    unscaling: _Unscaling
    position: int


def _origin(tensor: tf.Tensor) -> _Origin | None:
    return getattr(tensor, _MADE_BY, None)


def unscale_fused(tensors: Sequence[tf.Tensor], scale: tf.Tensor) -> Results:
    """`fused.unscale`, which may be postponed if that would keep a large tensor in half."""
    results, amaxes = cast_folding.unscale(fused.unscale, tensors, scale)
    if not tf.inside_function():
        return results, amaxes
    sources = [cast_folding.source(tensor) for tensor in tensors]
    # A float64 amax has to be divided before it is narrowed, and measuring narrows it.
    if not any(map(_is_large_half, sources)) or any(one.dtype == tf.float64 for one in sources):
        return results, amaxes
    (apart,), _ = fused.unscale([fused.measure(sources)], scale)
    either = tf.stop_gradient(amaxes)

    def again(positions: list[int]) -> list[tf.Tensor]:
        return fused.unscale([sources[at] for at in positions], scale)[0]

    _Unscaling(results, again, lambda: set_input(either.op, 0, apart)).mark()
    return results, either


def unscale_for_xla(tensors: Sequence[tf.Tensor], scale: tf.Tensor) -> Results:
    """`stock.unscale`, which may be postponed."""

    def waiting_form(tensor: tf.Tensor) -> tf.Tensor:
        # A small gradient is often a sum that XLA would keep in float32, with all its digits.
        source = cast_folding.source(tensor)
        return source if _is_large_half(source) else stock.widen(tensor)

    waiting = [waiting_form(tensor) for tensor in tensors]
    dividers, amaxes = stock.dividers(waiting, scale)
    results = [divide(tensor) for divide, tensor in zip(dividers, tensors, strict=True)]
    _Unscaling(results, lambda positions: [dividers[at](waiting[at]) for at in positions]).mark()
    return results, amaxes


class Postponed:
    """Gradients on their way to an update. Make it in their graph, and call `make` where it is."""

    def __init__(self, tensors: Sequence[tf.Tensor]) -> None:
        self._tensors = tensors
        unscalings = {origin.unscaling for origin in map(_origin, tensors) if origin}
        self._unread = set(filter(_Unscaling.is_unread, unscalings))
        for unscaling in self._unread:
            unscaling.measure_apart()

    def make(self) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """The gradients, and those of them that come from an op of their own, which can wait.

        Those are the kernel's large ones. From one op they would all be ready at once, and the
        executor would start on every weight's update before it ends the first.
        """
        tensors = self._tensors
        large = [at for at, tensor in enumerate(tensors) if _is_large(tensor)]
        if not (large and tf.inside_function() and backend.implementation() is fused):
            large = []
        if not large and not self._unread:
            return list(tensors), []
        made = self._unscale_again(set(large))
        for at, tensor in enumerate(tensors):
            if at not in made:
                # Keras's all-reduce refuses a mix of tensors from inside and outside a branch.
                with beside(tensor):
                    hand_on = tf.raw_ops.Snapshot if at in large else tf.identity
                    made[at] = hand_on(input=tensor)
        return [made[at] for at in range(len(tensors))], [made[at] for at in large]

    def _unscale_again(self, alone: set[int]) -> dict[int, tf.Tensor]:
        batches: dict[tuple[_Unscaling, int | None], dict[int, int]] = collections.defaultdict(dict)
        for at, tensor in enumerate(self._tensors):
            origin = _origin(tensor)
            if origin and origin.unscaling in self._unread:
                batches[origin.unscaling, at if at in alone else None][at] = origin.position
        made: dict[int, tf.Tensor] = {}
        for (unscaling, _), positions in batches.items():
            with beside(unscaling.results[0]):
                made.update(zip(positions, unscaling.again([*positions.values()]), strict=True))
        return made
