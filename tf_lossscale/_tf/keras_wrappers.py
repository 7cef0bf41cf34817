"""Taking Keras's own `LossScaleOptimizer` off an optimizer, and reading files that it wrote."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.callers import caller_of_type, children_being_restored

# What Keras 2's wrapper hangs on the optimizer inside it, for checkpoints.
_KERAS_2_CHILDREN = ("loss_scale", "base_optimizer")


def track(owner: Any, child: Any, name: str) -> None:
    """Makes `child` part of the owner's TensorFlow checkpoints, but not of its weights."""
    owner._track_trackable(child, name, overwrite=True)


def unwrap(wrapper: Any) -> Any:
    """The optimizer inside Keras's wrapper, as it was before it was wrapped."""
    inner = wrapper.inner_optimizer
    if getattr(inner, "_is_wrapped_by_loss_scale_optimizer", False):
        inner._is_wrapped_by_loss_scale_optimizer = False
        children = inner._unconditional_checkpoint_dependencies
        children[:] = [child for child in children if child.name not in _KERAS_2_CHILDREN]
        for name in _KERAS_2_CHILDREN:
            inner._unconditional_dependency_names.pop(name, None)
    return inner


def name_attribute(optimizer: Any) -> str:
    """The attribute that holds an optimizer's name."""
    return "name" if "name" in vars(optimizer) else "_name"


class _InnerOptimizer(
    tf.__internal__.tracking.DelegatingTrackableMixin, tf.__internal__.tracking.Trackable
):
    """The optimizer once more, as one object cannot be restored from two of a checkpoint's."""


def accept_wrapped_checkpoints(optimizer: Any) -> None:
    """Lets a bare optimizer restore a checkpoint that has Keras 3's wrapper in its place.

    It would otherwise take the wrapper's own learning rate, which is a dummy of 0.
    """

    def lookup(name: str, *args: Any, **kwargs: Any) -> Any:
        if "inner_optimizer" not in children_being_restored()[0]:
            return type(optimizer)._lookup_dependency(optimizer, name, *args, **kwargs)
        return _InnerOptimizer(optimizer) if name == "inner_optimizer" else None

    vars(optimizer)["_lookup_dependency"] = lookup


def on_new_wrapper(wrapper_type: type, callback: Callable[[Any], None]) -> Any:
    """A context in which `callback` gets each dynamic Keras 2 wrapper that this thread makes."""

    def create(next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        if kwargs.get("name") == "current_loss_scale" and (wrapper := caller_of_type(wrapper_type)):
            callback(wrapper)
        return next_creator(**kwargs)

    return tf.variable_creator_scope(create)
