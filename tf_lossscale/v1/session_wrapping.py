"""The wrapper's bookkeeping in a Session's graph, where edges say what belongs to a step."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.ops import add_control_inputs
from tf_lossscale.adapters.handover import missing_call
from tf_lossscale.gradients.measure import check_gradients
from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.scaler import SCALING_SCOPE, LossScaler
from tf_lossscale.step import scaled_twice, seeds, skipping
from tf_lossscale.step.kept import Kept
from tf_lossscale.step.protection import protected_variables
from tf_lossscale.step.replicas import as_one_of, local_replica, own_copy
from tf_lossscale.step.skipping import is_unscaled, replace_unless, values_of, vouch
from tf_lossscale.v1.accumulators import Accumulators
from tf_lossscale.v1.graphs import ancestors

_INPUTS = ("Placeholder", "IteratorGetNext", "QueueDequeue", "MultiDeviceIteratorGetNext")
_NO_GRADIENT = ("StopGradient", "Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_READS = ("ReadVariableOp", "VarIsInitializedOp", "IsVariableInitialized", "Identity", "SaveV2")


def _ops_of(grads: Sequence[Any]) -> list[tf.Operation]:
    return [tf.convert_to_tensor(values_of(grad)).op for grad in grads if grad is not None]


def _sources_of(loss: tf.Tensor) -> list[tf.Tensor]:
    """The tensors that a backward pass from `loss` reaches before any unscaled gradient."""

    def ends(op: tf.Operation) -> bool:
        return (
            op.type in _NO_GRADIENT or SCALING_SCOPE in op.name or any(map(is_unscaled, op.outputs))
        )

    return [t for op in ancestors([loss.op], control=False, stop_at=ends) for t in op.outputs]


class SessionHandover:
    """`Handover` for one graph, whose backward passes may feed any number of train ops."""

    def __init__(self, scaler: LossScaler) -> None:
        self._scaler = scaler
        self._scaled: dict[int, tuple[tf.Tensor, tf.Tensor | None]] = {}
        self._passes: list[tuple[set[tf.Operation], GradientStats]] = []

    def scale(self, loss: Any) -> tf.Tensor:
        """The loss times the scale."""
        loss = tf.convert_to_tensor(loss)
        scaled_twice.refuse_scaled(_sources_of(loss))
        scale = self._scaler.scale_for([loss.dtype])
        self._scaled[local_replica()] = loss, scale
        return self._scaler.scale(loss, scale=scale)

    def unscale(self, grads: Any) -> tuple[Any, GradientStats]:
        """Unscales the gradients of the loss that was scaled last."""
        loss, scale = self._scaled.pop(local_replica())
        grads, stats = self._scaler.unscale(grads, loss, scale=scale)
        if any(grad is not None for grad in grads):
            # `finish` cannot follow gradients through a variable, a loop or a branch. They carry
            # the verdict themselves, as NaN, since clipping by value would make an inf finite.
            grads = replace_unless(stats.finite, grads, lambda tensor: tensor * math.nan)
            vouch(grads, stats)
        self._passes.append((set(_ops_of(grads)), stats))
        return grads, stats

    def finish(self, grads: Sequence[Any], variables: Sequence[Any]) -> GradientStats:
        """What unscaling found in the backward passes that these gradients are made of."""
        if not self._passes:
            raise missing_call("compute_gradients")
        # Tensors inside an old-style loop or branch cannot be used outside it.
        unscaled = set().union(*(ops for ops, _ in self._passes))
        sources = ancestors(
            _ops_of(grads),
            control=False,
            stop_at=lambda op: op in unscaled or op.type in ("Exit", "Merge"),
        )
        passes = [stats for ops, stats in self._passes if not ops.isdisjoint(sources)]
        # Gradients that were summed in variables or in a loop have only their values to show.
        if not passes:
            return check_gradients(grads)
        stats = GradientStats.combine(*passes)
        if seeds.was_read(passes[0].scale):
            seeds.mark_read(stats.scale)
        return stats


class SessionWrapping:
    """`Wrapping` for one graph. Protecting a variable needs no copy that outlives the step."""

    def __init__(self, scaler: LossScaler, protect: Any) -> None:
        self.scaler = scaler
        self.handover = SessionHandover(scaler)
        self.children = {"scaler": scaler}
        self._protect = protect

    def apply(
        self,
        grads: Sequence[Any],
        variables: Sequence[Any],
        stats: GradientStats,
        apply: Callable[[list[Any]], Any],
        *,
        on_skip: Callable[[], Any],
        prepare: Callable[[], None],
    ) -> tf.Tensor:
        """`LossScaler.apply_or_skip`, which undoes the forward pass's writes on a skip."""
        protected = [own_copy(variable) for variable in protected_variables(self._protect)]
        earlier, writes = _snapshot_before_writes(protected, grads) if protected else ([], [])

        def skip() -> list[Any]:
            return [on_skip(), *(kept.put_back() for kept in earlier)]

        if writes:
            # Under tf.distribute the branch is built elsewhere, and only the verdict leads there.
            with tf.control_dependencies(writes):
                stats = tf.nest.map_structure(tf.identity, stats)
        return self.scaler.apply_or_skip(
            grads, variables, stats, apply, on_skip=skip, prepare=prepare
        )

    def skip_in_accumulators(
        self, grads: list[Any], variables: list[Any], built: Any, global_step: Any
    ) -> None:
        """Adds the verdict on a worker's `grads` to what a `SyncReplicasOptimizer` has `built`."""
        built = getattr(built, "op", built)
        found = Accumulators([built])
        grads = skipping.match(grads, variables)
        # The chief's update is built on a server's device, and the gradients must not go there.
        with tf.device(None), tf.device(_ops_of(grads)[0].device):
            findings = skipping.examine(grads, self.handover.finish(grads, variables))
            stats = as_one_of(found.terms, findings).stats
            if stats.per_tensor_amax.shape == [len(grads)]:
                vouch(grads, stats)
            applied = self.apply(
                grads, variables, stats, lambda _: None, on_skip=lambda: None, prepare=lambda: None
            )
            update = found.token_enqueue() or built
            found.skip_unless(applied, update, global_step, self.scaler.on_overflow)


