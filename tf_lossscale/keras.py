"""Loss scaling for Keras 3: `rewrite_model`, an optimizer wrapper and a callback."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tf_lossscale._tf.checkpoints import NestsInCheckpoint
from tf_lossscale._tf.optimizers import as_keras_variable, trained_variables
from tf_lossscale._types import Gradient, Variable
from tf_lossscale.adapters import keras_model
from tf_lossscale.adapters.keras_wrapper import KerasWrapper
from tf_lossscale.adapters.model.monitor import KerasMonitor, ScaleLogs
from tf_lossscale.adapters.wrapper.wrapping import refuse_context
from tf_lossscale.config import RuleLike
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step import optimizers

if keras.__version__.startswith("2."):
    raise ImportError(
        f"tf_lossscale.keras needs Keras 3, but Keras {keras.__version__} is installed. "
        "Use tf_lossscale.tf_keras."
    )
if keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"tf_lossscale.keras needs Keras's TensorFlow backend, but {keras.backend.backend()!r} is "
        "in use. Set KERAS_BACKEND=tensorflow, or use keras.optimizers.LossScaleOptimizer."
    )

__all__ = ["LossScaleMonitor", "LossScaleOptimizer", "rewrite_model"]


@keras.saving.register_keras_serializable(package="tf_lossscale")
class LossScaleOptimizer(KerasWrapper, NestsInCheckpoint, keras.optimizers.LossScaleOptimizer):
    """A drop-in for `keras.optimizers.LossScaleOptimizer` that takes any rule.

    A custom training step passes the loss through `scale_loss`, under the tape, and hands the
    gradients to `apply` or `apply_gradients` as they are.

    >>> optimizer = tfls.keras.LossScaleOptimizer(keras.optimizers.SGD(0.25), tfls.Static(64))
    >>> weight = keras.Variable(1.0)
    >>> with tf.GradientTape() as tape:
    ...     scaled = optimizer.scale_loss(tf.square(weight))
    >>> optimizer.apply(tape.gradient(scaled, [weight]), [weight])
    >>> float(scaled), float(weight)
    (64.0, 0.5)
    """

    _keras = keras
    _calls = ("scale_loss", "apply")
    _other_calls: ClassVar = {
        "get_scaled_loss": "Call `scale_loss`.",
        "get_unscaled_gradients": "After `scale_loss`, `apply` unscales the gradients itself.",
    }

    @property
    def variables(self) -> list[Variable]:
        """The inner optimizer's variables, then the scaler's."""
        if not hasattr(self, "_tfls_variables"):
            state = self.scaler.state
            self._tfls_variables = [
                as_keras_variable(keras, variable, f"{state.name}_{name.replace('/', '_')}")
                for name, variable in state.by_name.items()
            ]
        return [*self.inner_optimizer.variables, *self._tfls_variables]

    @property
    def dynamic_scale(self) -> tf.Variable:
        """The scale's variable, under the built-in wrapper's name for it."""
        return self.scaler.state.scale

    @property
    def step_counter(self) -> tf.Variable | None:
        """The clean steps since the scale last moved, if the rule counts them."""
        return self.scaler.state.rule_variables.get("good_steps")

    @tf.autograph.experimental.do_not_convert
    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """The loss times the scale, in float32 or wider."""
        return self._tfls_wrapping.handover.scale(loss)

    @tf.autograph.experimental.do_not_convert
    def apply(
        self, grads: Sequence[Gradient], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
        """Unscales the gradients of a scaled loss, applies or skips them, and updates the scale."""
        inner, wrapping = self.inner_optimizer, self._tfls_wrapping
        refuse_context()
        optimizers.refuse_self_scaling(inner)
        grads = list(grads)
        if not grads:
            return
        if trainable_variables is None and not inner.built:
            raise ValueError("`apply` needs the variables, unless the optimizer has been built.")
        variables = list(
            trained_variables(inner) if trainable_variables is None else trainable_variables
        )
        # A float8 layer passes new values off as gradients. They were never scaled.
        values = {
            at: grad
            for at, (grad, variable) in enumerate(zip(grads, variables, strict=False))
            if getattr(variable, "overwrite_with_gradient", False)
        }
        grads, stats = wrapping.handover.unscale_and_finish(
            [None if at in values else grad for at, grad in enumerate(grads)], variables
        )
        grads = [values.get(at, grad) for at, grad in enumerate(grads)]
        self._note_model()
        wrapping.apply(
            inner,
            grads,
            variables,
            stats,
            lambda checked: inner.apply(checked, variables),
            prepare=lambda: optimizers.build(inner, grads, variables),
        )

    def stateless_apply(self, *args: Any, **kwargs: Any) -> Any:
        """As on the inner optimizer, which refuses it on the TensorFlow backend."""
        return self.inner_optimizer.stateless_apply(*args, **kwargs)


class LossScaleMonitor(KerasMonitor, keras.callbacks.Callback):
    __doc__ = KerasMonitor.__doc__


class _ScaleLogs(ScaleLogs, keras.callbacks.Callback):
    pass


def rewrite_model(model: keras.Model, rule: RuleLike = None, **options: Any) -> LossScaler:
    return keras_model.rewrite_model(keras, _ScaleLogs, model, rule, options)


rewrite_model.__doc__ = keras_model.DOC
