"""Rules whose scale never moves. Bad steps are still skipped."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from tf_lossscale.rules import checks
from tf_lossscale.rules.arithmetic import float32
from tf_lossscale.rules.base import Counting, Rule, register_rule


class FixedState(NamedTuple):
    """The scale alone."""

    scale: tf.Tensor


class _Fixed(Rule[FixedState]):
    """A rule whose two bounds are equal."""

    def initial_state(self) -> FixedState:
        """Returns the one scale allowed."""
        return FixedState(scale=float32(self.bounds[0]))

    def on_finite(self, state: FixedState, amax: tf.Tensor) -> FixedState:
        """Changes nothing."""
        return state

    def _counting(self) -> Counting:
        return Counting((), {})

    def on_overflow(self, state: FixedState) -> FixedState:
        """Changes nothing."""
        return state


@register_rule("identity")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Identity(_Fixed):
    """The scale is 1, and no multiplication is emitted. This suits bfloat16.

    >>> float(tfls.LossScaler(tfls.Identity()).loss_scale)
    1.0
    """

    @property
    def bounds(self) -> tuple[float, float]:
        """Both are 1."""
        return 1.0, 1.0


@register_rule("static")
@dataclasses.dataclass(frozen=True)
class Static(_Fixed):
    """The scale is always `scale`.

    >>> rule = tfls.Static(128)
    >>> float(rule.on_overflow(rule.initial_state()).scale)
    128.0
    """

    scale: float = 2.0**15

    def __post_init__(self) -> None:
        """Checks the settings."""
        self._check(scale=checks.scale)

    @property
    def bounds(self) -> tuple[float, float]:
        """Both are `scale`."""
        return self.scale, self.scale
