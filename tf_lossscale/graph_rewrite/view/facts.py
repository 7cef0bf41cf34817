"""Small facts about single ops and tensors."""

from __future__ import annotations

import tensorflow as tf

from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.graph import Node, Value
from tf_lossscale.graph_rewrite.view.op_table import groups_of
from tf_lossscale.precision.dtypes import HALVES

#: The name scope in which a rewritten graph searches forward values for NaN.
PROBE_SCOPE = "tfls_probes"
# Zeros are made close to where they are used. Missing some costs only precision.
_ZERO_SEARCH_DEPTH = 8


def makes_zeros(node: Node) -> bool:
    """Whether an op's outputs are zero, whatever scale its inputs have."""
    if node.type == "Cast" and not node.inputs[0].carrier:
        node = node.inputs[0].node
    if node.type == "Const":
        numeric = node.outputs[0].carrier or node.outputs[0].dtype.is_integer
        known = numeric and node.outputs[0].dtype != tf.variant
        return known and not tf.make_ndarray(node.op.get_attr("value")).any()
    return node.type in op_kinds.ZEROS


def is_zero(value: Value, depth: int = _ZERO_SEARCH_DEPTH) -> bool:
    """Whether a tensor is known to be zero, and so is right at any scale."""
    node = value.node
    return makes_zeros(node) or (
        depth > 0
        and any(
            all(is_zero(node.inputs[slot], depth - 1) for slot in group)
            for group in groups_of(node)
        )
    )


def ignores_scale(node: Node) -> bool:
    """Whether an op gives the same for a scaled input: its shape, or whether it is zero or NaN."""
    tests_for_zero = node.type == "Cast" and node.backward and node.outputs[0].dtype == tf.bool
    return tests_for_zero or node.type in op_kinds.SHAPE_ONLY or PROBE_SCOPE in node.name


def widens(node: Node) -> bool:
    """Whether an op casts out of half precision. Unscaling before it would underflow."""
    return (
        node.type == "Cast"
        and node.inputs[0].dtype in HALVES
        and node.outputs[0].dtype in (tf.float32, tf.float64)
    )


def sums_over_replicas(node: Node) -> bool:
    """Whether an op is a collective, or adds up what several devices have computed."""
    if node.type == "AddN" and not node.backward:
        return len({value.tensor.device for value in node.inputs}) > 1
    return op_kinds.is_collective(node.type)


def writes(node: Node, slot: int) -> bool:
    """Whether an op that is no call may change the variable in this input. Unknown ops may."""
    kind = node.type
    if kind in op_kinds.READS or kind in op_kinds.ALIASES or kind in op_kinds.SHAPE_ONLY:
        return False
    if node.inputs[slot].dtype == tf.resource:
        # A collective's token only puts it in order, and holds nothing.
        return not op_kinds.STRATEGY_COLLECTIVES.match(kind)
    declared = node.op.op_def.input_arg if node.inputs[slot].handle else ()
    return slot < len(declared) and bool(declared[slot].is_ref)
