"""Keeps model state finite where it is written, so that nobody ever reads it spoilt."""

from __future__ import annotations

import functools
from collections.abc import Sequence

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
_NEUTRAL = {"AssignAdd": -0.0, "AssignSub": 0.0}


def _kind(write: tf.Operation) -> str:
    return str(write.type.removesuffix("VariableOp"))


def _current(write: tf.Operation) -> tf.Tensor:
    return Kept.read(write.inputs[0], write.inputs[1].dtype.base_dtype).value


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
        kind, current, operand = _kind(write), _current(write), write.inputs[1]
        neutral = tf.constant(_NEUTRAL[kind], operand.dtype) if kind in _NEUTRAL else current
        return tf.where(tf.math.is_finite(_RESULTS[kind](current, operand)), operand, neutral)

    operands = [write.inputs[1] for write in writes]
    with tf.control_dependencies([op for write in writes for op in write.control_inputs]):
        chosen = tf.cond(ok, lambda: operands, lambda: [*map(filtered, writes)])
    for write, operand in zip(writes, tf.nest.flatten(chosen), strict=True):
        set_input(write, 1, operand)
