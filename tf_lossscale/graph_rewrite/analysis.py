"""Reads a graph, changing nothing, and decides what to scale, guard and update."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.contexts import was_traced_for_xla
from tf_lossscale._tf.functions import copy_function_graph, function_definition
from tf_lossscale.graph_rewrite import refusals
from tf_lossscale.graph_rewrite.backward import BackwardPass, find_passes
from tf_lossscale.graph_rewrite.errors import refusal
from tf_lossscale.graph_rewrite.flow import Flow, Sources, Unscaled
from tf_lossscale.graph_rewrite.guarding import guarded_variables, tied_by_weights
from tf_lossscale.graph_rewrite.masks import bits_of, disjoint, union
from tf_lossscale.graph_rewrite.naming import gradient_names, summarize
from tf_lossscale.graph_rewrite.plan import Analysis, Frame, Guard
from tf_lossscale.graph_rewrite.variables import Variable, describe
from tf_lossscale.graph_rewrite.view.graph import Body, Library, Node, Value, reach


@dataclasses.dataclass(frozen=True)
class Options:
    """What the analysis has to know of the request.

    Attributes:
        explicit: The user named this graph, so it counts even if it only returns gradients.
        zero: Overflow only zeroes the gradients.
        across_workers: The scaler can agree with workers outside `tf.distribute`.
        protected: The keys of variables to restore on a skipped step.
    """

    explicit: bool
    zero: bool = False
    across_workers: bool = False
    protected: Collection[int] = ()


def analyse(
    graph: tf.Graph, options: Options, targets: Iterable[tf.Operation] = ()
) -> Analysis | None:
    """The edits for a graph, or `None` if it has no backward op. Raises `RewriteError`."""
    library = Library()
    body = Body(graph, targets)
    analyser = _Analyser(library, options)
    nodes = [node for node in body.nodes if node in body.live and not analyser.is_finished(node)]
    if options.explicit:
        refusals.check_datasets(library, nodes)
    if not any(node.backward for node in library.nodes_within(nodes)):
        return None
    xla = graph.building_function and was_traced_for_xla(graph)
    root = Frame(body, getattr(graph, "name", "the graph"), xla, describe(body, library))
    return analyser.run(root, nodes)


class _Analyser:
    def __init__(self, library: Library, options: Options) -> None:
        self._library = library
        self._options = options
        self._sources = Sources(library)
        self._flows: dict[Frame, Flow] = {}
        self._unscaled: list[Unscaled] = []
        # Masks of passes: those that train a weight, those whose step is already settled, and
        # those of them that no caller can guard by.
        self._training = self._owned = self._private = 0
        self._distributed = False

    def is_finished(self, node: Node) -> bool:
        """Whether a call is to a step that the registered pass saw, and rewrote, earlier."""
        if self._options.explicit or node.call is None:
            return False
        return all(self._is_finished(self._library.body(node, name)) for name in node.call.bodies)

    @staticmethod
    def _is_finished(body: Body) -> bool:
        return any(refusals.REWRITE_SCOPE in node.name for node in body.nodes)

    def run(self, root: Frame, nodes: list[Node]) -> Analysis:
        strategy = next((v.strategy for v in root.variables.values() if v.strategy), None)
        self._distributed = self._options.across_workers or (
            strategy is not None and strategy.num_replicas_in_sync > 1
        )
        flow = self._read(root)
        everything = list(root.spans)
        sparse = any("Gather" in node.type for node in self._library.nodes_within(nodes))
        like_weights = self._mask(_with_weight_shapes(everything, root, sparse))
        kept = self._training
        if self._options.explicit:
            kept = (kept | like_weights) or self._mask(everything)
        if kept or self._options.explicit:
            refusals.check_not_scaled(
                root, self._library.nodes_within(nodes), flow, self._options.explicit
            )
        for unscaled in self._unscaled:
            if self._sources.bit[unscaled] & self._training:
                first = min(unscaled.nodes, key=lambda node: node.position)
                raise refusal(first.name, refusals.UNSCALED_GRADIENT)
        kept &= self._mask(everything)
        for found in self._passes(kept):
            if found.flaw:
                raise refusal(*found.flaw)
        for node, mask in flow.uncontrolled.items():
            if mask & kept:
                refusals.check_controlled(node, strategy, self._options.across_workers)
        self._settle(root, kept & ~self._owned)
        self._guard(root, kept & ~self._private)
        left = [p.nodes for p in self._passes(self._mask(everything) & ~kept)]
        for frame in root.walk():
            frame.passes = [p for p in frame.passes if self._sources.bit[p] & kept]
            refusals.check_guards(frame)
        names = gradient_names(root, flow, self._sources)
        plan = summarize(root, names, [*left, *(group.nodes for group in self._unscaled)])
        feeding = union(self._flows[frame].feeding for frame in root.walk())
        unapplied = bool(like_weights & ~kept)
        narrow = [
            names[value]
            for frame in root.walk()
            for found in frame.passes
            for value in found.exits
            if value.dtype == tf.float16
        ]
        feeders = set(self._passes(feeding))
        return Analysis(root, plan, names, feeders, strategy, unapplied, narrow)

    def _mask(self, passes: Iterable[BackwardPass]) -> int:
        return union(self._sources.bit[found] for found in passes)

    def _passes(self, mask: int) -> list[Any]:
        things = (self._sources.thing[bit] for bit in bits_of(mask))
        return [thing for thing in things if isinstance(thing, BackwardPass)]

    def _read(self, frame: Frame) -> Flow:
        """Finds the passes in a frame and below, and settles the steps that end below it."""
        body = frame.body
        frame.passes, unscaled_nodes = find_passes(body, self._library)
        frame.spans = {found: (found.start, found.end) for found in frame.passes}
        scaled = {node for found in frame.passes for node in found.nodes}
        for node in body.calls:
            if node in body.live and not node.backward and node not in scaled:
                if not self._is_differentiated(frame, node, scaled):
                    self._descend(frame, node)
                elif any(inner.backward for inner in self._library.nodes_within([node])):
                    unscaled_nodes.add(node)
        unscaled = Unscaled(unscaled_nodes) if unscaled_nodes else None
        self._unscaled += [unscaled] if unscaled else []
        children = {
            node: [self._flows[child] if child else None for child in frames]
            for node, frames in frame.children.items()
        }
        flow = self._flows[frame] = Flow(body, self._sources, frame.passes, unscaled, children)
        self._training |= union(flow.trained.values())
        self._settle_children(frame)
        return flow

    def _is_differentiated(self, frame: Frame, node: Node, scaled: set[Node]) -> bool:
        """Whether a call is part of a forward pass, so that any gradient in it is a penalty's."""
        assert node.call is not None
        seeds = {seed.value for found in frame.passes for seed in found.seeds}
        readers = (n for value in node.outputs if value not in seeds for n, _ in value.consumers)
        twin = (n for n in readers if n in scaled and n.call and n.call.kind == node.call.kind)
        if not any(twin):
            return False
        roots = self._library.resources(frame.body)
        for name in node.call.functions:
            callee = self._sources.summary(node, name)
            for argument, parameter in zip(node.arguments, callee.inputs, strict=True):
                variable = frame.variables.get(roots.get(argument, argument))
                if parameter in callee.held and variable is not None and variable.trainable:
                    return False
        return True

    def _descend(self, frame: Frame, node: Node) -> None:
        assert node.call is not None
        roots = self._library.resources(frame.body)
        children: list[Frame | None] = []
        for name in node.call.functions:
            shared = self._library.body(node, name)
            finished = not self._options.explicit and self._is_finished(shared)
            within = self._library.nodes_within(shared.nodes)
            if finished or name not in node.call.bodies or not any(n.backward for n in within):
                children.append(None)
                continue
            body = Body(copy_function_graph(frame.body.graph, name))
            variables = {
                parameter: frame.variables[roots[argument]]
                for argument, parameter in zip(node.arguments, body.inputs, strict=True)
                if roots.get(argument) in frame.variables
            }
            attributes = function_definition(frame.body.graph, name).attr
            compiled = "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b
            child = Frame(body, name, frame.xla or compiled, variables)
            flow = self._read(child)
            self._guard(child, union(flow.trained.values()) & ~self._private)
            frame.spans.update(dict.fromkeys(child.spans, (node.position, node.position)))
            children.append(child)
        if any(children):
            frame.children[node] = children

    def _settle_children(self, frame: Frame) -> None:
        """Makes a called function a training step of its own, unless it is part of a larger one.

        It is one in a loop, as the only training under a condition, or where it is called again
        on the same weights. Different functions, such as a GAN's halves, share one update.
        """
        trained = {
            child: self._trained(child) for node in frame.children for child in frame.below(node)
        }
        trainers = collections.Counter((_stem(c), key) for c in trained for key in trained[c])
        for node in frame.children:
            assert node.call is not None
            alone = all(span[0] == node.position for span in frame.spans.values())
            for child in frame.below(node):
                repeats = any(trainers[_stem(child), key] > 1 for key in trained[child])
                if node.call.kind == "loop" or repeats:
                    self._settle(child, union(trained[child].values()))
                    self._private |= self._owned & self._mask(child.spans)
                elif node.call.kind == "branch" and alone:
                    self._settle(child, union(trained[child].values()))
                    child.shares_verdict = True

    def _trained(self, frame: Frame) -> dict[int, int]:
        """For the weights that a frame trains in steps not yet settled, the passes that do."""
        return {
            frame.variables[handle].key: mask & ~self._owned
            for handle, mask in self._flows[frame].trained.items()
            if handle in frame.variables and mask & ~self._owned
        }

    def _settle(self, frame: Frame, passes: int) -> None:
        """Ends a training step in this frame."""
        frame.owned = sorted(self._passes(passes), key=frame.spans.__getitem__)
        self._owned |= passes
        if passes and self._options.protected:
            self._guard(frame, passes)

    def _guard(self, frame: Frame, passes: int) -> None:
        flow = self._flows[frame]
        guarded = guarded_variables(flow, frame.variables, passes)
        guarded = tied_by_weights(
            guarded,
            (
                h
                for h in flow.trained
                if h in guarded and _is_early(frame, flow.writes[h], self._passes(guarded[h]))
            ),
        )
        if self._options.zero:
            guarded = self._zero_instead(frame, guarded)
        for handle in flow.writes if frame.owned else ():
            if handle in frame.variables and frame.variables[handle].key in self._options.protected:
                guarded[handle] = self._mask(frame.owned)
        frame.guards = {}
        ordered: dict[int, tuple[BackwardPass, ...]] = {}
        for handle, mask in guarded.items():
            if mask not in ordered:
                ordered[mask] = tuple(sorted(self._passes(mask), key=frame.spans.__getitem__))
            variable, by = frame.variables[handle], ordered[mask]
            writes = [n for n in flow.writes[handle] if not _covered(frame, n, variable, by)]
            if writes and by:
                frame.guards[variable] = Guard(handle, by, writes, _is_early(frame, writes, by))

    def _zero_instead(self, frame: Frame, guarded: dict[Value, int]) -> dict[Value, int]:
        """Drops the guards, but for replicas whose gradients cannot all be zeroed in time."""
        frame.zeroed_together, unsafe = [], 0
        for group in disjoint(guarded.values()):
            passes = tuple(sorted(self._passes(group), key=frame.spans.__getitem__))
            if _independent(frame, passes):
                frame.zeroed_together.append(passes)
            elif self._distributed:
                unsafe |= group
        return {handle: mask for handle, mask in guarded.items() if mask & unsafe}


