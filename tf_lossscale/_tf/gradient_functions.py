"""The registry of Python functions that differentiate ops."""

from __future__ import annotations

import tensorflow as tf
from tensorflow.python.framework import ops


def gradient_function_name(op: tf.Operation) -> str | None:
    """The name that a stack shows for the function that differentiates `op`, if there is one."""
    try:
        function = ops.get_gradient_function(op)
    except LookupError:
        return None
    return getattr(getattr(function, "__code__", None), "co_name", None)
