"""A rule that follows the measured amax."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from tf_lossscale.rules import checks
from tf_lossscale.rules.arithmetic import exp2_within, float32, float64, is_measurable, log2
from tf_lossscale.rules.base import BoundedRule, register_rule

# In bits, but for the shares. benchmarks/adaptive_grid.py scores a change to any of them.
_LIMIT = 16.0
_NO_PEAK = -127.0
_RISE_SHARE = 1 / 4
_NEAR, _SLOW_FALL, _FALL_GROWTH_SHARE = 2.0, 1 / 512, 1 / 32
_LEAST_HEADROOM, _HEADROOM_DECAY = 0.75, 1 / 8192
_LESSON, _LONE_LESSON = 4.0, 0.5
_STRIDE, _LONGEST_DROP = 2.0, 16.0
_SEARCH_END = 32.0
# A lesson puts the exponent on a whole number, where rounding must not decide the floor.
_ROUNDING = 1e-6


class AdaptiveState(NamedTuple):
    """The state of `Adaptive`. All but the scale are float64, in bits."""

    scale: tf.Tensor
    peak: tf.Tensor
    """The top of the range that log2 amax has lately been in."""
    fall: tf.Tensor
    """How far the peak last fell in one step."""
    headroom: tf.Tensor
    """How far the scaled peak is kept below float16's limit."""
    base: tf.Tensor
    """The headroom without what lone overflows have added."""
    drop: tf.Tensor
    """How far the latest step lowered the scale by overflowing, which is at least 2.

    Otherwise it is 1 while the scale climbs, from the start or an overflow, and then 0.
    """


@register_rule("adaptive")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Adaptive(BoundedRule[AdaptiveState]):
    """Keeps the recent peak of amax just below float16's limit, in powers of two.

    After a clean step,

        scale = 2 ** floor(16 - peak - headroom)

    but it climbs the last 4 bits one at a time, so that an overflow shows where the
    real limit is.

    The peak of log2 amax moves a quarter of the way up to a higher value, and all the
    way after an overflow. It falls by a bit in 512 steps. Each step in a row that is
    d > 2 bits below it speeds that up by a factor of 1 + d / 32. A zero gradient leaves
    it alone; until there is a peak, that quadruples the scale, up to 2**32.

    Overflows in a row lower the scale by 2, 4, 8 and then 16 bits each, starting at 4
    while the scale is still climbing from its start or from an overflow. The next clean
    step shows whether amax explains them. If not, the headroom grows towards keeping the
    scale 2 bits below the last one that failed, by at most 4 bits. A lone overflow, one
    that cost only 2 bits, is more likely a spike: it adds at most half a bit, and all
    such together at most 4 bits.

    The headroom shrinks by a bit in 8,192 clean steps, to the 0.75 that it starts at.

    The constants and the state may change between releases.

    >>> rule = tfls.Adaptive()
    >>> state = rule.initial_state()
    >>> for _ in range(10):
    ...     state = rule.on_finite(state, amax=tf.constant(8.0))
    >>> float(state.scale)
    4096.0
    """

    initial_scale: float = 1.0
    min_scale: float | None = 2.0**-24
    max_scale: float | None = 2.0**48

    def __post_init__(self) -> None:
        """Checks the settings."""
        bound = checks.optional(checks.power_of_two)
        self._check(initial_scale=checks.power_of_two, min_scale=bound, max_scale=bound)
        super().__post_init__()

    @property
    def bounds(self) -> tuple[float, float]:
        """`min_scale` and `max_scale`, with float32's outermost powers of two for `None`."""
        lowest, highest = super().bounds
        return lowest, min(highest, 2.0**127)

    def initial_state(self) -> AdaptiveState:
        """Starts at `initial_scale`, with no peak."""
        return AdaptiveState(
            scale=float32(self.initial_scale),
            peak=float64(_NO_PEAK),
            fall=float64(_SLOW_FALL),
            headroom=float64(_LEAST_HEADROOM),
            base=float64(_LEAST_HEADROOM),
            drop=float64(1),
        )

    def on_finite(self, state: AdaptiveState, amax: tf.Tensor) -> AdaptiveState:
        """Follows the peak, learns from the overflows just past, and sets the scale."""
        now = tf.round(log2(state.scale))
        overflowed, measurable = state.drop >= _STRIDE, is_measurable(amax)
        peak, fall = _next_peak(state, log2(amax), overflowed)
        peak = tf.where(measurable, peak, state.peak)
        has_peak = peak > _NO_PEAK

        lone = state.drop <= _STRIDE
        headroom = tf.where(measurable, state.headroom - _HEADROOM_DECAY, state.headroom)
        learnt = _learnt_headroom(state, peak, failed=now + state.drop, lone=lone)
        headroom = tf.where(overflowed & has_peak, learnt, tf.maximum(headroom, _LEAST_HEADROOM))
        base = tf.where(lone, state.base, state.base + headroom - state.headroom)

        target = tf.floor(_LIMIT - peak - headroom + _ROUNDING)
        climbing = tf.minimum(target, tf.maximum(target - _LESSON, now + 1))
        searching = tf.maximum(now, tf.minimum(now + _STRIDE, _SEARCH_END))
        exponent = tf.where(has_peak, tf.where(overflowed, target, climbing), searching)
        scale = exp2_within(exponent, self.bounds)
        return AdaptiveState(
            scale=scale,
            peak=peak,
            fall=tf.where(measurable, fall, float64(_SLOW_FALL)),
            headroom=headroom,
            base=tf.minimum(base, headroom),
            drop=tf.cast((state.drop > 0) & (scale > state.scale), tf.float64),
        )

    def on_overflow(self, state: AdaptiveState) -> AdaptiveState:
        """Backs off, twice as far each time in a row."""
        doubled = tf.minimum(2 * tf.maximum(state.drop, _STRIDE), _LONGEST_DROP)
        drop = tf.where(state.drop > 0, doubled, float64(_STRIDE))
        scale = exp2_within(tf.round(log2(state.scale)) - drop, self.bounds)
        return state._replace(scale=scale, drop=drop)


def _next_peak(
    state: AdaptiveState, x: tf.Tensor, overflowed: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The peak and its fall after a step whose log2 amax was `x`."""
    depth = state.peak - x
    faster = state.fall * (1 + depth * _FALL_GROWTH_SHARE)
    fall = tf.where(depth > _NEAR, faster, float64(_SLOW_FALL))
    # One high value that fitted is weak evidence, and would cost range for hundreds of steps.
    at_once = overflowed | (state.peak <= _NO_PEAK)
    risen = tf.where(at_once, x, state.peak - depth * _RISE_SHARE)
    return tf.where(depth < 0, risen, tf.maximum(x, state.peak - fall)), fall


def _learnt_headroom(
    state: AdaptiveState, peak: tf.Tensor, failed: tf.Tensor, lone: tf.Tensor
) -> tf.Tensor:
    """The headroom after overflows of which the last was at a scale of `2 ** failed`."""
    needed = _LIMIT - peak - (failed - _STRIDE)
    after_lone = tf.minimum(state.headroom + _LONE_LESSON, state.base + _LESSON)
    allowed = tf.where(lone, after_lone, state.headroom + _LESSON)
    # However many bad batches come, headroom never takes both the scale and the
    # scaled peak below 1, where it would start to cost the gradients their precision.
    allowed = tf.minimum(allowed, _LIMIT - 1 - tf.minimum(peak, 0.0))
    return tf.maximum(state.headroom, tf.minimum(needed, allowed))
