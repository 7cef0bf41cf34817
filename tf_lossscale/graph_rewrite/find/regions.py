"""The backward passes of one graph: what runs scaled, what does not, and where the two meet.

    seed --(x S)--> A --(/ S)--> clip --(x S)--> B --(/ S)--> the optimizer
           entry         exit   island   entry        exit

Whichever ops are chosen, the graph means the same as long as each scaled op is homogeneous in
the inputs that are scaled.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container

from tf_lossscale.graph_rewrite.find.homogeneity import Homogeneity
from tf_lossscale.graph_rewrite.find.losses import Losses
from tf_lossscale.graph_rewrite.find.probes import Probes
from tf_lossscale.graph_rewrite.find.seeds import given_seeds
from tf_lossscale.graph_rewrite.find.tracking import Carrier, Tracking
from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.facts import ignores_scale
from tf_lossscale.graph_rewrite.view.graph import Body, Edge, Library, Node, Value, reach
from tf_lossscale.graph_rewrite.view.masks import disjoint


@dataclasses.dataclass
class Exit:
    """A gradient that is measured, and unscaled if it is scaled.

    Attributes:
        readers: The inputs that take it at its true size.
        is_result: Whether it leaves the pass, and does not only enter an island.
        is_given: Whether it is the user's own tensor, which is watched but never replaced.
    """

    readers: list[Edge]
    is_result: bool
    is_given: bool = False


@dataclasses.dataclass(eq=False)
class Region:
    """One backward pass.

    Attributes:
        seeds: The tensors that it starts from.
        nodes: The ops that its gradients go through, in order.
        scaled_nodes: Those that run scaled. The others are in `islands`.
        scaled: The tensors that then carry the scale.
        entries: The true-size tensors to multiply, each with the inputs that take the product.
        exits: The gradients to measure.
        islands: The connected groups of ops that run at true size.
        losses: What it differentiates, where that is known.
        probes: Otherwise, forward values to search for NaN.
        inner: Whether it is differentiated again, and so is part of a forward pass.
    """

    seeds: list[Value]
    nodes: list[Node]
    scaled_nodes: set[Node] = dataclasses.field(default_factory=set)
    scaled: set[Value] = dataclasses.field(default_factory=set)
    entries: dict[Value, list[Edge]] = dataclasses.field(default_factory=dict)
    exits: dict[Value, Exit] = dataclasses.field(default_factory=dict)
    islands: list[list[Node]] = dataclasses.field(default_factory=list)
    losses: list[Value] = dataclasses.field(default_factory=list)
    probes: list[Value] = dataclasses.field(default_factory=list)
    inner: bool = False

    @property
    def first(self) -> Node:
        """The first op, which for a pass with no other is its seed."""
        return self.nodes[0] if self.nodes else self.seeds[0].node

    @property
    def end(self) -> int:
        """The position after which the verdict can be known."""
        return max(value.node.position for value in self.exits)

    @property
    def results(self) -> list[Value]:
        """The gradients that leave the pass."""
        return [value for value, exit_ in self.exits.items() if exit_.is_result]


def find_regions(body: Body, library: Library) -> list[Region]:
    """The graph's own backward passes, in order."""
    if not any(node.backward for node in body.nodes):
        return []
    homogeneity = Homogeneity(library)
    given = given_seeds(body, homogeneity)
    starts = {node.outputs[0]: node.position for node in body.nodes if node.is_seed}
    starts.update({value: min(n.position for n, _ in edges) for value, edges in given.items()})
    seeds = sorted(starts, key=starts.__getitem__)

    def track(mask: int) -> Tracking:
        chosen = [seed if mask >> at & 1 else None for at, seed in enumerate(seeds)]
        return Tracking(body, homogeneity, chosen, given)

    everything = (1 << len(seeds)) - 1
    tracking, inner = track(everything), 0
    while tracking.differentiated:
        inner |= tracking.differentiated
        tracking = track(everything & ~inner)
    regions = _regions(body, tracking, seeds, everything & ~inner)
    if inner:
        earlier = track(inner)
        for node in tracking.carriers:
            earlier.carriers.pop(node, None)
        for region in _regions(body, earlier, seeds, inner):
            region.inner = True
            regions.append(region)
    losses, probes = Losses(body), Probes(body, library)
    for region in regions:
        region.losses = losses.of(region.seeds)
        if not region.losses:
            region.probes = probes.choose(region.seeds, region.nodes, region.end)
    return sorted(regions, key=lambda region: region.first.position)


def _regions(body: Body, tracking: Tracking, seeds: list[Value], mask: int) -> list[Region]:
    """Seeds that meet in one op make one pass."""
    single = [1 << at for at in range(len(seeds)) if mask >> at & 1]
    regions = []
    for group in disjoint([*single, *(carrier.seeds for carrier in tracking.carriers.values())]):
        carriers = {node: one for node, one in tracking.carriers.items() if one.seeds & group}
        region = Region([seed for at, seed in enumerate(seeds) if group >> at & 1], list(carriers))
        region.scaled_nodes = _scaled_nodes(body, carriers)
        _connect(body, region, carriers)
        region.islands = _connected(
            [node for node in carriers if node not in region.scaled_nodes and node in body.live]
        )
        if region.exits:
            regions.append(region)
    return regions


