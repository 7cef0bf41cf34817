"""Which tensors are multiplied by S when a backward pass's seed is.

This is the proof behind the edit. Names only suggest where to scale; a tensor is unscaled only
if this analysis shows that it carries exactly one factor of the scale.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_lossscale._tf.ops import is_stateful
from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.graph import Body, Library, Node, Value


class Degree(NamedTuple):
    """How a tensor responds to scaling the seeds. The fields but `zero` have a bit for each seed.

    Attributes:
        zero: It is zero, and so right at any scale.
        scaled: It is proportional to these seeds together. With none, it is no gradient.
        depends: It changes with these seeds in any way.
        derived: It comes from tensors scaled by these seeds through backward ops alone.
    """

    zero: bool = False
    scaled: int = 0
    depends: int = 0
    derived: int = 0


PLAIN = Degree()
ZERO = Degree(zero=True)


def _other(degrees: Sequence[Degree], *, backward: bool = False) -> Degree:
    """The result of an op that is not linear in these inputs."""
    depends = derived = 0
    for degree in degrees:
        depends |= degree.depends
        derived |= degree.scaled | degree.derived
    return Degree(False, 0, depends, derived if backward else 0) if depends else PLAIN


def _sum(degrees: Sequence[Degree]) -> Degree | None:
    """The degree of a sum of such terms, if they all have the same one."""
    scaled = depends = 0
    for degree in degrees:
        if not (degree.scaled or degree.zero):
            return None
        scaled |= degree.scaled
        depends |= degree.depends
    return Degree(False, scaled, depends) if scaled else ZERO


def _either(a: Degree, b: Degree) -> Degree:
    return a if a == b else _sum((a, b)) or _other((a, b), backward=True)


class Linearity:
    """Evaluates degrees over a graph, following calls, branches and loops.

    Attributes:
        inner: Seeds whose backward pass is itself differentiated, or is a forward value.
        factors: For products of two passes' tensors, the seeds of the one that is held fixed.
    """

    def __init__(self, library: Library) -> None:
        self._library = library
        self._zero_constants: dict[Node, bool] = {}
        self._leaked = False
        self.inner = 0
        self.factors: dict[Node, int] = {}

    def solve(
        self,
        body: Body,
        everywhere: Mapping[Value, Degree],
        for_backward_ops: Mapping[Value, Degree] | None = None,
    ) -> dict[Value, Degree]:
        """Every tensor's degree, given some for all of their readers and some for backward ops."""
        degrees: dict[Value, Degree] = {}
        changed = True
        while changed:
            changed = False
            for node in body.nodes:
                # A loop's back edge starts as zero, which agrees with anything.
                inputs = [degrees.get(value, ZERO) for value in node.inputs]
                if for_backward_ops and node.backward:
                    inputs = list(map(for_backward_ops.get, node.inputs, inputs))
                for value, degree in zip(node.outputs, self._node(node, inputs), strict=True):
                    if value in everywhere and not degree.scaled:
                        degree = everywhere[value]
                    elif not value.carrier and (degree.scaled or degree.zero):
                        degree = PLAIN
                    if body.cyclic and degree != degrees.get(value):
                        degree = _either(degrees.get(value, ZERO), degree)
                        changed |= degree != degrees.get(value)
                    degrees[value] = degree
        return degrees

    def _node(self, node: Node, inputs: list[Degree]) -> list[Degree]:
        if node.type == "IdentityN":
            return inputs
        if node.call is not None:
            return self._call(node, inputs)
        return [self._op(node, inputs)] * len(node.outputs)

    def _is_zero(self, constant: Node) -> bool:
        if constant not in self._zero_constants:
            value = tf.make_ndarray(constant.op.get_attr("value"))
            self._zero_constants[constant] = not value.any()
        return self._zero_constants[constant]

    def _op(self, node: Node, inputs: list[Degree]) -> Degree:
        kind = node.type
        if kind == "Const":
            return ZERO if node.outputs[0].dtype.is_floating and self._is_zero(node) else PLAIN
        if (
            kind == "Cast"
            and node.inputs[0].node.type == "Const"
            and node.inputs[0].dtype.is_integer
        ):
            return ZERO if self._is_zero(node.inputs[0].node) else PLAIN
        if kind in op_kinds.ZEROS:
            return ZERO
        if kind in op_kinds.SHAPE_ONLY or all(degree is PLAIN for degree in inputs):
            return PLAIN
        if kind == "Cast" and not node.outputs[0].carrier:
            # Whether a value is zero does not change with the scale. recompute_grad tests that.
            keeps = node.outputs[0].dtype == tf.bool and inputs[0].scaled
            return PLAIN if keeps else _other(inputs)
        if kind in op_kinds.ARRAY_WRITES:
            written = inputs[op_kinds.ARRAY_WRITES[kind]]
            return _either(written, inputs[-1]) if inputs[-1].depends else written
        carriers = [slot for slot, value in enumerate(node.inputs) if value.carrier]
        slots: Sequence[int] | None = carriers
        if kind in op_kinds.PRODUCTS:
            scaled = sorted(
                (s for s in carriers if inputs[s].scaled), key=lambda s: inputs[s].scaled
            )
            # A gradient times zero stays in its pass, where an overflow makes it NaN.
            if not scaled and any(inputs[slot].zero for slot in carriers):
                return ZERO
            # Of two passes, a backward op belongs to the later: it differentiates the earlier.
            # Any other op may be a custom gradient of the earlier, with ones or a tape of its own.
            slots = (scaled[-1:] if node.backward else scaled[:1]) or carriers[:1]
            if len(scaled) > 1 and not node.backward:
                self.factors[node] = inputs[scaled[-1]].scaled & ~inputs[scaled[0]].scaled
        elif kind not in op_kinds.LINEAR:
            slots = op_kinds.linear_slots(node.op)
        result = _sum([inputs[slot] for slot in slots]) if slots else None
        if slots and result is not None:
            fixed = _other([d for at, d in enumerate(inputs) if at not in slots], backward=True)
            if node.backward and result.scaled:
                self.inner |= fixed.derived & ~result.scaled
            if not (fixed.depends & result.scaled):
                return result._replace(depends=result.depends | fixed.depends)
        result = _other(inputs, backward=node.backward)
        self._leaked |= bool(result.depends) and is_stateful(node.op)
        return result

    def _call(self, node: Node, inputs: list[Degree]) -> list[Degree]:
        assert node.call is not None
        opaque = [_other(inputs, backward=node.backward)] * len(node.outputs)
        if not node.backward and not any(degree.scaled for degree in inputs):
            self._leaked |= bool(_other(inputs).depends) and is_stateful(node.op)
            return opaque
        leaked_before, self._leaked = self._leaked, False
        arguments = inputs[node.call.first_argument :]
        steering = inputs[: node.call.first_argument]
        if node.call.kind == "loop":
            body, condition = node.call.functions
            outputs: list[Degree] = []
            while outputs != arguments:
                outputs = arguments
                arguments = list(map(_either, outputs, self._function(node, body, outputs)))
            steering = self._function(node, condition, outputs)
        else:
            branches = [self._function(node, name, arguments) for name in node.call.functions]
            outputs = branches[0]
            for branch in branches[1:]:
                outputs = list(map(_either, outputs, branch))
        # A function that prints or stores a scaled value, or branches on one, cannot be given one.
        unsafe = self._leaked or _other(steering).depends & _other(inputs, backward=True).derived
        self._leaked |= leaked_before
        return opaque if unsafe else outputs

    def _function(self, node: Node, name: str, arguments: list[Degree]) -> list[Degree]:
        body = self._library.body(node, name)
        degrees = self.solve(body, dict(zip(body.inputs, arguments, strict=True)))
        return [degrees[value] for value in body.outputs]
