"""Keeps the fused ops out of every `GraphDef`, so that what is exported loads anywhere.

A Session's graph and a concrete function are exported as they are, with no new trace. So the swap
is made in the serialized copy, and the graph that runs stays as it is.
"""

import functools
import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.definitions import define
from tf_lossscale._tf.graphs import edit_when_serialized
from tf_lossscale.gradients import stock

FUSED_OPS = ("TflsMeasure", "TflsUnscale")


def watch(graph: tf.Graph) -> None:
    """Has the outermost graph around `graph` serialized with stock ops from now on."""
    while graph.building_function:
        graph = graph.outer_graph
    edit_when_serialized(graph, _use_twins)


def on_stock_ops(op: str, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The outputs of the fused op of this type, computed by its twin."""
    if op == "TflsMeasure":
        return [stock.measure(inputs)]
    return tf.nest.flatten(stock.unscale(inputs[:-1], inputs[-1]))


@functools.cache
def _twin(op: str, types: tuple[int, ...]) -> Any:
    """The `FunctionDef` that does this op's work on gradients of any shape."""
    specs = [tf.TensorSpec(None, dtype) for dtype in types]
    specs += [tf.TensorSpec([], tf.float32)] * (op == "TflsUnscale")
    digest = hashlib.blake2b(repr((op, types)).encode(), digest_size=8).hexdigest()
    return define(f"tfls_twin_{digest}", functools.partial(on_stock_ops, op), specs)


def _call_twins(nodes: Iterable[Any], twins: dict[str, Any]) -> dict[str, int]:
    """Turns fused nodes into calls. Gives each one's name, and the position of its `amax`."""
    amax_at = {}
    for node in (node for node in nodes if node.op in FUSED_OPS):
        twin = _twin(node.op, tuple(node.attr["T"].list.type))
        signature = twin.signature
        twins[signature.name] = twin
        for name in [name for name in node.attr if not name.startswith("_")]:
            del node.attr[name]
        node.op = "PartitionedCall"
        node.attr["f"].func.name = signature.name
        node.attr["Tin"].list.type.extend(arg.type for arg in signature.input_arg)
        node.attr["Tout"].list.type.extend(arg.type for arg in signature.output_arg)
        amax_at[node.name] = len(signature.output_arg) - 1
    return amax_at


def _renamed(tensor: str, amax_at: dict[str, int]) -> str:
    """In a function, a tensor goes by its op's name for that output."""
    match = re.fullmatch(r"(.+):(unscaled|amax):(\d+)", tensor)
    if match is None or match[1] not in amax_at:
        return tensor
    return f"{match[1]}:output:{amax_at[match[1]] if match[2] == 'amax' else match[3]}"


def _use_twins(graph_def: Any) -> None:
    twins: dict[str, Any] = {}
    _call_twins(graph_def.node, twins)
    for function in graph_def.library.function:
        if amax_at := _call_twins(function.node_def, twins):
            for node in function.node_def:
                node.input[:] = [_renamed(tensor, amax_at) for tensor in node.input]
            for name, tensor in list(function.ret.items()):
                function.ret[name] = _renamed(tensor, amax_at)
    graph_def.library.function.extend(twins.values())
