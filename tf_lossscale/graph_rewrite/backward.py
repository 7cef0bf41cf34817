"""Finds the backward passes of one graph: their seeds, their ops and their exits."""

from __future__ import annotations

import dataclasses
import itertools
import re
from typing import NamedTuple

import tensorflow as tf

from tf_lossscale._tf.control_flow import in_v1_control_flow
from tf_lossscale.graph_rewrite.linearity import Degree, Linearity
from tf_lossscale.graph_rewrite.masks import disjoint
from tf_lossscale.graph_rewrite.probes import first_forward_values
from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.graph import GRAD_YS, Body, Library, Node, Value, reach

_ONES = re.compile(r"(.*/)?ones(_like)?(_\d+)?")
_HALVES = (tf.float16, tf.bfloat16)
_NOT_LINEAR = (
    "is not known to be linear in the gradient, as in a custom gradient that clips. Scaling would "
    "change it."
)
# How many of the first unexplained backward ops are searched for an `output_gradients` seed.
_SEED_SEARCH_DEPTH = 8


class Seed(NamedTuple):
    """Where a backward pass starts. A user's own tensor is one only for the backward ops."""

    value: Value
    given_by_user: bool = False

    @property
    def readers(self) -> list[tuple[Node, int]]:
        """The inputs that take it as a seed."""
        return [use for use in self.value.consumers if use[0].backward or not self.given_by_user]


@dataclasses.dataclass(eq=False)
class BackwardPass:
    """Ops that are linear in some seeds, and so can run scaled.

    Attributes:
        seeds: The tensors to multiply.
        nodes: The ops that then run scaled.
        scaled: The tensors that carry the scale.
        exits: The gradients that leave, each with the inputs that read it outside.
        probes: Forward values to search for NaN, in place of the loss.
        flaw: An op's name and the reason, if this pass cannot be scaled.
    """

    seeds: list[Seed]
    nodes: set[Node]
    scaled: set[Value] = dataclasses.field(default_factory=set)
    exits: dict[Value, list[tuple[Node, int]]] = dataclasses.field(default_factory=dict)
    probes: list[Value] = dataclasses.field(default_factory=list)
    flaw: tuple[str, str] | None = None

    @property
    def start(self) -> int:
        """The position of the first op."""
        return min(node.position for node in self.nodes)

    @property
    def end(self) -> int:
        """The position after which the verdict can be known."""
        return max(value.node.position for value in self.exits)


class _Solution:
    """The degrees under some seeds, less those that turn out to be part of a forward pass."""

    def __init__(self, body: Body, linearity: Linearity, seeds: list[Seed]) -> None:
        self.body = body
        self.seeds = sorted(seeds, key=lambda seed: min(node.position for node, _ in seed.readers))
        self.inner: set[Node] = set()
        self.dropped = 0
        while True:
            linearity.inner, linearity.factors = 0, {}
            self.degrees = linearity.solve(body, self._given(False), self._given(True))
            self.wanted = self._wanted()
            inner = linearity.inner
            for node, seeds_of_factor in linearity.factors.items():
                if node in self.wanted and self.wanted[node] & self.scaled(node):
                    inner |= seeds_of_factor
            if not inner & ~self.dropped:
                break
            self.dropped |= inner
            self.inner.update(n for n in body.nodes if n.backward and self.scaled(n) & self.dropped)

    def _given(self, by_user: bool) -> dict[Value, Degree]:
        return {
            seed.value: Degree(False, 1 << at, 1 << at)
            for at, seed in enumerate(self.seeds)
            if seed.given_by_user == by_user and not self.dropped >> at & 1
        }

    def scaled(self, node: Node) -> int:
        """The seeds that some output is proportional to."""
        mask = 0
        for value in node.outputs:
            mask |= self.degrees[value].scaled
        return mask

    def _wanted(self) -> dict[Node, int]:
        """For each op, the seeds whose backward pass it leads into; all bits for an inner pass.

        Ops without a backward name count this way: the tape's sums, a custom gradient's body.
        A cast out of half precision is a goal too, or unscaling would underflow before it.
        """
        wanted = dict.fromkeys(self.inner, 1 << len(self.seeds))
        for _ in range(len(self.body.nodes)):
            before = dict(wanted) if self.body.cyclic else wanted
            for node in reversed(self.body.nodes):
                mask = wanted.get(node, 0)
                if node.backward or _widens(node):
                    mask |= self.scaled(node)
                if mask:
                    wanted[node] = mask
                    for value in node.inputs:
                        wanted[value.node] = wanted.get(value.node, 0) | mask
            if before == wanted:
                break
        return wanted

    def unexplained(self) -> list[Node]:
        """Backward ops that compute a gradient which no seed scales."""
        return [
            node
            for node in self.body.nodes
            if node.backward
            and node.inputs
            and node not in self.wanted
            and node in self.body.live
            and any(v.carrier and v.consumers and not self.degrees[v].zero for v in node.outputs)
        ]

    def depends(self, node: Node) -> int:
        """The seeds that the op's inputs change with."""
        mask = 0
        for value in node.inputs:
            mask |= self.degrees[value].depends
        return mask

    def merit(self) -> int:
        """How many backward ops run scaled."""
        return sum(node.backward and self.scaled(node) != 0 for node in self.body.nodes)


