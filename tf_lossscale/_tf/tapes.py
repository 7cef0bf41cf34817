"""What gradient tapes are recording."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import backprop, record
from tensorflow.python.eager.polymorphic_function import transform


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


def on_traced_function(callback: Callable[[Any], None]) -> None:
    """Calls back with each concrete function that is traced from now on."""
    if callback not in transform.CONCRETE_FUNCTION_CALLBACKS:
        transform.CONCRETE_FUNCTION_CALLBACKS.append(callback)


def map_results(function: Any, change: Callable[[Any], Any]) -> None:
    """Passes the result of each call of this one concrete function through `change`."""
    reference, call = weakref.ref(function), type(function)._call_flat
    function._call_flat = lambda *args, **kwargs: change(call(reference(), *args, **kwargs))


def on_eager_variable_gradient(callback: Callable[[], None] | None) -> None:
    """Calls back whenever a tape differentiates a variable eagerly, until it is given `None`."""

    def gradient_function(op_name: str, *args: Any) -> Any:
        if op_name in ("ReadVariableOp", "ResourceGather") and tf.executing_eagerly():
            callback()  # type: ignore[misc]
        return backprop._gradient_function(op_name, *args)

    chosen = backprop._gradient_function if callback is None else gradient_function
    pywrap_tfe.TFE_Py_RegisterGradientFunction(chosen)