def _is_early(frame: Frame, writes: list[Node], passes: Iterable[BackwardPass]) -> bool:
    """Whether a write comes before the verdict on these passes can be known."""
    return any(writes[0].position <= frame.spans[found][1] for found in passes)


def _stem(frame: Frame) -> str:
    """A function's name, without the number that tells its traces apart."""
    return frame.name.rstrip("0123456789")


def _covered(frame: Frame, node: Node, variable: Variable, by: tuple[BackwardPass, ...]) -> bool:
    """Whether a call takes care of its own writes to a variable."""
    below = [other for child in frame.below(node) for other in child.walk()]
    if any(other.owned for other in below) and not any(
        frame.spans[p][0] == node.position for p in by
    ):
        return True
    return any(
        variable in other.guards and set(other.guards[variable].passes) == set(by)
        for other in below
    )


def _independent(frame: Frame, passes: tuple[BackwardPass, ...]) -> bool:
    """Whether these passes are all in this graph, and none has to wait for another's gradients."""
    if not all(found in frame.passes for found in passes):
        return False
    readers = [node for found in passes for uses in found.exits.values() for node, _ in uses]
    later = reach(readers, Node.successors)
    return all(later.isdisjoint(found.nodes) for found in passes)


def _with_weight_shapes(
    passes: list[BackwardPass], root: Frame, sparse: bool
) -> list[BackwardPass]:
    """The passes with a gradient shaped like a weight or, if `sparse`, like some of its rows."""

    def key(shape: tf.TensorShape) -> str:
        return f"rows of {shape[1:]}" if sparse and (shape.rank or 0) > 1 else str(shape)

    shapes = {key(v.spec.shape) for v in root.variables.values() if v.trainable}
    return [p for p in passes if any(key(value.tensor.shape) in shapes for value in p.exits)]
