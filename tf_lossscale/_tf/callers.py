"""What Keras is working on when it calls us, and passes in no argument."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tf_lossscale._tf import patches
from tf_lossscale._types import Model

KERAS_MODULES = ("keras.", "tf_keras.")


def _at_work() -> Iterator[Any]:
    for call in patches.MODEL_AT_WORK.calls():
        yield call.variable("self")
        # The older file formats are written by functions, and not by methods of the model.
        if call.module.startswith(KERAS_MODULES):
            yield call.variable("model")


def model_at_work(model_type: type[Model]) -> Model | None:
    """The Keras model that is being saved, loaded or trained, if any."""
    return next((one for one in _at_work() if issubclass(type(one), model_type)), None)


def model_being_loaded() -> Model:
    """The model that Keras 2 is reading from an `.h5` file."""
    return next(one for one in _at_work() if hasattr(type(one), "make_train_function"))
