"""A `tf.function` like the user's, whose graphs are edited as soon as they are traced."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.contexts import in_xla_context
from tf_lossscale._tf.tracing import NeverConverted, clone_function, never_eager
from tf_lossscale.graph_rewrite import registration
from tf_lossscale.precision.advice import explaining_mixed_types

_HANDED_ON = ("input_signature", "experimental_get_tracing_count", "experimental_get_compiler_ir")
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


class LikeAFunction(NeverConverted):
    """What stands for an `edited_function`, and can be used as a `tf.function` is."""

    #: The edited functions, by whether their caller is compiled.
    _functions: dict[bool, Any]

    @property
    def python_function(self) -> Callable[..., Any]:
        """The function as it was written, as on a `tf.function`."""
        raise NotImplementedError

    def _new_function(self) -> Any:
        raise NotImplementedError

    def _name_after(self, fn: Callable[..., Any]) -> None:
        self.__doc__ = getattr(fn, "__doc__", None)
        self.__name__ = getattr(fn, "__name__", type(fn).__name__)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.python_function)

    def __getattr__(self, name: str) -> Any:
        if name in _HANDED_ON:
            return getattr(self._function(), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def get_concrete_function(self, *args: Any, **kwargs: Any) -> Any:
        """The edited graph for these arguments, as with a `tf.function`."""
        return self._function().get_concrete_function(*args, **kwargs)

    def _function(self) -> Any:
        # TensorFlow would reuse a plain trace inside a compiled caller, but the edits differ.
        compiled = in_xla_context()
        if compiled not in self._functions:
            self._functions[compiled] = self._new_function()
        return self._functions[compiled]
