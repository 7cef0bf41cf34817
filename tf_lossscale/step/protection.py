"""Undoing what a bad batch wrote during the forward pass."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.strategies import is_partitioned
from tf_lossscale.step.kept import Kept
from tf_lossscale.step.replicas import own_copy
from tf_lossscale.step.skipping import in_session


def is_layer(value: Any) -> bool:
    """Whether this is a Keras layer or model. The class is asked, as an unbuilt one may raise."""
    return hasattr(type(value), "non_trainable_weights")


def is_unbuilt(protect: Any) -> bool:
    """Whether a `protect` argument names a Keras layer or model that has no variables yet."""
    return any(is_layer(one) and not one.built for one in tf.nest.flatten(protect))


def _variables_of(value: Any) -> list[Any]:
    if is_layer(value):
        # Keras 2 raises if an unbuilt model is asked, though its layers may have been called.
        if not value.built and hasattr(value, "layers"):
            return [variable for layer in value.layers for variable in _variables_of(layer)]
        return list(value.non_trainable_weights)
    return list(value.non_trainable_variables) if isinstance(value, tf.Module) else [value]


def shards_of(variable: Any) -> list[Any]:
    """The parts of a variable that is split over servers; of any other, itself."""
    return list(variable) if is_partitioned(variable) else [variable]


def named_by(protect: Any) -> list[Any]:
    """The variables, layers and modules in a `protect` argument, which may be a function."""
    if callable(protect) and not (is_layer(protect) or isinstance(protect, tf.Module)):
        protect = protect()
    return list(tf.nest.flatten(protect))


def protected_variables(protect: Any) -> list[Any]:
    """The flat list that a `protect` argument names.

    That is variables, models and layers, which stand for their non-trainable weights, or a
    function that gives any of these.
    """
    listed = [variable for one in named_by(protect) for variable in _variables_of(one)]
    variables = [shard for variable in listed for shard in shards_of(variable)]
    for variable in variables:
        if not (hasattr(variable, "assign") and hasattr(variable, "dtype")):
            raise TypeError(
                "protect must list variables, layers or models, such as a BatchNormalization "
                f"layer, but holds {variable!r}."
            )
    return variables


class Protection:
    """A context for a forward pass, which notes some variables' values on the way in.

    Attributes:
        writes: The ops that a Session has to run before `restore`; functions order them anyway.
    """

    @tf.autograph.experimental.do_not_convert
    def __init__(self, protect: Any) -> None:
        if is_unbuilt(protect) and tf.executing_eagerly():
            warnings.warn(
                "protect names a model that is not built yet, so this step cannot restore its "
                "state. Build the model first.",
                stacklevel=3,
            )
        self._variables = [own_copy(variable) for variable in protected_variables(protect)]
        self._kept = [Kept.of(variable) for variable in self._variables]
        self._exit = contextlib.ExitStack()
        self._ops_before = 0
        self.writes: list[tf.Operation] = []

    def __enter__(self) -> None:
        if in_session() and self._variables:
            self._ops_before = len(tf.compat.v1.get_default_graph().get_operations())
            self._exit.enter_context(tf.control_dependencies([kept.value for kept in self._kept]))

    def __exit__(self, *_: Any) -> None:
        self._exit.close()
        if in_session() and self._variables:
            made = tf.compat.v1.get_default_graph().get_operations()[self._ops_before :]
            owners = {variable.op for variable in self._variables}
            self.writes = [op for op in made if any(used.op in owners for used in op.inputs)]

    def restore(self) -> list[Any]:
        """Puts the values back."""
        return [kept.put_back() for kept in self._kept]
