"""The graphs to edit: the outermost, and a copy of each called function that holds a pass."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Iterator

from tf_lossscale._tf.functions import copy_function_graph, must_compile, traced_ops
from tf_lossscale.graph_rewrite.find.regions import Region, find_regions
from tf_lossscale.graph_rewrite.view.graph import Body, Library, Node, Value
from tf_lossscale.graph_rewrite.view.variables import Variable, bindings, bound
from tf_lossscale.graph_rewrite.view.writes import leaves

#: The name scope of every op that the rewrite adds.
REWRITE_SCOPE = "tfls_rewritten"

Passes = tuple[Region, ...]


@dataclasses.dataclass(eq=False)
class Guard:
    """Looks after one variable when any of `passes` overflows.

    Attributes:
        handle: The variable in the guard's graph.
        passes: With none, a guard that `mends` does so on every step.
        writes: The ops that write the variable.
        early: Whether the variable is copied, since some write comes before the verdict.
        mends: Whether it only keeps the variable finite: from the copy, or else at each write.
        on_zeros: Whether it mends an update that a skipped step makes from zeroed gradients.
    """

    handle: Value
    passes: Passes
    writes: list[Node]
    early: bool
    mends: bool = False
    on_zeros: bool = False


@dataclasses.dataclass(eq=False)
class Frame:
    """One graph and its edits. Calls of one function on the same variables share a frame.

    Attributes:
        variables: The variable that each handle stands for.
        regions: This graph's own backward passes.
        children: For each call that leads to more, a frame or `None` for each of its functions.
        spans: For each pass here or below, the positions in this graph where it starts and ends.
        passes: Those of `regions` that are scaled.
        owned: The passes, here or below, that make up the training step which ends here.
        private: Whether the caller has no use for that step's verdict.
        guards: The variables to look after on a skipped step.
        written: For each op that writes variables, all that it writes.
        zeroed_together: Passes whose gradients are all zeroed when one of them overflows.
        rounds: If a Python loop repeats the step, a frame for each time, which are edited in
            place of this one.
        extent: The positions of the ops that a round is about.
    """

    body: Body
    name: str
    xla: bool
    variables: dict[Value, Variable]
    regions: list[Region] = dataclasses.field(default_factory=list)
    children: dict[Node, list[Frame | None]] = dataclasses.field(default_factory=dict)
    spans: dict[Region, tuple[int, int]] = dataclasses.field(default_factory=dict)
    passes: list[Region] = dataclasses.field(default_factory=list)
    owned: list[Region] = dataclasses.field(default_factory=list)
    private: bool = False
    guards: dict[Variable, Guard] = dataclasses.field(default_factory=dict)
    written: dict[Node, set[Variable]] = dataclasses.field(default_factory=dict)
    zeroed_together: list[Passes] = dataclasses.field(default_factory=list)
    rounds: list[Frame] = dataclasses.field(default_factory=list)
    extent: range = range(sys.maxsize)

    def round_of(self, node: Node) -> Frame:
        """The frame that looks after one of this graph's ops."""
        return next((one for one in self.rounds if node.position in one.extent), self)

    def below(self, node: Node) -> list[Frame]:
        """The frames of one call."""
        return [frame for frame in self.children.get(node, ()) if frame is not None]

    def child(self, node: Node, at: int) -> Frame | None:
        """The frame, if there is one, of the function at this position among a call's."""
        return self.children[node][at] if node in self.children else None

    @functools.cached_property
    def call_sites(self) -> dict[Frame, list[Node]]:
        """Each frame directly below, with the ops that call it."""
        sites: dict[Frame, list[Node]] = {}
        for node in self.children:
            for frame in self.below(node):
                sites.setdefault(frame, []).append(node)
        return sites

    def walk(self) -> Iterator[Frame]:
        """This frame, or else its rounds, and all below it, each once."""
        yield from self.rounds or [self]
        for frame in self.call_sites:
            yield from frame.walk()


