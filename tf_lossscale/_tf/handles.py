"""The tensors that stand for variables."""

from __future__ import annotations

import tensorflow as tf
from tensorflow.python.ops import handle_data_util


def is_ref(dtype: tf.DType | str) -> bool:
    """Whether this is the type of a TensorFlow 1 reference variable."""
    return bool(tf.as_dtype(dtype)._is_ref_dtype)


def handle_contents(handle: tf.Tensor) -> tf.TensorSpec | None:
    """The shape and type of the variable behind a resource handle, if it is one."""
    data = handle_data_util.get_resource_handle_data(handle)
    if data is None or not data.is_set or len(data.shape_and_type) != 1:
        return None
    return tf.TensorSpec(tf.TensorShape(data.shape_and_type[0].shape), data.shape_and_type[0].dtype)


def handle_of(variable: tf.Variable) -> tf.Tensor:
    """The tensor through which ops reach a plain resource or ref variable."""
    return variable.op.outputs[0] if is_ref(variable.dtype) else variable.handle


def stored_dtype(variable: tf.Variable) -> tf.DType:
    """A plain variable's own type. Keras 2's autocast variables report the one they are read in."""
    return (variable._variable if hasattr(variable, "_cast_dtype") else variable).dtype.base_dtype
