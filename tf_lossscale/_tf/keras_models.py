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
