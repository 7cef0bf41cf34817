"""The one pass behind every entry point: analyse, then edit."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale.graph_rewrite.analysis import Options, analyse
from tf_lossscale.graph_rewrite.errors import refusal
from tf_lossscale.graph_rewrite.plan import Analysis
from tf_lossscale.graph_rewrite.variables import keys_of
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step import replicas
from tf_lossscale.step.protection import protected_variables

IN_ONE_REPLICA = (
    "the step is traced inside one replica of a tf.distribute strategy, where it cannot agree "
    "with the others on a skip. Rewrite the function that calls `strategy.run`."
)
_NARROW = (
    "These gradients leave their backward pass in float16, where small values are lost again once "
    "they are unscaled: {}. Differentiate with respect to float32 tensors, or cast the gradients "
    "to float32 in the function that computes them."
)


def as_scaler(scaler: Any) -> LossScaler:
    """A scaler, from one or from anything that names a rule."""
    return scaler if isinstance(scaler, LossScaler) else LossScaler(scaler)


def in_one_of_many_replicas() -> bool:
    """Whether the caller sees only one replica's share of a step."""
    context = tf.distribute.get_replica_context()
    return context is not None and context.num_replicas_in_sync > 1


def plan_for(
    graph: tf.Graph,
    *,
    explicit: bool,
    on_overflow: str,
    sum_across_workers: Any,
    protect: Any,
    step_ops: Sequence[tf.Operation] = (),
    may_be_empty: bool = False,
) -> Analysis | None:
    """Analyses a graph. An explicit request gets something to edit, or a `RewriteError`."""
    options = Options(
        explicit=explicit,
        zero=on_overflow == "zero",
        across_workers=sum_across_workers is not None,
        protected=keys_of(protected_variables(protect)),
    )
    analysis = analyse(graph, options, step_ops)
    if analysis is not None and analysis.plan.backward_passes:
        replicas.refuse_unsafe(analysis.strategy or tf.distribute.get_strategy())
        if analysis.narrow:
            warnings.warn(_NARROW.format(", ".join(analysis.narrow)), RuntimeWarning, stacklevel=2)
    elif explicit and not may_be_empty:
        raise refusal(
            None,
            "there is nothing to rewrite, as the graph holds no backward pass. The step has to "
            "compute its gradients itself, with `tf.GradientTape` or `tf.gradients`.",
        )
    return analysis


def loss_tensors(loss: Any, graph: tf.Graph) -> list[tf.Tensor]:
    """The tensors in a `loss` argument, checked before anything is changed."""
    tensors = tf.nest.flatten(loss, expand_composites=True)
    for tensor in tensors or [loss]:
        if not tf.is_symbolic_tensor(tensor) or not tensor.dtype.is_floating:
            raise TypeError(f"loss must give floating-point tensors of the step, not {tensor!r}.")
        if tensor.graph is not graph:
            raise ValueError(f"The loss {tensor.name!r} belongs to another graph than the step.")
    return list(tensors)
