"""One tensor of a step, in each way that it is computed.

real      as the step computes it
twin      with float32 in place of float16, and with gradients at their true size
tracks    like the twin, each with one fault in it: see `tracks`
mended    like the real value, had every op that failed given the twin's result
nudged    like the twin, from a slightly larger seed

Each op is judged by its mended result, so that one fault does not hide the next. The nudged value
shows which gradients are mere rounding noise, such as that of a bias before a normalization.
"""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from tf_lossscale.diagnosis.faults import BLAMELESS, Blame, Fault
from tf_lossscale.diagnosis.kernels import cast, times
from tf_lossscale.diagnosis.magnitudes import Flow
from tf_lossscale.diagnosis.tracks import Track


@dataclasses.dataclass(eq=False)
class Item:
    """A tensor. Where no track reaches, its mended value is the real one.

    Attributes:
        unfit: The faults whose value it still holds, and float16 still cannot.
        undefined: Why the twin is not finite.
        doubt: What the twin had to take from the float16 step, and may be wrong by.
        flow: Its summary, if it is a gradient under way.
        is_constant: It depends on nothing but constants and shapes.
    """

    real: tf.Tensor
    twin: tf.Tensor
    tracks: tuple[Track, ...] = ()
    mended: tf.Tensor | None = None
    nudged: tf.Tensor | None = None
    unfit: frozenset[Fault] = frozenset()
    undefined: Blame = BLAMELESS
    doubt: str | None = None
    flow: Flow | None = None
    is_constant: bool = False

    @property
    def sound(self) -> tf.Tensor:
        """The value that the ops which read it are judged on."""
        return self.real if self.mended is None else self.mended

    @property
    def faults(self) -> frozenset[Fault]:
        """Those whose tracks have reached it."""
        return frozenset().union(*(track.faults for track in self.tracks))

    @property
    def scale(self) -> float:
        """The real value over the twin's."""
        return 1.0 if self.flow is None else self.flow.scale

    def mend(self) -> None:
        """Goes on from the twin's value, as the real type holds it."""
        self.mended = cast(times(self.twin, self.scale), self.real.dtype)
