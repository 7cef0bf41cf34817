"""Where ops are being made: under XLA, for an export, or in a finished graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.python.eager import context as eager_context
from tensorflow.python.eager import record
from tensorflow.python.ops import control_flow_ops, control_flow_util
from tensorflow.python.saved_model import save_context


def is_eager() -> bool:
    """`tf.executing_eagerly()` in one Python call, for code that runs around every step."""
    context = eager_context._context
    return bool(tf.executing_eagerly() if context is None else context._thread_local_data.is_eager)


def in_xla_context() -> bool:
    """Whether ops made now will be compiled by XLA."""
    if tf.executing_eagerly():
        return False
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def in_save_context() -> bool:
    """Whether a SavedModel is being written."""
    return bool(save_context.in_save_context())


def was_traced_for_xla(graph: tf.Graph) -> bool:
    """Whether a finished function graph belongs to a compiled function."""
    contexts = {getattr(op, "_control_flow_context", None) for op in graph.get_operations()}
    return bool(control_flow_util.GraphOrParentsInXlaContext(graph)) or any(
        control_flow_util.GetContainingXLAContext(context) for context in contexts
    )


@contextlib.contextmanager
def adding_ops(graph: tf.Graph, *, xla: bool) -> Iterator[None]:
    """Reopens a finished graph, outside any tape, name scope, control dependency or callback."""
    with contextlib.ExitStack() as stack:
        for context in (graph.as_default(), record.stop_recording()):
            stack.enter_context(context)
        stack.enter_context(graph.control_dependencies(None))
        stack.enter_context(graph.name_scope(None))
        # `enable_check_numerics` would put a check behind each op, and ours handle inf and NaN.
        thread = eager_context.context()
        stack.callback(setattr, thread, "invoking_op_callbacks", thread.invoking_op_callbacks)
        thread.invoking_op_callbacks = True
        if xla:
            compiled = control_flow_ops.XLAControlFlowContext()
            compiled.Enter()
            stack.callback(compiled.Exit)
        yield
    if graph.building_function:
        # A call passes deferred captures, such as collective keys, after all the others.
        # TensorFlow lists them as inputs only at the end of tracing, so it misses new ones.
        deferred = {id(tensor): tensor for tensor in graph.deferred_internal_captures}
        graph.inputs[:] = [*(t for t in graph.inputs if id(t) not in deferred), *deferred.values()]
