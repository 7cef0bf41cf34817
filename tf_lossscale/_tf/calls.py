"""The ops that call functions: calls, branches and loops."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.ops import set_attributes

AttrValue = tf.compat.v1.AttrValue

# For each kind of call: the attributes that name its functions, and where their arguments start.
_CALLS = {
    "PartitionedCall": ("call", ("f",), 0),
    "If": ("branch", ("then_branch", "else_branch"), 1),
    "Case": ("branch", ("branches",), 1),
    "While": ("loop", ("body", "cond"), 0),
}


@dataclasses.dataclass(frozen=True)
class Call:
    """How an op calls functions: `kind` is "call", "branch" or "loop" (body, then condition)."""

    kind: str
    attributes: tuple[str, ...]
    functions: tuple[str, ...]
    first_argument: int

    @property
    def bodies(self) -> tuple[str, ...]:
        """The functions whose outputs are the op's."""
        return self.functions[:1] if self.kind == "loop" else self.functions


def call_of(op: tf.Operation, kind: str) -> Call | None:
    """How an op of type `kind` calls functions, if it is a call, a branch or a loop."""
    known = _CALLS.get(kind.removeprefix("Stateless").removeprefix("Stateful"))
    if known is None:
        return None
    functions = tf.nest.flatten([op.get_attr(attribute) for attribute in known[1]])
    return Call(known[0], known[1], tuple(function.name for function in functions), known[2])


def _types(tensors: Sequence[tf.Tensor]) -> Any:
    return AttrValue(list=AttrValue.ListValue(type=[t.dtype.as_datatype_enum for t in tensors]))


def function_attributes(call: Call, names: Sequence[str]) -> dict[str, Any]:
    """The attributes that name these functions."""
    functions = [tf.compat.v1.NameAttrList(name=name) for name in names]
    if call.attributes == ("branches",):
        values = [AttrValue(list=AttrValue.ListValue(func=functions))]
    else:
        values = [AttrValue(func=function) for function in functions]
    return dict(zip(call.attributes, values, strict=True))


def call_attributes(
    call: Call, names: Sequence[str], arguments: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]
) -> dict[str, Any]:
    """The attributes of a call to these functions, with inputs and outputs like these."""
    attributes = function_attributes(call, names)
    if call.kind == "loop":
        attributes["T"] = _types(arguments)
    else:
        attributes.update(Tin=_types(arguments), Tout=_types(outputs))
    if call.kind != "call":
        shapes = [tensor.shape.as_proto() for tensor in outputs]
        attributes["output_shapes"] = AttrValue(list=AttrValue.ListValue(shape=shapes))
    return attributes


def disarm(op: tf.Operation, call: Call, nothing: str) -> None:
    """Makes a replaced op do nothing, since it cannot be removed.

    `nothing` is a function of its arguments: with no result, or for a loop one that is false.
    """
    op.graph.prevent_fetching(op)
    if call.kind == "loop":
        set_attributes(op, {"cond": AttrValue(func=tf.compat.v1.NameAttrList(name=nothing))})
    else:
        arguments = list(op.inputs)[call.first_argument :]
        set_attributes(op, call_attributes(call, [nothing] * len(call.functions), arguments, []))
