"""Under XLA, computes an operand afresh from float16 products, in place of storing it.

An operand is read twice, to be measured and to be rounded, and the backward pass reads what led
to it. Left alone, XLA would store all that in float32:

    product --> + bias --> gelu --> float32 in memory --+--> measure
                                                        +--> round

Given a copy of those cheap ops for each reader, it fuses them, and only float16 is stored:

    product --+--> + bias --> gelu --> measure
              +--> + bias --> gelu --> round

The copies compute the same values, so a wrong guess here costs only time.
"""

from __future__ import annotations

import itertools

import tensorflow as tf

from tf_lossscale._tf.barriers import opaque
from tf_lossscale.precision import shifts
from tf_lossscale.precision.editing import retyped
from tf_lossscale.precision.heavy import elements
from tf_lossscale.precision.shifts import Factors

#: What activations and their gradients are made of.
_CHEAP = frozenset(
    {
        "Abs",
        "Add",
        "AddN",
        "AddV2",
        "BiasAdd",
        "Cast",
        "Elu",
        "EluGrad",
        "Erf",
        "Erfc",
        "Exp",
        "ExpandDims",
        "Identity",
        "LeakyRelu",
        "LeakyReluGrad",
        "Maximum",
        "Minimum",
        "Mul",
        "Neg",
        "Pow",
        "RealDiv",
        "Relu",
        "Relu6",
        "Relu6Grad",
        "ReluGrad",
        "Reshape",
        "Select",
        "SelectV2",
        "Selu",
        "SeluGrad",
        "Sigmoid",
        "SigmoidGrad",
        "Softplus",
        "SoftplusGrad",
        "Square",
        "Squeeze",
        "Sub",
        "Tanh",
        "TanhGrad",
        "Transpose",
    }
)
_MOST_OPS = 64
# For each element, storing costs L + 4 + 4 bytes, and reading the sources twice costs 2 L.
_MOST_BYTES = 7


class Recomputer:
    """Makes such copies in one graph."""

    def __init__(self) -> None:
        self._products: dict[str, tuple[tf.Tensor, Factors]] = {}
        self._marks = itertools.count()

    def note(self, result: tf.Tensor, values: tf.Tensor, factors: Factors) -> None:
        """Takes note of the float16 product behind a float32 result."""
        self._products[result.name] = values, factors

    def twice(self, tensor: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Two tensors equal to this one: copies where that pays, or else itself."""
        ops = self._cheap_ops_behind(tensor)
        return (
            (tensor, tensor) if ops is None else (self._copy(tensor, ops), self._copy(tensor, ops))
        )

    def _cheap_ops_behind(self, result: tf.Tensor) -> list[tf.Operation] | None:
        """The ops, in order, that make a tensor from products, small tensors and masks alone."""
        size, ops, seen, read = elements(result), [], set(), 0

        def visit(tensor: tf.Tensor) -> bool:
            nonlocal read
            if tensor.name in seen or 8 * elements(tensor) <= size:
                return True
            seen.add(tensor.name)
            if tensor.name in self._products or not tensor.dtype.is_floating:
                read += elements(tensor) * min(tensor.dtype.size, 2)
                return read <= _MOST_BYTES * size
            if tensor.op.type not in _CHEAP or len(seen) > _MOST_OPS:
                return False
            is_cheap = all(map(visit, tensor.op.inputs))
            ops.append(tensor.op)
            return is_cheap

        return ops if visit(result) else None

    def _copy(self, result: tf.Tensor, ops: list[tf.Operation]) -> tf.Tensor:
        copies: dict[str, tf.Tensor] = {}
        mark = next(self._marks)

        def copy_of(tensor: tf.Tensor) -> tf.Tensor:
            if tensor.name not in copies:
                if tensor.name in self._products:
                    values, factors = self._products[tensor.name]
                    copies[tensor.name] = shifts.times(opaque(values, mark), factors)
                elif tensor.dtype.is_floating and tensor.shape.rank:
                    # Or the copies would share a bias's broadcast, and with it one layout.
                    copies[tensor.name] = opaque(tensor, mark)
            return copies.get(tensor.name, tensor)

        for op in ops:
            twin = retyped(op, [*map(copy_of, op.inputs)], tf.float32, tf.float32)
            copies.update(zip((tensor.name for tensor in op.outputs), twin.outputs, strict=True))
        return copy_of(result)
