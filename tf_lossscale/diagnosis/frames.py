"""A graph laid out for running: its ops in order, and where the scale enters and leaves."""

from __future__ import annotations

import dataclasses
import enum
import functools
import re
from collections.abc import Collection, Iterator, Sequence

import tensorflow as tf

from tf_lossscale._tf.functions import must_compile
from tf_lossscale.diagnosis.kernels import Kernel
from tf_lossscale.diagnosis.pairing import forward_ops
from tf_lossscale.diagnosis.program import Program
from tf_lossscale.diagnosis.scopes import casts_an_input, layer_named, layer_of
from tf_lossscale.graph_rewrite.decide.frames import REWRITE_SCOPE
from tf_lossscale.graph_rewrite.find.regions import Exit, Region, find_regions
from tf_lossscale.graph_rewrite.view import origins
from tf_lossscale.graph_rewrite.view.facts import widens
from tf_lossscale.graph_rewrite.view.graph import Body, Node, Value, reach
from tf_lossscale.step import update
from tf_lossscale.step.seeds import SCALING_SCOPE

_OUR_SCOPES = re.compile(rf"(^|/)({SCALING_SCOPE}|{REWRITE_SCOPE})(_\d+)?/")
# The methods in which Keras's and TensorFlow's own wrappers multiply the loss.
_SCALING_METHODS = {"scale_loss", "get_scaled_loss", "_scale_loss"}


@dataclasses.dataclass(eq=False)
class Pass:
    """A backward pass. `scales_itself` says that the graph multiplies it by a scale of its own."""

    scales_itself: bool


class Role(enum.Enum):
    """What a tensor is to a backward pass."""

    #: The loss scale of a graph that scales itself.
    SCALE = enum.auto()
    #: A seed, or what an island hands back.
    ENTRY = enum.auto()
    #: A gradient for ops that must not run at another scale, such as a clip.
    ISLAND = enum.auto()
    #: A gradient that leaves the pass.
    GRADIENT = enum.auto()
    #: A wider copy of one, which leaves too.
    COPY = enum.auto()


@dataclasses.dataclass(eq=False)
class Tap:
    """A place where some readers of a tensor get another value in its place.

    `is_scaled` says that the tensor goes with the scale of the run. Otherwise it has the size that
    the graph gives it: its true one, or else that times the graph's own scale.
    """

    role: Role
    value: Value
    backward_pass: Pass
    readers: Sequence[tuple[Node, int]]
    is_scaled: bool = False


@dataclasses.dataclass(eq=False)
class Site:
    """An op, as reached by one chain of calls.

    Attributes:
        sources: Where each input comes from.
        taps: Those on its outputs.
        last_reader_of: What can be freed once it has run.
    """

    node: Node
    frame: Frame
    sources: list[Value | Tap]
    taps: list[Tap] = dataclasses.field(default_factory=list)
    last_reader_of: list[Value | Tap] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def kernel(self) -> Kernel:
        """The op, ready to run."""
        return Kernel(self.node, self.frame.program, compiled=self.frame.is_compiled)

    @functools.cached_property
    def callees(self) -> list[Frame]:
        """The functions that it calls."""
        assert self.node.call is not None
        program, functions = self.frame.program, self.node.call.functions
        compiled = self.frame.is_compiled or must_compile(self.node.op.graph, functions[0])
        bodies = (program.library.body(self.node, name) for name in functions)
        return [Frame(body, program, self, is_compiled=compiled) for body in bodies]

    @functools.cached_property
    def forward(self) -> Site:
        """The op that this one differentiates, or else this one."""
        frame = self.frame
        node = frame.forward_ops.get(self.node)
        for home in (frame, *frame.other_half):
            if node in home.sites:
                return home.sites[node].forward
        return frame.caller.forward if frame.caller and frame.is_backward else self

    def _callers(self) -> Iterator[Site]:
        caller = self.frame.caller
        while caller is not None:
            yield caller
            caller = caller.frame.caller

    @functools.cached_property
    def layer(self) -> str:
        """The layer of a forward op."""
        op = self.node.traced
        # The 2 in `x + 2` is named under the sum.
        for reader in self.node.successors() if self.node.type == "Const" else ():
            if self.node.name.startswith(f"{reader.name}/"):
                return self.frame.sites[reader].layer
        entered = self.frame.layers_entered(self.node.outputs[0]) if casts_an_input(op) else []
        return entered[0] if entered else layer_of(op, self.frame.calls)

    @property
    def origin(self) -> origins.Origin | None:
        """The user's line that made this op, or failing that the call that leads to it."""
        found = (origins.origin_of(site.node.traced) for site in (self, *self._callers()))
        return next(filter(None, found), None)

    @functools.cached_property
    def is_record(self) -> bool:
        """Whether it writes a scaler's own state, which holds infinities and NaN on purpose."""
        return self.node.stack.passes_through(update.__file__)

    @property
    def position(self) -> list[int]:
        """Sorts sites into program order."""
        return [site.node.position for site in (self, *self._callers())][::-1]


