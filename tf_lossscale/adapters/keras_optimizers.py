"""A Keras model's optimizers, and taking Keras's own wrapper off them."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_lossscale._tf.keras_wrappers import unwrap
from tf_lossscale.adapters.keras_wrapper import KerasWrapper
from tf_lossscale.config.checkpoints import ForeignState
from tf_lossscale.step.optimizers import refuse_self_scaling

# A Keras 2 step that was written for the wrapper calls these. The rewrite does their work.
_PASS_THROUGH = ("get_scaled_loss", "get_unscaled_gradients")


def _unchanged(value: Any) -> Any:
    return value


def _is_optimizer(value: Any) -> bool:
    return all(hasattr(type(value), name) for name in ("apply_gradients", "get_config"))


def _members(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]


def _held(model: Any) -> dict[str, list[Any]]:
    """The optimizers in each attribute that is one, or is a list, tuple or dict with some."""
    own = {name: value for name, value in vars(model).items() if not name.startswith("_self_")}
    held = {name: [*filter(_is_optimizer, _members(value))] for name, value in own.items()}
    return {name: optimizers for name, optimizers in held.items() if optimizers}


def is_built_in(keras: Any, optimizer: Any) -> bool:
    """Whether this is Keras's own `LossScaleOptimizer`."""
    wrapper = isinstance(optimizer, keras.mixed_precision.LossScaleOptimizer)
    return wrapper and not isinstance(optimizer, KerasWrapper)


def optimizers_of(model: Any) -> list[Any]:
    """The compiled optimizer, and those that a custom step keeps in attributes, once each."""
    return list({id(one): one for held in _held(model).values() for one in held}.values())


def bare(keras: Any, optimizer: Any) -> Any:
    """The optimizer inside Keras's wrapper, or the optimizer itself."""
    return optimizer.inner_optimizer if is_built_in(keras, optimizer) else optimizer


def refuse_other_scaling(keras: Any, candidates: Any) -> None:
    """Raises for an optimizer in this nest that scales in a way that cannot be taken off."""
    for optimizer in filter(_is_optimizer, tf.nest.flatten(candidates)):
        refuse_self_scaling(bare(keras, optimizer))


def trained_state(wrapper: Any) -> ForeignState | None:
    """The scale and counter of Keras's wrapper, unless it has never taken a step."""
    if hasattr(wrapper, "scale_loss"):
        if not wrapper.built:
            return None
        writer, scale, counter = "Keras 3", wrapper.dynamic_scale, wrapper.step_counter
    elif wrapper.dynamic:
        writer, scale, counter = "Keras 2", wrapper.loss_scale, wrapper.dynamic_counter
    else:
        return None
    state = ForeignState(writer, "", float(scale.numpy()), int(counter.numpy()))
    fresh = state.scale == wrapper.initial_scale and not state.good_steps
    return None if fresh and not wrapper.iterations.numpy() else state


def take_wrappers_off(keras: Any, model: Any) -> None:
    """Puts each bare optimizer in the place of Keras's wrapper around it."""

    def take_off(optimizer: Any) -> Any:
        optimizer = unwrap(optimizer) if is_built_in(keras, optimizer) else optimizer
        if not hasattr(optimizer, "scale_loss"):
            vars(optimizer).update(dict.fromkeys(_PASS_THROUGH, _unchanged))
        return optimizer

    for name in _held(model):
        value = vars(model)[name]
        members = _members(value)
        taken = [take_off(one) if _is_optimizer(one) else one for one in members]
        if all(new is old for new, old in zip(taken, members, strict=True)):
            continue
        if isinstance(value, dict):
            setattr(model, name, dict(zip(value, taken, strict=True)))
        elif isinstance(value, tuple):
            setattr(model, name, getattr(value, "_make", tuple)(taken))
        else:
            setattr(model, name, taken if isinstance(value, list) else taken[0])
