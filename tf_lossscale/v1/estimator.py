"""The graph rewrite, for an Estimator's `model_fn`."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import re
import warnings
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_lossscale._types import Listing
from tf_lossscale.adapters.model.estimators import in_place_of_keras_wrapper
from tf_lossscale.config import RuleLike, as_rule
from tf_lossscale.graph_rewrite.rewriter import advanced_variables, check_autocast
from tf_lossscale.precision.advice import ALL_WIDE, explaining_mixed_types
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step import replicas
from tf_lossscale.step.options import check_options
from tf_lossscale.step.protection import protected_variables
from tf_lossscale.v1.hook import DefaultHook
from tf_lossscale.v1.rewrite_graph import rewrite_graph
from tf_lossscale.v1.saving import allow_fresh_scaler, include_scaler
from tf_lossscale.v1.witness import note_batch

_v1 = tf.compat.v1
_ARGUMENTS = ("features", "labels", "mode", "params", "config")


@dataclasses.dataclass(eq=False)
class _Built:
    """What `model_fn` built on one replica."""

    spec: Any
    protected: list[Any]
    advanced: list[Any]


def rewrite_model_fn(
    model_fn: Callable[..., Any],
    rule: RuleLike = None,
    *,
    protect: Listing = (),
    advance: Listing = (),
    autocast: bool = False,
    **options: Any,
) -> Callable[..., Any]:
    """Returns a `model_fn` whose training graph has loss scaling. Other modes are left alone.

    Training gets a `LossScaleHook`, unless the user passes one. In place of a non-finite loss it
    reports the last finite one, so that `patience` decides when to stop, not `NanTensorHook`.

    >>> def model_fn(features, mode):
    ...     weight = tf.Variable(1.0, name="weight")
    ...     loss = tf.cast(tf.square(tf.cast(weight * features, tf.float16)), tf.float32)
    ...     optimizer = tf.compat.v1.train.GradientDescentOptimizer(0.25)
    ...     train_op = optimizer.minimize(loss, tf.compat.v1.train.get_global_step())
    ...     return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)
    >>> estimator = tf.estimator.Estimator(tfls.v1.rewrite_model_fn(model_fn, 1024), "model")
    >>> float(estimator.train(lambda: tf.constant(1.0), steps=1).get_variable_value("weight"))
    0.5

    Args:
        model_fn: A custom one, or a canned Estimator's `model_fn` attribute.
        rule: A `Rule`, a preset's name or a number (a static scale). Default: `Backoff()`.
        protect: A function that returns the variables which a skipped step restores. It is called
            after `model_fn`, in its graph.
        advance: Likewise, for the variables that a skipped step still writes.
        autocast: Whether training runs its matrix products and convolutions in float16.
        **options: `LossScaler`'s keywords.
    """
    if not callable(model_fn):
        raise TypeError(
            f"model_fn must be a function, but is a {type(model_fn).__name__}. For a canned "
            "Estimator, pass its `model_fn` attribute."
        )
    for name, listed in (("protect", protect), ("advance", advance)):
        if listed and not callable(listed):
            raise TypeError(
                f"An Estimator makes its variables anew for each graph, so {name} must be a "
                "function that returns them."
            )
    rule = as_rule(rule)
    check_autocast(autocast)
    check_options(**options)
    takes = [name for name in inspect.signature(model_fn).parameters if name in _ARGUMENTS]

    # An Estimator passes the arguments that the signature names, and checks `params` against it.
    signature = inspect.Signature(
        [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD)
            for name in _ARGUMENTS
            if name in (*takes, "mode", "config")
        ]
    )

    def rewritten(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind_partial(*args, **kwargs).arguments

        def build() -> Any:
            return model_fn(**{name: arguments[name] for name in takes if name in arguments})

        if arguments["mode"] != "train":
            return build()
        # The scaler comes first, so that a Saver which `model_fn` makes includes it.
        scaler = replicas.across_replicas(lambda _: LossScaler(rule, **options), None)
        with in_place_of_keras_wrapper(), explaining_mixed_types():
            spec = build()
        note_batch(arguments.get("features"), arguments.get("labels"))
        built = _Built(spec, protected_variables(protect), advanced_variables(advance))
        train_op = replicas.across_replicas(lambda all_: _rewrite(all_, scaler, autocast), built)
        if isinstance(spec.scaffold.saver, _v1.train.Saver):
            include_scaler(spec.scaffold.saver, scaler)
            allow_fresh_scaler(spec.scaffold.saver)
        config: Any = arguments.get("config")
        summarize = config is not None and config.is_chief and config.save_summary_steps
        hook = DefaultHook(
            scaler,
            log_dir=config.model_dir if summarize else None,
            every_n_steps=config.save_summary_steps if summarize else 1,
        )
        return spec._replace(
            train_op=train_op,
            loss=_last_finite(spec.loss),
            training_hooks=(*spec.training_hooks, hook),
        )

    rewritten.__signature__ = signature  # type: ignore[attr-defined]
    return rewritten


def _rewrite(all_: replicas.Replicas, scaler: LossScaler, autocast: bool) -> Any:
    """One train op for all replicas."""
    specs = [built.spec for built in all_.local]
    protected = {id(variable): variable for built in all_.local for variable in built.protected}
    with warnings.catch_warnings():
        # The hook says this, as only it can see whether the session has Grappler narrow the graph.
        warnings.filterwarnings("ignore", re.escape(ALL_WIDE))
        return rewrite_graph(
            tf.group([spec.train_op for spec in specs]),
            scaler,
            loss=[spec.loss for spec in specs],
            protect=list(protected.values()),
            advance=[built.advanced for built in all_.local],
            autocast=autocast,
        ).train_op


def _last_finite(loss: tf.Tensor) -> tf.Tensor:
    """The loss, or else this replica's last finite one, or 0 before there was any."""
    # `replica_device_setter` would put it on a server, where all workers would share it.
    with tf.device(loss.device) if not tf.distribute.has_strategy() else contextlib.nullcontext():
        last = _v1.Variable(
            lambda: tf.zeros([], loss.dtype),
            name="last_finite_loss",
            trainable=False,
            collections=[_v1.GraphKeys.LOCAL_VARIABLES],
            use_resource=True,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
        )
    shown = tf.where(tf.math.is_finite(loss), loss, last.read_value())
    with tf.control_dependencies([last.assign(tf.reshape(shown, []), read_value=False)]):
        return tf.identity(shown)
