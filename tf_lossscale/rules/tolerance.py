"""fairseq's rule."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from tf_lossscale.rules import checks
from tf_lossscale.rules.arithmetic import float32, float64, grow, int64, shrink
from tf_lossscale.rules.base import BoundedRule, register_rule


class ToleranceState(NamedTuple):
    """The state of `Tolerance`."""

    scale: tf.Tensor
    step: tf.Tensor
    """The number of the coming step, from 0."""
    last_overflow: tf.Tensor
    """The step of the latest overflow, or -1."""
    last_rescale: tf.Tensor
    """The step of the latest growth or shrinking, or -1."""
    overflows: tf.Tensor
    """Overflows since the latest shrinking."""
    aborted: tf.Tensor
    """Whether the latest step overflowed and took the scale down to `abort_scale`."""


@register_rule("tolerance")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Tolerance(BoundedRule[ToleranceState]):
    """Shrinks only when overflows make up a given share of the recent steps.

    On a clean step t, when `growth_interval` divides t - last_overflow, the scale
    grows and last_rescale = t.

    An overflow sets last_overflow = t and is counted. When
    count / (t - last_rescale) >= `tolerance`, the scale shrinks, last_rescale = t and
    the count is cleared. If the scale is then at or below `abort_scale`, the earlier
    one is put back and the scaler stalls.

    >>> rule = tfls.Tolerance(initial_scale=1024, tolerance=0.5)
    >>> state = rule.on_finite(rule.initial_state(), amax=tf.constant(0.1))
    >>> state = rule.on_finite(state, amax=tf.constant(0.1))
    >>> once = rule.on_overflow(state)  # One step in three, and then two in four.
    >>> float(once.scale), float(rule.on_overflow(once).scale)
    (1024.0, 512.0)
    """

    initial_scale: float = 2.0**15
    growth_interval: int = 2000
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    tolerance: float = 0.0
    min_scale: float | None = None
    max_scale: float | None = None
    abort_scale: float = 1e-4

    def __post_init__(self) -> None:
        """Checks the settings."""
        super().__post_init__()
        self._check(
            growth_interval=checks.count,
            growth_factor=checks.above_one,
            backoff_factor=checks.below_one,
            tolerance=checks.fraction,
            abort_scale=checks.threshold,
        )
        checks.ordered(("abort_scale", self.abort_scale), ("initial_scale", self.initial_scale))

    def initial_state(self) -> ToleranceState:
        """Starts at `initial_scale`, before step 0."""
        return ToleranceState(
            scale=float32(self.initial_scale),
            step=int64(0),
            last_overflow=int64(-1),
            last_rescale=int64(-1),
            overflows=int64(0),
            aborted=tf.constant(False),
        )

    def on_finite(self, state: ToleranceState, amax: tf.Tensor) -> ToleranceState:
        """Grows at each whole number of intervals after the latest overflow."""
        due = tf.equal((state.step - state.last_overflow) % int64(self.growth_interval), 0)
        return state._replace(
            scale=tf.where(due, grow(state.scale, self.growth_factor, self.max_scale), state.scale),
            step=state.step + 1,
            last_rescale=tf.where(due, state.step, state.last_rescale),
            aborted=tf.constant(False),
        )

    def on_overflow(self, state: ToleranceState) -> ToleranceState:
        """Shrinks when overflows are too frequent, and aborts when that goes too far."""
        overflows = state.overflows + 1
        steps = state.step - state.last_rescale
        due = tf.cast(overflows, tf.float64) / tf.cast(steps, tf.float64) >= float64(self.tolerance)
        scale = tf.where(due, shrink(state.scale, self.backoff_factor, self.bounds[0]), state.scale)
        aborted = scale <= float32(self.abort_scale)
        return ToleranceState(
            scale=tf.where(aborted, state.scale, scale),
            step=state.step + 1,
            last_overflow=state.step,
            last_rescale=tf.where(due, state.step, state.last_rescale),
            overflows=tf.where(due, int64(0), overflows),
            aborted=aborted,
        )
