"""What each write to a variable is computed from, followed through calls, branches and loops."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_lossscale.graph_rewrite.decide.frames import Frame, Framing
from tf_lossscale.graph_rewrite.find.regions import Region
from tf_lossscale.graph_rewrite.find.walker import Walker
from tf_lossscale.graph_rewrite.view import facts, op_kinds
from tf_lossscale.graph_rewrite.view.exchanges import Exchanges
from tf_lossscale.graph_rewrite.view.graph import Body, Edge, Library, Node, Value
from tf_lossscale.graph_rewrite.view.masks import Bits, union
from tf_lossscale.graph_rewrite.view.variables import Variable, bindings, bound

#: Stands among the variables for data: an argument that is no scalar, an iterator or a queue.
BATCH = 1
#: Stands among them for the zeros that differentiation gives where there is no gradient.
ZERO_FILLED = 2
#: Stands among them for data that the step makes itself: a random draw, or a constant array.
MADE = 4
_FILLS = ("Const", "Fill", "ZerosLike")


class Sources(NamedTuple):
    """What a tensor is computed from. Each field is a set, as the bits of an integer.

    A scaled pass's gradient starts afresh: it has its pass, and nothing of the forward pass.

    Attributes:
        passes: Backward passes.
        gradients: Single gradients, until they are reduced to a norm or the like.
        direct: Variables and arguments whose numbers go into it.
        picking: Those that only pick it or draw it, as an index or a seed.
        updated: The variables that were read after the step had written them.
    """

    passes: int = 0
    gradients: int = 0
    direct: int = 0
    picking: int = 0
    updated: int = 0

    @property
    def reads(self) -> int:
        """The variables and arguments, in either role."""
        return self.direct | self.picking

    def as_index(self) -> Sources:
        """The sources of what a tensor with these picks."""
        return self._replace(direct=0, picking=self.reads)


NOTHING = Sources()


def merged(*all_: Sources) -> Sources:
    """The sources of something that is computed from all of these."""
    result = NOTHING
    for one in all_:
        if result is NOTHING:
            result = one
        elif one is not NOTHING:
            a, b, c, d, e = result
            result = Sources(a | one[0], b | one[1], c | one[2], d | one[3], e | one[4])
    return result


class Write(NamedTuple):
    """A variable, and the op that writes it, however deep in calls."""

    variable: Variable
    op: Node


@dataclasses.dataclass
class Effects:
    """What one run of a graph does.

    Attributes:
        writes: Its writes, in order.
        watched: The variables that it reads before a backward pass, as it would a weight.
    """

    outputs: list[Sources] = dataclasses.field(default_factory=list)
    writes: dict[Write, Sources] = dataclasses.field(default_factory=dict)
    read: int = 0
    written: int = 0
    watched: int = 0
    has_pass: bool = False


class Flow:
    """The data flow of a whole step. The copies of a distributed variable share one bit.

    Attributes:
        effects: Those of the outermost graph.
        by_frame: For each frame and variable, the frame's ops that write it, and from what.
        frameless: The calls that write a variable in a function that has no frame.
        forward: All that the backward passes read, and so what their forward passes depend on.
        drawing: The variables that seed a random draw.
        feeding: The passes whose gradients a later pass depends on.
        uncontrolled: The ops that store or exchange a value where no guard can reach.
        half_sums: What each op adds up that sums over replicas or workers in float16.
        exchanged: What all the replicas put into each exchange.
        runs_finished_steps: Whether the graph runs steps that were rewritten before it.
    """

    def __init__(
        self, root: Frame, library: Library, framing: Framing, exchanges: Exchanges
    ) -> None:
        self.library, self.framing, self.exchanges = library, framing, exchanges
        self.passes: Bits[Region] = Bits(root.spans)
        self.gradients: Bits[Value] = Bits(v for region in root.spans for v in region.results)
        scalars = [v for v in root.body.inputs if not v.handle and v.tensor.shape.rank == 0]
        mirrors = dict.fromkeys(variable.mirror for variable in root.variables.values())
        self.things: Bits[object] = Bits(["batch", "zero-filled", "made", *scalars, *mirrors])
        self.variables = list(root.variables.values())
        self.scalar_arguments = self.things.mask(scalars)
        self.trainable = self.things.mask(v.mirror for v in root.variables.values() if v.trainable)
        self.inner = self.passes.mask(region for region in root.spans if region.inner)
        self.by_frame: dict[Frame, dict[Variable, dict[Node, Sources]]] = {}
        self.frameless: set[tuple[Node, Variable]] = set()
        self.uncontrolled: dict[Node, Sources] = {}
        self.half_sums: dict[Node, Sources] = {}
        self.forward = NOTHING
        self.drawing = self.feeding = 0
        self.runs_finished_steps = False
        self.exchanged: dict[int, Sources] = {}
        arguments = [Sources(direct=self.things.bit.get(v, BATCH)) for v in root.body.inputs]
        before = None
        # The first replica's result also holds what the walk comes to later.
        while before != self.exchanged:
            before = dict(self.exchanged)
            self._runs: dict[object, Effects] = {}
            self.effects = self.run(root.body, root, root.variables, arguments)

    def bit(self, variable: Variable) -> int:
        """A variable's bit in `Sources`."""
        return self.things.bit[variable.mirror]

    def run(
        self,
        body: Body,
        frame: Frame | None,
        variables: Mapping[Value, Variable],
        arguments: Sequence[Sources],
    ) -> Effects:
        """The effects of a graph on arguments with these sources."""
        key = body, tuple(variables.values()), tuple(arguments)
        if key not in self._runs:
            self._runs[key] = _Run(self, body, frame, variables, arguments).effects
        return self._runs[key]


