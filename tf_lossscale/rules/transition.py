"""A rule's next state as it is put into force, by a scaler and by a replay alike."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_lossscale.rules.arithmetic import LARGEST_SCALE, SMALLEST_SCALE
from tf_lossscale.rules.base import Rule


def usable_bounds(rule: Rule) -> tuple[float, float]:
    """The rule's bounds, within float32's normal numbers."""
    low, high = rule.bounds
    return max(low, SMALLEST_SCALE), min(high, LARGEST_SCALE)


def bounded(bounds: tuple[float, float], scale: tf.Tensor, instead_of_nan: Any) -> tf.Tensor:
    """`scale` as a normal float32 within a rule's `usable_bounds`."""
    low, high = bounds
    scale = tf.cast(scale, tf.float32)
    scale = tf.where(tf.math.is_nan(scale), instead_of_nan, scale)
    return tf.minimum(tf.maximum(scale, low), high)


def after_clean_step(rule: Rule, old: Any, amax: tf.Tensor) -> Any:
    """The state after a step whose gradients were finite."""
    return in_force(rule, rule.on_finite(old, amax), old)


def after_overflow(rule: Rule, old: Any, used_scale: tf.Tensor) -> Any:
    """The state after a step that overflowed at `used_scale`."""
    return in_force(rule, rule.on_overflow(old._replace(scale=used_scale)), old)


def choose(condition: tf.Tensor, first: Any, second: Any) -> Any:
    """One of two states, field by field."""
    return tf.nest.map_structure(lambda a, b: tf.where(condition, a, b), first, second)


def typed_like(new: Any, old: Any) -> Any:
    """A rule's answer in the types of its state."""
    return type(old)(*(tf.cast(a, b.dtype) for a, b in zip(new, old, strict=True)))


def in_force(rule: Rule, new: Any, old: Any) -> Any:
    """A rule's answer in the types of its state, with a scale that can be used."""
    new = typed_like(new, old)
    return new._replace(scale=bounded(usable_bounds(rule), new.scale, old.scale))
