"""The wrapper for `tf.compat.v1.train.Optimizer`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from tf_lossscale._tf import patches
from tf_lossscale._tf.checkpoints import AddsToCheckpoint
from tf_lossscale._types import Gradient, GradientAndVariable, Listing, Loss, Variable
from tf_lossscale.adapters.wrapper.wrapping import Wrapping, refuse_context
from tf_lossscale.config import RuleLike, as_rule
from tf_lossscale.scaler import LossScaler, options_in_repr
from tf_lossscale.step import engines, optimizers, servers
from tf_lossscale.step.options import check_options
from tf_lossscale.step.skipping import in_session
from tf_lossscale.v1 import accumulators
from tf_lossscale.v1.global_step import StepCounter
from tf_lossscale.v1.saving import allow_fresh_scaler_by_default

_v1 = tf.compat.v1
_SYNC_REPLICAS_MEMBERS = (
    "chief_init_op",
    "get_chief_queue_runner",
    "get_init_tokens_op",
    "local_step_init_op",
    "make_session_run_hook",
    "ready_for_local_init_op",
)


def _chain(optimizer: tf.compat.v1.train.Optimizer) -> Iterator[Any]:
    """An optimizer, and those that it wraps."""
    waiting, seen = [optimizer], set()
    while waiting:
        optimizer = waiting.pop()
        if id(optimizer) not in seen:
            seen.add(id(optimizer))
            yield optimizer
            waiting += [v for v in vars(optimizer).values() if isinstance(v, _v1.train.Optimizer)]


def _refuse_outer_wrapper() -> None:
    """Raises if TensorFlow's own wrapper is calling, which leaves no other trace."""
    theirs = _v1.mixed_precision.MixedPrecisionLossScaleOptimizer
    for call in patches.OUTER_WRAPPER.calls():
        calling = call.code.co_name.endswith("compute_gradients")
        if calling and isinstance(call.variable("self"), theirs):
            raise ValueError(
                "TensorFlow's MixedPrecisionLossScaleOptimizer is wrapped around this "
                "LossScaleOptimizer, so the loss would be scaled twice, and one scaler must be in "
                "force. Drop TensorFlow's wrapper. In place of "
                "`enable_mixed_precision_graph_rewrite`, turn on `auto_mixed_precision` in the "
                "session's `graph_options.rewrite_options`."
            )


