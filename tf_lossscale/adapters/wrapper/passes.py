"""A wrapper's scaled losses and unscaled gradients, in a Session or outside one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale._types import Gradient, Nest
from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.rules import Identity
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step import seeds
from tf_lossscale.step.flight import Stage
from tf_lossscale.step.skipping import in_session, replace_unless, values_of, vouch


def missing_call(name: str) -> ValueError:
    """The error for gradients that did not come through the wrapper's method `name`."""
    return ValueError(
        f"These gradients did not come through the LossScaleOptimizer's `{name}`, so they have "
        f"the wrong size or were never protected from underflow. Call `{name}` in every training "
        "step, before `apply_gradients`, and go on with what it returns."
    )


def tensors_in(grads: Nest[Gradient]) -> list[tf.Tensor]:
    """The values of the gradients that are there."""
    present = (grad for grad in tf.nest.flatten(grads) if grad is not None)
    return [tf.convert_to_tensor(values_of(grad)) for grad in present]


def combined(passes: Sequence[GradientStats]) -> GradientStats:
    """One verdict on all the backward passes of a step."""
    stats = GradientStats.combine(*passes)
    if seeds.was_read(passes[0].scale):
        seeds.mark_read(stats.scale)
    return stats


def scale_for_a_wrapper(scaler: LossScaler, loss: Nest[tf.Tensor]) -> Nest[tf.Tensor]:
    """The loss times a scale that each half-precision loss so far can carry."""
    loss, flight = tf.nest.map_structure(tf.convert_to_tensor, loss), scaler._flights.here
    types = {one.dtype for one in tf.nest.flatten(loss)} & {tf.float16, tf.bfloat16}
    limits = not isinstance(scaler.rule, Identity) and types - scaler._scaling.seed_types
    if limits and Stage.SCALED in flight.stage:
        raise TypeError(
            "A half-precision loss limits the scale, which a wider loss of the same step has "
            "already used. Cast this loss to float32 before scaling it."
        )
    scale = flight.scale_to_share()
    if scale is None:
        scale = scaler.scale_for(
            [*types] if in_session() else [*types, *scaler._scaling.seed_types]
        )
    return scaler.scale(loss, scale=scale)


def with_verdict(grads: Nest[Gradient], stats: GradientStats) -> Any:
    """The gradients, all NaN if any is bad.

    They may go through a sum, a variable or another function, where we cannot follow them. So
    they carry the verdict themselves, and not as inf, which clipping by value would make finite.
    """
    flat = tf.nest.flatten(grads)
    if all(grad is None for grad in flat):
        return grads
    with tf.name_scope(seeds.SCALING_SCOPE), tf.name_scope(seeds.UNSCALED_SCOPE):
        flat = replace_unless(stats.finite, flat, lambda tensor: tensor * math.nan)
    vouch(flat, stats)
    return tf.nest.pack_sequence_as(grads, flat)
