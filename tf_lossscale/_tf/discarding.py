"""Reading past a part of a `tf.train.Checkpoint` that nothing needs."""

from __future__ import annotations

from typing import Any

import tensorflow as tf


class Discarded(tf.__internal__.tracking.Trackable):
    """Saves nothing. What a checkpoint has in its place, or below, counts as consumed."""

    def __init__(self) -> None:
        self._parts: list[Discarded] = []  # A restore holds only weak references to them.

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        self._parts.append(Discarded() if name == "copies" else _DiscardedVariable())
        return self._parts[-1]


class _DiscardedVariable(Discarded):
    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {"VARIABLE_VALUE": tf.zeros([])}

    def _restore_from_tensors(self, restored_tensors: Any) -> None:
        pass
