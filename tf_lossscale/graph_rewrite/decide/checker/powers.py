"""Confirms that no value outside a pass's own backward ops would change with the scale."""

from __future__ import annotations

from tf_lossscale.graph_rewrite.decide.checker.marking import Marking
from tf_lossscale.graph_rewrite.decide.frames import Frame
from tf_lossscale.graph_rewrite.errors import unsafe_plan
from tf_lossscale.graph_rewrite.find.regions import Region
from tf_lossscale.graph_rewrite.view import facts
from tf_lossscale.graph_rewrite.view.graph import Body, Library, Node, Value
from tf_lossscale.graph_rewrite.view.op_table import groups_of

#: The powers of the scale that a tensor may carry. In a safe plan there is one at most.
Powers = frozenset[int]
_ZERO: Powers = frozenset()
_TRUE_SIZE: Powers = frozenset({0})


def check_powers(root: Frame, library: Library) -> None:
    """Raises `RewriteError` for a plan whose scaling would change the graph's meaning."""
    for frame in root.walk():
        for region in frame.passes:
            _check_inside(region, _Scaling(library))
            _check_borders(region, frame.body)


def _check_inside(region: Region, scaling: _Scaling) -> None:
    """Each op that runs scaled gives the powers that the plan counts on."""
    entering = {edge for edges in region.entries.values() for edge in edges}
    leaving = {edge for exit_ in region.exits.values() for edge in exit_.readers}
    zeros: set[Value] = set()

    def arriving(node: Node, slot: int) -> Powers:
        value = node.inputs[slot]
        carried = value in region.scaled and (node, slot) not in leaving
        if not carried and value.carrier and (value in zeros or facts.is_zero(value)):
            return _ZERO
        return frozenset({carried + ((node, slot) in entering)})

    for node in sorted(region.scaled_nodes, key=lambda node: node.position):
        if not (node.backward or facts.widens(node)):
            raise unsafe_plan(node.traced, "an op of the forward pass would run scaled")
        inputs = [arriving(node, slot) for slot in range(len(node.inputs))]
        for value, powers in zip(node.outputs, scaling.outputs(node, inputs), strict=True):
            if powers == _ZERO:
                zeros.add(value)
            elif powers != {int(value in region.scaled)}:
                raise unsafe_plan(node.traced, "an output would be unscaled by the wrong power")


def _check_borders(region: Region, body: Body) -> None:
    """No other op gets a scaled tensor."""
    leaving = {edge for exit_ in region.exits.values() for edge in exit_.readers}
    reached = [node for edges in region.entries.values() for node, _ in edges]
    for value in region.scaled:
        if value.node not in region.scaled_nodes:
            raise unsafe_plan(value.node.traced, "a true-size tensor would be unscaled")
        if value in body.outputs and value not in region.exits:
            raise unsafe_plan(value.node.traced, "a scaled tensor would be returned")
        for reader, slot in value.consumers:
            unaffected = (reader, slot) in leaving or facts.ignores_scale(reader)
            if reader in body.live and not unaffected:
                reached.append(reader)
    for node in reached:
        if node not in region.scaled_nodes:
            raise unsafe_plan(node.traced, "a value outside the backward pass would be scaled")


def _is_scaled(powers: Powers) -> bool:
    return not powers <= _TRUE_SIZE


class _Scaling(Marking[int]):
    unmarked = _TRUE_SIZE

    def __init__(self, library: Library) -> None:
        super().__init__()
        self._library = library

    def visit(self, node: Node) -> list[Powers]:
        return self.outputs(node, [self.marks_on(value) for value in node.inputs])

    def enter(self, call: Node, at: int, arguments: list[Powers]) -> list[Powers]:
        return _Scaling(self._library).run(self._library.callee(call, at), arguments)

    def outputs(self, node: Node, inputs: list[Powers]) -> list[Powers]:
        if node.type == "IdentityN":
            return inputs
        if node.call is not None and (node.backward or any(map(_is_scaled, inputs))):
            outputs, deciding = self.through(node, inputs)
            if _is_scaled(deciding) or any(len(powers) > 1 for powers in outputs):
                raise unsafe_plan(node.traced, "a branch or a loop would depend on the scale")
            return outputs
        result = _powers_of_result(node, inputs)
        return [result if value.carrier else _TRUE_SIZE for value in node.outputs]


def _powers_of_result(node: Node, inputs: list[Powers]) -> Powers:
    if facts.makes_zeros(node):
        return _ZERO
    if facts.ignores_scale(node):
        return _TRUE_SIZE
    scaled = [slot for slot, powers in enumerate(inputs) if _is_scaled(powers)]
    groups = [group for group in groups_of(node) if all(slot in group for slot in scaled)]
    options = [_ZERO.union(*(inputs[slot] for slot in group)) for group in groups]
    fitting = [powers for powers in options if len(powers) <= 1]
    if scaled and not fitting:
        raise unsafe_plan(node.traced, f"{node.type} is not homogeneous in its scaled inputs")
    return _ZERO if _ZERO in fitting else max(fitting, key=max, default=_TRUE_SIZE)
