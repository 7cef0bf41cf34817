"""Applies an analysis to its graph, with the scaler's own steps."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.contexts import adding_ops
from tf_lossscale._tf.control_flow import in_v1_control_flow
from tf_lossscale._tf.ops import add_control_inputs, replace_tensor, set_input
from tf_lossscale._tf.strategies import cross_replica_context, default_strategy
from tf_lossscale.gradients import cast_folding
from tf_lossscale.gradients.measure import check_gradients, unscale_gradients
from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.graph_rewrite import calls, verdicts
from tf_lossscale.graph_rewrite.backward import BackwardPass
from tf_lossscale.graph_rewrite.fetchable import keep_true_size
from tf_lossscale.graph_rewrite.guards import Guards
from tf_lossscale.graph_rewrite.plan import Analysis, Frame
from tf_lossscale.graph_rewrite.refusals import REWRITE_SCOPE
from tf_lossscale.graph_rewrite.variables import keys_of
from tf_lossscale.graph_rewrite.verdicts import Measured
from tf_lossscale.graph_rewrite.view.graph import Node, Value
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step import replicas, seeds
from tf_lossscale.step.skipping import zero_unless

Passes = tuple[BackwardPass, ...]


def edit(
    analysis: Analysis, scaler: LossScaler, loss: Any = None, step_ops: Sequence[tf.Operation] = ()
) -> list[tf.Operation]:
    """Changes the graph. For a Session, returns the ops that replace `step_ops`."""
    editor = _Editor(analysis, scaler, analysis.root)
    editor.run(None, loss, step_ops)
    return editor.finals


def current(tensor: tf.Tensor, calls_before: Mapping[tf.Operation, Node]) -> tf.Tensor:
    """A tensor, or the one in its place if it came from a call that was replaced."""
    node = calls_before.get(tensor.op)
    return tensor if node is None else node.outputs[tensor.value_index].tensor


def _bypass_numeric_checks(found: BackwardPass, scaled: dict[Value, tf.Tensor]) -> None:
    """`check_numerics` checks its gradient too, and would turn each overflow into an error."""
    checks = (node for node in found.nodes if node.type.startswith("CheckNumerics"))
    for node in sorted(checks, key=lambda node: node.position):
        (value,) = node.outputs
        op = scaled.get(value, value.tensor).op
        if not in_v1_control_flow(op):
            scaled[value] = op.inputs[0]
            replace_tensor(op.outputs[0], op.inputs[0])
            set_input(op, 0, tf.zeros_like(op.inputs[0]))


class _Editor:
    """The edit of one frame."""

    def __init__(self, analysis: Analysis, scaler: LossScaler, frame: Frame) -> None:
        self._analysis, self._scaler, self._frame = analysis, scaler, frame
        self._graph = frame.body.graph
        self._measured: dict[BackwardPass, Measured] = {}
        self._local: dict[Passes, replicas.Findings] = {}
        self._agreed: dict[Passes, GradientStats] = {}
        self._last_exchange: list[tf.Tensor] = []
        strategy = analysis.strategy
        self._spans_workers = strategy is not None and strategy.num_replicas_in_sync > len(
            strategy.extended.worker_devices
        )
        self.finals: list[tf.Operation] = []

    def run(
        self, scale: tf.Tensor | None, loss: Any = None, step_ops: Sequence[tf.Operation] = ()
    ) -> calls.Exports:
        """Edits the frame and all below it. Returns the findings for a step that ends above."""
        frame = self._frame
        with contextlib.ExitStack() as stack:
            stack.enter_context(adding_ops(self._graph, xla=frame.xla))
            stack.enter_context(tf.name_scope(REWRITE_SCOPE))
            if self._analysis.strategy is not None:
                stack.enter_context(cross_replica_context(self._analysis.strategy))
            users = self._scaler_users()
            if frame.owned:
                scale = self._read_scale(users)
            calls_before = {node.op: node for node in frame.children}
            for node in frame.children:
                self._edit_call(node, scale)
            step_ops = [calls_before[op].op if op in calls_before else op for op in step_ops]
            if loss is not None:
                loss = [current(tensor, calls_before) for tensor in loss]
            gradients = {found: self._scale_and_measure(found, scale) for found in frame.passes}
            for found, unscaled in gradients.items():
                self._hand_over(found, unscaled)
            for passes in sorted({g.passes for g in frame.guards.values()}, key=self._end):
                self._agree(passes)
            guards = Guards(frame, lambda passes: self._agree(passes).finite, step_ops)
            guards.apply()
            # A Session would prune all but what a call's outputs need.
            self.finals += [*guards.finals, *(node.op for node in frame.children)]
            if frame.owned:
                with tf.control_dependencies(guards.waitable(node.op for node in users)):
                    self._update(loss)
            if self._graph.building_function:
                # Automatic control dependencies have run already: what is not listed is pruned.
                needed = guards.waitable(self._graph.control_outputs) + self.finals
                self._graph.control_outputs = [tf.group(needed)]
            else:
                self.finals += guards.waitable(step_ops)
        private = () if frame.shares_verdict else frame.owned
        return {found: m for found, m in self._measured.items() if found not in private}

    def _end(self, passes: Passes) -> tuple[Any, ...]:
        """Orders verdicts by when they can be known, the same way on every worker."""
        order = list(self._frame.spans)
        return max(self._frame.spans[p][1] for p in passes), [order.index(p) for p in passes]

    def _scaler_users(self) -> list[Node]:
        """The ops that use the scaler's variables, or will, put in program order."""
        frame = self._frame
        keys = keys_of(self._scaler.state.by_name.values())
        users = {
            n for n in frame.children if any(f.owned for c in frame.below(n) for f in c.walk())
        }
        for handle, variable in frame.variables.items() if self._graph.building_function else ():
            if variable.key in keys:
                users.update(node for node, _ in handle.consumers)
        ordered = sorted(users, key=lambda node: node.position)
        for earlier, later in itertools.pairwise(ordered):
            add_control_inputs(later.op, [earlier.op])
        return ordered

    def _read_scale(self, users: list[Node]) -> tf.Tensor | None:
        start = min(self._frame.spans[found][0] for found in self._frame.owned)
        with tf.control_dependencies([node.op for node in users if node.position < start]):
            scale = self._scaler.scale_for(())
        for node in users if scale is not None else ():
            if node.position >= start:
                add_control_inputs(node.op, [scale.op])
        return scale

    def _edit_call(self, node: Node, scale: tf.Tensor | None) -> None:
        edited = [
            (child.body.graph, _Editor(self._analysis, self._scaler, child).run(scale))
            if child is not None and any(frame.passes for frame in child.walk())
            else None
            for child in self._frame.children[node]
        ]
        if any(edited):
            self._measured.update(calls.redirect(node, edited, self._frame.xla))

    def _scale_and_measure(self, found: BackwardPass, scale: tf.Tensor | None) -> list[tf.Tensor]:
        """Scales a pass's seeds, and returns its gradients unscaled, in their own types."""
        scaled: dict[Value, tf.Tensor] = {}
        if scale is not None:
            scale = seeds.representable(scale, [seed.value.dtype for seed in found.seeds])
            for seed in found.seeds:
                with tf.device(seed.value.node.op.device):
                    scaled[seed.value] = seed.value.tensor * tf.cast(scale, seed.value.dtype)
                for node, slot in seed.readers:
                    if node in found.nodes or node.type == "Shape":
                        set_input(node.op, slot, scaled[seed.value])
            if not self._graph.building_function:
                scaled = keep_true_size(found, scaled, scale)
            _bypass_numeric_checks(found, scaled)
        by_device: dict[str, list[Value]] = collections.defaultdict(list)
        for value in found.exits:
            by_device[value.node.op.device].append(value)
        unscaled: dict[Value, tf.Tensor] = {}
        amaxes = []
        for device, values in by_device.items():
            with tf.device(device):
                sources = [cast_folding.source(scaled.get(v, v.tensor)) for v in values]
                tensors, stats = unscale_gradients(sources, scale)
                unscaled.update(
                    (v, tf.cast(t, v.dtype)) for v, t in zip(values, tensors, strict=True)
                )
            amaxes.append(stats.per_tensor_amax)
        amax = amaxes[0]
        if len(amaxes) > 1:
            place = {value: at for at, value in enumerate(unscaled)}
            amax = tf.gather(tf.concat(amaxes, 0), [place[value] for value in found.exits])
        loss_finite = tf.constant(True)
        if found.probes:
            with tf.device(found.probes[0].node.op.device):
                loss_finite = ~check_gradients([value.tensor for value in found.probes]).has_nan
        used = tf.constant(1.0) if scale is None else scale
        self._measured[found] = Measured(amax, loss_finite, used, tf.constant(1.0))
        return [unscaled[value] for value in found.exits]

    def _hand_over(self, found: BackwardPass, unscaled: list[tf.Tensor]) -> None:
        """Gives all that read a pass's gradients the unscaled ones, or zeros on overflow."""
        together = next((group for group in self._frame.zeroed_together if found in group), None)
        stats = self._agree(together) if together else self._findings((found,)).stats
        with tf.device(next(iter(found.exits)).node.op.device):
            checked = dict(zip(found.exits, zero_unless(stats.finite, unscaled), strict=True))
        for value, readers in found.exits.items():
            checked[value].set_shape(value.tensor.shape)
            # Summaries are no part of a Session's step, and a histogram of NaN is an error.
            bystanders = [use for use in value.consumers if use[0] not in self._frame.body.live]
            for node, slot in [*readers, *bystanders]:
                set_input(node.op, slot, checked[value])
        for at, value in enumerate(self._frame.body.outputs):
            if value in checked:
                self._graph.outputs[at] = checked[value]

    def _findings(self, passes: Passes) -> replicas.Findings:
        if passes not in self._local:
            self._local[passes] = verdicts.findings(passes, [self._measured[p] for p in passes])
        return self._local[passes]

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
        passes = tuple(self._frame.owned)
        if loss is None:
            stats = self._agree(passes)
        else:
            stats, load = self._findings(passes)
            loss_finite = seeds.is_finite(loss)
            for found in (found for found in passes if found in self._analysis.feeding):
                # This pass's overflow may be what spoilt the loss.
                own = self._findings((found,)).stats
                loss_finite |= ~own.finite & own.loss_finite
            stats = self._across_workers(
                replicas.Findings(stats._replace(loss_finite=loss_finite), load)
            )
        names = [self._analysis.names[value] for found in passes for value in found.exits]
        self.finals.append(self._scaler.record(stats, names).op)
