"""Keeps a variable finite where it is written, so that nobody ever reads it spoilt."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_lossscale._tf.ops import set_input
from tf_lossscale.step.kept import Kept

#: What the writes of a whole variable leave in it, from its value and their operand.
_RESULTS = {
    "Assign": lambda _, operand: operand,
    "AssignAdd": tf.add,
    "AssignSub": tf.subtract,
}
# Adding -0 or subtracting +0 changes no bit of any value.
_NEUTRAL = {"Add": -0.0, "Sub": 0.0}
_SLICE_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def _kind(write: tf.Operation) -> str:
    return str(write.type.removesuffix("VariableOp").removeprefix("Resource"))


def _current(write: tf.Operation) -> tf.Tensor:
    return Kept.read(write.inputs[0], write.inputs[-1].dtype.base_dtype).value


def _slice(write: tf.Operation) -> tf.Tensor:
    masks = {name: write.get_attr(name) for name in _SLICE_MASKS}
    return tf.strided_slice(_current(write), *list(write.inputs)[1:4], **masks)


#: For each write that replaces values, those that it replaces.
_REPLACED: dict[str, Callable[[tf.Operation], tf.Tensor]] = {
    "Assign": _current,
    "ScatterUpdate": lambda write: tf.gather(_current(write), write.inputs[1]),
    "ScatterNdUpdate": lambda write: tf.gather_nd(_current(write), write.inputs[1]),
    "StridedSliceAssign": _slice,
}
_ADDING = {f"{how}{sign}" for how in ("Assign", "Scatter", "ScatterNd") for sign in _NEUTRAL}


def replaces(write: tf.Operation) -> bool:
    """Whether an op replaces a variable's values by its last input."""
    return _kind(write) in _REPLACED


def adds(write: tf.Operation) -> bool:
    """Whether an op adds its last input to a variable, or subtracts it."""
    return _kind(write) in _ADDING


def neutral(write: tf.Operation) -> tf.Tensor:
    """The operand with which an op that `replaces` or `adds` would change nothing."""
    if adds(write):
        return tf.constant(_NEUTRAL[_kind(write)[-3:]], write.inputs[-1].dtype.base_dtype)
    return _REPLACED[_kind(write)](write)


def spoils_nothing(write: tf.Operation, shape: tf.TensorShape) -> tf.Tensor:
    """Whether a write to a variable of this shape leaves finite all that is finite now."""
    if _kind(write) in _RESULTS and shape.is_fully_defined():
        current = _current(write)
        result = _RESULTS[_kind(write)](current, write.inputs[1])
        return tf.reduce_all(tf.math.is_finite(result) | ~tf.math.is_finite(current))
    operands = [tensor for tensor in list(write.inputs)[1:] if tensor.dtype.is_floating]
    checks = (tf.reduce_all(tf.math.is_finite(tensor)) for tensor in operands)
    return functools.reduce(tf.logical_and, checks, tf.constant(True))


def filter_unless(ok: tf.Tensor, writes: Sequence[tf.Operation]) -> None:
    """Unless `ok`, these writes of whole variables keep each element that they would spoil."""

    def filtered(write: tf.Operation) -> tf.Tensor:
        result = _RESULTS[_kind(write)](_current(write), write.inputs[1])
        return tf.where(tf.math.is_finite(result), write.inputs[1], neutral(write))

    operands = [write.inputs[1] for write in writes]
    with tf.control_dependencies([op for write in writes for op in write.control_inputs]):
        chosen = tf.cond(ok, lambda: operands, lambda: [*map(filtered, writes)])
    for write, operand in zip(writes, tf.nest.flatten(chosen), strict=True):
        set_input(write, 1, operand)
