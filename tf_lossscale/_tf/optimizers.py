"""What optimizers keep to themselves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.callers import KERAS_MODULES
from tf_lossscale._types import Loss, Optimizer, Variable


def create_slots(optimizer: tf.compat.v1.train.Optimizer, variables: Sequence[Variable]) -> None:
    """Has a `tf.compat.v1` optimizer make its variables now, as its first update would."""
    with tf.init_scope():
        optimizer._create_slots(list(variables))


def trained_variables(optimizer: Any) -> list[Variable]:
    """The variables that a Keras 3 optimizer was built for."""
    return list(optimizer._trainable_variables)


def build_legacy_optimizer(optimizer: Any, variables: Sequence[Variable]) -> None:
    """Creates the variables of an optimizer from Keras 2's `optimizers.legacy`."""
    optimizer._create_all_weights(variables)


def build_method_name(optimizer: Optimizer) -> str:
    """The method in which a Keras optimizer makes its slots."""
    return "_create_all_weights" if is_legacy(optimizer) else "build"


def legacy_gradients(
    optimizer: Any, loss: Loss, variables: Any, tape: tf.GradientTape | None, seed: tf.Tensor | None
) -> Any:
    """`compute_gradients`, which such an optimizer keeps to itself."""
    return optimizer._compute_gradients(loss, variables, seed, tape=tape)


def is_legacy(optimizer: Optimizer) -> bool:
    """Whether this is from Keras 2's `optimizers.legacy`."""
    return hasattr(type(optimizer), "_create_hypers")


def create_legacy_scalars(optimizer: Any) -> None:
    """Has a legacy optimizer make its counter and its rates, which it does on first use."""
    with tf.init_scope():
        _ = optimizer.iterations
        optimizer._create_hypers()


def is_built(optimizer: Optimizer) -> bool:
    """False for an optimizer of Keras 3 or Keras 2 that is waiting for a call of `build`."""
    if hasattr(type(optimizer), "_build_index_dict"):
        return bool(getattr(optimizer, "_built", False))
    return getattr(optimizer, "built", True) is not False


def own_aggregation(optimizer: Any) -> Callable[[Any], Any] | None:
    """How a Keras 2 optimizer sums pairs over replicas, unless that is Keras's own code."""
    if is_legacy(optimizer):
        stages = [optimizer._transform_unaggregated_gradients, optimizer._aggregate_gradients]
        parts = [*stages, optimizer.gradient_aggregator]
    else:
        stages = parts = [optimizer.aggregate_gradients]
    if all(str(getattr(one, "__module__", "")).startswith(KERAS_MODULES) for one in parts):
        return None
    return lambda pairs: functools.reduce(lambda so_far, stage: stage(so_far), stages, pairs)


def as_keras_variable(keras: Any, variable: tf.Variable, name: str) -> Any:
    """A variable of Keras 3 that reads and assigns this very one."""
    with tf.init_scope():
        adopter = keras.Variable(variable, dtype=variable.dtype.name, trainable=False, name=name)
    adopter._value = variable  # Older versions have made a copy.
    return adopter
