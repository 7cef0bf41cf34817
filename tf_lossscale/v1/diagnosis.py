"""`diagnose` for an Estimator."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.eager_ops import eager_mode
from tf_lossscale._tf.estimators import warm_start_settings
from tf_lossscale._tf.handles import handle_of
from tf_lossscale._tf.noting import Noted, noting
from tf_lossscale._tf.sessions import asks_for_half_precision
from tf_lossscale._types import Session
from tf_lossscale.diagnosis.api import diagnose_program
from tf_lossscale.diagnosis.narrowed import Narrowing
from tf_lossscale.diagnosis.program import Given, Program, cannot_diagnose, named_leaves
from tf_lossscale.diagnosis.result import Diagnosis
from tf_lossscale.graph_rewrite.view.graph import Body, Node
from tf_lossscale.step.replicas import copies_of
from tf_lossscale.step.skipping import variable_name
from tf_lossscale.v1.saving import allow_fresh_scaler_by_default

_v1 = tf.compat.v1
_NO_CHECKPOINT = "The Estimator has no checkpoint, so its variables have their first values."


def diagnose(estimator: tf.estimator.Estimator, input_fn: Callable[..., Any]) -> Diagnosis:
    """`tfls.diagnose` for an Estimator's latest checkpoint and the first batch of `input_fn`.

    It runs none of the Estimator's hooks, and writes nothing to its directory.
    """
    if not hasattr(estimator, "model_fn") or not callable(input_fn):
        raise TypeError(
            "diagnose takes an Estimator and the function that makes its input, but got a "
            f"{type(estimator).__name__} and a {type(input_fn).__name__}."
        )
    config, checkpoint = estimator.config, estimator.latest_checkpoint()
    with tf.Graph().as_default() as graph, tf.variable_creator_scope(_as_resource):
        _v1.set_random_seed(config.tf_random_seed)
        _v1.train.create_global_step()
        features, labels, start = _batch(estimator, input_fn)
        with noting() as noted:
            spec = estimator.model_fn(features, labels, "train", config)
        train_op = tf.group(spec.train_op, spec.loss)
        body = Body(graph, [train_op])
        body.outputs = [body.value_of(spec.loss)]
        library = Narrowing(body, [train_op], asked=False)
        if not checkpoint and (warm_start := warm_start_settings(estimator)):
            _v1.train.warm_start(*warm_start)
        allow_fresh_scaler_by_default(graph)
        creator = _v1.train.ChiefSessionCreator(
            spec.scaffold, config=config.session_config, checkpoint_filename_with_path=checkpoint
        )
        with _v1.train.MonitoredSession(creator, hooks=[_RunsFirst(start)]) as session:
            batch = {"features": features, "labels": labels}
            values = _first_batch(session, {one.name: one for _, one in named_tensors(batch)})
            program = dataclasses.replace(
                program_in(session, body, noted, library, batch, values),
                notes=() if checkpoint else (_NO_CHECKPOINT,),
                is_narrowed=asks_for_half_precision(config.session_config),
            )
            return diagnose_program(program)


def named_tensors(batch: Mapping[str, Any]) -> list[tuple[str, tf.Tensor]]:
    """The tensors in some nests, each named as Python would reach it."""
    found = []
    for name, leaf in (leaf for pair in batch.items() for leaf in named_leaves(*pair)):
        parts = list(filter(tf.is_symbolic_tensor, tf.nest.flatten(leaf, expand_composites=True)))
        found += [(f"{name}.{at}" if len(parts) > 1 else name, t) for at, t in enumerate(parts)]
    return found


def program_in(
    session: Session,
    body: Body,
    noted: Noted,
    library: Narrowing,
    batch: Mapping[str, Any],
    values: Mapping[str, Any],
) -> Program:
    """A Session's step, with its variables as they are. `values` has the batch, by tensor name."""
    keys = _v1.GraphKeys.GLOBAL_VARIABLES, _v1.GraphKeys.LOCAL_VARIABLES
    variables = [
        c for key in keys for one in body.graph.get_collection(key) for c in copies_of(one)
    ]
    stored = session.run(variables)
    with eager_mode():
        given = {
            body.value_of(tensor): Given("argument", name, tf.constant(values[tensor.name]))
            for name, tensor in named_tensors(batch)
        }
        for variable in reversed(variables):
            name, tensor = variable_name(variable), tf.constant(stored.pop())
            value = body.value_of(handle_of(variable))
            given[value] = Given("variable", name, tensor, variable.trainable)

    def run_outside(node: Node, inputs: list[tf.Tensor | None]) -> list[tf.Tensor]:
        fed = zip(node.op.inputs, inputs, strict=True)
        feed = {name: tensor.numpy() for name, tensor in fed if tensor is not None}
        return [tf.constant(array) for array in session.run(node.op.outputs, feed)]

    return Program(body, given, noted, library, run_outside=run_outside)


def _as_resource(create: Callable[..., Any], **options: Any) -> Any:
    """Reference variables have no eager ops. Both kinds read the same checkpoints."""
    return create(**{**options, "use_resource": True})


def _batch(
    estimator: tf.estimator.Estimator, input_fn: Callable[..., Any]
) -> tuple[Any, Any, tf.Operation]:
    """The features, the labels, and the op that starts their dataset."""
    offered = {"mode": "train", "params": estimator.params, "config": estimator.config}
    taken = inspect.signature(input_fn).parameters
    batch, start = input_fn(**{k: v for k, v in offered.items() if k in taken}), tf.no_op()
    if isinstance(batch, tf.data.Dataset):
        iterator = _v1.data.make_initializable_iterator(batch)
        batch, start = iterator.get_next(), iterator.initializer
    features, labels = batch if isinstance(batch, list | tuple) else (batch, None)
    return features, labels, start


def _first_batch(session: Session, tensors: dict[Any, tf.Tensor]) -> dict[Any, Any]:
    try:
        return dict(session.run(tensors))
    except tf.errors.OutOfRangeError as error:
        raise cannot_diagnose("`input_fn` gives no batch.") from error


class _RunsFirst(tf.compat.v1.train.SessionRunHook):
    def __init__(self, op: tf.Operation) -> None:
        self._op = op

    def after_create_session(self, session: Session, coord: tf.train.Coordinator) -> None:
        session.run(self._op)