class _Run(Walker[Sources]):
    """One walk through a graph."""

    def __init__(
        self,
        flow: Flow,
        body: Body,
        frame: Frame | None,
        variables: Mapping[Value, Variable],
        arguments: Sequence[Sources],
    ) -> None:
        self._flow, self._body, self._frame, self._variables = flow, body, frame, variables
        self._roots = flow.library.resources(body)
        parameters = zip(body.inputs, arguments, strict=True)
        self._updated_before = union(one.updated for value, one in parameters if value.handle)
        self._region_of: dict[Node, Region] = {}
        self._given: dict[Edge, Sources] = {}
        self._starts: set[Node] = set()
        self._callees: dict[tuple[Node, int], Effects] = {}
        for region in frame.regions if frame else ():
            self._note(region)
        self.effects = Effects()
        self.effects.outputs = self.walk(body, arguments)

    def _note(self, region: Region) -> None:
        own = [seed.node for seed in region.seeds if seed.node.backward]
        self._region_of.update(dict.fromkeys([*own, *region.nodes], region))
        # The first op may be for a gradient that nothing uses, such as a constant factor's.
        self._starts.add(next((n for n in region.nodes if n in self._body.live), region.first))
        for value, exit_ in region.exits.items():
            if exit_.is_given:
                self._given.update(dict.fromkeys(exit_.readers, self._gradient(region, value)))

    def _gradient(self, region: Region, value: Value) -> Sources:
        return Sources(self._flow.passes.bit[region], self._flow.gradients.bit.get(value, 0))

    def _variable(self, value: Value) -> Variable | None:
        return self._variables.get(self._roots.get(value, value))

    def join(self, first: Sources, second: Sources) -> Sources:
        return merged(first, second)

    def read(self, value: Value, found: Sources | None) -> Sources:
        if value not in self._roots:
            is_fed = found is None and value.node.type == "Placeholder"
            return Sources(direct=BATCH) if is_fed else found or NOTHING
        variable = self._variable(value)
        if variable is None:
            return Sources(direct=BATCH)
        bit = self._flow.bit(variable)
        return Sources(direct=bit, updated=bit & (self.effects.written | self._updated_before))

    def _watch(self, read: int) -> None:
        """Notes a pass's start. What is written by now is a slot or a statistic, not a weight."""
        self.effects.watched |= read & (self._flow.trainable | ~self.effects.written)
        self.effects.has_pass = True

    def visit(self, node: Node, inputs: list[Sources]) -> list[Sources]:
        if self._given:
            given = (self._given.get((node, slot), NOTHING) for slot in range(len(inputs)))
            inputs = list(map(merged, inputs, given))
        if node in self._starts:
            self._watch(self.effects.read)
        outputs = super().visit(node, inputs)
        if node in self._region_of:
            outputs = self._in_pass(self._region_of[node], node, merged(*inputs), outputs)
        elif node.backward and node.type in _FILLS and facts.is_zero(node.outputs[0]):
            return [Sources(direct=ZERO_FILLED)]
        if (exchange := self._flow.exchanges.of(node)) is not None:
            exchanged = self._flow.exchanged
            exchanged[exchange] = merged(exchanged.get(exchange, NOTHING), *outputs)
            return [exchanged[exchange]] * len(outputs)
        return outputs

    def _in_pass(
        self, region: Region, node: Node, read: Sources, outputs: list[Sources]
    ) -> list[Sources]:
        flow = self._flow
        own = flow.passes.bit[region]
        if region.inner:
            kept = [sources._replace(gradients=0) for sources in outputs]
        else:
            earlier = Sources(passes=read.passes & ~flow.inner)
            flow.forward = merged(flow.forward, read)
            flow.feeding |= earlier.passes & ~own
            kept = [earlier] * len(outputs)
        return [
            merged(base, self._gradient(region, value)) if value.carrier else plain
            for value, base, plain in zip(node.outputs, kept, outputs, strict=True)
        ]

    def op(self, node: Node, inputs: list[Sources]) -> list[Sources]:
        is_loop = node.type in op_kinds.DATASET_LOOPS
        if is_loop and self._flow.framing.is_finished_dataset_loop(node):
            return self._finished(node, inputs)
        return [self._result(node, inputs)] * len(node.outputs)

    def _result(self, node: Node, inputs: list[Sources]) -> Sources:
        kind = node.type
        if kind == "Const":
            (value,) = node.outputs
            return Sources(direct=MADE) if value.numeric and value.tensor.shape.rank else NOTHING
        if kind in op_kinds.UNSEEDED_DRAWS:
            return Sources(direct=MADE)
        if not inputs or kind in op_kinds.SHAPE_ONLY:
            return NOTHING
        if kind in op_kinds.ALIASES and node.outputs[0] in self._roots:
            return NOTHING
        written: list[Value] = []
        for slot, value in enumerate(node.inputs):
            if value in self._roots and facts.writes(node, slot):
                written.append(value)
            elif value in self._roots:
                self.effects.read |= inputs[slot].direct
        if kind in op_kinds.DRAWS:
            self._flow.drawing |= union(one.reads for one in inputs)
        # A variable is not among its own sources for being assigned, or added to.
        used = [
            one.as_index() if self._picks(node, slot, inputs) else one
            for slot, one in enumerate(inputs)
            if one is not NOTHING and (slot or not written or not self._variable(written[0]))
        ]
        sources = merged(*used)
        for handle in written:
            if (variable := self._variable(handle)) is not None:
                self._write(node, Write(variable, node), sources)
            elif op_kinds.VARIABLE_WRITES.fullmatch(kind) or op_kinds.TABLE_WRITES.fullmatch(kind):
                self._lose_control(node, sources)
        if written and node.outputs:
            sources = merged(sources, inputs[0])
        if op_kinds.is_collective(kind):
            self._lose_control(node, sources)
        if facts.sums_over_replicas(node) and any(v.dtype == tf.float16 for v in node.inputs):
            self._flow.half_sums[node] = merged(self._flow.half_sums.get(node, NOTHING), sources)
        return sources._replace(gradients=0) if kind in op_kinds.REDUCTIONS else sources

    def _picks(self, node: Node, slot: int, inputs: list[Sources]) -> bool:
        """Whether an input is an index, a seed or a choice between pieces of data."""
        value = node.inputs[slot]
        if value.carrier or (value.handle and not value.dtype.is_integer):
            return False
        if node.type in op_kinds.PICKS:
            return slot > 0
        if node.type in ("Select", "SelectV2"):
            return slot == 0 and self._are_data(inputs[1:], node.outputs)
        if not value.dtype.is_integer or node.type in ("Cast", "Bitcast"):
            return False
        variable, number = self._variable(node.inputs[0]), value.dtype.base_dtype
        into_floats = variable is not None and variable.spec.dtype.is_floating
        # Arithmetic and comparisons only pass a number on. Pixels or a file's name are looked up.
        looks_up = any(output.dtype.base_dtype not in (number, tf.bool) for output in node.outputs)
        return into_floats or node.type in op_kinds.PYTHON or looks_up

    def _are_data(self, choices: Iterable[Sources], results: Iterable[Value]) -> bool:
        no_variable = not merged(*choices).direct & ~(BATCH | MADE | self._flow.scalar_arguments)
        return no_variable and any(value.tensor.shape.rank != 0 for value in results)

    def _lose_control(self, node: Node, sources: Sources) -> None:
        uncontrolled = self._flow.uncontrolled
        uncontrolled[node] = merged(uncontrolled.get(node, NOTHING), sources)

    def _write(self, node: Node, write: Write, sources: Sources) -> None:
        self.effects.written |= self._flow.bit(write.variable)
        self.effects.writes[write] = merged(self.effects.writes.get(write, NOTHING), sources)
        if self._frame is not None:
            nodes = self._flow.by_frame.setdefault(self._frame, {}).setdefault(write.variable, {})
            nodes[node] = merged(nodes.get(node, NOTHING), sources)

    def _finished(self, node: Node, inputs: list[Sources]) -> list[Sources]:
        """Steps that are rewritten already look after their own writes."""
        self._flow.runs_finished_steps = True
        return [merged(Sources(direct=BATCH), *inputs)] * len(node.outputs)

    def call(self, node: Node, inputs: list[Sources]) -> list[Sources]:
        assert node.call is not None
        call = node.call
        if all(self._flow.framing.is_finished(node, name) for name in call.bodies):
            return self._finished(node, inputs)
        outputs, steerers = self.cross(node, inputs)
        steering = merged(*steerers)
        if call.kind == "branch" and (
            node.inputs[0].dtype.is_integer or self._are_data(inputs[1:], node.outputs)
        ):
            steering = steering.as_index()
        for at in range(len(call.functions)):
            self._take_over(node, at, steering)
        return [merged(one, steering) for one in outputs]

    def function(self, call: Node, at: int, arguments: list[Sources]) -> list[Sources]:
        flow, frame = self._flow, self._frame and self._frame.child(call, at)
        body = frame.body if frame else flow.library.callee(call, at)
        variables = bound(body, bindings(flow.library, self._body, self._variables, call))
        self._callees[call, at] = flow.run(body, frame, variables, arguments)
        return self._callees[call, at].outputs

    def _take_over(self, call: Node, at: int, steering: Sources) -> None:
        """What one of a call's functions reads and writes, the call does."""
        effects = self._callees[call, at]
        if effects.has_pass:
            self._watch(self.effects.read | effects.watched)
        self.effects.read |= effects.read
        for write, sources in effects.writes.items():
            self._write(call, write, merged(sources, steering))
            if not (self._frame and self._frame.child(call, at)):
                self._flow.frameless.add((call, write.variable))
