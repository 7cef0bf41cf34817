"""Taking Keras's own `LossScaleOptimizer` off an optimizer, and reading files that it wrote."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import tensorflow as tf

from tf_lossscale._tf import patches
from tf_lossscale._tf.callers import KERAS_MODULES
from tf_lossscale._tf.checkpoint_extras import children_being_restored
from tf_lossscale._tf.optimizers import is_legacy
from tf_lossscale._types import Config, KerasOptimizer

# What Keras 2's wrapper hangs on the optimizer inside it, for checkpoints.
_KERAS_2_CHILDREN = ("loss_scale", "base_optimizer")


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


def is_wrapper(optimizer: object) -> bool:
    """Whether this is a `LossScaleOptimizer` of either Keras, or is derived from one."""
    names = ("LossScaleOptimizer", "BaseLossScaleOptimizer")
    return any(
        kind.__name__ in names and kind.__module__.startswith(KERAS_MODULES)
        for kind in type(optimizer).__mro__
    )


def wrapper_class(keras: ModuleType, optimizer: KerasOptimizer) -> Config:
    """How a config names the class of Keras's wrapper around this optimizer."""
    if hasattr(optimizer, "scale_loss"):
        name = "LossScaleOptimizer"
        return {"module": "keras.optimizers", "class_name": name, "registered_name": None}
    name = "LossScaleOptimizer" if is_legacy(optimizer) else "LossScaleOptimizerV3"
    module = keras.mixed_precision.LossScaleOptimizer.__module__
    return {"module": module, "class_name": name, "registered_name": name}


def inner_config(keras: ModuleType, optimizer: KerasOptimizer) -> Config:
    """An optimizer's config, in a form that the `from_config` of Keras's wrapper can read."""
    config, kind = dict(keras.saving.serialize_keras_object(optimizer)), type(optimizer)
    # Keras 2 looks it up in a table that lacks Lion and others, or else by its registered name.
    registered = keras.saving.get_registered_name(kind)
    if not hasattr(optimizer, "scale_loss") and registered != kind.__name__:
        config.update(class_name=registered, registered_name=registered)
    return config


def is_known_to_keras_2(keras: ModuleType, optimizer: KerasOptimizer) -> bool:
    """Whether its wrapper finds this optimizer's class by itself. It imports no module for that."""
    kind = type(optimizer)
    registered = keras.saving.get_registered_name(kind) != kind.__name__
    return registered or kind.__module__.startswith(KERAS_MODULES)


def name_of(optimizer: KerasOptimizer) -> str:
    """An optimizer's name. Keras 2's wrapper has none."""
    return str(vars(optimizer).get("name", vars(optimizer).get("_name", "")))


def set_name(optimizer: Any, name: str) -> None:
    """Renames an optimizer that has a name."""
    if "name" in vars(optimizer):
        optimizer.name = name
    else:
        optimizer._name = name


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

    patches.BARE_OPTIMIZERS.put(optimizer, "_lookup_dependency", lookup)


def on_new_wrapper(wrapper_type: type, callback: Callable[[Any], None]) -> Any:
    """A context in which `callback` gets each dynamic Keras 2 wrapper that this thread makes."""

    def create(next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        is_scale = kwargs.get("name") == "current_loss_scale"
        if is_scale and (wrapper := patches.NEW_WRAPPER.innermost(wrapper_type)):
            callback(wrapper)
        return next_creator(**kwargs)

    return tf.variable_creator_scope(create)
