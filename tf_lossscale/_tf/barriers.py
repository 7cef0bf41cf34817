"""Keeping XLA from seeing through a tensor."""

from __future__ import annotations

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops


def opaque(tensor: tf.Tensor, mark: int) -> tf.Tensor:
    """The same tensor, but XLA shares no work between those with different marks. Only for XLA."""
    # TensorFlow fails to fold a barrier on constants, and then folds nothing in the whole graph,
    # which changes what constant seeds draw. It never tries to fold `Empty`.
    unfoldable = tf.raw_ops.Empty(shape=[], dtype=tf.int32, init=True)
    return gen_xla_ops.xla_optimization_barrier([tensor, tf.constant(mark), unfoldable])[0]
