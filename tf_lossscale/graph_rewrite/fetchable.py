"""Keeps a Session graph's gradient tensors true-size, as users hold them and may fetch them."""

from __future__ import annotations

import tensorflow as tf

from tf_lossscale._tf.control_flow import in_v1_control_flow
from tf_lossscale._tf.ops import copy_op, replace_control, set_attributes, set_input
from tf_lossscale.graph_rewrite.backward import BackwardPass
from tf_lossscale.graph_rewrite.view.graph import Node, Value


def keep_true_size(
    found: BackwardPass, scaled: dict[Value, tf.Tensor], scale: tf.Tensor
) -> dict[Value, tf.Tensor]:
    """Hands each op at the rim of a pass over to a scaled twin, and feeds it unscaled inputs.

    The original then runs only when it is fetched, or for a summary. `scaled` has the scaled
    seeds; the result also has the twins' outputs. Any other scaled tensor refuses to be fetched.
    """
    scaled = dict(scaled)
    for node in sorted(found.nodes, key=lambda node: node.position):
        if any(value in scaled for value in node.outputs):
            continue
        rim = [value for value in node.outputs if _is_at_rim(value, found)]
        if rim and _can_have_twin(node):
            scaled.update(zip(node.outputs, _twin(node, found).outputs, strict=True))
            _feed_unscaled(node, found, scale)
            continue
        node.op.graph.prevent_fetching(node.op)
        for value in rim if node.type == "Exit" or not in_v1_control_flow(node.op) else ():
            for reader, slot in value.consumers:
                if reader not in found.nodes:
                    set_input(reader.op, slot, _divide(value.tensor, scale, value.dtype))
    return scaled


def _is_at_rim(value: Value, found: BackwardPass) -> bool:
    inside = [reader in found.nodes for reader, _ in value.consumers if reader.type != "Shape"]
    return value in found.scaled and value.dtype.is_floating and not (inside and all(inside))


def _can_have_twin(node: Node) -> bool:
    structural = node.type in ("Exit", "Merge", "Switch", "Enter") or node.call is not None
    takes_lists = any(value.dtype in (tf.variant, tf.resource) for value in node.inputs)
    return not (structural or takes_lists or in_v1_control_flow(node.op))


def _twin(node: Node, found: BackwardPass) -> tf.Operation:
    op = node.op
    twin = copy_op(op, op.type, op.inputs, dict(op.node_def.attr), op.outputs)
    for value, tensor in zip(node.outputs, twin.outputs, strict=True):
        for reader, slot in value.consumers:
            if reader in found.nodes or reader.type == "Shape":
                set_input(reader.op, slot, tensor)
    replace_control(op, twin)
    return twin


def _feed_unscaled(node: Node, found: BackwardPass, scale: tf.Tensor) -> None:
    seeds = {seed.value for seed in found.seeds}
    for slot, value in enumerate(node.inputs):
        if value in found.scaled or value in seeds:
            # A cast is given its own output type: the true-size value may underflow in half.
            dtype = node.outputs[0].dtype if node.type == "Cast" else value.dtype
            unscaled = _divide(node.op.inputs[slot], scale, dtype)
            if node.type == "Cast":
                source = tf.compat.v1.AttrValue(type=dtype.as_datatype_enum)
                set_attributes(node.op, {"SrcT": source})
            set_input(node.op, slot, unscaled)


def _divide(tensor: tf.Tensor, scale: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    wide = tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)
    return tf.cast(wide / tf.cast(scale, wide.dtype), dtype)
