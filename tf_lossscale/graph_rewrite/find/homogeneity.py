"""Whether one op, or a call with all that it holds, can run on scaled inputs."""

from __future__ import annotations

import enum
from collections.abc import Sequence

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


Sizes = tuple[Size, ...]
# Inside a function, these would see the scale: one raises on overflow, the others store values.
_NOT_IN_FUNCTIONS = op_kinds.NUMERIC_CHECKS | op_kinds.ARRAY_WRITES


def _either(first: Sizes, second: Sizes) -> Sizes | None:
    """The sizes of tensors that come from one of two places."""
    joined = []
    for both in map(set, zip(first, second, strict=True)):
        if both == {Size.TRUE, Size.SCALED}:
            return None
        joined.append((both - {Size.ZERO} or both).pop())
    return tuple(joined)


class Homogeneity:
    """Evaluates sizes through ops, calls, branches and loops."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._known: dict[tuple[str, Sizes], Sizes | None] = {}

    def outputs(self, node: Node, inputs: Sequence[Size]) -> Sizes | None:
        """The sizes of an op's outputs, or `None` if one would change in some other way."""
        if node.type == "IdentityN":
            return tuple(inputs)
        if node.call is not None:
            return self._call(node, tuple(inputs))
        size = self._op(node, inputs)
        return size and tuple(size if value.carrier else Size.TRUE for value in node.outputs)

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

    @staticmethod
    def _op(node: Node, inputs: Sequence[Size]) -> Size | None:
        if makes_zeros(node):
            return Size.ZERO
        if ignores_scale(node):
            return Size.TRUE
        scaled = {slot for slot, size in enumerate(inputs) if size is Size.SCALED}
        for group in groups_of(node):
            if scaled <= set(group) and all(inputs[slot] is not Size.TRUE for slot in group):
                return Size.SCALED if scaled else Size.ZERO
        return None if scaled else Size.TRUE

    def _call(self, node: Node, inputs: Sizes) -> Sizes | None:
        assert node.call is not None
        call = node.call
        if Size.SCALED not in inputs and not node.backward:
            return (Size.TRUE,) * len(node.outputs)
        if Size.SCALED in inputs[: call.first_argument]:
            return None
        arguments = inputs[call.first_argument :]
        if call.kind == "loop":
            return self._loop(node, arguments)
        outputs: Sizes | None = (Size.ZERO,) * len(node.outputs)
        for name in call.functions:
            branch = self._function(node, name, arguments)
            if branch is None or outputs is None:
                return None
            outputs = _either(outputs, branch)
        return outputs

    def _loop(self, node: Node, arguments: Sizes) -> Sizes | None:
        assert node.call is not None
        body, condition = node.call.functions
        while True:
            results = self._function(node, body, arguments)
            following = results and _either(arguments, results)
            if following is None:
                return None
            if following == arguments:
                steering = self._function(node, condition, arguments)
                return None if steering is None or Size.SCALED in steering else arguments
            arguments = following

    def _function(self, caller: Node, name: str, arguments: Sizes) -> Sizes | None:
        if (name, arguments) not in self._known:
            self._known[name, arguments] = self._evaluate(caller, name, arguments)
        return self._known[name, arguments]

    def _evaluate(self, caller: Node, name: str, arguments: Sizes) -> Sizes | None:
        body = self._library.body(caller, name)
        if body.cyclic:
            return None
        sizes: dict[Value, Size] = dict(zip(body.inputs, arguments, strict=True))
        for node in body.nodes:
            if node in body.live and node.type != "Placeholder":
                inputs = [sizes.get(value, Size.TRUE) for value in node.inputs]
                outputs = self.outputs(node, inputs)
                if outputs is None or (node.type in _NOT_IN_FUNCTIONS and Size.SCALED in inputs):
                    return None
                sizes.update(zip(node.outputs, outputs, strict=True))
        return tuple(sizes.get(value, Size.TRUE) for value in body.outputs)
