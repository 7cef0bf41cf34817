"""Whether one op, or a call with all that it holds, can run on scaled inputs."""

from __future__ import annotations

import enum

from tf_lossscale.graph_rewrite.find.walker import Walker
from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.facts import ignores_scale, makes_zeros
from tf_lossscale.graph_rewrite.view.graph import Library, Node, Value
from tf_lossscale.graph_rewrite.view.marks import GRAD_YS
from tf_lossscale.graph_rewrite.view.op_table import groups_of


class Size(enum.Enum):
    """What a tensor holds once its region runs scaled."""

    TRUE = "its true value"
    ZERO = "zero, which is right at any scale"
    SCALED = "its true value times the scale"


class _NotHomogeneousError(Exception):
    """Something would change with the scale, and not in proportion to it."""


# Inside a function, these would see the scale: one raises on overflow, the others store values.
_NOT_IN_FUNCTIONS = op_kinds.NUMERIC_CHECKS | op_kinds.ARRAY_WRITES


class Homogeneity(Walker[Size]):
    """Evaluates sizes through ops, calls, branches and loops."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._known: dict[object, list[Size] | None] = {}

    def outputs(self, node: Node, inputs: list[Size]) -> list[Size] | None:
        """The sizes of an op's outputs, or `None` if one would change in some other way."""
        try:
            return super().visit(node, inputs)
        except _NotHomogeneousError:
            return None

    def gradient_slots(self, node: Node) -> tuple[int, ...]:
        """The inputs through which a call that TensorFlow derived receives its gradients."""
        assert node.call is not None
        slots = {
            node.call.first_argument + at
            for name in node.call.bodies
            for at, parameter in enumerate(self._library.body(node, name).inputs)
            if any(GRAD_YS.fullmatch(reader.name) for reader, _ in parameter.consumers)
        }
        return tuple(slot for slot in sorted(slots) if node.inputs[slot].carrier)

    def join(self, first: Size, second: Size) -> Size:
        if {first, second} == {Size.TRUE, Size.SCALED}:
            raise _NotHomogeneousError
        return second if first is Size.ZERO else first

    def read(self, value: Value, found: Size | None) -> Size:
        return found or Size.TRUE

    def visit(self, node: Node, inputs: list[Size]) -> list[Size]:
        if node.type in _NOT_IN_FUNCTIONS and Size.SCALED in inputs:
            raise _NotHomogeneousError
        return super().visit(node, inputs)

    def op(self, node: Node, inputs: list[Size]) -> list[Size]:
        size = _size_of_result(node, inputs)
        return [size if value.carrier else Size.TRUE for value in node.outputs]

    def call(self, node: Node, inputs: list[Size]) -> list[Size]:
        if Size.SCALED not in inputs and not node.backward:
            return [Size.TRUE] * len(node.outputs)
        outputs, steering = self.cross(node, inputs)
        if Size.SCALED in steering:
            raise _NotHomogeneousError
        return outputs

    def function(self, call: Node, at: int, arguments: list[Size]) -> list[Size]:
        body = self._library.callee(call, at)
        key = body, *arguments
        if key not in self._known and not body.back_edges:
            self._known[key] = None  # This stays if the walk raises.
            self._known[key] = self.walk(body, arguments)
        if (outputs := self._known.get(key)) is None:
            raise _NotHomogeneousError
        return outputs


def _size_of_result(node: Node, inputs: list[Size]) -> Size:
    if makes_zeros(node):
        return Size.ZERO
    if ignores_scale(node):
        return Size.TRUE
    scaled = {slot for slot, size in enumerate(inputs) if size is Size.SCALED}
    for group in groups_of(node):
        if scaled <= set(group) and all(inputs[slot] is not Size.TRUE for slot in group):
            return Size.SCALED if scaled else Size.ZERO
    if scaled:
        raise _NotHomogeneousError
    return Size.TRUE
