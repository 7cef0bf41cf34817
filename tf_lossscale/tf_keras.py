"""Loss scaling for Keras 2, which is `tf_keras`, or `tf.keras` on TensorFlow 2.15."""

from __future__ import annotations

import gc
import importlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.checkpoints import AddsToCheckpoint
from tf_lossscale._tf.optimizers import build_legacy_optimizer, legacy_gradients
from tf_lossscale.adapters.keras_monitor import LOG_KEYS, KerasMonitor
from tf_lossscale.adapters.keras_wrapper import KerasWrapper
from tf_lossscale.adapters.wrapping import refuse_cross_replica
from tf_lossscale.step import optimizers

__all__ = ["LossScaleMonitor", "LossScaleOptimizer"]

_plain = tf.autograph.experimental.do_not_convert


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
    def variables(self) -> list[Any]:
        return list(self._optimizer.weights)

    def build(self, var_list: Sequence[Any]) -> None:
        build_legacy_optimizer(self._optimizer, var_list)

    def compute_gradients(self, loss: Any, var_list: Any, tape: Any) -> Any:
        return legacy_gradients(self._optimizer, loss, var_list, tape)

    def aggregate_gradients(self, grads_and_vars: Any) -> Any:
        return self._optimizer.gradient_aggregator(grads_and_vars)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """There is no moving average to copy back."""


@_keras.saving.register_keras_serializable(package="tf_lossscale")
class LossScaleOptimizer(KerasWrapper, AddsToCheckpoint, _Optimizer, _BuiltInWrapper):
    """A drop-in for Keras 2's `mixed_precision.LossScaleOptimizer` that takes any rule.

    A custom training step calls `minimize`, or else `get_scaled_loss` under the tape,
    `get_unscaled_gradients` and `apply_gradients`.
    """

    _keras = _keras
    _calls = ("get_scaled_loss", "get_unscaled_gradients")

    def __init__(self, inner_optimizer: Any, rule: Any = None, **options: Any) -> None:
        KerasWrapper.__init__(self, inner_optimizer, rule, **options)
        AddsToCheckpoint.__init__(self, inner_optimizer)

    def _standardized(self, optimizer: Any) -> Any:
        if isinstance(optimizer, _keras.optimizers.legacy.Optimizer):
            return _Legacy(optimizer)
        return super()._standardized(optimizer)

    @property
    def variables(self) -> _Variables:
        """The inner optimizer's variables, then the scaler's."""
        return _Variables([*self._tfls_standard.variables, *self.scaler.state.by_name.values()])

    @property
    def dynamic_counter(self) -> tf.Variable | None:
        """The clean steps since the scale last moved, if the rule counts them."""
        return self.scaler.state.rule_variables.get("good_steps")

    @_plain
    def get_scaled_loss(self, loss: Any) -> Any:
        """The loss times the scale, in float32 or wider. A function gives a function."""
        handover = self._tfls_wrapping.handover
        if callable(loss):
            return lambda: handover.scale(loss())
        return handover.scale(loss)

    @_plain
    def get_unscaled_gradients(self, grads: Any) -> Any:
        """The gradients at their true size. Half types come back as float32."""
        return self._tfls_wrapping.handover.unscale(grads)[0]

    def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> list[Any]:
        """Pairs of true-size gradients and variables, from a scaled backward pass."""
        if tape is None and not callable(loss):
            raise ValueError("A loss that is a tensor needs the tape that recorded it: pass tape=.")
        tape = tf.GradientTape() if tape is None else tape
        # AutoGraph stays on in this method, so that it reaches a loss that is a function.
        with tape:
            if not callable(var_list):
                tape.watch(var_list)
            scaled = self.get_scaled_loss(loss() if callable(loss) else loss)
        var_list = var_list() if callable(var_list) else var_list
        return self._unscaled(self._tfls_standard.compute_gradients(scaled, var_list, tape=tape))

    @_plain
    def _unscaled(self, pairs: Sequence[Any]) -> list[Any]:
        grads = self.get_unscaled_gradients([grad for grad, _ in pairs])
        return [(grad, variable) for grad, (_, variable) in zip(grads, pairs, strict=True)]

    def aggregate_gradients(self, grads_and_vars: Any) -> Any:
        """As on the inner optimizer."""
        return self._tfls_standard.aggregate_gradients(grads_and_vars)

    @_plain
    def apply_gradients(self, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        """Applies or skips unscaled gradients, and updates the scale. Returns `iterations`."""
        inner, wrapping = self.inner_optimizer, self._tfls_wrapping
        refuse_cross_replica()
        optimizers.refuse_self_scaling(inner)
        pairs = list(grads_and_vars)
        if pairs:
            grads, variables = map(list, zip(*pairs, strict=True))
            wrapping.apply(
                grads,
                variables,
                wrapping.handover.finish(grads, variables),
                lambda checked: inner.apply_gradients(
                    list(zip(checked, variables, strict=True)), *args, **kwargs
                ),
            )
        return inner.iterations


class LossScaleMonitor(KerasMonitor, _Callback):
    __doc__ = KerasMonitor.__doc__

    def on_train_begin(self, logs: Any = None) -> None:
        """Finds the scaler, and keeps the progress bar from averaging it over the epoch."""
        super().on_train_begin(logs)
        # Keras makes the bar itself, and all that leads to it is the list that holds us both.
        lists = [holder for holder in gc.get_referrers(self) if type(holder) is list]
        for neighbour in itertools.chain(*lists):
            if issubclass(type(neighbour), _keras.callbacks.ProgbarLogger):
                neighbour.stateful_metrics = {*neighbour.stateful_metrics, *LOG_KEYS}
