"""Applies an analysis to its graph, with the scaler's own steps."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_lossscale._tf.contexts import adding_ops
from tf_lossscale._tf.ops import add_control_inputs
from tf_lossscale._tf.strategies import cross_replica_context, default_strategy
from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.graph_rewrite.decide.analysis import Analysis
from tf_lossscale.graph_rewrite.decide.frames import REWRITE_SCOPE, Frame, Passes
from tf_lossscale.graph_rewrite.edit import verdicts
from tf_lossscale.graph_rewrite.edit.calls import Exports, Redirection
from tf_lossscale.graph_rewrite.edit.guards import Guards
from tf_lossscale.graph_rewrite.edit.scaling import ScaledPass
from tf_lossscale.graph_rewrite.edit.verdicts import Measured
from tf_lossscale.graph_rewrite.edit.widening import widen_true_size
from tf_lossscale.graph_rewrite.find.regions import Region
from tf_lossscale.graph_rewrite.view.graph import Node, Value
from tf_lossscale.graph_rewrite.view.variables import keys_of
from tf_lossscale.rules import Identity
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step import replicas, seeds
from tf_lossscale.step.turns import take_turns


class Edited(NamedTuple):
    """What a Session needs of an edit.

    Attributes:
        finals: The ops that replace `step_ops`.
        applied: The verdict, if a step ends in the outermost graph.
    """

    finals: list[tf.Operation]
    applied: tf.Tensor | None


def edit(
    analysis: Analysis,
    names: Mapping[Value, str],
    scaler: LossScaler,
    loss: Any = None,
    step_ops: Sequence[tf.Operation] = (),
) -> Edited:
    """Changes the graph."""
    editor = _Editor(analysis, names, scaler, analysis.root)
    editor.run(None, loss, step_ops)
    return Edited(editor.finals, editor.applied)


def current(tensor: tf.Tensor, calls_before: Mapping[tf.Operation, Node]) -> tf.Tensor:
    """A tensor, or the one in its place if it came from a call that was replaced."""
    node = calls_before.get(tensor.op)
    return tensor if node is None else node.outputs[tensor.value_index].tensor


class _Editor:
    """The edit of one frame."""

    def __init__(
        self, analysis: Analysis, names: Mapping[Value, str], scaler: LossScaler, frame: Frame
    ) -> None:
        self._analysis, self._names, self._scaler, self._frame = analysis, names, scaler, frame
        self._graph = frame.body.graph
        self._measured: dict[Region, Measured] = {}
        self._scaled: list[ScaledPass] = []
        self._local: dict[Passes, replicas.Findings] = {}
        self._agreed: dict[Passes, GradientStats] = {}
        self._last_exchange: list[tf.Tensor] = []
        self._last_update: list[tf.Operation] = []
        strategy = analysis.strategy
        self._spans_workers = strategy is not None and strategy.num_replicas_in_sync > len(
            strategy.extended.worker_devices
        )
        self.finals: list[tf.Operation] = []
        self.applied: tf.Tensor | None = None

    def run(
        self, scale: tf.Tensor | None, loss: Any = None, step_ops: Sequence[tf.Operation] = ()
    ) -> Exports:
        """Edits the frame and all below it. Returns the findings that its caller needs."""
        frame = self._frame
        with contextlib.ExitStack() as stack:
            stack.enter_context(adding_ops(self._graph, xla=frame.xla))
            stack.enter_context(tf.name_scope(REWRITE_SCOPE))
            if self._analysis.strategy is not None:
                stack.enter_context(cross_replica_context(self._analysis.strategy))
            calls_before = {node.op: node for node in frame.body.calls}
            library = self._analysis.library
            guards = Guards(frame, library, lambda passes: self._agree(passes).finite, ())
            for part in frame.rounds or [frame]:
                self._frame = part
                users = self._scaler_users()
                own = self._read_scale(users) if part.owned else scale
                self._edit_calls(own)
                guards.step_ops = [calls_before[o].op if o in calls_before else o for o in step_ops]
                self._scale_passes(own)
                self._guard(guards)
                # The loss that a function returns is that of no one round.
                given = loss and not frame.rounds and [current(one, calls_before) for one in loss]
                if part.owned:
                    with tf.control_dependencies(guards.waitable(node.op for node in users)):
                        self._update(given or None)
            # A Session would prune all but what a call's outputs need.
            self.finals += [*guards.finals, *(node.op for node in frame.children)]
            if self._graph.building_function:
                guards.finish_function(self.finals)
            else:
                self.finals += guards.waitable(guards.step_ops)
            widen_true_size(frame, library)
            # Last, since it has to see every other edge to be sure of making no cycle.
            if not any(variable.server for variable in frame.variables.values()):
                for scaled in self._scaled:
                    take_turns(scaled.starts, guards.waitable)
        private = frame.owned if frame.private else ()
        return {region: one for region, one in self._measured.items() if region not in private}

    def _guard(self, guards: Guards) -> None:
        frame = self._frame
        for passes in sorted(
            {guard.passes for guard in frame.guards.values()} - {()}, key=self._end
        ):
            self._agree(passes)
        guards.apply(frame)

    def _end(self, passes: Passes) -> tuple[Any, ...]:
        """Orders verdicts by when they can be known, the same way on every worker."""
        order = list(self._frame.spans)
        return max(self._frame.spans[p][1] for p in passes), [order.index(p) for p in passes]

    def _scaler_users(self) -> list[Node]:
        """The ops that use the scaler's variables, or will, put in program order."""
        frame = self._frame
        keys = keys_of(self._scaler.state.store.variables)
        users = {
            node
            for child, sites in frame.call_sites.items()
            if any(below.owned for below in child.walk())
            for node in sites
        }
        for handle, variable in frame.variables.items() if self._graph.building_function else ():
            if variable.key in keys:
                users.update(node for node, _ in handle.consumers)
        own = (node for node in users if node.position in frame.extent)
        ordered = sorted(own, key=lambda node: node.position)
        for node in ordered:
            add_control_inputs(node.op, self._last_update)
        for earlier, later in itertools.pairwise(ordered):
            add_control_inputs(later.op, [earlier.op])
        return ordered

    def _read_scale(self, users: list[Node]) -> tf.Tensor | None:
        start = min(self._frame.spans[region][0] for region in self._frame.owned)
        before = [node.op for node in users if node.position < start]
        with tf.control_dependencies([*before, *self._last_update]):
            scale = self._scaler.scale_for(())
        # Each pass narrows the scale for itself.
        self._scaler._scaling.note_seeds(
            v.dtype for region in self._frame.owned for v in region.seeds
        )
        for node in users if scale is not None else ():
            if node.position >= start:
                add_control_inputs(node.op, [scale.op])
        return scale

    def _edit_calls(self, scale: tf.Tensor | None) -> None:
        """Edits each function once, however many ops call it."""
        uses = collections.defaultdict(list)
        for node, frames in self._frame.children.items():
            uses[tuple(frames)].append(node)
        for use, nodes in uses.items():
            edited = [self._edited(child, scale) for child in use]
            if any(edited):
                redirection = Redirection(nodes, edited, self._frame.xla)
                for region, later in (
                    one for node in nodes for one in redirection.apply(node).items()
                ):
                    earlier = self._measured.get(region)
                    self._measured[region] = later if earlier is None else earlier.then(later)

    def _edited(self, child: Frame | None, scale: tf.Tensor | None) -> tuple[Any, Exports] | None:
        if child is None or not any(frame.passes for frame in child.walk()):
            return None
        editor = _Editor(self._analysis, self._names, self._scaler, child)
        return child.body.graph, editor.run(scale)

    def _scale_passes(self, scale: tf.Tensor | None) -> None:
        frame = self._frame
        joint = {region: group for group in frame.zeroed_together for region in group}
        waiting: dict[Region, ScaledPass] = {}
        for region in frame.passes:
            waiting[region] = ScaledPass(frame, region, scale)
            self._scaled.append(waiting[region])
            self._measured[region] = Measured(waiting[region].stats)
            group = joint.get(region, (region,))
            # One pass's gradient may seed the next, which has to multiply what is handed over.
            if all(one in waiting for one in group):
                stats = self._agree(group) if region in joint else self._findings(group).stats
                for one in group:
                    waiting.pop(one).hand_over(stats.finite)

    def _findings(self, passes: Passes) -> replicas.Findings:
        if passes not in self._local:
            found = verdicts.findings(passes, [self._measured[p] for p in passes])
            terms, compressed = self._analysis.options.accumulated, self._compressed()
            if not compressed.isdisjoint(exits := [v for one in passes for v in one.exits]):
                dtypes = [tf.float16 if value in compressed else value.dtype for value in exits]
                runs = sum(self._measured[one].runs for one in passes)
                load = replicas.load_of(found.stats.per_tensor_amax, dtypes) * runs
                found, terms = found._replace(load=load), max(terms, 1)
            self._local[passes] = replicas.as_one_of(terms, found) if terms else found
        return self._local[passes]

    def _compressed(self) -> set[Value]:
        """The gradients that are narrowed to float16, after they are measured, to be exchanged."""
        flow = self._analysis.flow
        found: set[Value] = set()
        for sources in flow.half_sums.values():
            passes = flow.passes.members(self._analysis.lineage.passes_behind(sources))
            # A gradient that came by way of a variable is known only by its pass.
            found.update(
                flow.gradients.members(sources.gradients)
                or (value for region in passes for value in region.results)
            )
        return found

    def _agree(self, passes: Passes) -> GradientStats:
        if passes not in self._agreed:
            self._agreed[passes] = self._across_workers(self._findings(passes))
        return self._agreed[passes]

    def _across_workers(self, findings: replicas.Findings) -> GradientStats:
        """The verdict of all workers. This worker's replicas are all in this graph already."""
        add = self._scaler.sum_across_workers
        if add is None and not self._spans_workers:
            return findings.stats
        strategy = self._analysis.strategy if self._spans_workers else default_strategy()
        # Every worker has to issue its exchanges in the same order.
        with tf.control_dependencies(self._last_exchange):
            stats = replicas.agree(strategy, [findings], add)
        self._last_exchange = [stats.finite]
        return stats

    def _update(self, loss: Any) -> None:
        passes, flow = tuple(self._frame.owned), self._analysis.flow
        if loss is None:
            stats = self._agree(passes)
        else:
            stats, load = self._findings(passes)
            loss_finite = seeds.is_finite(loss)
            for region in flow.passes.members(flow.feeding & flow.passes.mask(passes)):
                # This pass's overflow may be what spoilt the loss.
                own = self._findings((region,)).stats
                loss_finite |= ~own.finite & own.loss_finite
            stats = self._across_workers(
                replicas.Findings(stats._replace(loss_finite=loss_finite), load)
            )
        if not isinstance(self._scaler.rule, Identity):
            seeds.mark_read(stats.scale)
        self.applied = stats.finite
        names = [self._names[value] for region in passes for value in region.exits]
        with tf.control_dependencies(self._last_update):
            self._last_update = [self._scaler.record(stats, names).op]
        self.finals += self._last_update
