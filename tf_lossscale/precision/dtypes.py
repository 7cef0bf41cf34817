"""The kinds of type that autocast, the rewrite and the diagnosis tell apart."""

import tensorflow as tf

HALVES = (tf.float16, tf.bfloat16)


def is_numeric(dtype: tf.DType) -> bool:
    """Whether a type holds real or complex numbers."""
    return bool(dtype.is_floating or dtype.is_complex)


def carries_numbers(dtype: tf.DType) -> bool:
    """Whether a type holds such numbers, or may be a list of tensors that do."""
    return is_numeric(dtype) or dtype == tf.variant