def _snapshot_before_writes(
    protected: Sequence[Any], grads: Sequence[Any]
) -> tuple[list[Kept], list[tf.Operation]]:
    """Each written variable with its value before the step, and the ops that write them.

    A write belongs to the step if the step or `UPDATE_OPS` waits for it, or if the step's inputs
    feed it. That leaves out initializers, savers, and other calls of the same model.
    """
    step = ancestors([*_ops_of(grads), tf.no_op()])
    updates = [
        tf.group(update)
        for update in tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.UPDATE_OPS)
    ]

    def inputs_of(op: tf.Operation) -> set[tf.Operation]:
        return {source for source in ancestors([op]) if source.type.startswith(_INPUTS)}

    def in_step(op: tf.Operation, listed: bool) -> bool:
        if op in step:
            return True
        inputs = inputs_of(op)
        return inputs <= step and (listed or bool(inputs))

    updates = [update for update in updates if in_step(update, listed=True)]
    step |= ancestors(updates)
    earlier, writes = [], list(updates)
    for variable in protected:
        users = [op for op in variable.op.outputs[0].consumers() if op.type not in _READS]
        users = [op for op in users if in_step(op, listed=False)]
        if users:
            with tf.control_dependencies(None):
                kept = Kept.of(variable)
            for user in users:
                add_control_inputs(user, [kept.value.op])
            earlier.append(kept)
            # An old-style branch is entered through a switch, and `updates` waits for its end.
            writes += [op for op in users if not op.type.endswith(("Switch", "Enter"))]
    return earlier, writes
