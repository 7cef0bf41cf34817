"""`tf.function` objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import polymorphic_function
from tensorflow.python.framework import ops

from tf_lossscale._tf import patches

EagerTensor = ops.EagerTensor


def is_compiled_function(function: tf.types.experimental.PolymorphicFunction) -> bool:
    """Whether this is a `tf.function` with `jit_compile=True`."""
    return bool(getattr(function, "_jit_compile", False))


def clone_function(
    function: tf.types.experimental.PolymorphicFunction, python_function: Callable[..., Any]
) -> Any:
    """A `tf.function` of `python_function`, with all the options of `function`."""
    return function._clone(python_function)


class _GraphOnly(polymorphic_function.Function):
    _run_functions_eagerly = False


def never_eager(function: tf.types.experimental.PolymorphicFunction) -> Any:
    """Makes a `tf.function` of our own ignore `run_functions_eagerly`, and returns it."""
    patches.OWN_GRAPHS.put(function, "__class__", _GraphOnly)
    return function


class NeverConverted:
    """A callable object that AutoGraph leaves alone, with no `do_not_convert` to pay for."""

    autograph_info__ = None


def make_when_restored(
    owner: type, name_of: Callable[[Any], str], make: Callable[[Any], Any]
) -> None:
    """Has a class's instances make one child of theirs as soon as a checkpoint asks for it.

    TensorFlow would otherwise set the child's values aside, and leave them out of the next save.
    """
    own = vars(owner).get("_lookup_dependency")

    def lookup(self: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == name_of(self):
            return make(self)
        if own is not None:
            return own(self, name, *args, **kwargs)
        return super(owner, self)._lookup_dependency(name, *args, **kwargs)  # type: ignore[arg-type]

    patches.REWRITTEN_METHODS.put(owner, "_lookup_dependency", lookup)
