"""OpenSeq2Seq's statistical rule."""

import dataclasses
import statistics
from typing import NamedTuple

import tensorflow as tf

from tf_lossscale.rules import checks
from tf_lossscale.rules.arithmetic import (
    LARGEST_SCALE,
    exp2_within,
    float32,
    float64,
    is_measurable,
    log2,
    shrink,
)
from tf_lossscale.rules.base import BoundedRule, register_rule

_DEFAULT_STD_DEV = 3.09
_CEILING_RISE = 2 ** (1 / 1000)
_LEGACY_TARGET = 16.0


class LogMaxState(NamedTuple):
    """The state of `LogMax`. All but the scale are float64: the variance is a difference."""

    scale: tf.Tensor
    fast_mean: tf.Tensor
    """The moving average of x with `beta1`, before bias correction."""
    slow_mean: tf.Tensor
    """The moving average of x with `beta2`, likewise."""
    slow_square: tf.Tensor
    """The moving average of x squared with `beta2`, likewise."""
    beta1_power: tf.Tensor
    """`beta1` to the power of the number of samples."""
    beta2_power: tf.Tensor
    """`beta2` to the power of the number of samples."""
    ceiling: tf.Tensor
    """The highest scale that the latest overflow still allows."""


@register_rule("log_max")
@dataclasses.dataclass(frozen=True, kw_only=True)
class LogMax(BoundedRule[LogMaxState]):
    """Takes amax to be log-normal, and picks the scale for a chosen chance of overflow.

    Each clean step gives a sample x = log2(amax), unless amax is 0. Bias-corrected
    moving averages give the mean of x (with `beta1`) and its deviation (with `beta2`):

        scale = 2 ** (log_max - mean - overflow_std_dev * deviation)

    `overflow_probability=p` sets `overflow_std_dev` to the normal quantile of 1 - p.

    An overflow gives no sample. It halves the scale and keeps that as a ceiling, which
    rises smoothly, doubling in 1,000 clean steps. So in the long run at most one step
    in 1,000 overflows, whatever the probability.

    With `legacy_overflow`, as in OpenSeq2Seq, an overflow gives the sample
    2 ** log_max instead, and the formula has 16 in place of `log_max`.

    >>> rule = tfls.LogMax(log_max=14)
    >>> state = rule.on_finite(rule.initial_state(), amax=tf.constant(8.0))
    >>> round(float(state.scale))  # One sample has no deviation.
    2048
    """

    initial_scale: float = 1.0
    min_scale: float | None = 1.0
    max_scale: float | None = 2.0**14
    log_max: float = 16.0
    beta1: float = 0.99
    beta2: float = 0.999
    overflow_std_dev: float = _DEFAULT_STD_DEV
    legacy_overflow: bool = False
    overflow_probability: dataclasses.InitVar[float | None] = None

    def __post_init__(self, overflow_probability: float | None) -> None:  # type: ignore[override]
        """Checks the settings, and turns a probability into deviations."""
        super().__post_init__()
        if overflow_probability is not None:
            # Identity, not equality: a 3.09 that the caller wrote is a second answer too.
            if self.overflow_std_dev is not _DEFAULT_STD_DEV:
                raise ValueError(
                    f"`overflow_probability` ({overflow_probability!r}) replaces "
                    f"`overflow_std_dev` ({self.overflow_std_dev!r}). Give only one of them."
                )
            chance = checks.below_one("overflow_probability", overflow_probability)
            object.__setattr__(self, "overflow_std_dev", -statistics.NormalDist().inv_cdf(chance))
        self._check(
            log_max=checks.exponent,
            beta1=checks.decay,
            beta2=checks.decay,
            overflow_std_dev=checks.std_devs,
            legacy_overflow=checks.flag,
        )

    def initial_state(self) -> LogMaxState:
        """Starts at `initial_scale`, with no sample and no ceiling."""
        return LogMaxState(
            scale=float32(self.initial_scale),
            fast_mean=float64(0),
            slow_mean=float64(0),
            slow_square=float64(0),
            beta1_power=float64(1),
            beta2_power=float64(1),
            ceiling=float64(LARGEST_SCALE),
        )

    def on_finite(self, state: LogMaxState, amax: tf.Tensor) -> LogMaxState:
        """Takes a sample if there is one, lifts the ceiling and works out the scale."""
        measurable = is_measurable(amax)
        sampled = self._with_sample(state, log2(amax))
        state = LogMaxState(
            *(tf.where(measurable, *pair) for pair in zip(sampled, state, strict=True))
        )
        ceiling = tf.minimum(state.ceiling * float64(_CEILING_RISE), float64(LARGEST_SCALE))
        return self._rescaled(state._replace(ceiling=ceiling))

    def on_overflow(self, state: LogMaxState) -> LogMaxState:
        """Halves the scale and makes that the ceiling."""
        if self.legacy_overflow:
            return self._rescaled(self._with_sample(state, float64(2.0**self.log_max)))
        scale = shrink(state.scale, 0.5, self.bounds[0])
        return state._replace(scale=scale, ceiling=tf.cast(scale, tf.float64))

    def _with_sample(self, state: LogMaxState, x: tf.Tensor) -> LogMaxState:
        beta1, beta2 = float64(self.beta1), float64(self.beta2)
        return state._replace(
            fast_mean=beta1 * state.fast_mean + (1 - beta1) * x,
            slow_mean=beta2 * state.slow_mean + (1 - beta2) * x,
            slow_square=beta2 * state.slow_square + (1 - beta2) * x * x,
            beta1_power=beta1 * state.beta1_power,
            beta2_power=beta2 * state.beta2_power,
        )

    def _rescaled(self, state: LogMaxState) -> LogMaxState:
        fast_weight, slow_weight = 1 - state.beta1_power, 1 - state.beta2_power
        mean = state.fast_mean / fast_weight
        variance = state.slow_square / slow_weight - tf.square(state.slow_mean / slow_weight)
        deviation = tf.sqrt(tf.maximum(variance, float64(0)))
        target = float64(_LEGACY_TARGET if self.legacy_overflow else self.log_max)
        exponent = target - mean - float64(self.overflow_std_dev) * deviation
        scale = exp2_within(tf.minimum(exponent, log2(state.ceiling)), self.bounds)
        # Before the first sample the formula is 0 / 0.
        has_samples = tf.minimum(fast_weight, slow_weight) > 0
        return state._replace(scale=tf.where(has_samples, scale, state.scale))
