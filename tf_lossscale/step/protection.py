"""Undoing what a bad batch wrote during the forward pass."""

from __future__ import annotations

import contextlib
from typing import Any

import tensorflow as tf

from tf_lossscale.step.kept import Kept
from tf_lossscale.step.replicas import own_copy
from tf_lossscale.step.skipping import in_session


def protected_variables(protect: Any) -> list[Any]:
    """The flat list that a `protect` argument names: variables, or a function giving them."""
    variables = tf.nest.flatten(protect() if callable(protect) else protect)
    for variable in variables:
        if not (hasattr(variable, "assign") and hasattr(variable, "dtype")):
            raise TypeError(
                "protect must list variables, such as a BatchNormalization layer's "
                f"`non_trainable_variables`, but holds {variable!r}."
            )
    return list(variables)


class Protection:
    """A context for a forward pass, which notes some variables' values on the way in.

    Attributes:
        writes: The ops that a Session has to run before `restore`; functions order them anyway.
    """

    @tf.autograph.experimental.do_not_convert
    def __init__(self, protect: Any) -> None:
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
