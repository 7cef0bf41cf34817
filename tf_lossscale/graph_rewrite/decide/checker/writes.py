"""Confirms that each write downstream of a backward op is measured and guarded."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from tf_lossscale.graph_rewrite.decide.checker.marking import Marking
from tf_lossscale.graph_rewrite.decide.frames import Frame, Framing
from tf_lossscale.graph_rewrite.errors import unsafe_plan
from tf_lossscale.graph_rewrite.find.regions import Region
from tf_lossscale.graph_rewrite.view import facts, op_kinds
from tf_lossscale.graph_rewrite.view.exchanges import Exchanges
from tf_lossscale.graph_rewrite.view.graph import Body, Library, Node, Value
from tf_lossscale.graph_rewrite.view.variables import Variable, bindings, bound

#: The passes whose measured gradients a tensor follows from; `None` stands for an unmeasured one.
Taint = frozenset[Region | None]
#: The taint of each write, by its variable and its op.
Writes = dict[tuple[Variable, Node], Taint]
_CLEAN: Taint = frozenset()


@dataclasses.dataclass
class _Shared:
    """What the walks through one plan share.

    `stored` is the taint of each step's variables, and of each exchange between replicas.
    """

    library: Library
    framing: Framing
    exchanges: Exchanges
    weights: Collection[Variable]
    stored: dict[tuple[Frame, Variable] | int, Taint] = dataclasses.field(default_factory=dict)
    walks: dict[object, _Walk] = dataclasses.field(default_factory=dict)


def check_writes(
    root: Frame,
    library: Library,
    framing: Framing,
    exchanges: Exchanges,
    weights: Collection[Variable],
    exempt: Collection[Variable],
) -> None:
    """Raises `RewriteError` for a plan that could let a bad gradient into a variable.

    Args:
        root: The plan.
        library: The functions that it calls.
        framing: Knows which of them were rewritten earlier.
        exchanges: The collectives that meet.
        weights: The variables from which a forward pass starts afresh.
        exempt: The variables that a skipped step is meant to write.
    """
    shared, stored = _Shared(library, framing, exchanges, weights), None
    # A gradient may reach a weight through a slot that is written later in the graph.
    while stored != shared.stored:
        stored, shared.walks = dict(shared.stored), {}
        clean = [_CLEAN] * len(root.body.inputs)
        walk = _Walk(shared, root.body, root, root, root.variables, clean, own_passes=True)
    for (variable, node), taint in walk.unguarded.items():
        if None in taint:
            raise unsafe_plan(node.traced, f"a gradient would reach {variable.name} unmeasured")
        if taint and variable not in exempt:
            raise unsafe_plan(node.traced, f"a skipped step would still write {variable.name}")


class _Walk(Marking[Region | None]):
    """Finds the taint of a graph's `outputs`, and of the writes that it leaves `unguarded`.

    Without `own_passes` the graph is the inside of one backward op, and starts no gradient.
    """

    def __init__(
        self,
        shared: _Shared,
        body: Body,
        frame: Frame | None,
        step: Frame,
        variables: Mapping[Value, Variable],
        arguments: Sequence[Taint],
        own_passes: bool,
    ) -> None:
        super().__init__()
        self._shared, self._body, self._frame, self._step = shared, body, frame, step
        self._variables, self._own_passes = variables, own_passes
        roots = shared.library.resources(body)
        self._behind = {v: variables[root] for v, root in roots.items() if root in variables}
        regions, passes = (frame.regions, frame.passes) if frame else ([], [])
        exits = [(value, one, r) for r in passes for value, one in r.exits.items()]
        self._measured = {value: r for value, one, r in exits if not one.is_given}
        self._given = {edge: r for _, one, r in exits if one.is_given for edge in one.readers}
        self._as_forward = {
            node
            for region in regions
            if region not in passes
            for node in (*region.nodes, *(seed.node for seed in region.seeds))
        }
        self._callees: dict[tuple[Node, int], _Walk] = {}
        self.unguarded: Writes = {}
        self.outputs = self.run(body, arguments)

    def marks_on(self, value: Value) -> Taint:
        if value in self._behind:
            return self._shared.stored.get((self._step, self._behind[value]), _CLEAN)
        return self._marks.get(value, _CLEAN)

    def visit(self, node: Node) -> list[Taint]:
        if self._frame and self._frame.rounds:
            self._step = self._frame.round_of(node)
        inputs = list(map(self.marks_on, node.inputs))
        for slot in range(len(inputs)) if self._given else ():
            inputs[slot] |= {self._given[node, slot]} if (node, slot) in self._given else _CLEAN
        if node.call is not None:
            outputs = self._call(node, inputs)
        elif (exchange := self._shared.exchanges.of(node)) is not None:
            stored = self._shared.stored
            stored[exchange] = stored.get(exchange, _CLEAN).union(*inputs)
            outputs = [stored[exchange]] * len(node.outputs)
        elif node.backward or any(inputs) or (node.inputs and node.inputs[0] in self._behind):
            taint = _CLEAN if node.type in op_kinds.SHAPE_ONLY else _CLEAN.union(*inputs)
            outputs = inputs if node.type == "IdentityN" else [taint] * len(node.outputs)
            for slot, value in enumerate(node.inputs):
                if value in self._behind and facts.writes(node, slot):
                    self._write(node, {(self._behind[value], node): taint})
        else:
            return [_CLEAN] * len(node.outputs)
        return list(map(self._leaving, node.outputs, outputs))

    def _leaving(self, value: Value, taint: Taint) -> Taint:
        """An output's taint, given that of what it is computed from."""
        node = value.node
        if value in self._measured:
            return taint - {None} | {self._measured[value]}
        if node in self._as_forward or (node.backward and not value.carrier):
            return taint - {None}
        starts = self._own_passes and node.backward and (node.named or node.is_seed)
        if starts and value.numeric and None not in taint and not facts.is_zero(value):
            return taint | {None}
        return taint

    def _write(self, node: Node, writes: Writes) -> None:
        stored = self._shared.stored
        for (variable, op), taint in writes.items():
            if node.backward:  # An island's own write. What enters an island is measured.
                taint -= {None}
            if taint and variable not in self._shared.weights and not self._is_a_step(node):
                stored[self._step, variable] = stored.get((self._step, variable), _CLEAN) | taint
            guard = self._frame.round_of(node).guards.get(variable) if self._frame else None
            if guard is not None and node in guard.writes and not guard.mends:
                taint = taint.difference(guard.passes)
            self.unguarded[variable, op] = self.unguarded.get((variable, op), _CLEAN) | taint

    def _is_a_step(self, node: Node) -> bool:
        return self._frame is not None and any(child.owned for child in self._frame.below(node))

    def _call(self, node: Node, inputs: list[Taint]) -> list[Taint]:
        assert node.call is not None
        call, shared = node.call, self._shared
        if all(shared.framing.is_finished(node, name) for name in call.bodies):
            return [_CLEAN.union(*inputs)] * len(node.outputs)
        outputs, deciding = self.through(node, inputs)
        for at in range(len(call.functions)):
            writes = self._callees[node, at].unguarded
            self._write(node, {key: taint | deciding for key, taint in writes.items()})
        return [taint | deciding for taint in outputs]

    def enter(self, call: Node, at: int, arguments: list[Taint]) -> list[Taint]:
        shared, frame = self._shared, self._frame and self._frame.child(call, at)
        body = frame.body if frame else shared.library.callee(call, at)
        step = frame if frame and frame.owned else self._step
        own_passes = self._own_passes and not call.backward
        variables = bindings(shared.library, self._body, self._variables, call)
        # A variable's taint is in `stored`, where the function looks it up.
        pairs = zip(variables, arguments, strict=True)
        arguments = [_CLEAN if variable else taint for variable, taint in pairs]
        key = body, step, variables, tuple(arguments), own_passes
        if key not in shared.walks:
            inside = bound(body, variables)
            shared.walks[key] = _Walk(shared, body, frame, step, inside, arguments, own_passes)
        self._callees[call, at] = shared.walks[key]
        return shared.walks[key].outputs
