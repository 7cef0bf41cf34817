"""What a Keras model keeps to itself about how it was compiled."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from tf_lossscale._tf import patches
from tf_lossscale._types import Layer, Model, Variable

#: Keras 2's `jit_compile`, whose public setter would drop the traced functions.
KERAS_2_JIT_COMPILE = "_jit_compile"
#: The attribute in which a stand-in for a model's `train_step` has the original.
PLAIN_STEP = "_tfls_plain_step"


def epoch_logs_method(model: Model) -> str:
    """The method through which `fit` gets an epoch's logs from the metrics."""
    keras_2 = "_validate_and_get_metrics_result"
    return keras_2 if hasattr(model, keras_2) else "_get_metrics_result_or_logs"


def on_compile(model_type: Any, callback: Callable[[Model], None]) -> None:
    """Calls back from inside each `compile`, once the model has its optimizer.

    Python has found `compile` itself before it makes an optimizer among the arguments.
    """
    keras_2 = hasattr(model_type, "_reset_compile_cache")
    plain = model_type._reset_compile_cache if keras_2 else model_type.jit_compile.fset

    def announcing(model: Model, *args: Any) -> None:
        plain(model, *args)
        callback(model)

    if keras_2:
        patches.COMPILED_MODELS.put(model_type, "_reset_compile_cache", announcing)
    else:
        patches.COMPILED_MODELS.put(
            model_type, "jit_compile", model_type.jit_compile.setter(announcing)
        )


def held_by(model: Model) -> Iterator[Any]:
    """What is in a model's attributes, or in a list, tuple or dict there."""
    for name, value in list(vars(model).items()):
        if not name.startswith("_self_"):
            members = value.values() if isinstance(value, dict) else value
            yield from members if isinstance(value, dict | list | tuple) else [value]


def is_compiled(model: Model) -> bool:
    """Whether `compile` was called."""
    return bool(getattr(model, "compiled", None) is True or getattr(model, "_is_compiled", False))


def layers_in(layer: Any) -> list[Layer]:
    """A layer or model, and all the layers inside it."""
    return list(layer._flatten_layers())


def weights_made_trainable(layer: Any) -> list[Variable]:
    """A layer's own weights that are for an optimizer, whether or not they are frozen now."""
    keras_2 = hasattr(layer, "_trainable_weights")
    return list(layer._trainable_weights if keras_2 else layer._trainable_variables)


class NeedsBatchesOnlyForTheBar:
    """A Keras 2 callback that does not make `fit` wait for each batch unless a bar is drawn."""

    params: Any

    def _implements_train_batch_hooks(self) -> bool:
        return bool(self.params and self.params.get("verbose") == 1)
