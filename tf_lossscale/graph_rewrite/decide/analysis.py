"""Reads a graph, changing nothing, and decides what to scale, guard and update."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable

import tensorflow as tf

from tf_lossscale._tf.contexts import was_traced_for_xla
from tf_lossscale.graph_rewrite.decide import refusals
from tf_lossscale.graph_rewrite.decide.checker.powers import check_powers
from tf_lossscale.graph_rewrite.decide.checker.writes import check_writes
from tf_lossscale.graph_rewrite.decide.flow import BATCH, Flow, merged
from tf_lossscale.graph_rewrite.decide.frames import Frame, Framing
from tf_lossscale.graph_rewrite.decide.guarding import Guarding
from tf_lossscale.graph_rewrite.decide.holding import Decision, Reason, decide_holding
from tf_lossscale.graph_rewrite.decide.lineage import Lineage
from tf_lossscale.graph_rewrite.decide.steps import settle_steps, shared_by_rounds
from tf_lossscale.graph_rewrite.errors import refusal
from tf_lossscale.graph_rewrite.find.regions import Region
from tf_lossscale.graph_rewrite.view.exchanges import Exchanges
from tf_lossscale.graph_rewrite.view.graph import Body, Library, Node, Value
from tf_lossscale.graph_rewrite.view.masks import bits_of, union
from tf_lossscale.graph_rewrite.view.variables import Variable, describe


@dataclasses.dataclass(frozen=True)
class Options:
    """What the analysis has to know of the request.

    Attributes:
        explicit: The user named this graph, so it counts even if it only returns gradients.
        zero: Overflow only zeroes the gradients.
        across_workers: The scaler can agree with workers outside `tf.distribute`.
        protected: The keys of variables to restore on a skipped step.
        advanced: The keys of variables that a skipped step still writes.
        accumulated: How many workers' gradients a `SyncReplicasOptimizer` may add up; else 0.
    """

    explicit: bool = True
    zero: bool = False
    across_workers: bool = False
    protected: Collection[int] = ()
    advanced: Collection[int] = ()
    accumulated: int = 0


class Analysis:
    """The plan for one graph. Making it raises `RewriteError` for a graph that is refused.

    Attributes:
        root: The outermost frame.
        strategy: The strategy of the graph's variables, if any.
        scaled: The passes to scale, as bits of `flow.passes`.
        decisions: What a skip does to each written variable, by its bit in `flow`.
        dataset_loop: A dataset's op that holds a pass which is out of reach, if there is one.
    """

    def __init__(
        self, graph: tf.Graph, options: Options, targets: Iterable[tf.Operation] = ()
    ) -> None:
        self.options = options
        self.library = Library()
        self.framing = Framing(self.library, skip_finished=not options.explicit)
        body = Body(graph, targets)
        xla = graph.building_function and was_traced_for_xla(graph)
        variables = describe(body, self.library)
        self.root = Frame(body, getattr(graph, "name", "the graph"), xla, variables)
        self.strategy: tf.distribute.Strategy | None = next(
            (v.strategy for v in variables.values() if v.strategy), None
        )
        outermost = list(filter(self._is_ours_to_read, body.nodes))
        self._nodes = list(self.library.nodes_within(outermost))
        self._exchanges = Exchanges(outermost, self.library)
        self.dataset_loop = refusals.dataset_with_a_pass(self.library, self.framing, self._nodes)
        if self.dataset_loop is not None and options.explicit:
            raise refusal(self.dataset_loop.traced, refusals.IN_A_DATASET)
        self._follow()
        self.framing.apart = shared_by_rounds(self.root, self.flow, self.lineage, self.scaled)
        if self.framing.apart:
            self.root = Frame(body, self.root.name, xla, variables)
            self._follow()
        self.decisions: dict[int, Decision] = {}
        if self.root.spans and (self.scaled or options.explicit):
            refusals.check_not_scaled(self.root, self._nodes, options.explicit)
        refusals.check_inner_passes(self.flow, self.lineage)
        if self.scaled or self.flow.runs_finished_steps:
            self._decide()
        self.check()

    @property
    def needs_edit(self) -> bool:
        """Whether there is a pass to scale, or state to keep finite around finished steps."""
        return bool(self.scaled or self.root.guards)

    def _follow(self) -> None:
        self.flow = Flow(self.framing.fill(self.root), self.library, self.framing, self._exchanges)
        self.lineage = Lineage(self.flow, in_session=not self.root.body.graph.building_function)
        self.scaled = self._passes_to_scale()

    def _is_ours_to_read(self, node: Node) -> bool:
        names = node.call.bodies if node.call else ()
        finished = names and all(self.framing.is_finished(node, name) for name in names)
        return node in self.root.body.live and not finished

    def _passes_to_scale(self) -> int:
        """Those that train. A graph that the user named may also only hand gradients on."""
        passes = self.flow.passes
        training = union(map(self.lineage.passes_into, bits_of(self.lineage.weights)))
        if not self.options.explicit:
            return training
        outer = [region for region in self.root.spans if not region.inner]
        like_weights = set(self.gradients_like_weights())
        handed_on = passes.mask(r for r in outer if not like_weights.isdisjoint(r.results))
        return (training | handed_on) or passes.mask(outer)

    def _decide(self) -> None:
        flow, options = self.flow, self.options
        for node, sources in flow.uncontrolled.items():
            if self.lineage.passes_behind(sources) & self.scaled:
                refusals.check_controlled(node, self.strategy, options.across_workers)
        settle_steps(self.root, flow, self.lineage, self.scaled)
        self.decisions = decide_holding(
            flow, self.lineage, self.scaled, options.protected, options.advanced
        )
        replicated = self.strategy is not None and self.strategy.num_replicas_in_sync > 1
        distributed = options.across_workers or replicated
        Guarding(flow, self.decisions, zero=options.zero, distributed=distributed).place(self.root)
        for frame in self.root.walk():
            refusals.check_reachable(frame)
            refusals.check_servers(frame, self.library)

    def check(self) -> None:
        """Has the checker read the plan as it stands."""
        if not (self.scaled or self.framing.has_backward_ops(self.root.body)):
            return
        variables = self.root.variables.values()
        reasons = {v: self.reason(v) for v in variables}
        written_anyway = (Reason.ADVANCED, Reason.GLOBAL_STEP)
        exempt = {v for v in variables if self.options.zero or reasons[v] in written_anyway}
        weights = {v for v in variables if self.flow.bit(v) & self.lineage.weights}
        check_powers(self.root, self.library)
        check_writes(self.root, self.library, self.framing, self._exchanges, weights, exempt)

    def reason(self, variable: Variable) -> Reason | None:
        """Why a skip treats a variable as it does; `None` if the step does not write it."""
        decision = self.decisions.get(self.flow.bit(variable))
        return None if decision is None else decision.reason

    def unscaled(self) -> list[Region]:
        """The passes that run at true size, in order."""
        spans, bit = self.root.spans, self.flow.passes.bit
        return sorted((one for one in spans if not bit[one] & self.scaled), key=spans.__getitem__)

    def gradients_like_weights(self) -> list[Value]:
        """The gradients shaped like a weight or, where rows are gathered, like some of its rows."""
        sparse = any("Gather" in node.type for node in self._nodes)

        def key(shape: tf.TensorShape) -> object:
            dimensions = tuple(shape.as_list()) if shape.rank is not None else (None,)
            return (None, *dimensions[1:]) if sparse and len(dimensions) > 1 else dimensions

        shapes = {key(v.spec.shape) for v in self.root.variables.values() if v.trainable}
        results = (v for region in self.root.spans if not region.inner for v in region.results)
        return [value for value in results if key(value.tensor.shape) in shapes]

    def leaves_gradients_unapplied(self) -> bool:
        """Whether a scaled gradient is returned or stored, for something else to apply."""
        if self.options.accumulated:
            return False
        flow, lineage = self.flow, self.lineage
        applied = merged(*(lineage.reached[bit] for bit in bits_of(lineage.weights)))
        leaving = merged(*flow.effects.outputs, *lineage.reached.values())
        unapplied = flow.gradients.mask(self.gradients_like_weights()) & ~applied.gradients
        return bool(self.scaled & ~applied.passes or unapplied & leaving.gradients)

    def trains_without_a_pass(self) -> bool:
        """Whether a half-precision graph writes a weight from a batch with no backward op seen."""
        halves = (v.dtype == tf.float16 for node in self._nodes for v in node.outputs)
        return any(
            variable.trainable
            and self.lineage.sources[bit].reads & BATCH
            and bit & self.flow.effects.read
            for bit, variable in self.lineage.variables.items()
        ) and any(halves)
