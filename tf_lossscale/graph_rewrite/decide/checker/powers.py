"""Confirms that no value outside a pass's own backward ops would change with the scale."""

from __future__ import annotations

from tf_lossscale.graph_rewrite.decide.frames import Frame
from tf_lossscale.graph_rewrite.errors import unsafe_plan
from tf_lossscale.graph_rewrite.find.regions import Region
from tf_lossscale.graph_rewrite.view import facts
from tf_lossscale.graph_rewrite.view.graph import Body, Library, Node, Value
from tf_lossscale.graph_rewrite.view.op_table import groups_of

#: The power of the scale that a tensor carries; `None` for a zero, which suits any.
Power = int | None


def check_powers(root: Frame, library: Library) -> None:
    """Raises `RewriteError` for a plan whose scaling would change the graph's meaning."""
    powers = _Powers(library)
    for frame in root.walk():
        for region in frame.passes:
            powers.check(frame.body, region)


class _Powers:
    def __init__(self, library: Library) -> None:
        self._library = library

    def check(self, body: Body, region: Region) -> None:
        entering = {edge for edges in region.entries.values() for edge in edges}
        leaving = {edge for exit_ in region.exits.values() for edge in exit_.readers}
        zeros: set[Value] = set()

        def power(node: Node, slot: int) -> Power:
            value = node.inputs[slot]
            carried = value in region.scaled and (node, slot) not in leaving
            if not carried and value.carrier and (value in zeros or facts.is_zero(value)):
                return None
            return carried + ((node, slot) in entering)

        for node in sorted(region.scaled_nodes, key=lambda node: node.position):
            if not (node.backward or facts.widens(node)):
                raise unsafe_plan(node.traced, "an op of the forward pass would run scaled")
            outputs = self._outputs(node, [power(node, slot) for slot in range(len(node.inputs))])
            for value, found in zip(node.outputs, outputs, strict=True):
                zeros.update([value] if found is None else [])
                if found is not None and found != (value in region.scaled):
                    raise unsafe_plan(node.traced, "an output would be unscaled by the wrong power")
        for value in region.scaled:
            if value.node not in region.scaled_nodes:
                raise unsafe_plan(value.node.traced, "a true-size tensor would be unscaled")
            if value in body.outputs and value not in region.exits:
                raise unsafe_plan(value.node.traced, "a scaled tensor would be returned")
            for reader, slot in value.consumers:
                unaffected = (reader, slot) in leaving or facts.ignores_scale(reader)
                if reader in body.live and not (unaffected or reader in region.scaled_nodes):
                    raise unsafe_plan(
                        reader.traced, "a value outside the backward pass would be scaled"
                    )
        for node, _ in entering:
            if node not in region.scaled_nodes:
                raise unsafe_plan(node.traced, "a value outside the backward pass would be scaled")

    def _outputs(self, node: Node, inputs: list[Power]) -> list[Power]:
        if node.type == "IdentityN":
            return inputs
        if node.call is not None and (any(inputs) or node.backward):
            return self._call(node, inputs)
        result: Power = 0
        if facts.makes_zeros(node):
            result = None
        elif not facts.ignores_scale(node):
            options = [
                {inputs[slot] for slot in group} - {None}
                for group in groups_of(node)
                if not any(one for slot, one in enumerate(inputs) if slot not in group)
            ]
            fitting = [powers for powers in options if len(powers) <= 1]
            if any(inputs) and not fitting:
                raise unsafe_plan(
                    node.traced, f"{node.type} is not homogeneous in its scaled inputs"
                )
            result = (
                None if set() in fitting else max((one.pop() or 0 for one in fitting), default=0)
            )
        return [result if value.carrier else 0 for value in node.outputs]

    def _call(self, node: Node, inputs: list[Power]) -> list[Power]:
        assert node.call is not None
        call = node.call
        arguments = inputs[call.first_argument :]
        while True:
            results = [self._function(node, name, arguments) for name in call.functions]
            steering = results.pop() if call.kind == "loop" else inputs[: call.first_argument]
            results += [arguments] if call.kind == "loop" else []
            joined = [set(powers) - {None} for powers in zip(*results, strict=True)]
            if any(steering) or any(len(powers) > 1 for powers in joined):
                raise unsafe_plan(node.traced, "a branch or a loop would depend on the scale")
            outputs = [powers.pop() if powers else None for powers in joined]
            if call.kind != "loop" or outputs == arguments:
                return outputs
            arguments = outputs

    def _function(self, caller: Node, name: str, arguments: list[Power]) -> list[Power]:
        body = self._library.body(caller, name)
        powers = dict(zip(body.inputs, arguments, strict=True))
        for node in body.nodes:
            if node in body.live and node.type != "Placeholder":
                outputs = self._outputs(node, [powers.get(value, 0) for value in node.inputs])
                powers.update(zip(node.outputs, outputs, strict=True))
        return [powers[value] for value in body.outputs]
