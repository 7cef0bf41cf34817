"""Loss scaling for Keras 2, which is `tf_keras`, or `tf.keras` on TensorFlow 2.15."""

from __future__ import annotations

import importlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import tensorflow as tf

from tf_lossscale._tf import patches
from tf_lossscale._tf.checkpoints import KeepsLegacySlots
from tf_lossscale._tf.keras_models import NeedsBatchesOnlyForTheBar
from tf_lossscale._tf.optimizers import (
    build_legacy_optimizer,
    is_legacy,
    legacy_gradients,
    own_aggregation,
)
from tf_lossscale._types import (
    Gradient,
    GradientAndVariable,
    KerasOptimizer,
    Logs,
    Loss,
    Model,
    Nest,
    Variable,
)
from tf_lossscale.adapters import keras_model
from tf_lossscale.adapters.keras_wrapper import KerasWrapper
from tf_lossscale.adapters.model.monitor import LOG_KEYS, KerasMonitor, ScaleLogs
from tf_lossscale.adapters.wrapper.wrapping import refuse_context
from tf_lossscale.config import RuleLike
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step import optimizers, scaled_twice

__all__ = ["LossScaleMonitor", "LossScaleOptimizer", "rewrite_model"]

_plain = tf.autograph.experimental.do_not_convert
# The two ways of telling an optimizer that gradients are summed already.
_AGGREGATE, _SKIP_AGGREGATION = "experimental_aggregate_gradients", "skip_gradients_aggregation"


def _keras_2() -> Any:
    if tf.__version__.startswith("2.15."):
        return tf.keras
    try:
        return importlib.import_module("tf_keras")
    except ModuleNotFoundError as error:
        raise ImportError(
            "tf_lossscale.tf_keras needs Keras 2: pip install tf-keras. For Keras 3, use "
            "tf_lossscale.keras."
        ) from error


_keras: Any = _keras_2()
_Optimizer: Any = _keras.optimizers.Optimizer
_BuiltInWrapper: Any = _keras.mixed_precision.LossScaleOptimizer
_Callback: Any = _keras.callbacks.Callback


class _Variables(list[Any]):
    """Keras 2 lets `variables` be read as a list or called as a method."""

    def __call__(self) -> _Variables:
        return self


