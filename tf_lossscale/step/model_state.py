"""Keeps the state that a forward pass writes finite, in a graph that the rewrite does not edit.

    batch --> mean --> ... --> loss --> gradient --> a sum of gradients   (left alone)
                +--> x 0.01 --> [finite, or else 0] --> moving_mean +=

Each write checks its own operand. So there is no copy and no verdict to wait for, and it is the
same on a parameter server, for a batch that is dropped, and for a step in several functions.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.calls import call_of
from tf_lossscale._tf.contexts import adding_ops
from tf_lossscale._tf.control_flow import beside
from tf_lossscale._tf.functions import add_function, copy_function_graph, functions_in
from tf_lossscale._tf.handles import handle_contents, handle_of, is_ref
from tf_lossscale._tf.ops import set_attributes, set_input
from tf_lossscale._tf.traces import at_end_of_trace, is_ordered, kept_on, open_graphs
from tf_lossscale._tf.writes import variable_behind, written_by
from tf_lossscale.step import finite
from tf_lossscale.step.graphs import (
    ancestors,
    descendants,
    is_or_calls,
)
from tf_lossscale.step.replicas import copies_of
from tf_lossscale.step.seeds import LOSS_SCOPE, SCALING_SCOPE
from tf_lossscale.step.skipping import in_session, is_floating

_FILTER_SCOPE = "tfls_finite"
_BACKWARD_SCOPES = (SCALING_SCOPE, "gradient_tape/", "grad_ys_")


def watch() -> None:
    """Has the functions that are being traced keep their state finite."""
    for graph in filter(is_ordered, open_graphs()):
        at_end_of_trace(graph, _keep_this_graph_finite)


def watch_session() -> None:
    """Keeps finite the state that a Session's graph has writes for by now."""
    if in_session() and not tf.inside_function():
        _keep_this_graph_finite()


def _keep_this_graph_finite() -> None:
    keep_finite(tf.compat.v1.get_default_graph())


def keep_finite(graph: tf.Graph, writes: Iterable[tf.Operation] | None = None) -> None:
    """Edits these ops, or all that write what a forward pass has computed, where it is state."""
    state = _handles_of_state(graph)
    users = {op for handle in state for op in _users(handle.deref())}
    writers = {op for op in users if written_by(op)} - kept_on(graph, keep_finite, set)
    if writers:
        chosen = _after_forward_pass(graph) if writes is None else set(writes)
        kept_on(graph, keep_finite, set).update(writers & chosen)
        _filter([op for op in graph.get_operations() if op in writers and op in chosen], state)


def _users(handle: tf.Tensor) -> list[tf.Operation]:
    """The ops that take a variable, also inside a TensorFlow 1 branch or loop."""
    users = handle.consumers()
    for op in users:
        handed_on = (one for one in op.outputs if one.dtype == tf.resource or is_ref(one.dtype))
        if op.type.endswith(("Identity", "Switch", "Enter")):
            users += [user for one in handed_on for user in one.consumers()]
    return users


def _handles_of_state(graph: tf.Graph) -> set[Any]:
    """The variables that could be state. A metric's total has to move with its count."""
    if graph.building_function:
        variables, inside = graph.variables, {id(a): b for a, b in graph.captures}
    else:
        variables = graph.get_collection("variables") + graph.get_collection("local_variables")
        inside = {}
    handles = [
        handle_of(copy)
        for variable in variables
        if is_floating(variable) and variable.aggregation != tf.VariableAggregation.SUM
        for copy in copies_of(variable)
    ]
    own = (inside.get(id(handle), handle) for handle in handles)
    return {one.ref() for one in own if tf.is_symbolic_tensor(one) and one.graph is graph}


def _after_forward_pass(graph: tf.Graph) -> set[tf.Operation]:
    """The ops that follow from a forward pass and from no gradient, whose inf has to be seen."""
    ops = graph.get_operations()
    ours = [op for op in ops if is_or_calls(op, SCALING_SCOPE)]
    forward = ancestors([op for op in ops if LOSS_SCOPE in op.name], control=False)
    # A function that computes a penalty, or an adversarial batch, is part of a forward pass.
    backward = {
        op
        for op in ops
        if any(scope in op.name for scope in _BACKWARD_SCOPES)
        or (op not in forward and any(is_or_calls(op, scope) for scope in _BACKWARD_SCOPES))
    }
    backward |= {*ours, *descendants(_numbers(backward), stop_at=forward.__contains__)}
    read = ancestors(ours, control=False)
    data = _numbers(op for op in read if not _is_shared(op))
    initializers = {variable.initializer for variable in graph.get_collection("variables")}
    return (read | descendants(data)) - backward - initializers


def _numbers(ops: Iterable[tf.Operation]) -> list[tf.Tensor]:
    outputs = (tensor for op in ops for tensor in op.outputs)
    return [one for one in outputs if one.dtype != tf.resource and not is_ref(one.dtype)]


def _is_shared(op: tf.Operation) -> bool:
    """Whether an op's result is no data, and may serve the average of a weight as well."""
    is_constant = op.type == "Const" and op.outputs[0].shape.rank == 0
    return is_constant or (op.type == "Identity" and is_ref(op.inputs[0].dtype))


def _filter(writes: Iterable[tf.Operation], state: Collection[Any]) -> None:
    for op in writes:
        if call := call_of(op, op.type):
            _filter_inside(op, [one.ref() in state for one in op.inputs[call.first_argument :]])
        elif _can_spoil(op):
            with beside(op), tf.name_scope(_FILTER_SCOPE):
                operand = op.inputs[-1]
                if _lasts(op):
                    filtered = tf.where(tf.math.is_finite(operand), operand, finite.neutral(op))
                else:
                    filtered = tf.where(tf.math.is_nan(operand), finite.neutral(op), operand)
            set_input(op, len(op.inputs) - 1, filtered)


def _filter_inside(call: tf.Operation, is_state: list[bool]) -> None:
    attributes = {key: one for key, one in call.node_def.attr.items() if functions_in(one)}
    for function in (function for one in attributes.values() for function in functions_in(one)):
        body = copy_function_graph(call.graph, function.name)
        state = [one for one, wanted in zip(body.inputs, is_state, strict=True) if wanted]
        writes = dict.fromkeys(op for one in state for op in _users(one) if written_by(op))
        if writes:
            with adding_ops(body, xla=False):
                _filter(writes, {one.ref() for one in state})
            function.name = add_function(call.graph, body, function.name)
    set_attributes(call, attributes)


def _can_spoil(write: tf.Operation) -> bool:
    operand = write.inputs[-1]
    if not (finite.adds(write) or finite.replaces(write)) or not operand.dtype.is_floating:
        return False
    # A hand-made metric's total has to move with its count too.
    is_total = write.type.startswith("AssignAdd") and operand.shape.rank == 0
    resizes = write.type.removesuffix("VariableOp") == "Assign" and not _has_one_shape(write)
    return not (is_total or resizes)


def _has_one_shape(write: tf.Operation) -> bool:
    handle = variable_behind(write.inputs[0])
    spec = handle if is_ref(handle.dtype) else handle_contents(handle)
    return spec is None or bool(spec.shape.is_fully_defined())


def _lasts(write: tf.Operation) -> bool:
    """Whether an inf would stay for good. Where values are only replaced, it may be a mask's."""
    if finite.adds(write):
        return True
    reads, seen = set(_users(variable_behind(write.inputs[0]))), {write}
    nearest_first = [write.inputs[-1].op]
    for op in nearest_first:
        if op in reads:
            return True
        new = {tensor.op for tensor in op.inputs} - seen
        seen |= new
        nearest_first += new
    return False
