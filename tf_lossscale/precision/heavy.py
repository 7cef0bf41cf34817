"""The heavy ops: matrix products and convolutions, with their gradients.

Each element of a heavy op's result is a sum of products, in which no element of either operand
appears twice. The shifts rest on that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

#: What a dimension counts as when only the running step knows it.
UNKNOWN_SIZE = 64


class Size(NamedTuple):
    """A heavy op, seen as matrix products.

    Attributes:
        sides: The rows, the terms in each sum, and the columns.
        repeats: How many such products it takes.
    """

    sides: tuple[int, ...]
    repeats: int = 1

    @property
    def arithmetic(self) -> int:
        """The number of multiplications."""
        return math.prod(self.sides) * self.repeats


class Kind(NamedTuple):
    """One type of op: the positions of its two operands, and how to find its size."""

    operands: tuple[int, int]
    size: Callable[[tf.Operation], Size]


def _dimensions(tensor: tf.Tensor, rank: int) -> list[int | None]:
    """`rank` serves for a tensor whose own is unknown."""
    return [None] * rank if tensor.shape.rank is None else tensor.shape.as_list()


def _count(dimensions: Iterable[int | None]) -> int:
    return math.prod(UNKNOWN_SIZE if size is None else size for size in dimensions)


def elements(tensor: tf.Tensor) -> int:
    """About how many values a tensor has."""
    return _count(_dimensions(tensor, 2))


def transposes(op: tf.Operation) -> tuple[bool, bool]:
    """Whether a matrix product transposes each of its operands."""
    first, second = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    return op.get_attr(first), op.get_attr(second)


def _product(op: tf.Operation) -> Size:
    a, b = (
        _dimensions(tensor, 2)[-2:][:: -1 if transposed else 1]
        for tensor, transposed in zip(op.inputs, transposes(op), strict=True)
    )
    terms = b[0] if a[1] is None else a[1]
    batch = _count(_dimensions(op.outputs[0], 2)[:-2])
    rows, terms, columns = (_count([size]) for size in (a[0], terms, b[1]))
    # A batch that meets one matrix is more rows, or more columns, of one product.
    if op.inputs[1].shape.rank == 2:
        return Size((batch * rows, terms, columns))
    if op.inputs[0].shape.rank == 2:
        return Size((rows, terms, batch * columns))
    return Size((rows, terms, columns), batch)


def _subscripts(op: tf.Operation) -> list[str]:
    """Those of each operand and of the result. An ellipsis is one dot."""
    return op.get_attr("equation").decode().replace("...", ".").replace("->", ",").split(",")


def _labelled(subscripts: str, tensor: tf.Tensor) -> dict[str, list[int | None]]:
    dimensions = _dimensions(tensor, len(subscripts))
    labelled, spanned = {}, len(dimensions) - len(subscripts) + 1
    for label in subscripts:
        taken = spanned if label == "." else 1
        labelled[label], dimensions = dimensions[:taken], dimensions[taken:]
    return labelled


def _einsum(op: tf.Operation) -> Size:
    *operands, result = _subscripts(op)
    a, b = (_labelled(*pair) for pair in zip(operands, op.inputs, strict=True))
    sizes = {label: _count(dimensions) for label, dimensions in {**a, **b}.items()}
    sizes.update({label: _count(known) for label, known in a.items() if None not in known})
    rows, columns, shared = a.keys() - b.keys(), b.keys() - a.keys(), a.keys() & b.keys()
    groups = rows, shared - set(result), columns, shared & set(result)
    *sides, repeats = (math.prod(sizes[label] for label in group) for group in groups)
    return Size(tuple(sides), repeats)


def sums_one_operand(op: tf.Operation) -> bool:
    """Whether an `Einsum` sums over an index of one operand alone, and so repeats the other."""
    if op.type != "Einsum":
        return False
    a, b, result = map(set, _subscripts(op))
    return not (a ^ b) <= result


def _convolution(filters: int, outputs: int, rank: int, depthwise: bool = False) -> Kind:
    """A convolution or a gradient of one, by where it has the filters and the forward outputs.

    Those are positions among the op's inputs, and -1 is the op's own result.
    """

    def size(op: tf.Operation) -> Size:
        tensors: Sequence[tf.Tensor] = [*op.inputs, op.outputs[0]]
        *window, inputs, channels = _dimensions(tensors[filters], rank)
        positions = _dimensions(tensors[outputs], rank)
        layout = op.node_def.attr["data_format"].s if "data_format" in op.node_def.attr else b""
        del positions[1 - len(window) - 2 if layout.startswith((b"NC", b"CHANNELS_F")) else -1]
        if depthwise:
            return Size((_count(positions), _count([inputs, channels])), _count(window))
        return Size((_count(positions), _count([*window, inputs]), _count([channels])))

    operands = (1, 2) if outputs == 2 and filters == 1 else (0, 2) if outputs == 2 else (0, 1)
    return Kind(operands, size)


PRODUCTS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
KINDS = {
    **dict.fromkeys(PRODUCTS, Kind((0, 1), _product)),
    "Einsum": Kind((0, 1), _einsum),
    "Conv": _convolution(1, -1, 4),
    "Conv2D": _convolution(1, -1, 4),
    "Conv2DBackpropFilter": _convolution(-1, 2, 4),
    "Conv2DBackpropInput": _convolution(1, 2, 4),
    "Conv3D": _convolution(1, -1, 5),
    "Conv3DBackpropFilterV2": _convolution(-1, 2, 5),
    "Conv3DBackpropInputV2": _convolution(1, 2, 5),
    "DepthwiseConv2dNative": _convolution(1, -1, 4, depthwise=True),
    "DepthwiseConv2dNativeBackpropFilter": _convolution(-1, 2, 4, depthwise=True),
    "DepthwiseConv2dNativeBackpropInput": _convolution(1, 2, 4, depthwise=True),
}


def is_heavy(op: tf.Operation) -> bool:
    """Whether an op multiplies two real tensors. An `Einsum` of one only moves or sums it."""
    return op.type in KINDS and len(op.inputs) > 1 and op.outputs[0].dtype.is_floating
