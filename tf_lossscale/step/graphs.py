"""Following the edges of a graph, and looking into the functions that it calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import tensorflow as tf

from tf_lossscale._tf.calls import call_of
from tf_lossscale._tf.functions import callees, function_definition, is_function
from tf_lossscale._tf.traces import kept_on


def ancestors(
    ops: Iterable[tf.Operation],
    *,
    control: bool = True,
    stop_at: Callable[[tf.Operation], bool] = lambda op: False,
) -> set[tf.Operation]:
    """The ops and all that they wait for, or with `control=False` all that they read."""
    found, waiting = set(), list(ops)
    while waiting:
        op = waiting.pop()
        if op not in found:
            found.add(op)
            if not stop_at(op):
                waiting += [tensor.op for tensor in op.inputs]
                waiting += op.control_inputs if control else []
    return found


def descendants(
    tensors: Iterable[tf.Tensor], stop_at: Callable[[tf.Operation], bool] = lambda op: False
) -> set[tf.Operation]:
    """The ops that are computed from these tensors' numbers, short of those to `stop_at`."""
    found, waiting = set(), list(tensors)
    while waiting:
        for op in waiting.pop().consumers():
            if op not in found and not stop_at(op):
                found.add(op)
                waiting += [tensor for tensor in op.outputs if tensor.dtype != tf.resource]
    return found


def is_or_calls(op: tf.Operation, scope: str) -> bool:
    """Whether an op is in this name scope, or leads to a function with one that is."""

    def names_in(function: str) -> Iterator[str]:
        return (node.name for node in function_definition(op.graph, function).node_def)

    def holds(function: str) -> bool:
        def search() -> bool:
            own = any(scope in name for name in names_in(function))
            return own or any(map(holds, callees(op.graph, function)))

        return kept_on(op.graph, (function, scope), search)

    call = call_of(op, op.type)
    known = (name for name in (call.functions if call else ()) if is_function(op.graph, name))
    return scope in op.name or any(map(holds, known))