def _scaled_nodes(body: Body, carriers: dict[Node, Carrier]) -> set[Node]:
    """The homogeneous ops, less those that cannot be cut off from an island or are part of one."""
    scaled = {node for node, carrier in carriers.items() if carrier.homogeneous}
    if len(scaled) < len(carriers):
        scaled -= _between_islands(carriers, scaled)
    flows = _array_flows(carriers)
    bound: dict[Node, list[Node]] = {node: [] for node in carriers}
    stuck = set(carriers) - scaled
    for node, carrier in carriers.items():
        for value in (node.inputs[slot] for slot in carrier.slots):
            if not value.can_be_cut or value in flows:
                if value.node in carriers:
                    bound[node].append(value.node)
                    bound[value.node].append(node)
                else:
                    stuck.add(node)
        for value in (v for v in carrier.gradients if not v.can_be_cut or v in flows):
            if value in body.outputs or _other_readers(body, value, carriers, carriers):
                stuck.add(node)
    return scaled - reach(stuck, bound.__getitem__)


def _between_islands(carriers: dict[Node, Carrier], homogeneous: set[Node]) -> set[Node]:
    """The ops of a custom gradient that only lead from one of its islands to the next.

    The sum in `clip_by_norm` is one. It is no gradient, and might overflow if it were scaled.
    """

    def sources(node: Node) -> list[Node]:
        nodes = (node.inputs[slot].node for slot in carriers[node].slots)
        return [source for source in nodes if source in homogeneous]

    def readers(node: Node) -> list[Node]:
        return [reader for value in carriers[node].gradients for reader, _ in value.consumers]

    fed = [
        node
        for node in homogeneous
        if any(node.inputs[slot].node not in carriers for slot in carriers[node].slots)
    ]
    wanted = [n for n in homogeneous if n.named or not all(r in carriers for r in readers(n))]
    useful = reach(wanted, sources)
    onward = reach([*fed, *useful], lambda node: [n for n in readers(node) if n in homogeneous])
    return homogeneous - onward


def _array_flows(carriers: dict[Node, Carrier]) -> set[Value]:
    """The scalars that stand for TensorFlow 1 arrays. Multiplying one would change nothing."""

    def onward(node: Node) -> list[Node]:
        readers = (reader for value in node.outputs for reader, _ in value.consumers)
        return [n for n in readers if n in carriers and n.type not in op_kinds.ARRAY_READS]

    writes = [node for node in carriers if node.type in op_kinds.ARRAY_WRITES]
    return {value for node in reach(writes, onward) for value in node.outputs}


def _other_readers(
    body: Body, value: Value, nodes: Container[Node], carriers: dict[Node, Carrier]
) -> list[Edge]:
    """The inputs that use a value's numbers, other than as a gradient of one of `nodes`."""
    return [
        (reader, slot)
        for reader, slot in value.consumers
        if reader in body.live
        and not (reader in nodes and slot in carriers[reader].slots)
        and not ignores_scale(reader)
    ]


def _connect(body: Body, region: Region, carriers: dict[Node, Carrier]) -> None:
    """Finds the entries and the exits."""
    scaled_nodes, returned = region.scaled_nodes, set(body.outputs)
    region.scaled = {value for node in scaled_nodes for value in carriers[node].gradients}
    for node in (node for node in carriers if node in scaled_nodes):
        for slot in carriers[node].slots:
            if node.inputs[slot] not in region.scaled:
                region.entries.setdefault(node.inputs[slot], []).append((node, slot))
    for seed in region.seeds:
        _exit_at_seed(body, region, carriers, seed)
    for value in (value for carrier in carriers.values() for value in carrier.gradients):
        inside = scaled_nodes if value in region.scaled else carriers
        readers = _other_readers(body, value, inside, carriers)
        is_result = value in returned or any(reader not in carriers for reader, _ in readers)
        if readers or is_result:
            # What a custom gradient computes from a gradient goes back into the same pass.
            is_result &= not all(reader.backward for reader, _ in readers) or value in returned
            region.exits[value] = Exit(readers, is_result)


def _exit_at_seed(body: Body, region: Region, carriers: dict[Node, Carrier], seed: Value) -> None:
    """A seed is itself the gradient of a term that was simply added, and may enter an island."""
    readers = _other_readers(body, seed, region.scaled_nodes, carriers)
    if not seed.node.backward:
        # Whatever read the user's tensor before the pass did not take it for a gradient.
        start = region.first.position
        readers = [
            (reader, slot)
            for reader, slot in readers
            if (slot in carriers[reader].slots if reader in carriers else not reader.backward)
            and reader.position >= start
        ]
    is_result = any(not reader.backward for reader, _ in readers)
    is_constant = not any(
        value.carrier and value.node.type != "Const" for value in seed.node.inputs
    )
    if is_result or (readers and not (seed.node.is_seed and is_constant)):
        region.exits[seed] = Exit(readers, is_result, is_given=not seed.node.backward)


def _connected(nodes: list[Node]) -> list[list[Node]]:
    members, groups = set(nodes), []

    def neighbours(node: Node) -> set[Node]:
        return members.intersection([*node.predecessors(), *node.successors()])

    for node in nodes:
        if node in members:
            group = reach([node], neighbours)
            members.difference_update(group)
            groups.append(sorted(group, key=lambda member: member.position))
    return groups
