"""What gradient tapes are recording."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf
from tensorflow.python.eager import record


def tape_is_recording() -> bool:
    """Whether some gradient tape would record an op made now."""
    return bool(record.could_possibly_record())


def on_backward_pass(tensor: tf.Tensor, callback: Callable[[], None]) -> tf.Tensor | None:
    """A copy that calls back when a tape differentiates it; `None` if no tape is watching."""
    if not record.should_record_backprop([tensor]):
        return None

    def backward(gradient: tf.Tensor) -> list[tf.Tensor]:
        callback()
        return [gradient]

    with record.stop_recording():
        copy = tf.identity(tensor)
    record.record_operation("tfls_backward_pass", [copy], [tensor], backward)
    return copy
