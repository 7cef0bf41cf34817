"""The one pass behind every entry point: analyse, check, then edit."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale.graph_rewrite import carrying, describing
from tf_lossscale.graph_rewrite.decide.analysis import Analysis, Options
from tf_lossscale.graph_rewrite.edit.editor import Edited, edit
from tf_lossscale.graph_rewrite.errors import refusal
from tf_lossscale.graph_rewrite.plan import Plan
from tf_lossscale.graph_rewrite.view.variables import keys_of
from tf_lossscale.precision import advice
from tf_lossscale.precision.narrowing import narrow
from tf_lossscale.rules import Identity
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step import replicas, servers
from tf_lossscale.step.protection import protected_variables, shards_of

IN_ONE_REPLICA = (
    "the step is traced inside one replica of a tf.distribute strategy, where it cannot agree "
    "with the others on a skip. Rewrite the function that calls `strategy.run`."
)
_NO_PASS = (
    "there is nothing to rewrite, as the graph holds no backward pass. The step has to compute "
    "its gradients itself, with `tf.GradientTape` or `tf.gradients`."
)


@dataclasses.dataclass(frozen=True)
class Listed:
    """The user's own word on variables: each is a list, or a function that returns one."""

    protect: Any = ()
    advance: Any = ()


class Warner:
    """Gives each warning once, however often a step is traced."""

    def __init__(self) -> None:
        self.given: set[str] = set()

    def __call__(self, message: str, kind: str | None = None) -> None:
        """Warns, unless the message, or one of the same `kind`, was given before."""
        if (kind or message) not in self.given:
            self.given.add(kind or message)
            warnings.warn(message, RuntimeWarning, stacklevel=3)


def as_scaler(scaler: Any) -> LossScaler:
    """A scaler, from one or from anything that names a rule."""
    return scaler if isinstance(scaler, LossScaler) else LossScaler(scaler)


def check_autocast(autocast: object) -> None:
    """Refuses a type's name, which would read as true."""
    if not isinstance(autocast, bool):
        raise TypeError(f"autocast must be True or False, but is {autocast!r}.")


def in_one_of_many_replicas() -> bool:
    """Whether the caller sees only one replica's share of a step."""
    context = tf.distribute.get_replica_context()
    return context is not None and context.num_replicas_in_sync > 1


def analyse(
    graph: tf.Graph,
    listed: Listed,
    *,
    explicit: bool,
    on_overflow: str,
    sum_across_workers: Any,
    step_ops: Sequence[tf.Operation] = (),
    may_be_empty: bool = False,
    accumulated: int = 0,
) -> Analysis:
    """Plans a graph's edit. An explicit request gets something to edit, or a `RewriteError`."""
    options = Options(
        explicit=explicit,
        zero=on_overflow == "zero",
        across_workers=sum_across_workers is not None,
        protected=keys_of(protected_variables(listed.protect)),
        advanced=keys_of(advanced_variables(listed.advance)),
        accumulated=accumulated,
    )
    analysis = Analysis(graph, options, step_ops)
    if analysis.scaled:
        replicas.refuse_unsafe(analysis.strategy or tf.distribute.get_strategy())
    elif explicit and not may_be_empty:
        raise refusal(None, _NO_PASS)
    return analysis


def advanced_variables(advance: Any) -> list[Any]:
    """The flat list that an `advance` argument names."""
    listed = tf.nest.flatten(advance() if callable(advance) else advance)
    variables = [shard for variable in listed for shard in shards_of(variable)]
    for variable in variables:
        if not hasattr(variable, "assign"):
            raise TypeError(f"advance must list variables, but holds {variable!r}.")
    return variables


def apply(
    analysis: Analysis,
    scaler: LossScaler,
    warn: Callable[[str], None],
    loss: Any = None,
    step_ops: Sequence[tf.Operation] = (),
    *,
    autocast: bool = False,
) -> tuple[Plan, Edited]:
    """Edits the graph. Returns the plan, and what a Session needs."""
    weights = (v for v in analysis.root.variables.values() if analysis.reason(v) or v.trainable)
    servers.refuse_own_scaler(
        scaler.state.scale, next(filter(None, (v.server for v in weights)), None)
    )
    names = describing.gradient_names(analysis)
    plan = describing.summarize(analysis, names)
    for concern in describing.concerns(analysis, names):
        warn(concern)
    graph = analysis.root.body.graph
    scales = analysis.scaled and not isinstance(scaler.rule, Identity)
    if scales and not autocast and advice.is_all_wide(graph) and not advice.grappler_narrows():
        warn(advice.ALL_WIDE)
    written = {v.key for v in analysis.root.variables.values() if analysis.reason(v)}
    carrying.carry(graph, written, scaler)
    edited = edit(analysis, names, scaler, loss, step_ops)
    if autocast:
        # Last, as its casts would split one backward pass into several.
        choices = narrow(graph, edited.finals)
        plan = dataclasses.replace(plan, autocast=describing.summarize_autocast(choices))
    return plan, edited


def loss_tensors(loss: Any, graph: tf.Graph) -> list[tf.Tensor]:
    """The tensors in a `loss` argument, checked before anything is changed."""
    tensors = tf.nest.flatten(loss, expand_composites=True)
    for tensor in tensors or [loss]:
        if not tf.is_symbolic_tensor(tensor) or not tensor.dtype.is_floating:
            raise TypeError(f"loss must give floating-point tensors of the step, not {tensor!r}.")
        if tensor.graph is not graph:
            raise ValueError(f"The loss {tensor.name!r} belongs to another graph than the step.")
    return list(tensors)
