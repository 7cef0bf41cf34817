"""Follows gradients from their seeds through the backward ops."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from tf_lossscale.graph_rewrite.find.homogeneity import Homogeneity, Size
from tf_lossscale.graph_rewrite.find.walker import until_settled
from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.facts import ignores_scale, is_zero, widens
from tf_lossscale.graph_rewrite.view.graph import Body, Edge, Node, Value
from tf_lossscale.graph_rewrite.view.masks import union
from tf_lossscale.graph_rewrite.view.op_table import groups_of


@dataclasses.dataclass
class Carrier:
    """A backward op that a gradient goes through.

    Attributes:
        seeds: The seeds that it follows from, a bit for each.
        slots: The inputs that bring it gradients.
        gradients: The outputs that are gradients.
        homogeneous: Whether it could run scaled.
    """

    seeds: int
    slots: tuple[int, ...]
    gradients: list[Value]
    homogeneous: bool


class Tracking:
    """The ops that follow from some seeds. A seed that is `None` is left out.

    Attributes:
        carriers: Those ops, in order.
        seeds_of: For each gradient, the seeds that it follows from.
        differentiated: The seeds whose pass a later pass differentiates, as for a penalty.
    """

    def __init__(
        self,
        body: Body,
        homogeneity: Homogeneity,
        seeds: Sequence[Value | None],
        given: Mapping[Value, list[Edge]],
    ) -> None:
        self._homogeneity = homogeneity
        self._given: dict[Edge, int] = {}
        self._zeros: set[Value] = set()
        self.seeds_of: dict[Value, int] = {}
        self.carriers: dict[Node, Carrier] = {}
        self.differentiated = 0
        for at, seed in enumerate(seeds):
            if seed is not None and seed in given:
                self._given.update(dict.fromkeys(given[seed], 1 << at))
            elif seed is not None:
                self.seeds_of[seed] = 1 << at
        self._guessed = union(self._given.values())
        nodes = [n for n in body.nodes if (n.backward and not n.is_seed) or widens(n)]
        for node in until_settled(body, nodes, self.seeds_of.copy):
            self._visit(node)
        self.carriers = {node: self.carriers[node] for node in nodes if node in self.carriers}

    def _visit(self, node: Node) -> None:
        seeds = [
            self._given.get((node, slot)) or self.seeds_of.get(value, 0)
            for slot, value in enumerate(node.inputs)
        ]
        if not any(seeds) or ignores_scale(node):
            return
        slots = self._without_factors(node, seeds)
        sizes = self._sizes(node, slots)
        outputs = self._homogeneity.outputs(node, sizes)
        gradients = [value for value in node.outputs if value.carrier]
        if outputs is not None:
            by_size = list(zip(node.outputs, outputs, strict=True))
            gradients = [value for value, size in by_size if size is Size.SCALED]
            self._zeros.update(value for value, size in by_size if size is Size.ZERO)
        # In a TensorFlow 1 loop or branch, a check cannot be taken out of the way of an overflow.
        raises = node.type in op_kinds.NUMERIC_CHECKS and node.outputs[0].enclosed
        mask = union(seeds[slot] for slot in slots)
        slots = tuple(slot for slot, size in enumerate(sizes) if size is Size.SCALED)
        self.carriers[node] = Carrier(mask, slots, gradients, outputs is not None and not raises)
        self.seeds_of.update(dict.fromkeys(gradients, mask))

    def _groups(self, node: Node) -> list[tuple[int, ...]]:
        return [self._homogeneity.gradient_slots(node)] if node.call else groups_of(node)

    def _without_factors(self, node: Node, seeds: list[int]) -> tuple[int, ...]:
        """The inputs with gradients, less those of an earlier pass that only serve as factors."""
        slots = tuple(slot for slot, mask in enumerate(seeds) if mask)
        latest = max(slots, key=seeds.__getitem__)
        group = next((group for group in self._groups(node) if latest in group), slots)
        own = union(seeds[slot] for slot in group)
        factors = [slot for slot in slots if slot not in group and not seeds[slot] & own]
        for slot in factors:
            # A result of the earlier pass may be plain data to this one. Its insides cannot be.
            value = node.inputs[slot]
            inside = all(reader.backward for reader, _ in value.consumers)
            if inside and not (own & self._guessed and _of_one_call(node, value.node)):
                self.differentiated |= seeds[slot]
        return tuple(slot for slot in slots if slot not in factors)

    def _sizes(self, node: Node, slots: tuple[int, ...]) -> list[Size]:
        """The inputs' sizes if the op ran scaled. All terms of a tape's sum are then scaled."""
        sizes = [Size.SCALED if slot in slots else Size.TRUE for slot in range(len(node.inputs))]
        everything = tuple(range(len(sizes)))
        together = next((group for group in self._groups(node) if slots[0] in group), ())
        for slot in everything if node.call or node.type == "IdentityN" else together:
            value = node.inputs[slot]
            if sizes[slot] is Size.TRUE and value.carrier:
                if value in self._zeros or is_zero(value):
                    sizes[slot] = Size.ZERO
                elif (node.type == "AddN" or node.call) and slot in together and value.numeric:
                    sizes[slot] = Size.TRUE if value.enclosed else Size.SCALED
        return sizes


def _of_one_call(node: Node, other: Node) -> bool:
    """Whether one differentiation made both ops. A wrong guess at a seed splits its pass in two."""
    return node.stack.known and node.stack.users_lines == other.stack.users_lines