class LossScaleOptimizer(AddsToCheckpoint, tf.compat.v1.train.Optimizer):
    """Scales the loss in `compute_gradients`, and applies or skips in `apply_gradients`.

    The gradients in between have their true size, and may be clipped: the verdict was taken
    before. Each graph that the wrapper is used in gets a scaler of its own.

    >>> v1 = tf.compat.v1
    >>> with tf.Graph().as_default(), v1.Session() as session:
    ...     weight = tf.Variable(1.0)
    ...     optimizer = tfls.v1.LossScaleOptimizer(v1.train.GradientDescentOptimizer(0.25))
    ...     train_op = optimizer.minimize(tf.square(weight))
    ...     session.run(v1.global_variables_initializer())
    ...     session.run(train_op)
    ...     print(session.run(weight))
    0.5

    Args:
        optimizer: The optimizer that updates the weights.
        rule: A `Rule`, a preset's name or a number (a static scale). Default: `Backoff()`.
        protect: Variables that the forward pass writes, or a function that returns them. A
            skipped step restores them.
        **options: `LossScaler`'s keywords.
    """

    def __init__(
        self,
        optimizer: tf.compat.v1.train.Optimizer,
        rule: RuleLike = None,
        *,
        protect: Listing = (),
        **options: Any,
    ) -> None:
        if not isinstance(optimizer, _v1.train.Optimizer):
            raise TypeError(
                f"optimizer must be a tf.compat.v1.train.Optimizer, but is a "
                f"{type(optimizer).__name__}. For a Keras optimizer use tf_lossscale.keras or "
                "tf_lossscale.tf_keras, or in an Estimator v1.rewrite_model_fn."
            )
        rule = as_rule(rule)
        for wrapped in _chain(optimizer):
            optimizers.refuse_self_scaling(wrapped)
            engines.refuse_scaled_sums(wrapped, rule)
        check_options(**options)
        _v1.train.Optimizer.__init__(self, use_locking=False, name=optimizer.get_name())
        AddsToCheckpoint.__init__(self, optimizer)
        self.inner_optimizer = optimizer
        self._rule, self._protect, self._options = rule, protect, options
        # Each graph keeps its own state under this key, so that the state ends with the graph.
        self._key = object()
        self._outside_sessions: Wrapping | None = None
        self._counter = StepCounter(optimizer)

    def __repr__(self) -> str:
        """The inner optimizer and the settings. A Session's scaler has no values to show."""
        settings = [repr(self._rule), *options_in_repr(self._options)]
        if self._outside_sessions is not None:
            settings = [repr(self._outside_sessions.scaler)]
        inner = type(self.inner_optimizer).__name__
        return f"<v1.{type(self).__name__} around {inner}, {', '.join(settings)}>"

    def __getattr__(self, name: str) -> Any:
        """Hands on what a training loop needs of a `SyncReplicasOptimizer`."""
        if name not in _SYNC_REPLICAS_MEMBERS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.inner_optimizer, name)

    @property
    def _wrapping(self) -> Wrapping:
        with tf.init_scope():
            if not in_session():
                servers.refuse_wrapper()
                self._outside_sessions = self._outside_sessions or self._new_wrapping()
                return self._outside_sessions
            made = _v1.get_collection_ref(self._key)
            if not made:
                made.append(self._new_wrapping())
                allow_fresh_scaler_by_default(_v1.get_default_graph())
            return made[0]  # type: ignore[no-any-return]

    def _new_wrapping(self) -> Wrapping:
        scaler, call = LossScaler(self._rule, **self._options), "compute_gradients"
        return Wrapping(scaler, self._protect, call, call)

    @property
    def scaler(self) -> LossScaler:
        """The current graph's scaler, which is made on first use."""
        return self._wrapping.scaler

    def _added_children(self) -> dict[str, Any]:
        return self._wrapping.children

    def compute_gradients(self, loss: Loss, *args: Any, **kwargs: Any) -> list[GradientAndVariable]:
        """Pairs of true-size gradients and variables, from a scaled backward pass."""
        _refuse_outer_wrapper()
        handover = self._wrapping.handover
        scaled = (lambda: handover.scale(loss())) if callable(loss) else handover.scale(loss)
        pairs = self.inner_optimizer.compute_gradients(scaled, *args, **kwargs)
        grads, _ = handover.unscale([grad for grad, _ in pairs])
        return list(zip(grads, [variable for _, variable in pairs], strict=True))

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: Iterable[GradientAndVariable],
        global_step: tf.Variable | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> tf.Operation | None:
        """Applies or skips, and updates the scale. `global_step` advances either way."""
        refuse_context()
        wrapping, pairs = self._wrapping, list(grads_and_vars)
        if not pairs:
            raise ValueError("No variables provided: expected pairs of gradients and variables.")
        grads, variables = map(list, zip(*pairs, strict=True))

        inner, inner_ops = self.inner_optimizer, []

        def update(checked: list[Gradient]) -> Any:
            checked_pairs = list(zip(checked, variables, strict=True))
            return inner.apply_gradients(checked_pairs, global_step, **kwargs)

        if isinstance(inner, _v1.train.SyncReplicasOptimizer):
            train_op = update(grads)
            accumulators.skip_under_wrapper(wrapping, grads, variables, train_op, global_step)
            return train_op
        if in_session() and any(accumulators.pushed(grad) is not None for grad in grads):
            # A SyncReplicasOptimizer is around us, and this is the chief's update.
            train_op = tf.group(update(grads), name=name or self.get_name())
            own = list(map(accumulators.pushed, grads))
            accumulators.skip_under_wrapper(wrapping, own, variables, train_op, global_step)
            return train_op

        def apply(checked: list[Gradient]) -> Any:
            inner_ops.append(self._counter.watching(lambda: update(checked), global_step))
            return inner_ops[-1]

        def count_step() -> Any:
            if wrapping.scaler.on_overflow == "zero":
                return None
            return self._counter.after_skip(lambda: update(grads), global_step)

        applied = wrapping.apply(
            inner,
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

    def get_slot(self, var: tf.Variable, name: str) -> tf.Variable | None:
        """As on the inner optimizer."""
        return self.inner_optimizer.get_slot(var, name)

    def get_slot_names(self) -> list[str]:
        """As on the inner optimizer."""
        return self.inner_optimizer.get_slot_names()

    def variables(self) -> list[Variable]:
        """The inner optimizer's variables in the current graph, then the scaler's."""
        return [*self.inner_optimizer.variables(), *self.scaler.state.by_name.values()]