def dataset_loop_body(library: Library, node: Node) -> Iterator[Node]:
    """The ops that one of the `DATASET_LOOPS` runs."""
    return library.nodes_within(library.body(node, node.op.get_attr("f").name).nodes)


class Framing:
    """Builds frames. With `skip_finished`, functions that are rewritten already are left alone.

    Attributes:
        apart: The functions that get a frame for each call.
    """

    def __init__(self, library: Library, *, skip_finished: bool) -> None:
        self._library = library
        self._skip_finished = skip_finished
        self.apart: set[str] = set()
        self._finished: dict[str, bool] = {}
        self._holds_backward: dict[str, bool] = {}

    def is_finished(self, call: Node, name: str) -> bool:
        """Whether a function is a step that the registered pass saw, and rewrote, earlier."""
        if name not in self._finished:
            nodes = self._library.body(call, name).nodes if self._skip_finished else ()
            self._finished[name] = any(REWRITE_SCOPE in node.name for node in nodes)
        return self._finished[name]

    def is_finished_dataset_loop(self, node: Node) -> bool:
        """Whether the body of a loop over a dataset was rewritten as it was traced."""
        return any(REWRITE_SCOPE in inner.name for inner in dataset_loop_body(self._library, node))

    def has_backward_ops(self, body: Body) -> bool:
        """Whether a graph, or a function that it calls, computes anything in a backward pass."""
        return any(
            (node.backward and any(value.numeric for value in node.outputs))
            or (node.call and any(self._callee_has_them(node, f) for f in node.call.bodies))
            for node in body.nodes
        )

    def _callee_has_them(self, call: Node, name: str) -> bool:
        if name not in self._holds_backward:
            unfinished = not self.is_finished(call, name)
            body = self._library.body(call, name)
            self._holds_backward[name] = unfinished and self.has_backward_ops(body)
        return self._holds_backward[name]

    def fill(self, frame: Frame) -> Frame:
        """Finds the passes in a frame, and makes the frames below it."""
        body = frame.body
        frame.regions = find_regions(body, self._library)
        frame.spans = {region: (region.first.position, region.end) for region in frame.regions}
        made: dict[object, Frame | None] = {}
        for node in (node for node in body.calls if node in body.live and not node.backward):
            assert node.call is not None
            arguments = bindings(self._library, body, frame.variables, node)
            children: list[Frame | None] = []
            for name in node.call.functions:
                if name not in node.call.bodies or not self._callee_has_them(node, name):
                    children.append(None)
                    continue
                inner = self._is_differentiated(frame, node)
                use = name, node if name in self.apart else node.call, arguments, inner
                if use not in made:
                    made[use] = self._child(frame, name, arguments, inner)
                children.append(made[use])
            if any(children):
                frame.children[node] = children
            for region in (region for child in frame.below(node) for region in child.spans):
                start, _ = frame.spans.get(region, (node.position, None))
                frame.spans[region] = start, node.position
        return frame

    def _child(
        self, parent: Frame, name: str, arguments: tuple[Variable | None, ...], inner: bool
    ) -> Frame | None:
        graph = parent.body.graph
        body = Body(copy_function_graph(graph, name), traced=traced_ops(graph, name))
        compiled = parent.xla or must_compile(graph, name)
        child = self.fill(Frame(body, name, compiled, bound(body, arguments)))
        for region in child.spans:
            region.inner |= inner
        return child if child.spans else None

    def _is_differentiated(self, frame: Frame, node: Node) -> bool:
        """Whether a call is part of a forward pass, so that any gradient in it is a penalty's."""
        assert node.call is not None
        seeds = {seed for region in frame.regions for seed in region.seeds}
        readers = (n for value in node.outputs if value not in seeds for n, _ in value.consumers)
        if not any(n.backward and n.call and n.call.kind == node.call.kind for n in readers):
            return False
        found = leaves(self._library, frame.body, node)
        written = (frame.variables.get(leaf.handle) for leaf in found)
        return not any(variable and variable.trainable for variable in written)
