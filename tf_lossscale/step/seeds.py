"""The scale as a backward pass can carry it, and what that pass may blame on the loss."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import tensorflow as tf

#: The name scope of scaling and unscaling, by which a scaled graph is known.
SCALING_SCOPE = "tfls_scaling"
#: Within it, those of the check of a loss, of its product with the scale, and of unscaling.
LOSS_SCOPE, SCALED_SCOPE, UNSCALED_SCOPE = "tfls_loss", "tfls_scaled", "tfls_unscaled"

SMALLEST_FLOAT16_SCALE = 2.0**-14
LARGEST_FLOAT16_SCALE = 2.0**15
_LARGEST_BFLOAT16_SCALE = 2.0**127
_READ = "_tfls_read_from_scaler"


def mark_read(scale: tf.Tensor) -> tf.Tensor:
    """Notes that this very tensor is a scale that a scaler had in force."""
    setattr(scale, _READ, True)
    return scale


def was_read(scale: tf.Tensor) -> bool:
    """Whether a scale is known to be a scaler's, and so neither a default nor a user's own."""
    return hasattr(scale, _READ)


def _limits(dtypes: Collection[tf.DType]) -> tuple[float, float, int]:
    """The range of scales that seeds of these types hold, and the bits of float32 they lack."""
    low, high, dropped_bits = 0.0, _LARGEST_BFLOAT16_SCALE, 0
    if tf.float16 in dtypes:
        low, high, dropped_bits = SMALLEST_FLOAT16_SCALE, LARGEST_FLOAT16_SCALE, 13
    return low, high, 16 if tf.bfloat16 in dtypes else dropped_bits


def representable(scale: tf.Tensor, dtypes: Collection[tf.DType]) -> tf.Tensor:
    """The float32 nearest to `scale` that seeds of all these types hold exactly."""
    low, high, dropped_bits = _limits(dtypes)
    return _rounded(tf.clip_by_value(scale, low, high), dropped_bits) if dropped_bits else scale


def nearest_representable(scale: float, dtypes: Collection[tf.DType]) -> float:
    """`representable`, for a plain number."""
    low, high, dropped_bits = _limits(dtypes)
    bits = np.float32(min(max(scale, low), high)).view(np.int32) + (1 << dropped_bits >> 1)
    return float(np.int32(bits & -(1 << dropped_bits)).view(np.float32)) if dropped_bits else scale


def _rounded(scale: tf.Tensor, dropped_bits: int) -> tf.Tensor:
    # Not a cast there and back, which XLA is free to leave out.
    bits = tf.bitcast(scale, tf.int32) + (1 << (dropped_bits - 1))
    return tf.bitcast(tf.bitwise.bitwise_and(bits, -(1 << dropped_bits)), tf.float32)


def is_finite(loss: Any) -> tf.Tensor:
    """Whether every value in a nest of losses is finite."""
    with tf.name_scope(LOSS_SCOPE):
        parts = [tf.reduce_all(tf.math.is_finite(part)) for part in tf.nest.flatten(loss)]
        return parts[0] if len(parts) == 1 else tf.reduce_all(parts)
