"""Skipping a step under `SyncReplicasOptimizer`.

Each worker pushes its gradients into accumulators on the servers and waits for a token. The chief
takes their mean, updates the weights and hands out the tokens. A worker that pushed nothing would
leave the others waiting, so one that skips pushes zeros. One more accumulator tells the chief
whether any gradient was real, and without one it passes over the update.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.control_flow import in_v1_loop
from tf_lossscale._tf.handles import handle_of
from tf_lossscale._tf.ops import add_control_inputs, set_control_inputs, set_input
from tf_lossscale._tf.writes import written_by
from tf_lossscale._types import Gradient, Variable
from tf_lossscale.adapters.wrapper.wrapping import Wrapping
from tf_lossscale.step import skipping
from tf_lossscale.step.graphs import ancestors
from tf_lossscale.step.replicas import as_one_of
from tf_lossscale.step.skipping import values_of, zero_unless

_PUSH, _TAKE = "AccumulatorApplyGradient", "AccumulatorTakeGradient"


def _beside(op: tf.Operation, kind: str) -> list[tf.Operation]:
    """The ops of a kind on the same accumulator as `op`."""
    return [other for other in op.inputs[0].consumers() if other.type.endswith(kind)]


def _slot(push: tf.Operation) -> int:
    return 3 if push.type.startswith("Sparse") else 2


def pushed(grad: Gradient) -> tf.Tensor | None:
    """What this worker adds to a gradient that comes out of an accumulator; else `None`."""
    values = values_of(grad)
    if not (tf.is_symbolic_tensor(values) and values.op.type.endswith(_TAKE)):
        return None
    return next((push.inputs[_slot(push)] for push in _beside(values.op, _PUSH)), None)


class Accumulators:
    """The accumulators that some ops of a built graph push into or take from."""

    def __init__(self, ops: Iterable[tf.Operation]) -> None:
        users = [op for op in ancestors(ops) if op.type.endswith((_PUSH, _TAKE))]
        self.pushes, self._takes = (
            sorted({one for op in users for one in _beside(op, kind)}, key=lambda op: op.name)
            for kind in (_PUSH, _TAKE)
        )

    @property
    def terms(self) -> int:
        """How many gradients an accumulator may add up."""
        # Workers that run ahead of the chief can add as many gradients again as it asks for.
        return 2 * int(tf.get_static_value(self._takes[0].inputs[1]))

    def local_steps(self) -> list[Any]:
        """The worker's notes of its round. If a skip held one back, its next push would be late."""
        counts = (_count_behind(push.inputs[1]) for push in self.pushes)
        return list({id(count): count for count in counts if count is not None}.values())

    def skip_unless(
        self,
        applied: tf.Tensor,
        update: tf.Operation,
        global_step: tf.Variable | None,
        on_overflow: str,
    ) -> None:
        """Keeps a skipped step out. `update` is the chief's, and advances `global_step`."""
        self._push_zeros_unless(applied)
        if on_overflow == "skip":
            self._pass_over_empty_rounds(applied, update, global_step)

    def _push_zeros_unless(self, applied: tf.Tensor) -> None:
        grads = [push.inputs[_slot(push)] for push in self.pushes]
        for push, grad in zip(self.pushes, zero_unless(applied, grads), strict=True):
            set_input(push, _slot(push), grad)

    def _pass_over_empty_rounds(
        self, applied: tf.Tensor, update: tf.Operation, global_step: tf.Variable | None
    ) -> None:
        """Has the chief's `update` write nothing but `global_step` when all its workers skipped."""
        first, vote = self.pushes[0], tf.cast(applied, tf.float32)
        accumulator = first.inputs[0].op
        with tf.device(accumulator.device):
            name = accumulator.get_attr("shared_name").decode()
            votes = tf.compat.v1.ConditionalAccumulator(tf.float32, [], f"{name}/tfls_votes")
            add_control_inputs(first, [votes.apply_grad(vote, local_step=first.inputs[1])])
            # It has to drop the votes of the same late workers as the others do.
            with tf.control_dependencies([votes.set_global_step(global_step)]):
                share = votes.take_grad(self._takes[0].inputs[1])
            with tf.control_dependencies(self._takes):
                _write_only_if(share > 0, update, handle_of(global_step))

    def token_enqueue(self) -> tf.Operation | None:
        """The chief's op that ends a round, which no worker's train op waits for."""
        ops = self.pushes[0].graph.get_operations() if self.pushes else ()
        enqueues = (op for op in ops if op.type.startswith("QueueEnqueueMany"))
        return next((op for op in enqueues if not ancestors([op]).isdisjoint(self._takes)), None)


