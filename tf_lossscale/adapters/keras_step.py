"""A model's `train_step`, rewritten, where Keras's own training function calls it."""

from __future__ import annotations

import warnings
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.keras_models import KERAS_2_JIT_COMPILE
from tf_lossscale.graph_rewrite.function import rewrite
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step.protection import protected_variables
from tf_lossscale.step.replicas import local_replica

_plain = tf.autograph.experimental.do_not_convert


def _state_of(model: Any) -> list[Any]:
    """The non-trainable weights that a skip holds back: neither counters nor metrics."""
    of_metrics = {id(variable) for metric in model.metrics for variable in metric.variables}
    return [
        variable
        for variable in protected_variables(model)
        if tf.as_dtype(variable.dtype).is_floating and id(variable) not in of_metrics
    ]


class ScaledStep:
    """The step of one training function.

    Attributes:
        stand_ins: What the model has to have for attributes while that function is made and run.
        traced: Whether the function has come to the step.
    """

    def __init__(
        self, keras: Any, model: Any, scaler: LossScaler, protect: Any, options: dict[str, Any]
    ) -> None:
        self._train_step = model.train_step
        self._strategy = model.distribute_strategy
        with self._strategy.scope():
            self._distributed = tf.distribute.has_strategy()
        self.traced = False
        self.stand_ins: dict[str, Any] = {"train_step": self._in_replica}
        keras_3 = hasattr(keras, "ops")
        # The logs have only a running mean, which one bad batch spoils for the whole epoch. Of
        # Keras's own step it is known that `compute_loss` gives all that is differentiated.
        knows_loss = getattr(self._train_step, "__func__", None) is keras.Model.train_step
        self._compute_loss = model.compute_loss
        self._losses: dict[int, Any] = {}
        if knows_loss:
            self.stand_ins["compute_loss"] = self._noting_loss

        step, distributed = self._train_step, self._distributed

        def train_step(data: Any) -> Any:
            logs = self._strategy.run(step, (data,)) if distributed else step(data)
            return logs, self._take_losses()

        compiled = None
        if self._distributed and not keras_3 and model.jit_compile:
            # Keras 2 compiles each replica's part alone, where replicas cannot agree on a skip.
            self.stand_ins[KERAS_2_JIT_COMPILE] = False
            compiled = self._strategy.num_replicas_in_sync == 1
            if not compiled:
                warnings.warn(
                    "rewrite_model runs without jit_compile on several replicas, as Keras 3 does.",
                    stacklevel=5,
                )
        self._rewritten = rewrite(
            # Keras 2 runs AutoGraph on a custom step, and Keras 3 does not.
            tf.function(
                _plain(train_step) if keras_3 else train_step, jit_compile=compiled or None
            ),
            scaler,
            protect=lambda: [*_state_of(model), *protected_variables(protect)],
            loss=(lambda result: result[1]) if knows_loss else None,
            **options,
        )

    def _noting_loss(self, *args: Any, **kwargs: Any) -> Any:
        return self._note(self._compute_loss(*args, **kwargs))

    @_plain
    def _note(self, loss: Any) -> Any:
        self._losses[local_replica()] = loss
        return loss

    @_plain
    def _take_losses(self) -> list[Any]:
        losses, self._losses = list(self._losses.values()), {}
        return losses

    @_plain
    def _in_replica(self, data: Any) -> Any:
        """Keras calls this in each replica, and the rewrite has to see them all at once."""
        self.traced = True
        if not self._distributed:
            return self._rewritten(data)[0]
        context = tf.distribute.get_replica_context()
        return context.merge_call(lambda _, all_data: self._rewritten(all_data)[0], args=(data,))
