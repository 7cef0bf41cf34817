"""Runs some of a graph's float16 ops in float32.

    before   float32 --> float16 --> clip --> x 2 --> float32

    after    float32 --------------> clip --> x 2 -------->

Between two widened ops a value stays float32. Any other reader gets it rounded, as before, but for
a cast back up, which gets it whole.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

import tensorflow as tf

from tf_lossscale._tf.calls import Call, call_of, disarm, function_attributes
from tf_lossscale._tf.contexts import adding_ops
from tf_lossscale._tf.functions import (
    add_empty_function,
    add_function,
    copy_function_graph,
    leave_out,
    traced_function_graph,
)
from tf_lossscale._tf.ops import is_stateful, replace_control, set_input
from tf_lossscale.precision.editing import beside, live_ops, retyped, substitute
from tf_lossscale.precision.lists import SHAPE_ONLY, Lists

_SCOPE = "tfls_widened"
# These give the type a meaning of their own, or hold a value in it.
_BOUND_TO_THE_TYPE = frozenset({"Bitcast", "Const", "DecodeRaw", "Placeholder", "SerializeTensor"})
# TensorFlow 1's branches and loops, whose ops cannot be replaced one by one.
_V1_CONTROL_FLOW = frozenset({"Enter", "Exit", "Merge", "NextIteration", "Switch"})


def has_half(tensors: Iterable[tf.Tensor]) -> bool:
    """Whether any is float16."""
    return any(tensor.dtype == tf.float16 for tensor in tensors)


def _has_wide_form(op: tf.Operation, lists: Lists) -> bool:
    """Whether the same op can take and give float32 in place of float16."""
    if call_of(op, op.type):
        return True
    if op.type in _BOUND_TO_THE_TYPE or op.type in _V1_CONTROL_FLOW or "PyFunc" in op.type:
        return False
    # A variable keeps its type, as may a list, and a random draw depends on it.
    tensors = (t for t in (*op.inputs, *op.outputs) if not lists.is_wide(t))
    holders = any(tensor.dtype in (tf.variant, tf.resource) for tensor in tensors)
    if holders or "Random" in op.type or (is_stateful(op) and op.type != "CheckNumerics"):
        return False
    half, single = tf.float16.as_datatype_enum, tf.float32.as_datatype_enum
    definition = op.op_def
    choices = (attribute.allowed_values.list.type for attribute in definition.attr)
    return not (
        any(argument.type == half for argument in (*definition.input_arg, *definition.output_arg))
        or any(half in allowed and single not in allowed for allowed in choices)
    )


def left_in_half(ops: Sequence[tf.Operation], live: Collection[tf.Operation]) -> list[tf.Operation]:
    """Those of these ops, and of their functions', that `widen` would leave to hand on float16."""

    def search(ops: Sequence[tf.Operation], lists: Lists) -> Iterator[tf.Operation]:
        for op in ops:
            hands_on = any(t.dtype.is_floating or t.dtype == tf.variant for t in op.outputs)
            if call := call_of(op, op.type):
                for name in call.functions:
                    body = traced_function_graph(op.graph, name)
                    yield from search(live_ops(body), lists.inside(op, call, name, body))
            elif hands_on and has_half(op.inputs) and not _has_wide_form(op, lists):
                yield op

    return list(search(ops, Lists(ops, live)))


def widen(ops: Sequence[tf.Operation], live: Collection[tf.Operation]) -> None:
    """Edits some of the default graph's `live` ops, given in order. A call is widened whole."""
    widener = _Widener(Lists(ops, live))
    for op in ops:
        widener.replace(op)
    widener.finish()


