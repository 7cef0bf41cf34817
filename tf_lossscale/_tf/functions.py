"""The library of functions that a graph calls."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import func_graph, function_def_to_graph, ops

from tf_lossscale._tf import patches


def function_names(graph: tf.Graph) -> list[str]:
    """The functions in a graph's library: those that it calls, however deeply."""
    return list(graph._functions)


def remove_function(graph: tf.Graph, name: str) -> None:
    """Takes a function that is no longer called out of a graph's library."""
    graph._remove_function(name)


def leave_out(body: tf.Graph, unused: Iterable[tf.Operation]) -> None:
    """Hides ops of a graph from `copy_function_graph`, so that `add_function` omits them."""
    hidden = set(unused)
    kept = [op for op in body.get_operations() if op not in hidden]
    patches.OWN_GRAPHS.put(body, "get_operations", lambda: kept)


def _function(graph: tf.Graph, name: str) -> Any:
    """Under a tape, a loop or branch gets a graph of its own, and its functions stay outside."""
    found = graph._get_function(name)
    while found is None and graph.building_function:
        graph = graph.outer_graph
        found = graph._get_function(name)
    return found


def is_function(graph: tf.Graph, name: str) -> bool:
    """Whether `function_definition` knows this name."""
    return _function(graph, name) is not None


def function_definition(graph: tf.Graph, name: str) -> Any:
    """The `FunctionDef` of a function that `graph` calls."""
    return _function(graph, name).cached_definition


def functions_in(attribute: tf.compat.v1.AttrValue) -> list[Any]:
    """The `NameAttrList`s in an `AttrValue`."""
    return [attribute.func] if attribute.HasField("func") else list(attribute.list.func)


def callees(graph: tf.Graph, name: str) -> Iterator[str]:
    """The functions in a graph's library that one of them calls."""
    for node in function_definition(graph, name).node_def:
        for attribute in node.attr.values():
            yield from (f.name for f in functions_in(attribute) if is_function(graph, f.name))


def _traced(graph: tf.Graph, name: str) -> Any:
    traced: Any = getattr(_function(graph, name), "_cached_graph", None)
    inputs = len(function_definition(graph, name).signature.input_arg)
    # The traced graph is emptied when its tf.function is collected.
    return traced if hasattr(traced, "inputs") and len(traced.inputs) == inputs else None


def traced_function_graph(graph: tf.Graph, name: str) -> Any:
    """A graph of a function that `graph` calls, for reading only. It may have extra outputs."""
    return _traced(graph, name) or copy_function_graph(graph, name)


def copy_function_graph(graph: tf.Graph, name: str) -> Any:
    """A new graph of a function that `graph` calls, which can capture from `graph`."""
    with graph.as_default():
        copy = function_def_to_graph.function_def_to_graph(
            function_definition(graph, name), propagate_device_spec=True
        )
    copy.outer_graph = graph
    pending = [name]
    while pending:
        for callee in callees(graph, pending.pop()):
            if not copy._is_function(callee):
                copy._add_function(_function(graph, callee))
                pending.append(callee)
    # This sends deferred captures to the outermost function, which alone can evaluate them.
    copy.is_control_flow_graph = True
    copy._tfls_first_made = traced_ops(graph, name)
    return copy


def first_made(op: tf.Operation) -> tf.Operation:
    """The op, with its stack, that this one is a copy of; or else this one."""
    return getattr(op.graph, "_tfls_first_made", {}).get(op.name, op)


def add_function(graph: tf.Graph, body: tf.Graph, original: str, *, inline: bool = True) -> str:
    """Makes `body` callable from `graph`, with the attributes of `original`. Returns its name."""
    stale = ("_input_shapes", "forward_function_name", "backward_function_name")
    attributes = function_definition(graph, original).attr
    name = f"{original}_tfls_{ops.uid()}"
    kept = {key: attributes[key] for key in attributes if key not in stale}
    if not inline:
        kept["_noinline"] = tf.compat.v1.AttrValue(b=True)
    graph._add_function_recursive(atomic_function.from_func_graph(name, body, kept))
    return name


def add_empty_function(graph: tf.Graph, dtypes: Sequence[tf.DType], *, false: bool = False) -> str:
    """Makes a function of these types that gives nothing, or `false`. Returns its name."""
    body = func_graph.FuncGraph("nothing")
    with body.as_default():
        body.inputs = [tf.raw_ops.Placeholder(dtype=dtype) for dtype in dtypes]
        body.outputs = [tf.constant(False)] if false else []
    name = f"tfls_nothing_{ops.uid()}"
    graph._add_function_recursive(atomic_function.from_func_graph(name, body, {}))
    return name


def traced_ops(graph: tf.Graph, name: str) -> dict[str, tf.Operation]:
    """The ops of a called function as they were first made, by their names in a copy."""
    traced = _traced(graph, name)
    if traced is None:
        return {}
    parameters = {tensor.op for tensor in traced.inputs}
    ops = [first_made(op) for op in traced.get_operations() if op not in parameters]
    # A node is renamed where it clashes with an argument, but the order stays.
    pairs = list(zip(function_definition(graph, name).node_def, ops, strict=False))
    return {node.name: op for node, op in pairs} if all(n.op == o.type for n, o in pairs) else {}


def must_compile(graph: tf.Graph, name: str) -> bool:
    """Whether a function of this graph has `jit_compile=True`."""
    attributes = function_definition(graph, name).attr
    return "_XlaMustCompile" in attributes and bool(attributes["_XlaMustCompile"].b)
