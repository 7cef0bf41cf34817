"""Which variables an op writes."""

from __future__ import annotations

import tensorflow as tf
from tensorflow.python.framework import auto_control_deps_utils

from tf_lossscale._tf.handles import is_ref

_HANDING_ON = ("Identity", "Switch", "Enter")
_VARIABLES = ("VarHandleOp", "VariableV2", "Variable", "Placeholder")


def variable_behind(handle: tf.Tensor) -> tf.Tensor:
    """The tensor by which a variable first appears in the graph of this handle."""
    while handle.op.inputs and (is_ref(handle.dtype) or handle.op.type.endswith(_HANDING_ON)):
        handle = handle.op.inputs[0]
    return handle


def written_by(op: tf.Operation) -> list[tf.Tensor]:
    """The handles, in the op's own graph, of the resource and ref variables that it may write."""
    if op.type.endswith((*_HANDING_ON, "Initialized", "InitializedOp")):
        return []
    refs = [
        tensor for tensor, dtype in zip(op.inputs, op._input_types, strict=True) if is_ref(dtype)
    ]
    _, resources = auto_control_deps_utils.get_read_write_resource_inputs(op)
    origins = map(variable_behind, [*refs, *resources])
    return [handle for handle in origins if handle.op.type in _VARIABLES]
