"""The editor of types: makes an op's twin in another type, and puts a tensor in another's place.

No op can be taken out of a graph. An op that was replaced stays, unused, and is pruned.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.ops import copy_op, in_control_flow_of, is_stateful, replace_tensor
from tf_lossscale.step.graphs import ancestors

AttrValue = tf.compat.v1.AttrValue


def live_ops(graph: tf.Graph, targets: Iterable[tf.Operation] = ()) -> list[tf.Operation]:
    """The ops that run, in the order that they were made. A Session runs what `targets` need."""
    ops = graph.get_operations()
    pending = list(targets)
    if graph.building_function:
        pending += [tensor.op for tensor in graph.outputs]
        pending += [*graph.control_outputs, *filter(is_stateful, ops)]
    live = ancestors(pending)
    return [op for op in ops if op in live]


def retyped_attributes(op: tf.Operation, old: tf.DType, new: tf.DType) -> dict[str, Any]:
    """An op's attributes, with one type in place of another."""

    def swap(number: int) -> int:
        return new.as_datatype_enum if number == old.as_datatype_enum else number

    attributes = dict(op.node_def.attr)
    attributes.pop("_output_shapes", None)
    for name, value in attributes.items():
        if value.type:
            attributes[name] = AttrValue(type=swap(value.type))
        elif value.list.type:
            attributes[name] = AttrValue(list=AttrValue.ListValue(type=map(swap, value.list.type)))
    return attributes


def retyped(
    op: tf.Operation,
    inputs: Sequence[tf.Tensor],
    old: tf.DType,
    new: tf.DType,
    changes: Mapping[str, Any] | None = None,
) -> tf.Operation:
    """An op like this one, on other inputs, that has the type `new` where this one has `old`."""
    attributes = {**retyped_attributes(op, old, new), **(changes or {})}
    # A list's tensor also tells its elements' type, which may no longer be true.
    like = [tf.TensorSpec(t.shape, t.dtype) if t.dtype == tf.variant else t for t in op.outputs]
    return copy_op(op, op.type, inputs, attributes, like, name=op.type)


@contextlib.contextmanager
def beside(op: tf.Operation, scope: str) -> Iterator[None]:
    """Makes new ops where an op is: on its device, in its branch or loop, and under its name."""
    with op.graph.name_scope(f"{op.name}/{scope}/"), tf.device(op.device), in_control_flow_of(op):
        yield


def substitute(old: tf.Tensor, new: tf.Tensor) -> None:
    """Gives all that read `old` the tensor `new`."""
    replace_tensor(old, new)
    # A value fed for it in a Session would be ignored. This makes it an error.
    old.graph.prevent_feeding(old)
