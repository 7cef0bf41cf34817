"""Looks after the metrics and the state of each Keras model that trains with our wrapper.

Keras does not tell an optimizer which model it serves, and first calls it after the forward pass.
So `keras.Model` tells us, when it is compiled and when it makes its training function.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf import patches
from tf_lossscale._tf.keras_models import held_by, on_compile
from tf_lossscale._types import Model
from tf_lossscale.adapters.model.batch import Batch, log_nan_for_no_batch
from tf_lossscale.adapters.model.step import has_stand_in, replace_step
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step.skipping import in_session


@functools.cache
def look_for_models(model_type: type[Model], wrapper_type: type[Any]) -> None:
    """From now on, each model of this Keras that has such a wrapper is looked after."""
    on_compile(model_type, lambda model: _look_after(model, wrapper_type))
    make_train_function = model_type.make_train_function

    @functools.wraps(make_train_function)
    def look_and_make(model: Model, *args: Any, **kwargs: Any) -> Any:
        if model.train_function is None:
            _look_after(model, wrapper_type)
        return make_train_function(model, *args, **kwargs)

    patches.COMPILED_MODELS.put(model_type, "make_train_function", look_and_make)


def _look_after(model: Model, wrapper_type: type[Any]) -> None:
    @tf.autograph.experimental.do_not_convert
    def scalers() -> list[LossScaler]:
        wrappers: list[Any] = [one for one in held_by(model) if isinstance(one, wrapper_type)]
        return [wrapper.scaler for wrapper in wrappers]

    if in_session() or has_stand_in(model) or not scalers():
        return
    log_nan_for_no_batch(model, scalers)
    replace_step(model, _guarded(model, model.train_step, scalers))


def _guarded(
    model: Model, step: Callable[..., Any], scalers: Callable[[], list[LossScaler]]
) -> Callable[..., Any]:
    def train_step(*args: Any, **kwargs: Any) -> Any:
        if not scalers():  # It was compiled again, with another optimizer.
            return step(*args, **kwargs)
        batch = Batch(model, scalers())
        with batch.running():
            logs = step(*args, **kwargs)
        return batch.logs(logs)

    return train_step
