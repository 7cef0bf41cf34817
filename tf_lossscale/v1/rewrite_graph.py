"""The graph rewrite for a graph that a Session will run."""

from __future__ import annotations

import dataclasses
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.contexts import adding_ops
from tf_lossscale._tf.handles import is_ref
from tf_lossscale._tf.ops import add_control_inputs
from tf_lossscale._types import Listing, Nest
from tf_lossscale.config import RuleLike
from tf_lossscale.graph_rewrite import rewriter
from tf_lossscale.graph_rewrite.decide.frames import REWRITE_SCOPE
from tf_lossscale.graph_rewrite.edit.editor import current
from tf_lossscale.graph_rewrite.errors import refusal
from tf_lossscale.graph_rewrite.plan import Plan
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step import model_state
from tf_lossscale.step.graphs import ancestors
from tf_lossscale.v1.accumulators import Accumulators, step_in_tokens

_NO_VERDICT_TO_PUSH = (
    "the gradients for SyncReplicasOptimizer come from steps that are complete in themselves, so "
    "no one verdict is about them. Compute them outside any loop that also trains."
)


@dataclasses.dataclass(frozen=True)
class RewrittenGraph:
    """The result of `rewrite_graph`. Run `train_op` in place of the one that was given."""

    train_op: Any
    scaler: LossScaler
    plan: Plan


def rewrite_graph(
    train_op: tf.Operation | tf.Tensor | tf.Variable,
    rule: RuleLike | LossScaler = None,
    *,
    loss: Nest[tf.Tensor] | None = None,
    protect: Listing = (),
    advance: Listing = (),
    autocast: bool = False,
    **options: Any,
) -> RewrittenGraph:
    """Adds loss scaling to a built graph, in place.

    Call it before the Session, the `Saver` and the initializer are made, as it adds variables.

    >>> v1 = tf.compat.v1
    >>> with tf.Graph().as_default():
    ...     weight = tf.Variable(1.0)
    ...     loss = tf.cast(tf.square(tf.cast(weight, tf.float16)), tf.float32)
    ...     train_op = v1.train.GradientDescentOptimizer(0.25).minimize(loss)
    ...     rewritten = tfls.v1.rewrite_graph(train_op, tfls.Backoff(initial_scale=1024))
    ...     with v1.Session() as session:
    ...         session.run(v1.global_variables_initializer())
    ...         session.run(rewritten.train_op)
    ...         print(session.run(weight))
    0.5

    Args:
        train_op: The op or tensor that runs one training step.
        rule: A rule, a preset's name or a number; or a `LossScaler` of this graph.
        loss: The loss tensor, if it is not what the step differentiates.
        protect: Variables that a skipped step restores, or a function that returns them.
        advance: Variables that a skipped step still writes, given in the same way.
        autocast: Whether to run the step's matrix products and convolutions in float16.
        **options: `LossScaler`'s keywords.

    Raises:
        RewriteError: The step cannot be made safe. Nothing was changed.
    """
    rewriter.check_autocast(autocast)
    if isinstance(train_op, tf.Variable):
        train_op = train_op.op
    op = train_op.op if tf.is_symbolic_tensor(train_op) else train_op
    if not isinstance(op, tf.Operation) or op.graph.building_function:
        raise TypeError(
            f"train_op must be an op or a tensor of a tf.Graph, but is {train_op!r}. For a "
            "function, use `tfls.rewrite`."
        )
    graph = op.graph
    if graph.finalized:
        raise refusal(op, "the graph is finalized. Rewrite it before the session is made.")
    if rewriter.in_one_of_many_replicas():
        raise refusal(op, rewriter.IN_ONE_REPLICA)
    if isinstance(rule, LossScaler):
        if options:
            raise TypeError(
                f"The LossScaler has its own settings, so {sorted(options)} cannot apply."
            )
        options = {"on_overflow": rule.on_overflow, "sum_across_workers": rule.sum_across_workers}
    losses = None if loss is None else rewriter.loss_tensors(loss, graph)
    accumulators = Accumulators([op])
    end_of_round = accumulators.token_enqueue()
    with graph.as_default():
        if end_of_round:
            advance = [rewriter.advanced_variables(advance), accumulators.local_steps()]
        analysis = rewriter.analyse(
            graph,
            rewriter.Listed(protect, advance),
            explicit=True,
            on_overflow=options.get("on_overflow", "skip"),
            sum_across_workers=options.get("sum_across_workers"),
            step_ops=[op],
            accumulated=accumulators.terms if end_of_round else 0,
        )
        if end_of_round and not analysis.root.owned:
            raise refusal(op, _NO_VERDICT_TO_PUSH)
        scaler = rule if isinstance(rule, LossScaler) else LossScaler(rule, **options)
    _keep_updates_outside_finite(op)
    calls_before = {node.op: node for node in analysis.root.body.calls}
    plan, (finals, applied) = rewriter.apply(
        analysis, scaler, rewriter.Warner(), losses, [op], autocast=autocast
    )
    if end_of_round:
        with adding_ops(graph, xla=False), tf.name_scope(REWRITE_SCOPE):
            step = step_in_tokens(end_of_round)
            accumulators.skip_unless(applied, end_of_round, step, scaler.on_overflow)
    # The old op, run by mistake, has to be a whole step too, or else an error.
    others = [final for final in finals if final is not op]
    if op in ancestors(others):
        graph.prevent_fetching(op)
    else:
        add_control_inputs(op, others)
    with adding_ops(graph, xla=False):
        done = tf.group(finals, name="scaled_train_op")
        if train_op is not op:
            # A ref variable's write has no output on a skipped step, but the variable has.
            result = current(train_op, calls_before)
            with tf.control_dependencies([done]):
                done = tf.identity(op.inputs[0] if is_ref(train_op.dtype) else result)
    return RewrittenGraph(done, scaler, plan)


def _keep_updates_outside_finite(step: tf.Operation) -> None:
    """`UPDATE_OPS` that are run beside the train op get no verdict, so they check themselves."""
    listed = step.graph.get_collection(tf.compat.v1.GraphKeys.UPDATE_OPS)
    if listed:
        outside = ancestors(getattr(update, "op", update) for update in listed) - ancestors([step])
        with adding_ops(step.graph, xla=False):
            model_state.keep_finite(step.graph, outside)
