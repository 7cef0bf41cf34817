"""Points a call, a branch or a loop at edited copies of its functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.calls import call_attributes, disarm
from tf_lossscale._tf.contexts import adding_ops
from tf_lossscale._tf.functions import add_empty_function, add_function, copy_function_graph
from tf_lossscale._tf.ops import (
    copy_op,
    extend_loop,
    replace_control,
    replace_tensor,
    set_attributes,
)
from tf_lossscale.graph_rewrite.edit.verdicts import Measured
from tf_lossscale.graph_rewrite.find.regions import Region
from tf_lossscale.graph_rewrite.view.graph import Node

Exports = Mapping[Region, Measured]


class Redirection:
    """Edited copies of a call's functions, which take what they captured and return their findings.

    Args:
        nodes: The ops that are to call them.
        edited: For each of its functions, the graph and its findings; `None` if it has no edit.
        xla: Whether the caller is compiled.
    """

    def __init__(
        self, nodes: Sequence[Node], edited: Sequence[tuple[Any, Exports] | None], xla: bool
    ) -> None:
        node = nodes[0]
        assert node.call is not None
        caller, call = node.op.graph, node.call
        graphs, exports = zip(
            *(
                entry or (copy_function_graph(caller, name), {})
                for entry, name in zip(edited, call.functions, strict=True)
            ),
            strict=True,
        )
        self._passes = [region for exported in exports for region in exported]
        captured = list({id(t): t for graph in graphs for t in graph.external_captures}.values())
        for position, (graph, exported) in enumerate(zip(graphs, exports, strict=True)):
            with adding_ops(graph, xla=xla):
                added = [graph.capture(tensor) for tensor in captured]
                results = [exported.get(one) or Measured.nothing(one) for one in self._passes]
                passed_on = []
                if call.kind == "loop":
                    so_far = [[*map(_placeholder_like, one.tensors())] for one in results]
                    results = list(map(Measured.then, map(Measured.from_tensors, so_far), results))
                    passed_on, added = added, [*added, *tf.nest.flatten(so_far)]
                graph.inputs = graph.inputs[: len(node.arguments)] + added
                if position < len(call.bodies):
                    self._findings = [tf.identity(t) for one in results for t in one.tensors()]
                    graph.outputs = [*graph.outputs, *map(tf.identity, passed_on), *self._findings]
        self._captured = [caller.capture(t) if caller.building_function else t for t in captured]
        # Inlined, each call would be optimised anew before the first run, at a rising cost.
        inline = len(nodes) == 1
        self._names = [
            add_function(caller, graph, name, inline=inline)
            for graph, name in zip(graphs, call.functions, strict=True)
        ]
        dtypes = [value.dtype for value in node.arguments]
        self._nothing = "" if call.kind == "loop" else add_empty_function(caller, dtypes)

    def apply(self, node: Node) -> Exports:
        """Points one op at the copies, and gives what they measure there."""
        assert node.call is not None
        if node.call.kind == "loop":
            start = [t for region in self._passes for t in Measured.nothing(region).tensors()]
            outputs = _extend_loop(node, self._names, [*self._captured, *start])
            outputs = outputs[len(self._captured) :]
        else:
            outputs = _replace(node, self._names, self._captured, self._findings, self._nothing)
        each = len(outputs) // max(len(self._passes), 1)
        return {
            region: Measured.from_tensors(outputs[at * each : (at + 1) * each])
            for at, region in enumerate(self._passes)
        }


def _placeholder_like(tensor: tf.Tensor) -> tf.Tensor:
    return tf.compat.v1.placeholder(tensor.dtype, tensor.shape)


def _extend_loop(node: Node, names: Sequence[str], inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    assert node.call is not None
    op = node.op
    attributes = call_attributes(node.call, names, [*op.inputs, *inputs], [*op.outputs, *inputs])
    set_attributes(op, attributes)
    return extend_loop(op, inputs)


def _replace(
    node: Node, names: Sequence[str], inputs: list[tf.Tensor], like: list[tf.Tensor], nothing: str
) -> list[tf.Tensor]:
    """Only a loop can gain inputs, so a new op takes this one's place. Gives its added outputs."""
    assert node.call is not None
    old, first = node.op, node.call.first_argument
    inputs, like = [*old.inputs, *inputs], [*old.outputs, *like]
    attributes = {**old.node_def.attr, **call_attributes(node.call, names, inputs[first:], like)}
    attributes.pop("_output_shapes", None)
    # The new functions may update the scale.
    is_call = node.call.kind == "call"
    kind = "StatefulPartitionedCall" if is_call else old.type.removeprefix("Stateless")
    new = copy_op(old, kind, inputs, attributes, like)
    for value, tensor in zip(node.outputs, new.outputs, strict=False):
        replace_tensor(value.tensor, tensor)
        value.tensor = tensor
    replace_control(old, new)
    node.op = new
    disarm(old, node.call, nothing)
    return list(new.outputs[len(node.outputs) :])