def _widens(node: Node) -> bool:
    return node.type == "Cast" and node.inputs[0].dtype in _HALVES


def _default_seeds(body: Body) -> list[Seed]:
    """The ones that a tape or `tf.gradients` starts from."""
    seeds: list[Value] = []
    waiting: list[Value] = []
    for node in body.nodes:
        if node.backward and node.type != "Const" and not node.type.endswith("TensorList"):
            seeds += waiting
            waiting = []
        if len(node.outputs) != 1 or not node.outputs[0].dtype.is_floating:
            continue
        if not node.outputs[0].consumers:
            continue
        if node.backward and GRAD_YS.fullmatch(node.name):
            seeds.append(node.outputs[0])
        elif not node.backward and node.type != "Placeholder" and _ONES.fullmatch(node.name):
            # Ones that were used before the next ones, with no backward op between, are the user's.
            waiting = [
                v for v in waiting if all(n.position > node.position for n, _ in v.consumers)
            ]
            waiting.append(node.outputs[0])
    return [Seed(value) for value in seeds]


def _with_given_seeds(body: Body, linearity: Linearity, solution: _Solution) -> _Solution:
    """Adds `output_gradients`, which bear no name: each is the input that explains the most."""
    while True:
        heads = [node for node in solution.unexplained() if not solution.depends(node)]
        taken = {seed.value for seed in solution.seeds}
        candidates = dict.fromkeys(
            value
            for node in itertools.islice(filter(_outside_inputs, heads), _SEED_SEARCH_DEPTH)
            for value in _outside_inputs(node)
            if value not in taken and not solution.degrees[value].zero
        )
        # Where two explain as much, one that the forward pass never read is the likelier seed.
        ranked = sorted(candidates, key=lambda v: not all(n.backward for n, _ in v.consumers))
        tries = [_Solution(body, linearity, [*solution.seeds, Seed(v, True)]) for v in ranked]
        best = max(tries, key=_Solution.merit, default=solution)
        if len(best.unexplained()) >= len(solution.unexplained()):
            return solution
        solution = best


def _outside_inputs(node: Node) -> list[Value]:
    return [v for v in node.inputs if v.dtype.is_floating and not v.node.backward]


def _region(solution: _Solution) -> tuple[dict[Node, int], list[int]]:
    """The ops to run scaled, each with its seeds, and the sets of seeds that form one pass."""
    region = {
        node: mask
        for node in solution.body.nodes
        if (mask := solution.scaled(node)) & solution.wanted.get(node, 0)
    }
    # Several seeds that meet in one op are one pass, so all that feeds it has to be scaled.
    for node in reach(region, lambda n: [v.node for v in n.inputs if solution.degrees[v].scaled]):
        region[node] = solution.scaled(node)
    groups = disjoint(region.values())
    for node in solution.body.nodes:
        # The tape's last sums: unscaling after them makes one gradient of each variable.
        mask = solution.scaled(node)
        if (
            mask
            and node.type in ("AddN", "UnsortedSegmentSum")
            and any(mask & group == mask for group in groups)
            and all(v.node in region for v in node.inputs if solution.degrees[v].scaled)
        ):
            region[node] = mask
    return region, groups