def skip_under_wrapper(
    wrapping: Wrapping,
    grads: list[Gradient],
    variables: list[Variable],
    built: tf.Operation | tf.Tensor,
    global_step: tf.Variable | None,
) -> None:
    """Adds the verdict on a worker's `grads` to what a `SyncReplicasOptimizer` has `built`."""
    built = getattr(built, "op", built)
    found = Accumulators([built])
    grads = skipping.match(grads, variables)
    device = next(values_of(grad).device for grad in grads if grad is not None)
    # The chief's update is built on a server's device, and the gradients must not go there.
    with tf.device(None), tf.device(device):
        findings = skipping.examine(grads, wrapping.handover.finish(grads, variables))
        stats = as_one_of(found.terms, findings).stats
        if stats.per_tensor_amax.shape == [len(grads)]:
            skipping.vouch(grads, stats)
        applied = wrapping.apply(None, grads, variables, stats, lambda _: None)
        update = found.token_enqueue() or built
        found.skip_unless(applied, update, global_step, wrapping.scaler.on_overflow)


def _count_behind(tensor: tf.Tensor) -> Any:
    """The integer variable that a tensor is read from, or `None`."""
    read, collection = ancestors([tensor.op], control=False), tensor.graph.get_collection
    variables = (*collection("variables"), *collection("local_variables"))
    return next((v for v in variables if v.dtype.is_integer and v.op in read), None)


def step_in_tokens(enqueue: tf.Operation) -> Any:
    """The variable that the optimizer was given as `global_step`, which its tokens carry."""
    step = _count_behind(enqueue.inputs[1])
    return tf.compat.v1.train.get_global_step() if step is None else step


def _write_only_if(condition: tf.Tensor, last: tf.Operation, global_step: tf.Tensor) -> None:
    """Makes the writes before `last` dead without `condition`. It and the step's count still run.

    A dead op makes all that wait for it dead too, so those that must run wait for a merge instead.
    """
    earlier = ancestors([condition.op])
    writes = {op: written_by(op) for op in ancestors([last]) - earlier}
    counting = {op for op, handles in writes.items() if any(h is global_step for h in handles)}
    held = {op for op, handles in writes.items() if any(h is not global_step for h in handles)}
    needed = ancestors([last, *counting], control=False) - earlier
    if tangled := [op.name for op in held if op in needed or in_v1_loop(op)]:
        raise NotImplementedError(
            f"Under SyncReplicasOptimizer, a skipped step could not pass over {min(tangled)!r}, "
            "which is in a TensorFlow 1 loop or is needed to advance global_step. Advance that "
            "with an op of its own, or pass on_overflow='zero'."
        )
    otherwise, taken = map(tf.identity, tf.raw_ops.Switch(data=condition, pred=condition))

    @functools.cache
    def in_any_case(op: tf.Operation) -> list[tf.Operation]:
        before = ancestors([op])
        if before.isdisjoint(held):
            return [op]
        with tf.control_dependencies([op]):
            done = tf.identity(taken)
        return [tf.raw_ops.Merge(inputs=[otherwise, done]).output.op, *(before & counting)]

    waits = {op: [w for old in op.control_inputs for w in in_any_case(old)] for op in needed}
    for op, controls in waits.items():
        set_control_inputs(op, dict.fromkeys(controls))
    for op in held:
        add_control_inputs(op, [taken.op])
    add_control_inputs(last, [condition.op])
