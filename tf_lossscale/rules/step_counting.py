"""PaddlePaddle's rule."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from tf_lossscale.rules import checks
from tf_lossscale.rules.arithmetic import float32, grow, int64, shrink
from tf_lossscale.rules.base import BoundedRule, Counting, register_rule


class StepCountingState(NamedTuple):
    """The state of `StepCounting`."""

    scale: tf.Tensor
    good_steps: tf.Tensor
    """Clean steps in a row since the last growth."""
    bad_steps: tf.Tensor
    """Overflows in a row since the last shrinking."""


@register_rule("step_counting")
@dataclasses.dataclass(frozen=True, kw_only=True)
class StepCounting(BoundedRule[StepCountingState]):
    """Moves the scale after a run of good steps, or a run of bad ones.

    Each kind of step clears the other's count. The scale is multiplied by
    `growth_factor` on the `growth_interval`-th good step, and by `backoff_factor` on
    the `backoff_interval`-th bad one. That count is then cleared, even when a bound
    kept the scale from moving.

    >>> rule = tfls.StepCounting(initial_scale=1000, backoff_interval=2)
    >>> once = rule.on_overflow(rule.initial_state())
    >>> float(once.scale), float(rule.on_overflow(once).scale)
    (1000.0, 800.0)
    """

    initial_scale: float = 2.0**15
    growth_interval: int = 1000
    backoff_interval: int = 2
    growth_factor: float = 2.0
    backoff_factor: float = 0.8
    min_scale: float | None = 1.0
    max_scale: float | None = None

    def __post_init__(self) -> None:
        """Checks the settings."""
        super().__post_init__()
        self._check(
            growth_interval=checks.count,
            backoff_interval=checks.count,
            growth_factor=checks.above_one,
            backoff_factor=checks.below_one,
        )

    def initial_state(self) -> StepCountingState:
        """Starts at `initial_scale`, with nothing counted."""
        return StepCountingState(float32(self.initial_scale), int64(0), int64(0))

    def on_finite(self, state: StepCountingState, amax: tf.Tensor) -> StepCountingState:
        """Counts a good step, and grows when there are enough."""
        good_steps = state.good_steps + 1
        due = good_steps >= int64(self.growth_interval)
        return StepCountingState(
            scale=tf.where(due, grow(state.scale, self.growth_factor, self.max_scale), state.scale),
            good_steps=tf.where(due, int64(0), good_steps),
            bad_steps=int64(0),
        )

    def _counting(self) -> Counting:
        """Before the interval's last step, unless there are bad steps to clear."""
        within = {"good_steps": (0, self.growth_interval - 2), "bad_steps": (0, 0)}
        return Counting(("good_steps",), within)

    def on_overflow(self, state: StepCountingState) -> StepCountingState:
        """Counts a bad step, and shrinks when there are enough."""
        bad_steps = state.bad_steps + 1
        due = bad_steps >= int64(self.backoff_interval)
        shrunk = shrink(state.scale, self.backoff_factor, self.bounds[0])
        return StepCountingState(
            scale=tf.where(due, shrunk, state.scale),
            good_steps=int64(0),
            bad_steps=tf.where(due, int64(0), bad_steps),
        )
