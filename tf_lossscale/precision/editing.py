"""The editor of types: makes an op's twin in another type, and puts a tensor in another's place.

Autocast and widening edit graphs with it. The diagnosis runs its twins at once, and so takes only
their types from here.

No op can be taken out of a graph. An op that was replaced stays, unused, and is pruned.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

from tf_lossscale._tf.ops import copy_op, in_control_flow_of, is_stateful, replace_tensor
from tf_lossscale.step.graphs import ancestors

AttrValue: TypeAlias = tf.compat.v1.AttrValue


def live_ops(graph: tf.Graph, targets: Iterable[tf.Operation] = ()) -> list[tf.Operation]:
    """The ops that run, in the order that they were made. A Session runs what `targets` need."""
    ops = graph.get_operations()
    pending = list(targets)
    if graph.building_function:
        pending += [tensor.op for tensor in graph.outputs]
        pending += [*graph.control_outputs, *filter(is_stateful, ops)]
    live = ancestors(pending)
    return [op for op in ops if op in live]


def changed_types(
    op: tf.Operation, old: Collection[tf.DType], new: tf.DType
) -> dict[str, int | list[int]]:
    """The attributes of an op that name an `old` type, with `new` in its place, as enums."""
    swaps = {dtype.as_datatype_enum: new.as_datatype_enum for dtype in old}
    changed: dict[str, int | list[int]] = {}
    for name, value in op.node_def.attr.items():
        if value.type in swaps:
            changed[name] = swaps[value.type]
        elif any(number in swaps for number in value.list.type):
            changed[name] = [swaps.get(number, number) for number in value.list.type]
    return changed


def retyped(
    op: tf.Operation,
    inputs: Sequence[tf.Tensor],
    old: tf.DType,
    new: tf.DType,
    changes: Mapping[str, AttrValue] | None = None,
) -> tf.Operation:
    """An op like this one, on other inputs, that has the type `new` where this one has `old`."""
    attributes = dict(op.node_def.attr)
    attributes.pop("_output_shapes", None)
    for name, types in changed_types(op, [old], new).items():
        is_list = isinstance(types, list)
        attributes[name] = AttrValue(list={"type": types}) if is_list else AttrValue(type=types)
    attributes.update(changes or {})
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
