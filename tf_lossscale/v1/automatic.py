"""OpenSeq2Seq's loss scaler interface."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from tf_lossscale._types import GradientAndVariable, TensorLike
from tf_lossscale.config import rule_from_config
from tf_lossscale.config.settings import choose
from tf_lossscale.gradients.measure import check_gradients
from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.scaler import LossScaler


class AutomaticLossScaler(tf.Module):
    """Runs code written for OpenSeq2Seq's class of this name.

    As there, the caller scales the loss, unscales the gradients and skips bad steps.

    Args:
        algorithm: "Backoff" or "LogMax", in any letter case.
        params: OpenSeq2Seq's `loss_scaling_params`.
        **scaler_options: Keywords for the `LossScaler`, which is `.scaler`.
    """

    SUPPORTED_ALGOS = ("backoff", "logmax")

    def __init__(
        self,
        algorithm: str = "Backoff",
        params: Mapping[str, Any] | None = None,
        **scaler_options: Any,
    ) -> None:
        super().__init__()
        algorithm = choose("`algorithm`", algorithm, self.SUPPORTED_ALGOS)
        config = {"loss_scaling": algorithm, "loss_scaling_params": params}
        self.scaler = LossScaler(rule_from_config(config, "openseq2seq"), **scaler_options)

    @property
    def loss_scale(self) -> tf.Tensor:
        """The current scale, a float32 scalar."""
        return self.scaler.loss_scale

    def update_op(self, has_nan: TensorLike, amax: TensorLike) -> tf.Tensor:
        """Moves the scale, given what `check_grads` found in the *unscaled* gradients.

        Returns the number of updates so far, this one included.
        """
        amax = tf.where(has_nan, math.nan, GradientStats.from_amax(amax).amax)
        with tf.control_dependencies([self.scaler.update(GradientStats.from_amax(amax))]):
            return tf.identity(self.scaler.steps)

    @staticmethod
    def check_grads(grads_and_vars: Iterable[GradientAndVariable]) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns whether any gradient holds a NaN, and the largest magnitude in float32."""
        stats = check_gradients([grad for grad, _ in grads_and_vars])
        return stats.has_nan, stats.amax