def _find_exits(found: BackwardPass, group: int, solution: _Solution) -> None:
    body = solution.body
    returned = set(body.outputs)
    for node in sorted(found.nodes, key=lambda node: node.position):
        for value in node.outputs:
            degree = solution.degrees[value]
            outside = [
                (reader, slot)
                for reader, slot in value.consumers
                if reader in body.live
                and reader not in found.nodes
                and reader.type not in op_kinds.SHAPE_ONLY
                and not _tests_for_zero(reader, group, solution)
            ]
            leaves = bool(outside) or value in returned
            if degree.scaled:
                found.scaled.add(value)
                if leaves:
                    found.exits[value] = outside
            if (
                leaves
                and degree.depends & group
                and not (degree.scaled and value.dtype.is_floating)
            ):
                found.flaw = (node.name, f"an output of {node.type} {_NOT_LINEAR}")


def _tests_for_zero(node: Node, group: int, solution: _Solution) -> bool:
    is_test = node.type == "Cast" and node.outputs[0].dtype == tf.bool
    return is_test and bool(solution.wanted.get(node, 0) & group)


def _check(found: BackwardPass, group: int, solution: _Solution, stray: list[Node]) -> None:
    """Notes a reason, if there is one, why scaling this pass would not be safe."""
    for node in stray:
        if solution.depends(node) & group:
            culprit = _first_non_linear(node, group, solution)
            found.flaw = (
                culprit.name,
                f"the backward pass goes through {culprit.type}, which {_NOT_LINEAR}",
            )
            return
    for value in [*found.exits, *(seed.value for seed in found.seeds)]:
        if in_v1_control_flow(value.node.op) and value.node.type != "Exit":
            found.flaw = (
                value.node.name,
                "the backward pass starts or ends inside a TensorFlow 1 loop or cond. Build the "
                "graph with `tf.compat.v1.enable_control_flow_v2()`.",
            )
            return
    end = found.end
    early = [node for uses in found.exits.values() for node, _ in uses if node.position < end]
    for node in reach(early, lambda n: [s for s in n.successors() if s.position <= end]):
        if node in found.nodes:
            found.flaw = (
                node.name,
                "the backward pass waits for an op that reads one of its own gradients.",
            )


def _first_non_linear(node: Node, group: int, solution: _Solution) -> Node:
    def spoilt_inputs(n: Node) -> list[Node]:
        degrees = [(v.node, solution.degrees[v]) for v in n.inputs]
        return [source for source, d in degrees if d.depends & group and not d.scaled]

    return min(reach([node], spoilt_inputs), key=lambda n: n.position)


def find_passes(body: Body, library: Library) -> tuple[list[BackwardPass], set[Node]]:
    """The graph's own backward passes in order, and the backward ops that stay unscaled."""
    if not any(node.backward for node in body.nodes):
        return [], set()
    linearity = Linearity(library)
    solution = _with_given_seeds(body, linearity, _Solution(body, linearity, _default_seeds(body)))
    region, groups = _region(solution)
    stray = solution.unexplained()
    passes = []
    for group in groups:
        seeds = [seed for at, seed in enumerate(solution.seeds) if group >> at & 1]
        found = BackwardPass(seeds, {node for node, mask in region.items() if mask & group})
        _find_exits(found, group, solution)
        if found.exits and any(node.backward for node in found.nodes):
            _check(found, group, solution, stray)
            passes.append(found)
    for found, probes in zip(passes, first_forward_values(body, passes), strict=True):
        found.probes = probes
    unscaled = solution.inner | {node for node in stray if not solution.depends(node)}
    return sorted(passes, key=lambda found: found.start), unscaled
