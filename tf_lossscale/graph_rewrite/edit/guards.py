"""Makes variable writes depend on a verdict, in a graph from which no op can be removed."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from tf_lossscale._tf.control_flow import in_v1_loop
from tf_lossscale._tf.handles import is_ref
from tf_lossscale._tf.ops import add_control_inputs, is_stateful, set_control_inputs, set_input
from tf_lossscale._tf.strategies import is_server
from tf_lossscale.graph_rewrite.decide.frames import Frame, Guard, Passes
from tf_lossscale.graph_rewrite.decide.passing import Passing
from tf_lossscale.graph_rewrite.decide.refusals import would_undo_others
from tf_lossscale.graph_rewrite.edit.gates import Gate, note_writes
from tf_lossscale.graph_rewrite.edit.inside import guard_inside
from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.graph import Library, Node, reach
from tf_lossscale.graph_rewrite.view.variables import Variable
from tf_lossscale.step import finite
from tf_lossscale.step.kept import Kept

_SPARSE_SUMS = ("ResourceScatterAdd", "ResourceScatterSub")

Verdict = Callable[[Passes], tf.Tensor]


class Guards:
    """Applies a frame's guards.

    Attributes:
        finals: New ops that the step must run.
        held_back: The ops that a skipped step passes over, which nothing may wait for directly.
        step_ops: A Session's ops for the step, or those that have taken their place.
    """

    def __init__(
        self, frame: Frame, library: Library, verdict: Verdict, step_ops: Sequence[tf.Operation]
    ) -> None:
        self._frame, self._library = frame, library
        self._verdict = verdict
        self.step_ops = list(step_ops)
        self._gates: dict[Passes, Gate] = {}
        self._latest_restore: dict[Variable, tf.Operation] = {}
        self._passed_over: list[Node] = []
        self._snapshots: list[tf.Operation] = []
        self.finals: list[tf.Operation] = []
        self.held_back: dict[tf.Operation, Gate] = {}

    def apply(self, frame: Frame) -> None:
        """Edits the graph for the frame, or for each of its rounds in turn."""
        self._frame, self._passing = frame, Passing(frame, self._library)
        self._passed_over, self._snapshots = [], []
        by_node: dict[Node, list[tuple[Variable, Guard]]] = collections.defaultdict(list)
        filtered: dict[tuple[Passes, str], list[Node]] = collections.defaultdict(list)
        for variable, guard in self._frame.guards.items():
            for node in () if guard.early else guard.writes:
                if guard.mends and guard.passes and not guard.on_zeros:
                    filtered[guard.passes, node.op.device].append(node)
                else:
                    by_node[node].append((variable, guard))
        for node in sorted(by_node, key=lambda node: node.position):
            # A verdict goes from the worker to each server, as servers may not reach each other.
            with tf.device("" if is_server(node.op.device) else node.op.device):
                guards = by_node[node]
                runs = any(guard.on_zeros for _, guard in guards)
                if runs or not (
                    self._hold_back(node, guards) or self._hold_back_inside(node, guards)
                ):
                    self._undo(node, guards)
        self._reconnect()
        for (passes, device), nodes in filtered.items():
            with tf.device(device):
                finite.filter_unless(self._verdict(passes), [node.op for node in nodes])
        for variable, guard in self._frame.guards.items():
            if guard.early:
                with tf.device(guard.writes[0].op.device):
                    self.finals.append(self._undo_at_end(variable, guard))
        self.finals = self.waitable(self.finals)

    def waitable(self, ops: Iterable[tf.Operation]) -> list[tf.Operation]:
        """What to wait for in place of `ops`, so as to run on a skipped step too."""
        by_gate: dict[Gate | None, list[tf.Operation]] = collections.defaultdict(list)
        for op in ops:
            by_gate[self.held_back.get(op)].append(op)
        return by_gate.pop(None, []) + [gate.join(ops) for gate, ops in by_gate.items() if gate]

    def _gate(self, passes: Passes) -> Gate:
        if passes not in self._gates:
            self._gates[passes] = Gate(self._verdict(passes))
        return self._gates[passes]

    def _hold_back(self, node: Node, guards: list[tuple[Variable, Guard]]) -> bool:
        """Keeps a write from happening at all, where its kind allows."""
        passes = guards[0][1].passes
        if any(guard.passes != passes or (guard.mends and node.call) for _, guard in guards):
            return False
        if self._frame.xla:
            # XLA fuses an undo into a dense write, but would copy a whole table for a sparse one.
            if node.type not in _SPARSE_SUMS or not node.inputs[2].dtype.is_floating:
                return False
            update = tf.where(self._verdict(passes), node.op.inputs[2], finite.neutral(node.op))
            set_input(node.op, 2, update)
            return True
        nodes = self._idle_on_a_skip(node, guards) if node.call else [node]
        if not nodes or not (node.call or all(value.handle for value in node.outputs)):
            return False
        gate = self._gate(passes) if passes else self._finite_gate(node, guards[0][0])
        add_control_inputs(node.op, [gate.on_apply])
        self.held_back.update((one.op, gate) for one in nodes)
        self._passed_over += nodes
        return True

    def _finite_gate(self, write: Node, variable: Variable) -> Gate:
        """Workers read shared state at any time, so a write has to be checked on every step."""
        with tf.device(variable.server):
            ready = tf.group(self.waitable(write.op.control_inputs))
            with tf.control_dependencies([ready]):
                return Gate(finite.spoils_nothing(write.op, variable.spec.shape))

    def _hold_back_inside(self, node: Node, guards: list[tuple[Variable, Guard]]) -> bool:
        """Lets a call run, and keeps only these variables' writes in it from happening."""
        frame, replaced = self._frame, any(guard.passes for _, guard in guards)
        if node.call is None or (replaced and node in frame.children):
            return False
        if not all(self._passing.is_possible(node, guard.handle) for _, guard in guards):
            return False
        # A Session could no longer fetch the outputs of the op that is replaced.
        fetchable = self.step_ops and any(value.dtype != tf.bool for value in node.outputs)
        if fetchable and not any(variable.server for variable, _ in guards):
            return False

        def apply(callee: Frame) -> None:
            inner = Guards(callee, self._library, self._verdict, ())
            inner.apply(callee)
            inner.finish_function()

        old = node.op
        guard_inside(frame.body, node, guards, self._library, apply)
        self.step_ops = [node.op if op is old else op for op in self.step_ops]
        return True

    def finish_function(self, more: Iterable[tf.Operation] = ()) -> None:
        """Automatic control dependencies have run already: what is not listed is pruned."""
        graph = self._frame.body.graph
        needed = [*self.waitable(graph.control_outputs), *self.finals, *more]
        graph.control_outputs = [tf.group(list(dict.fromkeys(needed)))]

    def _idle_on_a_skip(self, call: Node, guards: list[tuple[Variable, Guard]]) -> list[Node]:
        """A call and all that reads its outputs, if a skipped step can do without them."""
        frame, roots = self._frame, self._library.resources(self._frame.body)
        if call in frame.children or frame.written.get(call) != {
            variable for variable, _ in guards
        }:
            return []
        inside = (n for n in self._library.nodes_within([call]) if is_stateful(n.op) and not n.call)
        if not all(_only_uses_variables(node) for node in inside):
            return []
        nodes = reach([call], lambda node: [n for v in node.outputs for n, _ in v.consumers])
        values = [value for node in nodes for value in node.outputs]
        if any(is_stateful(node.op) or node.op in self.held_back for node in nodes - {call}):
            return []
        # A Session may fetch any tensor. The flag that stands for a branch's ops is of no use.
        fetchable = self.step_ops and any(value.dtype != tf.bool for value in values)
        needed = any(node.op in self.step_ops for node in nodes)
        if fetchable or needed or not set(values).isdisjoint(frame.body.outputs):
            return []
        written = {guard.handle: variable.spec.dtype for variable, guard in guards}
        slots = {
            slot: written.get(roots.get(value, value)) for slot, value in enumerate(call.inputs)
        }
        note_writes(call.op, {slot: dtype for slot, dtype in slots.items() if dtype is not None})
        return sorted(nodes, key=lambda node: node.position)

    def _reconnect(self) -> None:
        """Keeps alive all that follows a write which was passed over."""
        gated = self._passed_over
        waiters = dict.fromkeys(waiter.op for node in gated for waiter in node.waiters)
        for op in [*waiters, *self._snapshots]:
            gate = self.held_back.get(op)
            others = [c for c in op.control_inputs if self.held_back.get(c, gate) is not gate]
            if others:
                kept = set(others)
                same = [c for c in op.control_inputs if c not in kept]
                set_control_inputs(op, same + self.waitable(others))
        for node in gated:
            # A ref variable's write returns the variable, which a skipped step has too.
            for value in node.outputs:
                if value.consumers and is_ref(value.dtype):
                    with (
                        tf.control_dependencies(self.waitable([node.op])),
                        tf.device(node.op.device),
                    ):
                        variable = tf.raw_ops.RefIdentity(input=node.op.inputs[0])
                    for reader, slot in value.consumers:
                        set_input(reader.op, slot, variable)

    def _undo(self, node: Node, guards: list[tuple[Variable, Guard]]) -> None:
        """Lets an op run, and on a skipped step puts back what it wrote, right after it."""
        ended = self._end_of(node)
        for variable, guard in guards:
            if variable.server:
                raise would_undo_others(node, variable)
            before = [control.op for control in node.controls]
            before += [self._latest_restore[variable]] if variable in self._latest_restore else []
            gate = None if self._frame.xla else self._gate(guard.passes)
            # Held on a clean step, this value would force the write to copy the variable.
            with tf.control_dependencies([gate.on_skip] if gate else []):
                kept = Kept.read(guard.handle.tensor, variable.spec.dtype, before)
            self._snapshots.append(kept.value.op)
            add_control_inputs(node.op, [gate.join([kept.value.op]) if gate else kept.value.op])
            (done,) = self.waitable([self._restore(guard, kept, ended)])
            self._latest_restore[variable] = done
            self.finals.append(done)
            # In a Session, what has to follow a call does so by way of its outputs.
            for waiter in node.successors() if self.step_ops else node.waiters:
                add_control_inputs(waiter.op, [done])

    def _end_of(self, node: Node) -> list[tf.Operation]:
        """What to wait for, to be sure that an op has written all that it will.

        A branch or a loop that was built for a Session ends with its outputs, and not as an op.
        """
        live = self._frame.body.live
        used = [v for v in node.outputs if any(reader in live for reader, _ in v.consumers)]
        return [node.op, *(tf.identity(value.tensor).op for value in used if node.call)]

    def _undo_at_end(self, variable: Variable, guard: Guard) -> tf.Operation:
        """Copies a variable before the step, and on a skipped step puts it back after it."""
        extent = self._frame.extent
        everyone = [node for node, _ in guard.handle.consumers if node in self._frame.body.live]
        live = [node for node in everyone if node.position in extent]
        earlier = [node.op for node in everyone if node.position < extent.start]
        earlier += [self._latest_restore[variable]] if variable in self._latest_restore else []
        kept = Kept.read(guard.handle.tensor, variable.spec.dtype, self.waitable(earlier))
        # No edge may lead into a TensorFlow 1 loop, but the variable has an op that enters it.
        writes = [node for node in guard.writes if not in_v1_loop(node.op)]
        for node in [*writes, *(node for node in live if node.type.endswith("Enter"))]:
            add_control_inputs(node.op, [kept.value.op])
        users = [node.op for node in live]
        if self.step_ops:
            # A Session's graph has other users, which waiting for them would run.
            users = [other for op in self.step_ops for other in _needed_by(op)]
        ends = [op for node in writes for op in self._end_of(node)]
        restore = self._restore(guard, kept, self.waitable(dict.fromkeys([*ends, *users])))
        later = [node for node in everyone if node.position >= extent.stop]
        if later:
            (self._latest_restore[variable],) = self.waitable([restore])
        for node in later:
            add_control_inputs(node.op, [self._latest_restore[variable]])
        return restore

    def _restore(self, guard: Guard, kept: Kept, after: list[tf.Operation]) -> tf.Operation:
        gate = self._gate(guard.passes) if guard.passes and not self._frame.xla else None
        after = [*after, gate.on_skip] if gate else after
        only_if = ~self._verdict(guard.passes) if guard.passes and not gate else None
        # Values of different shapes cannot be mixed, so such a variable is put back whole.
        if guard.mends and (
            self._frame.variables[guard.handle].spec.shape.is_fully_defined() or not gate
        ):
            spoilt = kept.spoilt(after)
            only_if = spoilt if only_if is None else only_if & spoilt
        write = kept.put_back(only_if, after=after)
        if gate:
            self.held_back[write] = gate
        return write


def _only_uses_variables(node: Node) -> bool:
    harmless = node.type in op_kinds.READS or node.type in op_kinds.SHAPE_ONLY
    return harmless or op_kinds.VARIABLE_WRITES.fullmatch(node.type) is not None


def _needed_by(op: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]