class _Widener:
    def __init__(self, lists: Lists) -> None:
        self._lists = lists
        self._whole: dict[str, tf.Tensor] = {}
        self._rounded: list[tf.Tensor] = []
        self._replaced: set[tf.Operation] = set()

    def wide(self, tensor: tf.Tensor) -> tf.Tensor:
        if tensor.name in self._whole:
            return self._whole[tensor.name]
        if self._lists.is_wide(tensor):
            assert tensor.op.type == "ZerosLike"
            return _zeros_like_list(tensor.op.inputs[0], tf.float32)
        return tf.cast(tensor, tf.float32) if tensor.dtype == tf.float16 else tensor

    def give(self, old: tf.Tensor, new: tf.Tensor) -> None:
        """Puts `new` in the place of `old`, in `old`'s type."""
        if self._lists.is_wide(old):
            self._whole[old.name] = new
            # All its other readers are widened too.
            for reader in (one for one in old.consumers() if one.type in SHAPE_ONLY):
                set_input(reader, 0, _zeros_like_list(new, tf.float16))
            return
        if old.dtype == tf.float16:
            whole, new = new, tf.cast(new, tf.float16)
            self._whole[new.name] = whole
            self._rounded.append(new)
        substitute(old, new)

    def replace(self, op: tf.Operation) -> None:
        call = call_of(op, op.type)
        tensors = (*op.inputs, *op.outputs)
        if not (call or has_half(tensors) or any(map(self._lists.is_wide, tensors))):
            return
        if not _has_wide_form(op, self._lists) or (
            op.type == "ZerosLike" and not has_half(tensors)
        ):
            return
        self._replaced.add(op)
        with beside(op, _SCOPE):
            inputs = [self.wide(tensor) for tensor in op.inputs]
            names = (
                [_wide_function(op, call, name, self._lists) for name in call.functions]
                if call
                else []
            )
            changes = function_attributes(call, names) if call else {}
            twin = retyped(op, inputs, tf.float16, tf.float32, changes)
            for old, new in zip(op.outputs, twin.outputs, strict=True):
                self.give(old, new)
        replace_control(op, twin)
        # A Session runs only what is needed, and may still fetch the old op.
        if call and is_stateful(op) and op.graph.building_function:
            _disarm(op, call)

    def finish(self) -> None:
        """Spares the rounding to those who only cast a value up again."""
        for reader in [reader for tensor in self._rounded for reader in tensor.consumers()]:
            is_cast_up = reader.type == "Cast" and reader.outputs[0].dtype.size > 2
            if is_cast_up and reader not in self._replaced:
                self.replace(reader)


def _disarm(op: tf.Operation, call: Call) -> None:
    dtypes = [tensor.dtype for tensor in op.inputs[call.first_argument :]]
    disarm(op, call, add_empty_function(op.graph, dtypes, false=call.kind == "loop"))


def _zeros_like_list(model: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.TensorListReserve(
        element_shape=tf.raw_ops.TensorListElementShape(input_handle=model, shape_type=tf.int32),
        num_elements=tf.raw_ops.TensorListLength(input_handle=model),
        element_dtype=dtype,
    )


def _wide_function(op: tf.Operation, call: Call, name: str, outer: Lists) -> str:
    """Adds a copy of a function that takes, computes and gives float32 in place of float16."""
    body = copy_function_graph(op.graph, name)
    ops, lists = live_ops(body), outer.inside(op, call, name, body)
    widener = _Widener(lists)
    with adding_ops(body, xla=False):
        for at, old in enumerate(body.inputs):
            if old.dtype == tf.float16 or lists.is_wide(old):
                dtype = tf.float32 if old.dtype == tf.float16 else old.dtype
                body.inputs[at] = tf.raw_ops.Placeholder(dtype=dtype, shape=old.shape)
                widener.give(old, body.inputs[at])
        for inner in ops:
            widener.replace(inner)
        body.outputs[:] = [tf.identity(widener.wide(tensor)) for tensor in body.outputs]
    needed = {*live_ops(body), *(tensor.op for tensor in body.inputs)}
    leave_out(body, set(body.get_operations()) - needed)
    return add_function(op.graph, body, name)
