"""The wrapper for `tf.compat.v1.train.Optimizer`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.checkpoints import AddsToCheckpoint
from tf_lossscale.adapters.wrapping import Wrapping, refuse_cross_replica
from tf_lossscale.config import as_rule
from tf_lossscale.scaler import LossScaler, check_options
from tf_lossscale.step import optimizers
from tf_lossscale.step.replicas import own_copy
from tf_lossscale.step.skipping import in_session
from tf_lossscale.v1.saving import allow_fresh_scaler_by_default
from tf_lossscale.v1.session_wrapping import SessionWrapping

_v1 = tf.compat.v1


class LossScaleOptimizer(AddsToCheckpoint, tf.compat.v1.train.Optimizer):
    """Scales the loss in `compute_gradients`, and applies or skips in `apply_gradients`.

    The gradients in between have their true size, and may be clipped: the verdict was taken
    before. Each graph that the wrapper is used in gets a scaler of its own.

    Args:
        optimizer: The optimizer that updates the weights.
        rule: A `Rule`, a preset's name or a number (a static scale). Default: `Backoff()`.
        protect: Variables that the forward pass writes, or a function that returns them. A
            skipped step restores them.
        **options: `LossScaler`'s keywords.
    """

    def __init__(
        self, optimizer: Any, rule: Any = None, *, protect: Any = (), **options: Any
    ) -> None:
        if not isinstance(optimizer, _v1.train.Optimizer):
            raise TypeError(
                f"optimizer must be a tf.compat.v1.train.Optimizer, but is a "
                f"{type(optimizer).__name__}. For a Keras optimizer use tf_lossscale.keras or "
                "tf_lossscale.tf_keras, or in an Estimator v1.rewrite_model_fn."
            )
        optimizers.refuse_self_scaling(optimizer)
        if isinstance(optimizer, _v1.train.SyncReplicasOptimizer):
            raise NotImplementedError(
                "Loss scaling does not support SyncReplicasOptimizer, whose parameter servers "
                "would wait for the gradients of a skipped step. Use MultiWorkerMirroredStrategy."
            )
        check_options(**options)
        _v1.train.Optimizer.__init__(self, use_locking=False, name=optimizer.get_name())
        AddsToCheckpoint.__init__(self, optimizer)
        self.inner_optimizer = optimizer
        self._rule, self._protect, self._options = as_rule(rule), protect, options
        # Each graph keeps its own state under this key, so that the state ends with the graph.
        self._key = object()
        self._outside_sessions: Wrapping | None = None

    @property
    def _wrapping(self) -> Any:
        with tf.init_scope():
            if not in_session():
                if self._outside_sessions is None:
                    scaler, call = LossScaler(self._rule, **self._options), "compute_gradients"
                    self._outside_sessions = Wrapping(scaler, self._protect, call, call)
                return self._outside_sessions
            made = _v1.get_collection_ref(self._key)
            if not made:
                made.append(SessionWrapping(LossScaler(self._rule, **self._options), self._protect))
                allow_fresh_scaler_by_default(_v1.get_default_graph())
            return made[0]

    @property
    def scaler(self) -> LossScaler:
        """The current graph's scaler, which is made on first use."""
        return self._wrapping.scaler

    def _added_children(self) -> dict[str, Any]:
        return self._wrapping.children

    def compute_gradients(self, loss: Any, *args: Any, **kwargs: Any) -> list[Any]:
        """Pairs of true-size gradients and variables, from a scaled backward pass."""
        handover = self._wrapping.handover
        scaled = (lambda: handover.scale(loss())) if callable(loss) else handover.scale(loss)
        pairs = self.inner_optimizer.compute_gradients(scaled, *args, **kwargs)
        grads, _ = handover.unscale([grad for grad, _ in pairs])
        return list(zip(grads, [variable for _, variable in pairs], strict=True))

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: Iterable[Any],
        global_step: Any = None,
        name: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Applies or skips, and updates the scale. `global_step` advances either way."""
        refuse_cross_replica()
        wrapping, pairs = self._wrapping, list(grads_and_vars)
        if not pairs:
            raise ValueError("No variables provided: expected pairs of gradients and variables.")
        grads, variables = map(list, zip(*pairs, strict=True))

        inner, inner_ops = self.inner_optimizer, []

        def apply(checked: list[Any]) -> Any:
            checked_pairs = list(zip(checked, variables, strict=True))
            inner_ops.append(inner.apply_gradients(checked_pairs, global_step, **kwargs))
            return inner_ops[-1]

        def count_step() -> Any:
            if global_step is None or wrapping.scaler.on_overflow == "zero":
                return None
            return own_copy(global_step).assign_add(1)

        applied = wrapping.apply(
            grads,
            variables,
            wrapping.handover.finish(grads, variables),
            apply,
            on_skip=count_step,
            prepare=lambda: optimizers.build(inner, grads, variables),
        )
        if tf.executing_eagerly():
            return None
        train_ops = _v1.get_collection_ref(_v1.GraphKeys.TRAIN_OP)
        train_op = tf.group(applied, name=name or self.get_name())
        # The inner optimizer has listed an op of the branch, which cannot be run by itself.
        in_branch = {id(getattr(op, "op", op)) for op in inner_ops}
        train_ops[:] = [op for op in train_ops if id(op) not in in_branch] + [train_op]
        return train_op

    def get_slot(self, var: Any, name: str) -> Any:
        """As on the inner optimizer."""
        return self.inner_optimizer.get_slot(var, name)

    def get_slot_names(self) -> list[str]:
        """As on the inner optimizer."""
        return self.inner_optimizer.get_slot_names()

    def variables(self) -> list[Any]:
        """The inner optimizer's variables in the current graph, then the scaler's."""
        return [*self.inner_optimizer.variables(), *self.scaler.state.by_name.values()]
