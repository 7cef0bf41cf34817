"""`tf.function` objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorflow.python.eager.polymorphic_function import (
    polymorphic_function,
)


def clone_function(function: Any, python_function: Callable[..., Any]) -> Any:
    """A `tf.function` of `python_function`, with all the options of `function`."""
    return function._clone(python_function)


class _GraphOnly(polymorphic_function.Function):
    _run_functions_eagerly = False


def never_eager(function: Any) -> Any:
    """Makes a `tf.function` of our own ignore `run_functions_eagerly`, and returns it."""
    function.__class__ = _GraphOnly
    return function
