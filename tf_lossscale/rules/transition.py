"""A rule's next state as it is put into force, by a scaler and by a replay alike."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol, TypeVar

import tensorflow as tf

from tf_lossscale.rules.arithmetic import LARGEST_SCALE, SMALLEST_SCALE
from tf_lossscale.rules.base import Counting, Rule

State = TypeVar("State", bound="RuleState")


class RuleState(Protocol):
    """What every rule's state is: a named tuple of scalars, with a scale."""

    @property
    def scale(self) -> tf.Tensor: ...
    def __iter__(self) -> Iterator[tf.Tensor]: ...
    def _replace(self: State, *, scale: tf.Tensor) -> State: ...


def usable_bounds(rule: Rule) -> tuple[float, float]:
    """The rule's bounds, within float32's normal numbers."""
    low, high = rule.bounds
    return max(low, SMALLEST_SCALE), min(high, LARGEST_SCALE)


def bounded(
    bounds: tuple[float, float], scale: tf.Tensor, instead_of_nan: tf.Tensor | float
) -> tf.Tensor:
    """`scale` as a normal float32 within a rule's `usable_bounds`."""
    low, high = bounds
    scale = tf.cast(scale, tf.float32)
    scale = tf.where(tf.math.is_nan(scale), instead_of_nan, scale)
    return tf.minimum(tf.maximum(scale, low), high)


def after_clean_step(rule: Rule, old: State, amax: tf.Tensor) -> State:
    """The state after a step whose gradients were finite."""
    return in_force(rule, rule.on_finite(old, amax), old)


def counting_of(rule: Rule) -> Counting | None:
    """The clean steps that only count, if the class that wrote `on_finite` has described them."""
    author = next(kind for kind in type(rule).__mro__ if "on_finite" in vars(kind))
    return vars(author)["_counting"](rule) if "_counting" in vars(author) else None


def after_overflow(rule: Rule, old: State, used_scale: tf.Tensor) -> State:
    """The state after a step that overflowed at `used_scale`."""
    return in_force(rule, rule.on_overflow(old._replace(scale=used_scale)), old)


def choose(condition: tf.Tensor, first: State, second: State) -> State:
    """One of two states, field by field."""
    return tf.nest.map_structure(lambda a, b: tf.where(condition, a, b), first, second)


def typed_like(new: State, old: State) -> State:
    """A rule's answer in the types of its state."""
    return type(old)(*(tf.cast(a, b.dtype) for a, b in zip(new, old, strict=True)))


def in_force(rule: Rule, new: State, old: State) -> State:
    """A rule's answer in the types of its state, with a scale that can be used."""
    new = typed_like(new, old)
    return new._replace(scale=bounded(usable_bounds(rule), new.scale, old.scale))
