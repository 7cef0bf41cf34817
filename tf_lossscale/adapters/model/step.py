"""A model's `train_step`, rewritten, for whoever calls it."""

from __future__ import annotations

import contextlib
import contextvars
import types
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import tensorflow as tf

from tf_lossscale._tf import patches
from tf_lossscale._tf.keras_models import KERAS_2_JIT_COMPILE, PLAIN_STEP
from tf_lossscale._types import Listing, Model, Variable
from tf_lossscale.adapters.model.batch import Batch, log_nan_for_no_batch, state_of
from tf_lossscale.adapters.model.bypass import refuse_bypass
from tf_lossscale.graph_rewrite.function import rewrite
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step.protection import protected_variables

_plain = tf.autograph.experimental.do_not_convert
_tracing = contextvars.ContextVar[Any]("model", default=None)


def has_stand_in(model: Model) -> bool:
    """Whether the model's `train_step` is one of ours."""
    return hasattr(vars(model).get("train_step"), PLAIN_STEP)


def plain_step(model: Model) -> Any:
    """The model's `train_step` as the user wrote it."""
    return getattr(model.train_step, PLAIN_STEP, model.train_step)


def replace_step(model: Model, step: Callable[..., Any]) -> None:
    """Puts `step` in the place of the model's `train_step`."""

    def train_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        return step(*args, **kwargs)

    setattr(train_step, PLAIN_STEP, plain_step(model))
    patches.MODEL_STEPS.put(model, "train_step", types.MethodType(train_step, model))


class ScaledStep:
    """Takes the place of a model's `train_step`, until the model is compiled again.

    Attributes:
        stand_ins: What the model has to have for attributes while its training function runs.
        traced: Whether anything has come to the step.
    """

    def __init__(
        self,
        keras: ModuleType,
        model: Model,
        scaler: LossScaler,
        protect: Listing,
        options: dict[str, Any],
    ) -> None:
        self._model, self._scaler, self._step = model, scaler, plain_step(model)
        strategy = model.distribute_strategy
        with strategy.scope():
            self._distributed = distributed = tf.distribute.has_strategy()
        self.traced = False
        self.stand_ins: dict[str, Any] = {}
        keras_3, step = hasattr(keras, "ops"), self._step

        def train_step(data: Any) -> Any:
            return strategy.run(step, (data,)) if distributed else step(data)

        compiled = None
        if distributed and not keras_3 and model.jit_compile:
            # Keras 2 compiles each replica's part alone, where replicas cannot agree on a skip.
            self.stand_ins[KERAS_2_JIT_COMPILE] = False
            compiled = strategy.num_replicas_in_sync == 1
        self._leaves_out_xla = compiled is False

        def protected() -> list[Variable]:
            return [*state_of(model, protected_variables(model)), *protected_variables(protect)]

        # Keras 2 runs AutoGraph on a custom step, and Keras 3 does not.
        function = _plain(train_step) if keras_3 else train_step
        self._rewritten = rewrite(
            tf.function(function, jit_compile=compiled or None),
            scaler,
            protect=protected,
            **options,
        )
        refuse_bypass(keras.Model, model)
        log_nan_for_no_batch(model, lambda: [scaler])
        replace_step(model, self._in_replica)

    def warn_of_xla(self) -> None:
        """Warns if `fit` will not compile the step, though it was asked to."""
        if self._leaves_out_xla:
            warnings.warn(
                "rewrite_model runs without jit_compile on several replicas, as Keras 3 does.",
                stacklevel=4,
            )

    @_plain
    def _in_replica(self, data: Any) -> Any:
        """Keras calls this in each replica, and the rewrite has to see them all at once."""
        if _tracing.get() is self._model:  # A step that was set later calls the one it replaced.
            return self._step(data)
        self.traced = True
        if (
            self._distributed
            and tf.distribute.has_strategy()
            and tf.distribute.get_replica_context()
        ):
            context = tf.distribute.get_replica_context()
            return context.merge_call(lambda _, all_data: self._for_all(all_data), args=(data,))
        return self._for_all(data)

    def _for_all(self, data: Any) -> Any:
        batch, token = Batch(self._model, [self._scaler]), _tracing.set(self._model)
        try:
            with batch.running():
                logs = self._rewritten(data)
        finally:
            _tracing.reset(token)
        in_scope = not self._distributed or tf.distribute.has_strategy()
        with contextlib.nullcontext() if in_scope else self._model.distribute_strategy.scope():
            return batch.logs(logs)
