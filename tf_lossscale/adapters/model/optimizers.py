"""A Keras model's optimizers, and taking Keras's own wrapper off them."""

from __future__ import annotations

import functools
from typing import Any, TypeGuard

import tensorflow as tf

from tf_lossscale._tf import patches
from tf_lossscale._tf.keras_wrappers import (
    accept_wrapped_checkpoints,
    is_wrapper,
    name_of,
    set_name,
    unwrap,
)
from tf_lossscale._types import BuiltInWrapper, KerasOptimizer, Model
from tf_lossscale.config.checkpoints import ForeignState
from tf_lossscale.step.optimizers import refuse_self_scaling

#: What comes between an optimizer's name and the note that a saved config adds to it.
SEPARATOR = ".tf_lossscale."
# A Keras 2 step that was written for the wrapper calls these. The rewrite does their work.
_PASS_THROUGH = ("get_scaled_loss", "get_unscaled_gradients")
# What is noted on a bare optimizer.
_WAS_WRAPPED, _SCALES_LOSS = "_tfls_was_wrapped", "_tfls_scales_loss"


def _unchanged(value: Any) -> Any:
    return value


def _is_optimizer(value: Any) -> bool:
    return all(hasattr(type(value), name) for name in ("apply_gradients", "get_config"))


def members_of(value: Any) -> list[Any]:
    """What a list, tuple or dict holds, or else the value itself."""
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]


def _held(model: Model) -> dict[str, list[Any]]:
    """The optimizers in each attribute that is one, or is a list, tuple or dict with some."""
    own = {name: value for name, value in vars(model).items() if not name.startswith("_self_")}
    held = {name: [*filter(_is_optimizer, members_of(value))] for name, value in own.items()}
    return {name: optimizers for name, optimizers in held.items() if optimizers}


def is_ours(optimizer: object) -> bool:
    """Whether this is one of our Keras wrappers."""
    return hasattr(optimizer, "_tfls_wrapping")


def is_built_in(optimizer: object) -> TypeGuard[BuiltInWrapper]:
    """Whether this is Keras's own `LossScaleOptimizer`."""
    return is_wrapper(optimizer) and not is_ours(optimizer)


def optimizers_of(model: Model) -> list[KerasOptimizer]:
    """The compiled optimizer, and those that a custom step keeps in attributes, once each."""
    return list({id(one): one for held in _held(model).values() for one in held}.values())


def in_own_attributes(model: Model) -> dict[str, Any]:
    """The optimizers that are attributes of the model, and not in a container, by name."""
    return {name: vars(model)[name] for name in _held(model) if _is_optimizer(vars(model)[name])}


def iterations_of(model: Model) -> int:
    """How many steps the model's optimizers have applied, all together."""
    return sum(int(optimizer.iterations.numpy()) for optimizer in optimizers_of(model))


def bare(optimizer: KerasOptimizer) -> KerasOptimizer:
    """The optimizer inside Keras's wrapper, or the optimizer itself."""
    return optimizer.inner_optimizer if is_built_in(optimizer) else optimizer


def refuse_other_scaling(candidates: Any) -> None:
    """Raises for an optimizer in this nest that scales in a way that cannot be taken off."""
    for optimizer in filter(_is_optimizer, tf.nest.flatten(candidates)):
        refuse_self_scaling(bare(optimizer))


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


def set_scale(wrapper: Any, scale: float, good_steps: int | None) -> None:
    """Has Keras 3's wrapper go on from this scale and counter."""
    if wrapper.built:
        wrapper.dynamic_scale.assign(scale)
        wrapper.step_counter.assign(good_steps or 0)
    else:
        wrapper.initial_scale = scale


def was_wrapped(optimizer: KerasOptimizer) -> bool:
    """Whether Keras's wrapper was taken off this optimizer."""
    return _WAS_WRAPPED in vars(optimizer)


def suits_a_wrapper(optimizer: KerasOptimizer) -> bool:
    """Whether this optimizer had Keras's wrapper, or a step has called its `scale_loss`."""
    return was_wrapped(optimizer) or _SCALES_LOSS in vars(optimizer)


@tf.autograph.experimental.do_not_convert
def _noting_scale_loss(optimizer: Any, loss: tf.Tensor) -> tf.Tensor:
    vars(optimizer)[_SCALES_LOSS] = True
    return type(optimizer).scale_loss(optimizer, loss)


def _take_off(optimizer: KerasOptimizer) -> KerasOptimizer:
    """The bare optimizer, ready for a step and for checkpoints that were meant for the wrapper."""
    if is_built_in(optimizer):
        optimizer = unwrap(optimizer)
        vars(optimizer)[_WAS_WRAPPED] = True
    if SEPARATOR in (name := name_of(optimizer)):
        set_name(optimizer, name.partition(SEPARATOR)[0])
    if hasattr(optimizer, "scale_loss"):
        noting = functools.partial(_noting_scale_loss, optimizer)
        patches.BARE_OPTIMIZERS.put(optimizer, "scale_loss", noting)
        accept_wrapped_checkpoints(optimizer)
    else:
        for method in _PASS_THROUGH:
            patches.BARE_OPTIMIZERS.put(optimizer, method, _unchanged)
    return optimizer


def take_wrappers_off(model: Model) -> None:
    """Puts each bare optimizer in the place of Keras's wrapper around it."""
    for name in _held(model):
        value = vars(model)[name]
        members = members_of(value)
        taken = [_take_off(one) if _is_optimizer(one) else one for one in members]
        if all(new is old for new, old in zip(taken, members, strict=True)):
            continue
        if isinstance(value, dict):
            setattr(model, name, dict(zip(value, taken, strict=True)))
        elif isinstance(value, tuple):
            setattr(model, name, getattr(value, "_make", tuple)(taken))
        else:
            setattr(model, name, taken if isinstance(value, list) else taken[0])
