"""The usual dynamic rule."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from tf_lossscale.rules import checks
from tf_lossscale.rules.arithmetic import float32, grow, int64, shrink
from tf_lossscale.rules.base import BoundedRule, Counting, register_rule


class BackoffState(NamedTuple):
    """The state of `Backoff`."""

    scale: tf.Tensor
    good_steps: tf.Tensor
    """Clean steps in a row since the last growth."""
    credits_used: tf.Tensor
    """Overflows since the credits were last refilled, at most `hysteresis`."""


@register_rule("backoff")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Backoff(BoundedRule[BackoffState]):
    """Shrinks on overflow, and grows after a run of clean steps.

    The scale is multiplied by `growth_factor` on the `growth_interval`-th clean step
    in a row. An overflow clears that count and uses one of `hysteresis` credits; with
    none left, the scale is multiplied by `backoff_factor`. Credits refill on growth,
    or on every clean step with `consecutive_hysteresis`.

    >>> rule = tfls.Backoff(initial_scale=1024, growth_interval=2)
    >>> state = rule.on_overflow(rule.initial_state())
    >>> float(state.scale)
    512.0
    >>> for _ in range(2):
    ...     state = rule.on_finite(state, amax=tf.constant(0.1))
    >>> float(state.scale)
    1024.0
    """

    initial_scale: float = 2.0**15
    growth_interval: int = 2000
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    min_scale: float | None = 1.0
    max_scale: float | None = None
    hysteresis: int = 1
    consecutive_hysteresis: bool = False

    def __post_init__(self) -> None:
        """Checks the settings."""
        super().__post_init__()
        self._check(
            growth_interval=checks.count,
            growth_factor=checks.above_one,
            backoff_factor=checks.below_one,
            hysteresis=checks.count,
            consecutive_hysteresis=checks.flag,
        )

    def initial_state(self) -> BackoffState:
        """Starts at `initial_scale`, with every credit."""
        return BackoffState(float32(self.initial_scale), int64(0), int64(0))

    def on_finite(self, state: BackoffState, amax: tf.Tensor) -> BackoffState:
        """Counts the step, and grows when the interval is over."""
        good_steps = state.good_steps + 1
        due = good_steps >= int64(self.growth_interval)
        refill = tf.logical_or(due, self.consecutive_hysteresis)
        return BackoffState(
            scale=tf.where(due, grow(state.scale, self.growth_factor, self.max_scale), state.scale),
            good_steps=tf.where(due, int64(0), good_steps),
            credits_used=tf.where(refill, int64(0), state.credits_used),
        )

    def _counting(self) -> Counting:
        """Before the interval's last step, unless there are credits to refill."""
        unused = {"credits_used": (0, 0)} if self.consecutive_hysteresis else {}
        return Counting(("good_steps",), {"good_steps": (0, self.growth_interval - 2), **unused})

    def on_overflow(self, state: BackoffState) -> BackoffState:
        """Uses a credit, and shrinks when none is left."""
        credits_used = tf.minimum(state.credits_used + 1, int64(self.hysteresis))
        due = credits_used >= int64(self.hysteresis)
        shrunk = shrink(state.scale, self.backoff_factor, self.bounds[0])
        return BackoffState(
            scale=tf.where(due, shrunk, state.scale),
            good_steps=int64(0),
            credits_used=credits_used,
        )
