"""What a Keras model keeps to itself about how it was compiled."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

#: Keras 2's `jit_compile`, whose public setter would drop the traced functions.
KERAS_2_JIT_COMPILE = "_jit_compile"


def is_compiled(model: Any) -> bool:
    """Whether `compile` was called."""
    return bool(getattr(model, "compiled", None) is True or getattr(model, "_is_compiled", False))


def layers_in(layer: Any) -> list[Any]:
    """A layer or model, and all the layers inside it."""
    return list(layer._flatten_layers())


def weights_made_trainable(layer: Any) -> list[Any]:
    """A layer's own weights that are for an optimizer, whether or not they are frozen now."""
    keras_2 = hasattr(layer, "_trainable_weights")
    return list(layer._trainable_weights if keras_2 else layer._trainable_variables)


def own_weights(layer: Any) -> list[Any]:
    """A layer's weights, without those of the layers inside it."""
    keras_2 = hasattr(layer, "_trainable_weights")
    state = layer._non_trainable_weights if keras_2 else layer._non_trainable_variables
    return [*weights_made_trainable(layer), *state]


@contextlib.contextmanager
def lent(model: Any, attributes: dict[str, Any]) -> Iterator[None]:
    """Gives the model these attributes for a while, past Keras's tracking."""
    own = vars(model)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


class NeedsBatchesOnlyForTheBar:
    """A Keras 2 callback that does not make `fit` wait for each batch unless a bar is drawn."""

    params: Any

    def _implements_train_batch_hooks(self) -> bool:
        return bool(self.params and self.params.get("verbose") == 1)