class Frame:
    """One graph, as reached by one chain of calls.

    Attributes:
        losses: What its backward passes differentiate, before any scale of the graph's own.
    """

    def __init__(
        self,
        body: Body,
        program: Program,
        caller: Site | None,
        given: Collection[Value] = (),
        *,
        is_compiled: bool,
    ) -> None:
        self.body, self.program, self.caller = body, program, caller
        self.is_compiled = is_compiled
        self.is_backward: bool = caller is not None and (
            caller.node.backward or caller.frame.is_backward
        )
        self.sites = {node: Site(node, self, list(node.inputs)) for node in body.nodes}
        sources = {value.node for value in given}
        for node in sources:
            self.sites[node].sources = []
        self.results: list[Value | Tap] = list(body.outputs)
        self.losses: set[Value] = set()
        # The backward half of a function is part of its caller's pass.
        for tap in () if self.is_backward else self._taps():
            self._attach(tap)
        last_ops = [node for node in body.live if body.live.isdisjoint(node.successors())]
        needed = reach(
            [*last_ops, *(value.node for value in (*body.inputs, *body.outputs, *self.losses))],
            lambda node: () if node in sources else node.predecessors(),
        )
        self.running = [site for node, site in self.sites.items() if node in needed]
        last: dict[Value | Tap, Site] = {}
        for site in self.running:
            last.update(dict.fromkeys([*site.node.outputs, *site.taps, *site.sources], site))
        for source in last.keys() - set(self.results):
            last[source].last_reader_of.append(source)

    @functools.cached_property
    def other_half(self) -> list[Frame]:
        """For the backward half of a call, branch or loop, the forward half."""
        forward = self.caller.forward if self.caller and self.is_backward else None
        return (
            forward.callees if forward and forward is not self.caller and forward.node.call else []
        )

    @functools.cached_property
    def forward_ops(self) -> dict[Node, Node]:
        """The op that each backward op differentiates."""
        return forward_ops(self.body, [frame.body for frame in self.other_half])

    @functools.cached_property
    def calls(self) -> list[tf.Operation]:
        """The calls, branches and loops that lead here, outermost first."""
        return [*self.caller.frame.calls, self.caller.node.traced] if self.caller else []

    def layers_entered(self, value: Value) -> list[str]:
        """The Keras layers that took a tensor as their input, in order."""
        scopes = self.program.noted.scopes_entered(value.node.traced.outputs[value.index])
        near = [node.traced for node in (value.node, *(reader for reader, _ in value.consumers))]
        return [layer_named(scope, near, self.calls) for scope in scopes]

    def _attach(self, tap: Tap) -> None:
        self.sites[tap.value.node].taps.append(tap)
        for node, slot in tap.readers:
            self.sites[node].sources[slot] = tap
        if tap.role is Role.GRADIENT:
            self.results = [tap if result is tap.value else result for result in self.results]

    def _taps(self) -> Iterator[Tap]:
        for region in find_regions(self.body, self.program.library):
            if not region.inner:
                yield from self._taps_of(region)

    def _taps_of(self, region: Region) -> Iterator[Tap]:
        exits = {v: one for v, one in region.exits.items() if _is_a_gradient(v, one)}
        if not exits:
            return
        gradients = {*region.scaled, *region.seeds}
        makers = [seed.node for seed in region.seeds]
        makers += [node.inputs[0].node for node in makers if node.type == "Cast"]
        nodes = dict.fromkeys([*makers, *region.nodes])
        scales = [(n, slot) for n in nodes if (slot := self._scale_input(n, gradients)) is not None]
        products = [self.forward_ops[node] for node, _ in scales if node in self.forward_ops]
        unscaled = [node.inputs[0] for node in products if node.type == "Mul"]
        self.losses.update(unscaled or region.losses)
        own = Pass(scales_itself=bool(scales))
        for node, slot in scales:
            yield Tap(Role.SCALE, node.inputs[slot], own, [(node, slot)])
        # A graph that scales itself has its scale in the seed, or is about to multiply it in.
        for value, readers in region.entries.items():
            yield Tap(Role.ENTRY, value, own, readers, bool(scales) and value in region.seeds)
        for value, exit_ in exits.items():
            role = Role.GRADIENT if exit_.is_result else Role.ISLAND
            source = region.exits.get(value.node.inputs[0]) if widens(value.node) else None
            role = Role.COPY if source and source.is_result else role
            is_scaled = value in region.scaled or (bool(scales) and value in region.seeds)
            yield Tap(role, value, own, exit_.readers, is_scaled)

    def _scale_input(self, node: Node, gradients: set[Value]) -> int | None:
        """The input by which an op of a backward pass takes a loss scale, if it does."""
        is_ours = _OUR_SCOPES.search(node.name) is not None
        if node not in self.body.live or not (
            node.type == "Mul" or (is_ours and node.type == "Fill")
        ):
            return None
        slot = 0 if node.inputs[1] in gradients else 1
        if node.inputs[slot] in gradients or node.inputs[slot].tensor.shape.rank != 0:
            return None
        frames = origins.stack_of(self.forward_ops.get(node, node).traced)
        return slot if is_ours or any(f.name in _SCALING_METHODS for f in frames) else None


def _is_a_gradient(value: Value, exit_: Exit) -> bool:
    """In a rewritten graph, the tape's seed leaves only to be multiplied by the scale."""
    narrow = value.node.inputs[0] if widens(value.node) else value
    ours = [_OUR_SCOPES.search(node.name) for node, _ in exit_.readers]
    return value.dtype.is_floating and not (narrow.node.is_seed and ours and all(ours))
