"""What gradient tapes are recording."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import backprop, imperative_grad, record
from tensorflow.python.eager import tape as tape_module
from tensorflow.python.util import tf_stack

from tf_lossscale._tf import patches
from tf_lossscale._tf.traces import kept_on, number_of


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


def identity_with_gradient(
    tensors: Sequence[tf.Tensor], gradient: Callable[..., list[Any]]
) -> list[tf.Tensor]:
    """Copies in a graph with this gradient. `tf.custom_gradient` would keep the graph for good."""
    with record.stop_recording():
        copies = list(tf.identity_n(list(tensors)))
    patches.OWN_GRAPHS.put(copies[0].op, "_gradient_function", lambda _, *ups: gradient(*ups))
    record.record_operation("tfls_link", copies, list(tensors), gradient)
    return copies


@functools.cache
def note_targets() -> None:
    """From now on, a graph remembers what each tape differentiated in it, for `targets_of`."""
    differentiate = imperative_grad.imperative_grad

    def noting(tape: Any, targets: Any, *args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly():
            return differentiate(tape, targets, *args, **kwargs)
        graph = tf.compat.v1.get_default_graph()
        start = graph.version
        with tf_stack.CurrentModuleFilter():
            gradients = differentiate(tape, targets, *args, **kwargs)
        _noted(graph).append((range(start + 1, graph.version + 1), list(targets)))
        return gradients

    patches.TAPE_TARGETS.put(imperative_grad, "imperative_grad", noting)


def _noted(graph: tf.Graph) -> list[tuple[range, list[tf.Tensor]]]:
    return kept_on(graph, note_targets, list)


def targets_of(op: tf.Operation) -> list[tf.Tensor]:
    """What the call of `tape.gradient` that made this op differentiated, if that was noted."""
    return next((targets for made, targets in _noted(op.graph) if number_of(op) in made), [])


@functools.cache
def on_eager_tape(callback: Callable[[], None]) -> None:
    """Calls back whenever a tape is opened eagerly, outside any other."""
    push = tape_module.push_new_tape

    def announcing(*args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly() and not tape_is_recording():
            callback()
        return push(*args, **kwargs)

    patches.NEW_TAPES.put(tape_module, "push_new_tape", announcing)


def on_eager_variable_gradient(callback: Callable[[], None] | None) -> None:
    """Calls back whenever a tape differentiates a variable eagerly, until it is given `None`."""

    def gradient_function(op_name: str, *args: Any) -> Any:
        if op_name in ("ReadVariableOp", "ResourceGather") and tf.executing_eagerly():
            callback()  # type: ignore[misc]
        return backprop._gradient_function(op_name, *args)

    chosen = backprop._gradient_function if callback is None else gradient_function
    register = patches.EAGER_GRADIENTS.registry()
    register(chosen)
