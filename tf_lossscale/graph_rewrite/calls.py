"""Points a call, a branch or a loop at edited copies of its functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.contexts import adding_ops
from tf_lossscale._tf.functions import add_empty_function, add_function, copy_function_graph
from tf_lossscale._tf.ops import (
    copy_op,
    extend_loop,
    replace_control,
    replace_tensor,
    set_attributes,
)
from tf_lossscale.graph_rewrite.backward import BackwardPass
from tf_lossscale.graph_rewrite.verdicts import Measured
from tf_lossscale.graph_rewrite.view.graph import Call, Node

AttrValue = tf.compat.v1.AttrValue
Exports = Mapping[BackwardPass, Measured]


def redirect(node: Node, edited: Sequence[tuple[Any, Exports] | None], xla: bool) -> Exports:
    """Makes `node` call these graphs, pass what they captured, and return what they measured.

    `edited` has an entry for each of the node's functions, `None` for one that has no edit.
    """
    assert node.call is not None
    op, call = node.op, node.call
    graphs, exports = zip(
        *(
            entry or (copy_function_graph(op.graph, name), {})
            for entry, name in zip(edited, call.functions, strict=True)
        ),
        strict=True,
    )
    passes = [found for exported in exports for found in exported]
    is_loop = call.kind == "loop"
    captured = list({id(t): t for graph in graphs for t in graph.external_captures}.values())
    for position, (graph, exported) in enumerate(zip(graphs, exports, strict=True)):
        with adding_ops(graph, xla=xla):
            added = [graph.capture(tensor) for tensor in captured]
            results = [exported.get(found) or Measured.nothing(found) for found in passes]
            if is_loop:
                so_far = tf.nest.map_structure(_placeholder_like, results)
                results = [added, list(map(Measured.then, so_far, results))]
                added = [*added, *tf.nest.flatten(so_far)]
            graph.inputs = graph.inputs[: len(node.arguments)] + added
            if position < len(call.bodies):
                new_outputs = [tf.identity(tensor) for tensor in tf.nest.flatten(results)]
                graph.outputs = [*graph.outputs, *new_outputs]
    inputs = [op.graph.capture(t) if op.graph.building_function else t for t in captured]
    layout = [Measured(0, 0, 0, 0)] * len(passes)
    if is_loop:
        inputs += tf.nest.flatten([Measured.nothing(found) for found in passes])
    names = [
        add_function(op.graph, graph, name)
        for graph, name in zip(graphs, call.functions, strict=True)
    ]
    if is_loop:
        outputs = _extend_loop(node, names, inputs)[len(captured) :]
    else:
        outputs = _replace(node, names, inputs, new_outputs)
    return dict(zip(passes, tf.nest.pack_sequence_as(layout, outputs), strict=True))


def _placeholder_like(tensor: tf.Tensor) -> tf.Tensor:
    return tf.compat.v1.placeholder(tensor.dtype, tensor.shape)


def _types(tensors: Sequence[tf.Tensor]) -> Any:
    return AttrValue(list=AttrValue.ListValue(type=[t.dtype.as_datatype_enum for t in tensors]))


def _attributes(
    call: Call, names: Sequence[str], arguments: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]
) -> dict[str, Any]:
    """The attributes of a call to these functions, with inputs and outputs like these."""
    functions = [tf.compat.v1.NameAttrList(name=name) for name in names]
    if call.attributes == ("branches",):
        values = [AttrValue(list=AttrValue.ListValue(func=functions))]
    else:
        values = [AttrValue(func=function) for function in functions]
    attributes = dict(zip(call.attributes, values, strict=True))
    if call.kind == "loop":
        attributes["T"] = _types(arguments)
    else:
        attributes.update(Tin=_types(arguments), Tout=_types(outputs))
    if call.kind != "call":
        shapes = [tensor.shape.as_proto() for tensor in outputs]
        attributes["output_shapes"] = AttrValue(list=AttrValue.ListValue(shape=shapes))
    return attributes


def _extend_loop(node: Node, names: Sequence[str], inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    assert node.call is not None
    op = node.op
    attributes = _attributes(node.call, names, [*op.inputs, *inputs], [*op.outputs, *inputs])
    set_attributes(op, attributes)
    return extend_loop(op, inputs)


def _replace(
    node: Node, names: Sequence[str], inputs: list[tf.Tensor], like: list[tf.Tensor]
) -> list[tf.Tensor]:
    """Only a loop can gain inputs, so a new op takes this one's place. Gives its added outputs."""
    assert node.call is not None
    old, first = node.op, node.call.first_argument
    inputs, like = [*old.inputs, *inputs], [*old.outputs, *like]
    attributes = {**old.node_def.attr, **_attributes(node.call, names, inputs[first:], like)}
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
    _disarm(old, node.call)
    return list(new.outputs[len(node.outputs) :])


def _disarm(op: tf.Operation, call: Call) -> None:
    """Makes a replaced call do nothing, since it cannot be removed."""
    arguments = list(op.inputs)[call.first_argument :]
    nothing = add_empty_function(op.graph, [tensor.dtype for tensor in arguments])
    op.graph.prevent_fetching(op)
    set_attributes(op, _attributes(call, [nothing] * len(call.functions), arguments, []))
