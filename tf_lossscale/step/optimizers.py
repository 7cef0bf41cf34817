"""Driving Keras 3, Keras 2 and tf.compat.v1 optimizers, without importing Keras."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.optimizers import create_legacy_scalars, create_slots, is_built, is_legacy
from tf_lossscale.step.skipping import in_session


def refuse_self_scaling(optimizer: Any) -> None:
    """Raises for an optimizer that would divide the unscaled gradients once more."""
    name = type(optimizer).__name__
    if not hasattr(optimizer, "apply_gradients"):
        raise TypeError(f"Expected an optimizer with an `apply_gradients` method, but got {name}.")
    if any("LossScaleOptimizer" in kind.__name__ for kind in type(optimizer).__mro__):
        raise ValueError(
            f"The optimizer is a {name}, which scales the loss itself, and one scaler must be "
            "in force. Pass the optimizer that it wraps."
        )
    if getattr(optimizer, "loss_scale_factor", None) is not None:
        raise ValueError(
            f"The {name} has loss_scale_factor={optimizer.loss_scale_factor}, so it would unscale "
            "the gradients a second time. Leave it out; for a fixed scale, pass that number as "
            "the rule."
        )


def build(optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]) -> None:
    """Creates the optimizer's variables outside the branch.

    One that is made inside gets no value if the first step is skipped, and a `Saver` would put
    the branch's name in its name.
    """
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        pairs = zip(tf.nest.flatten(grads), variables, strict=True)
        create_slots(optimizer, [v for grad, v in pairs if grad is not None])
    elif in_session() and not hasattr(optimizer, "built"):
        return  # A Session initializes Keras 2's by itself, under the names that they have here.
    elif is_legacy(optimizer):
        create_legacy_scalars(optimizer)
    elif not is_built(optimizer):
        with tf.init_scope():
            optimizer.build(list(variables))


def apply(optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]) -> Any:
    """Runs the optimizer's update, and returns what a Session has to wait for."""
    pairs = list(zip(grads, variables, strict=True))
    if in_session() and hasattr(optimizer, "update_step"):
        # These optimizers count on a function to put their reads and writes in order.
        @tf.function(autograph=False)
        def ordered() -> tf.Tensor:
            optimizer.apply_gradients(pairs)
            return tf.constant(True)

        return ordered()
    return optimizer.apply_gradients(pairs)


def variables_of(optimizer: Any) -> list[Any]:
    """An optimizer's own variables, as far as it lists them."""
    variables = getattr(optimizer, "variables", [])
    return list(variables() if callable(variables) else variables)


def global_step_of(optimizer: Any) -> tf.Variable | None:
    """The graph's global step, if an Estimator has made it this optimizer's counter."""
    if not in_session():
        return None
    with tf.init_scope():
        step = tf.compat.v1.train.get_global_step()
        return step if step is getattr(optimizer, "iterations", None) else None
