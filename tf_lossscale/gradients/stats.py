"""What one pass over the gradients found."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from tf_lossscale.gradients import peaks


def largest(amaxes: tf.Tensor, axis: int | None = None) -> tf.Tensor:
    """The largest of some float32 magnitudes, with NaN above inf, and 0 for none."""
    return peaks.magnitude(peaks.peak(tf.convert_to_tensor(amaxes), axis), tf.float32)


class GradientStats(NamedTuple):
    """The verdict on a step's gradients. A nest of tensors, so a `tf.function` can return it.

    Attributes:
        finite: Whether every gradient is finite.
        has_nan: Whether any gradient holds a NaN.
        amax: The largest unscaled magnitude, in float32: NaN if any value is NaN, else inf if
            any is inf, and 0 for no values.
        per_tensor_amax: The same for each gradient, in `tf.nest.flatten` order; 0 for `None`.
        loss_finite: False when the loss is known not to be finite.
        scale: The scale that the gradients were unscaled by.
    """

    finite: tf.Tensor
    has_nan: tf.Tensor
    amax: tf.Tensor
    per_tensor_amax: tf.Tensor
    loss_finite: tf.Tensor
    scale: tf.Tensor

    @classmethod
    def from_per_tensor_amax(
        cls, per_tensor_amax: Any, loss_finite: Any = True, scale: Any = 1.0
    ) -> GradientStats:
        """Stats from a float32 vector that holds each gradient's largest magnitude."""
        per_tensor_amax = tf.convert_to_tensor(per_tensor_amax, tf.float32)
        amax = largest(per_tensor_amax)
        return cls(
            finite=tf.math.is_finite(amax),
            has_nan=tf.math.is_nan(amax),
            amax=amax,
            per_tensor_amax=per_tensor_amax,
            loss_finite=tf.convert_to_tensor(loss_finite, tf.bool),
            scale=tf.convert_to_tensor(scale, tf.float32),
        )

    @classmethod
    def from_amax(cls, amax: Any, loss_finite: Any = True) -> GradientStats:
        """Stats from one number, to drive a rule by hand. Pass inf or NaN for an overflow."""
        amax = tf.convert_to_tensor(amax, dtype_hint=tf.float64)
        if amax.shape.num_elements() not in (1, None):
            raise ValueError(f"amax must be one number, but has shape {amax.shape}.")
        wide = tf.abs(tf.reshape(tf.cast(amax, tf.float64), [1]))
        wide = tf.where(tf.math.is_finite(wide), tf.minimum(wide, float(tf.float32.max)), wide)
        return cls.from_per_tensor_amax(tf.cast(wide, tf.float32), loss_finite)

    @classmethod
    def combine(cls, *stats: GradientStats) -> GradientStats:
        """Several backward passes, given in the order computed, as one step.

        The first pass with a bad gradient gives the cause, since it may have spoilt the later
        losses. `per_tensor_amax` is concatenated, and `scale` is the smallest.
        """
        if not stats or not all(isinstance(one, GradientStats) for one in stats):
            given = ", ".join(type(one).__name__ for one in stats) or "nothing"
            raise TypeError(f"combine takes one or more GradientStats, but got {given}.")
        if len(stats) == 1:
            return stats[0]
        loss_finite = tf.reduce_all(tf.stack([one.loss_finite for one in stats]))
        for one in reversed(stats):
            loss_finite = tf.where(one.finite, loss_finite, one.loss_finite)
        return cls.from_per_tensor_amax(
            tf.concat([one.per_tensor_amax for one in stats], axis=0),
            loss_finite,
            tf.reduce_min(tf.stack([one.scale for one in stats])),
        )
