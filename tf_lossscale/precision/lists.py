"""Which lists of float16 tensors can hold float32 instead.

    gradient --> TensorListFromTensor --> While --> TensorListStack

A list's type is fixed by the op that makes it, and all that touch it have to agree. So the tensors
that stand for one list form a family, which is widened only if none of it is out of reach.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Sequence

import tensorflow as tf

from tf_lossscale._tf.calls import Call, call_of
from tf_lossscale._tf.functions import traced_function_graph
from tf_lossscale.precision.editing import live_ops

#: These read a list's shape alone. `ZerosLike` starts a new family.
SHAPE_ONLY = frozenset({"TensorListElementShape", "TensorListLength", "ZerosLike"})
_MIXING = frozenset({"AddN", "Identity", "Placeholder", "StopGradient"})


@dataclasses.dataclass(eq=False)
class _Family:
    members: list[str]
    holds_half: bool = False
    out_of_reach: bool = False


def _lists(tensors: Iterable[tf.Tensor]) -> list[tf.Tensor]:
    return [tensor for tensor in tensors if tensor.dtype == tf.variant]


class Lists:
    """The families in some ops of a graph, which are widened while its other `live` ops are not."""

    def __init__(self, ops: Sequence[tf.Operation], live: Collection[tf.Operation] = ()) -> None:
        self._families: dict[str, _Family] = {}
        inside = set(ops)
        # A gradient's list starts as zeros, which belong to no backward pass.
        inside |= {t.op for op in ops for t in _lists(op.inputs) if t.op.type == "ZerosLike"}
        returned = {t.name for op in ops[:1] for t in getattr(op.graph, "outputs", ())}
        for op in ops:
            self._read(op)
            for tensor in _lists(
                op.outputs if op.type in SHAPE_ONLY else (*op.inputs, *op.outputs)
            ):
                readers = (one for one in tensor.consumers() if one.type not in SHAPE_ONLY)
                is_read = any(reader in live and reader not in inside for reader in readers)
                if is_read or tensor.op not in inside or (live and tensor.name in returned):
                    self._join([tensor]).out_of_reach = True

    def is_wide(self, tensor: tf.Tensor) -> bool:
        """Whether a tensor is a list that is widened."""
        family = self._families.get(tensor.name)
        return family is not None and family.holds_half and not family.out_of_reach

    def inside(self, op: tf.Operation, call: Call, name: str, body: tf.Graph) -> Lists:
        """The families in a graph of one of an op's functions, which follow their caller's."""
        inner = Lists(live_ops(body))
        for outside, inside in _pairs(op, call, body, name in call.bodies):
            family, wide = inner._join([inside]), self.is_wide(outside)
            family.holds_half, family.out_of_reach = wide, not wide
        return inner

    def _read(self, op: tf.Operation) -> None:
        tensors = _lists((*op.inputs, *op.outputs))
        if not tensors or op.type in SHAPE_ONLY:
            return
        if call := call_of(op, op.type):
            self._read_call(op, call)
            return
        family = self._join(tensors)
        # Under XLA a stack has a position, which could not be given to its zeros in another type.
        if op.type.startswith("TensorList") and "Back" not in op.type:
            element = op.node_def.attr.get("element_dtype")
            family.holds_half |= element is not None and element.type == tf.float16.as_datatype_enum
        elif op.type not in _MIXING:
            family.out_of_reach = True

    def _read_call(self, op: tf.Operation, call: Call) -> None:
        for name in call.functions:
            body = traced_function_graph(op.graph, name)
            inner = Lists(live_ops(body))
            related: dict[_Family, list[tf.Tensor]] = {}
            for outside, inside in _pairs(op, call, body, name in call.bodies):
                related.setdefault(inner._join([inside]), []).append(outside)
            for within, tensors in related.items():
                family = self._join(tensors)
                family.holds_half |= within.holds_half
                family.out_of_reach |= within.out_of_reach
        if call.kind == "loop":
            for pair in zip(_lists(op.inputs), _lists(op.outputs), strict=True):
                self._join(pair)

    def _join(self, tensors: Iterable[tf.Tensor]) -> _Family:
        found = {self._families.setdefault(t.name, _Family([t.name])) for t in tensors}
        whole, *others = sorted(found, key=lambda family: -len(family.members))
        for other in others:
            whole.members += other.members
            whole.holds_half |= other.holds_half
            whole.out_of_reach |= other.out_of_reach
            self._families.update(dict.fromkeys(other.members, whole))
        return whole


def _pairs(
    op: tf.Operation, call: Call, body: tf.Graph, is_body: bool
) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Each list that an op takes or gives, with the same list inside one of its functions."""
    pairs = list(zip(op.inputs[call.first_argument :], body.inputs, strict=True))
    pairs += zip(op.outputs, body.outputs, strict=False) if is_body else ()
    return [pair for pair in pairs if pair[0].dtype == tf.variant]
