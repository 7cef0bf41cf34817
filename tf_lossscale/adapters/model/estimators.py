"""The rewrite, for an Estimator that `model_to_estimator` made of a `mixed_float16` model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale._tf import patches
from tf_lossscale._tf.keras_wrappers import on_new_wrapper
from tf_lossscale._types import Variable


def in_place_of_keras_wrapper() -> Any:
    """A context for a `model_fn`, in which a compiled Keras model leaves scaling to the rewrite.

    Such a `model_fn` compiles a copy of the model, and Keras wraps its optimizer unasked. That
    wrapper then hands the step to the optimizer inside it.
    """

    def stand_aside(wrapper: Any) -> None:
        def get_updates(loss: tf.Tensor, params: Sequence[Variable]) -> Any:
            # The wrapper makes the slots outside any name scope, and checkpoints know them so.
            with loss.graph.name_scope(None):
                return wrapper.inner_optimizer.get_updates(loss, params)

        patches.ESTIMATOR_WRAPPERS.put(wrapper, "get_updates", get_updates)

    return on_new_wrapper(tf.keras.mixed_precision.LossScaleOptimizer, stand_aside)
