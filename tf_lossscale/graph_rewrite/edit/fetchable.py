"""Keeps a Session graph's gradient tensors true-size, as users hold them and may fetch them."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import tensorflow as tf

from tf_lossscale._tf.ops import copy_op, is_stateful, replace_control, set_attributes, set_input
from tf_lossscale.graph_rewrite.find.regions import Region
from tf_lossscale.graph_rewrite.view.facts import ignores_scale, widens
from tf_lossscale.graph_rewrite.view.graph import Edge, Node, Value
from tf_lossscale.precision.dtypes import HALVES


def keep_true_size(
    region: Region, entering: Mapping[Edge, tf.Tensor], scale: tf.Tensor
) -> dict[Value, tf.Tensor]:
    """Hands each op at the rim of a pass over to a scaled twin, and feeds it unscaled inputs.

    The original then runs only when it is fetched, or for a summary. Any other scaled tensor
    refuses to be fetched. `entering` has what the entries read before they were scaled. The
    result has the twins' outputs.
    """
    twins: dict[Value, tf.Tensor] = {}
    leaving = {edge for exit_ in region.exits.values() for edge in exit_.readers}

    def stays(edge: Edge) -> bool:
        return (edge[0] in region.scaled_nodes and edge not in leaving) or ignores_scale(edge[0])

    for node in (node for node in region.nodes if node in region.scaled_nodes):
        rim = [
            value
            for value in node.outputs
            if value in region.scaled
            and value.can_be_cut
            and (
                all(ignores_scale(n) for n, _ in value.consumers)
                or not all(map(stays, value.consumers))
            )
        ]
        if rim and _can_have_twin(node):
            twins.update(zip(node.outputs, _twin(node, stays).outputs, strict=True))
            for slot, value in enumerate(node.inputs):
                if (node, slot) in entering:
                    set_input(node.op, slot, entering[node, slot])
                elif value in region.scaled and (node, slot) not in leaving:
                    _feed_unscaled(node, slot, scale)
            continue
        node.op.graph.prevent_fetching(node.op)
        for value in rim:
            for reader, slot in (edge for edge in value.consumers if not stays(edge)):
                set_input(reader.op, slot, _divide(value.tensor, scale, value.dtype))
    return twins


def _can_have_twin(node: Node) -> bool:
    structural = node.type in ("Exit", "Merge") or node.call is not None or is_stateful(node.op)
    return not structural and all(v.can_be_cut or not (v.carrier or v.handle) for v in node.inputs)


def _twin(node: Node, stays: Callable[[Edge], bool]) -> tf.Operation:
    op = node.op
    twin = copy_op(op, op.type, op.inputs, dict(op.node_def.attr), op.outputs)
    for value, tensor in zip(node.outputs, twin.outputs, strict=True):
        for reader, slot in value.consumers:
            if stays((reader, slot)) or not value.carrier:
                set_input(reader.op, slot, tensor)
    replace_control(op, twin)
    return twin


def _feed_unscaled(node: Node, slot: int, scale: tf.Tensor) -> None:
    # A cast is given its own output type: the true-size value may underflow in half.
    dtype = node.outputs[0].dtype if widens(node) else node.inputs[slot].dtype
    unscaled = _divide(node.op.inputs[slot], scale, dtype)
    if widens(node):
        set_attributes(node.op, {"SrcT": tf.compat.v1.AttrValue(type=dtype.as_datatype_enum)})
    set_input(node.op, slot, unscaled)


def _divide(tensor: tf.Tensor, scale: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    wide = tf.cast(tensor, tf.float32) if tensor.dtype in HALVES else tensor
    return tf.cast(wide / tf.cast(scale, wide.dtype), dtype)
