"""A `tf.function` like the user's, whose graphs are edited as soon as they are traced."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.tracing import clone_function, never_eager
from tf_lossscale.graph_rewrite import registration
from tf_lossscale.precision.advice import explaining_mixed_types

#: What a wrapper of such a function hands on to it.
AS_ON_A_FUNCTION = (
    "input_signature",
    "experimental_get_tracing_count",
    "experimental_get_compiler_ir",
)
Edit = Callable[[tf.Graph], None]


def python_function_of(fn: Any) -> Any:
    """What a `tf.function` wraps, or else `fn`."""
    return fn.python_function if isinstance(fn, tf.types.experimental.PolymorphicFunction) else fn


def edited_function(fn: Any, name: str, start: Callable[[tf.Graph], Edit]) -> Any:
    """A function with the signature and options of `fn`, which never runs eagerly.

    `start` gets each graph as its trace begins, and gives the edit for `registration.claim`.
    """
    python_function = python_function_of(fn)

    @tf.autograph.experimental.do_not_convert
    def claim() -> AbstractContextManager[None]:
        root = tf.compat.v1.get_default_graph()
        registration.claim(root, start(root))
        return explaining_mixed_types()

    def step(*args: Any, **kwargs: Any) -> Any:
        with claim():
            return python_function(*args, **kwargs)

    # AutoGraph would look for a lambda's source in this file, by the name "<lambda>".
    step.__name__ = re.sub(r"\W", "", name) or "step"
    step.__signature__ = inspect.signature(python_function)  # type: ignore[attr-defined]
    return never_eager(tf.function(step) if python_function is fn else clone_function(fn, step))
