"""Changing ops that are already in a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops import control_flow_ops, handle_data_util

_V1_CONTEXTS = (control_flow_ops.CondContext, control_flow_ops.WhileContext)


def is_stateful(op: tf.Operation) -> bool:
    """Whether an op may have an effect besides its outputs."""
    return bool(op._is_stateful)


def set_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    """Feeds an op from another tensor."""
    op._update_input(index, tensor)


def add_control_inputs(op: tf.Operation, inputs: Iterable[tf.Operation]) -> None:
    """Makes an op wait for others."""
    op._add_control_inputs(list(inputs))


def set_control_inputs(op: tf.Operation, inputs: Iterable[tf.Operation]) -> None:
    """Makes an op wait for exactly these."""
    inputs = list(inputs)
    op._remove_all_control_inputs()
    op._add_control_inputs(inputs)


def set_attributes(op: tf.Operation, attributes: dict[str, tf.compat.v1.AttrValue]) -> None:
    """Sets attributes to `AttrValue`s."""
    for name, value in attributes.items():
        op._set_attr(name, value)


def extend_loop(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Appends variables to a loop whose attributes already list them. Gives their outputs."""
    count = len(op.outputs)
    op._add_while_inputs(list(inputs))
    op._add_outputs([like.dtype for like in inputs], [like.shape for like in inputs])
    return list(op.outputs[count:])


def make_op(kind: str, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    """An op whose only argument is this list, without the slow checks of `tf.raw_ops`."""
    attributes = {
        "N": tf.compat.v1.AttrValue(i=len(inputs)),
        "T": tf.compat.v1.AttrValue(type=inputs[0].dtype.as_datatype_enum),
    }
    return inputs[0].graph._create_op_internal(kind, list(inputs), attrs=attributes)


def copy_op(
    op: tf.Operation,
    kind: str,
    inputs: Sequence[tf.Tensor],
    attributes: dict[str, tf.compat.v1.AttrValue],
    like: Sequence[tf.Tensor | tf.TensorSpec],
    name: str = "scaled",
) -> tf.Operation:
    """A new op on `op`'s device that waits for what `op` does, with outputs shaped as `like`."""
    with tf.device(op.device):
        copy = op.graph._create_op_internal(kind, list(inputs), attrs=attributes, name=name)
    # `tf.control_dependencies` drops an op that is also read, but a call's output may be ready
    # before its writes are.
    add_control_inputs(copy, op.control_inputs)
    for tensor, model in zip(copy.outputs, like, strict=True):
        tensor.set_shape(model.shape)
        if isinstance(model, tf.Tensor):
            handle_data_util.copy_handle_data(model, tensor)
    return copy


def replace_tensor(old: tf.Tensor, new: tf.Tensor) -> None:
    """Makes all that read or return `old` take `new`."""
    for reader in old.consumers():
        for slot, tensor in enumerate(list(reader.inputs)):
            if tensor is old:
                set_input(reader, slot, new)
    if old.graph.building_function:
        old.graph.outputs[:] = [new if tensor is old else tensor for tensor in old.graph.outputs]


def waiters(op: tf.Operation) -> list[tf.Operation]:
    """The ops that have this one as a control input."""
    return list(op._control_outputs)


def replace_control(old: tf.Operation, new: tf.Operation) -> None:
    """Makes all that wait for `old` wait for `new`."""
    for waiter in waiters(old):
        set_control_inputs(waiter, [new if op is old else op for op in waiter.control_inputs])
    if old.graph.building_function:
        old.graph.control_outputs = [new if op is old else op for op in old.graph.control_outputs]


def control_flow_context(op: tf.Operation) -> object:
    """Stands for the TensorFlow 1 branch or loop that an op is in, if any."""
    context = op._control_flow_context
    return context if isinstance(context, _V1_CONTEXTS) else None


@contextlib.contextmanager
def in_control_flow_of(op: tf.Operation) -> Iterator[None]:
    """Makes new ops in the TensorFlow 1 branch or loop that an op is in."""
    before = op.graph._get_control_flow_context()
    op.graph._set_control_flow_context(control_flow_context(op) or before)
    try:
        yield
    finally:
        op.graph._set_control_flow_context(before)


def may_be_recorded() -> bool:
    """Whether a tape, or a forward accumulator, is recording the ops that are made now."""
    return bool(record.could_possibly_record())