class _Legacy:
    """What the wrapper needs of an optimizer and one from `optimizers.legacy` lacks."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.name = type(optimizer).__name__

    save_own_variables = _Optimizer.save_own_variables
    load_own_variables = _Optimizer.load_own_variables

    @property
    def variables(self) -> list[Variable]:
        return list(self._optimizer.weights)

    def build(self, var_list: Sequence[Variable]) -> None:
        build_legacy_optimizer(self._optimizer, var_list)

    def compute_gradients(
        self,
        loss: Loss,
        var_list: Nest[Variable] | Callable[[], Nest[Variable]],
        tape: tf.GradientTape | None,
        grad_loss: tf.Tensor | None = None,
    ) -> Any:
        return legacy_gradients(self._optimizer, loss, tf.nest.flatten(var_list), tape, grad_loss)

    def aggregate_gradients(self, grads_and_vars: Iterable[GradientAndVariable]) -> Any:
        return self._optimizer.gradient_aggregator(grads_and_vars)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """There is no moving average to copy back."""


@_keras.saving.register_keras_serializable(package="tf_lossscale")
class LossScaleOptimizer(KerasWrapper, KeepsLegacySlots, _Optimizer, _BuiltInWrapper):
    """A drop-in for Keras 2's `mixed_precision.LossScaleOptimizer` that takes any rule.

    A custom training step calls `minimize`, or else `get_scaled_loss` under the tape,
    `get_unscaled_gradients` and `apply_gradients`.

    >>> optimizer = tfls.tf_keras.LossScaleOptimizer(keras.optimizers.SGD(0.25), tfls.Static(64))
    >>> weight = tf.Variable(1.0)
    >>> with tf.GradientTape() as tape:
    ...     scaled = optimizer.get_scaled_loss(tf.square(weight))
    >>> grads = optimizer.get_unscaled_gradients(tape.gradient(scaled, [weight]))
    >>> _ = optimizer.apply_gradients(zip(grads, [weight]))
    >>> float(scaled), float(weight)
    (64.0, 0.5)
    """

    _keras = _keras
    _calls = ("get_scaled_loss", "get_unscaled_gradients")
    _other_calls: ClassVar = {"scale_loss": "Call `get_scaled_loss` and `get_unscaled_gradients`."}

    def __init__(
        self, inner_optimizer: KerasOptimizer, rule: RuleLike = None, **options: Any
    ) -> None:
        KerasWrapper.__init__(self, inner_optimizer, rule, **options)
        KeepsLegacySlots.__init__(self, inner_optimizer)

    def _standardized(self, optimizer: Any) -> Any:
        if isinstance(optimizer, _keras.optimizers.legacy.Optimizer):
            return _Legacy(optimizer)
        return super()._standardized(optimizer)

    def _slots_were_not_saved(self) -> None:
        inner = self.inner_optimizer
        if type(inner) is not _keras.optimizers.legacy.SGD or inner.get_config()["momentum"]:
            warnings.warn(
                f"This checkpoint holds none of the slots of the {type(inner).__name__}, such as "
                "its momentum, because tf_lossscale 0.1.0 left them out. They are not restored, "
                "and all else is.",
                stacklevel=2,
            )

    @property
    def variables(self) -> _Variables:
        """The inner optimizer's variables, then the scaler's."""
        return _Variables([*self._tfls_standard.variables, *self.scaler.state.by_name.values()])

    @property
    def dynamic_counter(self) -> tf.Variable | None:
        """The clean steps since the scale last moved, if the rule counts them."""
        return self.scaler.state.rule_variables.get("good_steps")

    @_plain
    def get_scaled_loss(self, loss: Loss) -> Loss:
        """The loss times the scale, in float32 or wider. A function gives a function."""
        handover = self._tfls_wrapping.handover
        if callable(loss):
            return lambda: handover.scale(loss())
        return handover.scale(loss)

    @_plain
    def get_unscaled_gradients(self, grads: Nest[Gradient]) -> Nest[Gradient]:
        """The gradients at their true size. Half types come back as float32."""
        return self._tfls_wrapping.handover.unscale(grads)[0]

    def compute_gradients(
        self,
        loss: Loss,
        var_list: Nest[Variable] | Callable[[], Nest[Variable]],
        tape: tf.GradientTape | None = None,
    ) -> list[GradientAndVariable]:
        """Pairs of true-size gradients and variables, from a scaled backward pass."""
        return self._compute_gradients(loss, var_list, tape=tape)

    def _compute_gradients(
        self,
        loss: Loss,
        var_list: Nest[Variable] | Callable[[], Nest[Variable]],
        grad_loss: tf.Tensor | None = None,
        tape: tf.GradientTape | None = None,
    ) -> list[GradientAndVariable]:
        # This has a legacy optimizer's name and arguments, or callers would reach the inner one's.
        if tape is None and not callable(loss):
            raise ValueError("A loss that is a tensor needs the tape that recorded it: pass tape=.")
        tape = tf.GradientTape() if tape is None else tape
        # AutoGraph stays on in this method, so that it reaches a loss that is a function.
        with tape:
            if not callable(var_list):
                tape.watch(var_list)
            scaled = self.get_scaled_loss(loss() if callable(loss) else loss)
        var_list = var_list() if callable(var_list) else var_list
        seed = {} if grad_loss is None else {"grad_loss": tf.cast(grad_loss, scaled.dtype)}
        with scaled_twice.refusing(but_latest=True):
            pairs = self._tfls_standard.compute_gradients(scaled, var_list, tape=tape, **seed)
        return self._unscaled(pairs)

    def minimize(
        self,
        loss: Loss,
        var_list: Nest[Variable] | Callable[[], Nest[Variable]],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """A whole step, with the arguments of the inner optimizer's `minimize`."""
        kind = _keras.optimizers.legacy.Optimizer if is_legacy(self.inner_optimizer) else _Optimizer
        return kind.minimize(self, loss, var_list, *args, **kwargs)

    def get_gradients(self, loss: tf.Tensor, params: Sequence[Variable]) -> list[Gradient]:
        """A legacy optimizer's gradients in a graph, at true size, from a scaled backward pass."""
        scaled = self.inner_optimizer.get_gradients(self.get_scaled_loss(loss), params)
        return list(self.get_unscaled_gradients(scaled))

    def get_updates(self, loss: tf.Tensor, params: Sequence[Variable]) -> list[Any]:
        """A legacy optimizer's whole step in a graph."""
        return [self.apply_gradients(zip(self.get_gradients(loss, params), params, strict=True))]

    @_plain
    def _unscaled(self, pairs: Sequence[GradientAndVariable]) -> list[GradientAndVariable]:
        grads = self.get_unscaled_gradients([grad for grad, _ in pairs])
        return [(grad, variable) for grad, (_, variable) in zip(grads, pairs, strict=True)]

    def aggregate_gradients(self, grads_and_vars: Iterable[GradientAndVariable]) -> Any:
        """As on the inner optimizer."""
        return self._tfls_standard.aggregate_gradients(grads_and_vars)

    @_plain
    def apply_gradients(
        self, grads_and_vars: Iterable[GradientAndVariable], *args: Any, **kwargs: Any
    ) -> Any:
        """Applies or skips unscaled gradients, and updates the scale. Returns `iterations`."""
        inner, wrapping = self.inner_optimizer, self._tfls_wrapping
        refuse_context()
        optimizers.refuse_self_scaling(inner)
        pairs = list(grads_and_vars)
        if not pairs:
            return inner.iterations
        self._note_model()
        all_grads, all_variables = map(list, zip(*pairs, strict=True))
        stats = wrapping.handover.finish(all_grads, all_variables)
        if (aggregate := own_aggregation(inner)) is not None:
            names = list(inspect.signature(inner.apply_gradients).parameters)[1:]
            args, kwargs = (), {**dict(zip(names, args, strict=False)), **kwargs}
            pairs, kwargs = self._aggregated(aggregate, pairs, kwargs)
        grads, variables = map(list, zip(*pairs, strict=True))
        wrapping.apply(
            inner,
            grads,
            variables,
            stats,
            lambda checked: inner.apply_gradients(
                list(zip(checked, variables, strict=True)), *args, **kwargs
            ),
            prepare=lambda: optimizers.build(inner, all_grads, all_variables),
        )
        return inner.iterations

    def _aggregated(
        self, aggregate: Any, pairs: list[GradientAndVariable], options: Any
    ) -> tuple[list[Any], Any]:
        """Runs an aggregator of the user's before the check, since it may overflow by itself."""
        present = [pair for pair in pairs if pair[0] is not None]
        wanted = options.get(_AGGREGATE, True) and not options.get(_SKIP_AGGREGATION)
        if not wanted or not present:
            return pairs, options
        done = {_AGGREGATE: False} if is_legacy(self.inner_optimizer) else {_SKIP_AGGREGATION: True}
        return list(aggregate(present)), {**options, **done}


def _show_latest_values() -> None:
    """Keeps the progress bar from averaging our logs over the epoch. For a callback's hook."""
    # Keras makes the bar itself, and all that leads to it is the list that is calling the hook.
    calling = patches.PROGRESS_BAR.innermost(_keras.callbacks.CallbackList)
    for callback in getattr(calling, "callbacks", ()):
        if isinstance(callback, _keras.callbacks.ProgbarLogger):
            callback.stateful_metrics = {*callback.stateful_metrics, *LOG_KEYS}


class LossScaleMonitor(KerasMonitor, _Callback):
    __doc__ = KerasMonitor.__doc__

    def on_train_begin(self, logs: Logs | None = None) -> None:
        """Finds the scaler."""
        super().on_train_begin(logs)
        _show_latest_values()


class _ScaleLogs(ScaleLogs, NeedsBatchesOnlyForTheBar, _Callback):
    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin(logs)
        _show_latest_values()


def rewrite_model(model: Model, rule: RuleLike = None, **options: Any) -> LossScaler:
    return keras_model.rewrite_model(_keras, _ScaleLogs, model, rule, options)


rewrite_model.__doc__ = keras_model.DOC
