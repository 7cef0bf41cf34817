"""What each variable write depends on, followed through variables and nested functions."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_lossscale.graph_rewrite.backward import BackwardPass
from tf_lossscale.graph_rewrite.masks import bits_of, union
from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.graph import Body, Library, Node, Value


class Sources:
    """Hands out one bit for each thing that a value can depend on, across all graphs.

    Attributes:
        passes: The bits of backward passes.
        gradients: The bits of single gradients, which serve to name them.
        seconds: Each thing's second bit, next to its first. For a pass it means "by way of a weight
            that the pass trained"; for a variable or an input, "and not by picking data".
    """

    def __init__(self, library: Library) -> None:
        self.library = library
        self.passes = 0
        self.gradients = 0
        self.seconds = 0
        self.bit: dict[object, int] = {}
        self.thing: dict[int, object] = {}
        self._summaries: dict[str, Flow] = {}

    def add(self, thing: object) -> int:
        """A new bit."""
        bit = self.bit[thing] = 1 << 2 * len(self.thing)
        self.thing[bit] = thing
        self.seconds |= bit << 1
        return bit

    def indirect(self, mask: int) -> int:
        """`mask` for data that was picked, or drawn, with a value that has `mask`."""
        return mask & ~(self.seconds ^ self.passes << 1)

    def summary(self, caller: Node, name: str) -> Flow:
        """The flow of a called function that holds no backward pass to scale."""
        if name not in self._summaries:
            self._summaries[name] = Flow(self.library.body(caller, name), self)
        return self._summaries[name]


@dataclasses.dataclass(eq=False)
class Unscaled:
    """Backward ops that stay unscaled. They are followed like a pass, and must train nothing."""

    nodes: set[Node]


class Flow:
    """The dependencies in one graph. A variable is the `Value` where it first appears.

    Attributes:
        bit: The bit of each input and variable.
        held: For each written variable, all that its writes depend on.
        writes: For each written variable, the ops that write it.
        trained: For each weight, the passes that train it. A weight is a variable that is read
            before a backward pass and written from that pass's gradients.
        feeding: The passes whose gradients a later pass depends on.
        forward: All that the backward passes read, and so what their forward passes depend on.
        uncontrolled: The ops that store or exchange a value where no guard can reach, each with
            what the value depends on.
    """

    def __init__(
        self,
        body: Body,
        sources: Sources,
        passes: Sequence[BackwardPass] = (),
        unscaled: Unscaled | None = None,
        children: Mapping[Node, Sequence[Flow | None]] | None = None,
    ) -> None:
        self._sources = sources
        self._children = children or {}
        self._roots = sources.library.resources(body)
        self._masks: dict[Value, int] = {}
        self._read = self._written = self._weights = self._slots = 0
        self._watched: dict[int, int] = {}
        self.inputs = body.inputs
        self.bit = {value: sources.add((self, value)) for value in body.inputs}
        self.held: dict[Value, int] = {}
        self.writes: dict[Value, list[Node]] = {}
        self.trained: dict[Value, int] = {}
        self.uncontrolled: dict[Node, int] = {}
        self.feeding = self.forward = 0
        self._masks.update((value, 3 * bit) for value, bit in self.bit.items())
        self._tensor_inputs = sum(bit for value, bit in self.bit.items() if not value.handle)
        self._given_seeds = {sd.value for p in passes for sd in p.seeds if sd.given_by_user}
        self._pass_of: dict[Node, int] = {}
        groups: list[BackwardPass | Unscaled] = [*passes, unscaled] if unscaled else [*passes]
        for group in groups:
            sources.passes |= sources.add(group)
            self._pass_of.update(dict.fromkeys(group.nodes, sources.bit[group]))
        self._scaled = {value for found in passes for value in found.scaled}
        self._gradient_bits = {value: sources.add(value) for p in passes for value in p.exits}
        sources.gradients |= sum(self._gradient_bits.values())
        self._unscaled = sources.bit[unscaled] if unscaled else 0
        # A second round carries values along the back edges of TensorFlow 1 loops.
        for _ in range(2 if body.cyclic else 1):
            for node in body.nodes:
                if node in body.live and node.type != "Placeholder":
                    self._visit(node)
        self.outputs = [self._peek(value) for value in body.outputs]

    def _bit_of(self, variable: Value) -> int:
        if variable not in self.bit:
            self.bit[variable] = self._sources.add((self, variable))
        return self.bit[variable]

    def _peek(self, value: Value) -> int:
        variable = self._roots.get(value)
        if variable is None:
            return self._masks.get(value, 0)
        bit = self._bit_of(variable)
        # What is computed from an updated weight, such as a GAN's second loss, starts afresh.
        if bit & self._weights:
            return 3 * bit | self.trained[variable] << 1
        return 3 * bit | self.held.get(variable, 0)

    def _write(self, node: Node, handle: Value, mask: int) -> None:
        variable = self._roots[handle]
        bit = self._bit_of(variable)
        for source in bits_of(mask >> 1 & self._sources.passes):
            # One weight may be updated from another, as from a velocity that the loss reads.
            if self._watched.get(source, 0) & bit:
                mask |= source
        self._written |= bit
        self.held[variable] = self.held.get(variable, 0) | mask
        writers = self.writes.setdefault(variable, [])
        if node not in writers[-1:]:
            writers.append(node)
        if variable.node.inputs and op_kinds.VARIABLE_WRITES.fullmatch(node.type):
            self.uncontrolled[node] = mask
        for source in bits_of(mask & self._sources.passes):
            if self._watched.get(source, 0) & bit:
                self.trained[variable] = self.trained.get(variable, 0) | source
                self._weights |= bit
            else:
                self._slots |= bit

    def _candidate_weights(self) -> int:
        return self._read & ~self._written | self._weights

    def _visit(self, node: Node) -> None:
        own = self._pass_of.get(node, 0)
        if own and own not in self._watched:
            self._watched[own] = self._candidate_weights()
        masks = self._call(node) if node.call else [self._op(node)] * len(node.outputs)
        if node.type == "IdentityN":
            masks = [self._peek(value) for value in node.inputs]
        for value, mask in zip(node.outputs, masks, strict=True):
            if value in self._scaled:
                inherited = mask & self._sources.passes & ~self._unscaled
                self.feeding |= inherited & ~own
                self.forward |= mask
                self._watched[own] |= mask & self._read & ~self._slots
                mask = own | inherited | self._gradient_bits.get(value, 0) | self._seeding(node)
            elif own and own == self._unscaled and value.carrier:
                mask |= own
            self._masks[value] = mask

    def _seeding(self, node: Node) -> int:
        """The inputs that a backward op's seeds come from: they may be a caller's gradients."""
        seeded = (v for v in node.inputs if v in self._scaled or v in self._given_seeds)
        return union(map(self._peek, seeded)) & self._tensor_inputs

    def _op(self, node: Node) -> int:
        kind = node.type
        if kind in op_kinds.SHAPE_ONLY:
            return 0
        if kind in op_kinds.ALIASES and node.outputs[0] in self._roots:
            return 0
        mask = 0
        written = []
        for slot, value in enumerate(node.inputs):
            mask |= self._peek(value)
            if value in self._roots:
                if _writes(node, slot):
                    written.append(value)
                elif kind != "IdentityN":
                    self._read |= self.bit[self._roots[value]]
        for handle in written:
            self._write(node, handle, mask)
        if op_kinds.is_collective(kind) or (written and op_kinds.TABLE_WRITES.fullmatch(kind)):
            self.uncontrolled[node] = mask
        if node.outputs and _is_data(node):
            mask = self._sources.indirect(mask)
        return mask & ~self._sources.gradients if kind in op_kinds.REDUCTIONS else mask

    def _call(self, node: Node) -> list[int]:
        assert node.call is not None
        analysed = self._children.get(node, [None] * len(node.call.functions))
        callees = [
            flow or self._sources.summary(node, name)
            for flow, name in zip(analysed, node.call.functions, strict=True)
        ]
        steering = self._peek(node.inputs[0]) if node.call.first_argument else 0
        arguments = [self._peek(value) for value in node.arguments]
        if node.call.kind == "loop":
            arguments = _after_iterations(callees[0], arguments)
            steering = callees[1]._seen_from(arguments, callees[1].outputs[0])
        handles = [self.bit.get(self._roots.get(value, value), 0) for value in node.arguments]
        outputs = arguments if node.call.kind == "loop" else [0] * len(node.outputs)
        watched = self._candidate_weights()
        for callee in callees:
            for source, mask in callee._watched.items():
                self._watched[source] = watched | callee._seen_from(handles, mask)
            self._read |= callee._seen_from(handles, callee._read)
            self.forward |= callee._seen_from(arguments, callee.forward)
            for value, parameter in zip(node.arguments, callee.inputs, strict=True):
                if parameter in callee.held:
                    mask = callee._seen_from(arguments, callee.held[parameter])
                    self._write(node, value, mask | steering)
            for inner, mask in callee.uncontrolled.items():
                self.uncontrolled[inner] = callee._seen_from(arguments, mask)
            if node.call.kind != "loop":
                returned = (callee._seen_from(arguments, mask) for mask in callee.outputs)
                outputs = [a | b for a, b in zip(outputs, returned, strict=True)]
        return [mask | steering for mask in outputs]

    def _seen_from(self, arguments: Sequence[int], mask: int) -> int:
        """One of this function's masks, in terms of its caller's."""
        result = mask & (3 * self._sources.passes | self._sources.gradients)
        if self.inputs:
            first = self.bit[self.inputs[0]].bit_length() - 1
            for bit in bits_of(mask >> first & (1 << 2 * len(self.inputs)) - 1):
                at, direct = divmod(bit.bit_length() - 1, 2)
                result |= arguments[at] if direct else self._sources.indirect(arguments[at])
        return result


def _after_iterations(body: Flow, arguments: list[int]) -> list[int]:
    """What a loop's variables depend on after any number of rounds."""
    while True:
        following = [
            mask | body._seen_from(arguments, output | body.held.get(parameter, 0))
            for mask, output, parameter in zip(arguments, body.outputs, body.inputs, strict=True)
        ]
        if following == arguments:
            return arguments
        arguments = following


def _is_data(node: Node) -> bool:
    """Whether an op gives indices, random bits or gathered rows, and not a counter's value."""
    output = node.outputs[0]
    return (not output.carrier or "Gather" in node.type) and output.tensor.shape.rank != 0


def _writes(node: Node, slot: int) -> bool:
    """Whether an op may change the variable in this input. Unknown ops are taken to."""
    if node.inputs[slot].dtype == tf.resource:
        return node.type not in op_kinds.READS
    declared = node.op.op_def.input_arg if node.inputs[slot].handle else ()
    return slot < len(declared) and bool(declared[slot].is_ref)
