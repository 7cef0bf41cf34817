"""Variables that no strategy mirrors, and no Keras model hears of."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.ops import resource_variable_ops


def plain_variable(value: tf.Tensor, **options: Any) -> tf.Variable:
    """`tf.Variable(value, **options)`, whatever scopes are open."""
    return resource_variable_ops.ResourceVariable(value, trainable=False, **options)
