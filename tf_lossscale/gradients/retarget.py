"""Adapts functions that are already traced to a caller that is compiled.

TensorFlow reuses a trace whoever calls it, so a choice made while tracing can be wrong later.
The caller is pointed at adapted copies, and the originals stay as they are.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_lossscale._tf.contexts import adding_ops, in_save_context, was_traced_for_xla
from tf_lossscale._tf.functions import (
    add_function,
    callees,
    copy_function_graph,
    function_definition,
    function_names,
    functions_in,
    leave_out,
    remove_function,
)
from tf_lossscale._tf.graphs import graph_transforms
from tf_lossscale._tf.ops import replace_control, replace_tensor, set_attributes
from tf_lossscale.gradients import portable


class Swap(NamedTuple):
    """One kind of op that has to go.

    Attributes:
        matches: Whether a `NodeDef` is of that kind.
        replace: Reroutes all that uses such an op, and gives the ops that are then unused.
    """

    matches: Callable[[Any], bool]
    replace: Callable[[tf.Operation], list[tf.Operation]]


def _use_twin(op: tf.Operation) -> list[tf.Operation]:
    with tf.control_dependencies(op.control_inputs):
        results = portable.on_stock_ops(op.type, list(op.inputs))
    for old, new in zip(op.outputs, results, strict=True):
        replace_tensor(old, new)
    replace_control(op, results[-1].op)
    return [op]


_FUSED = Swap(lambda node: node.op in portable.FUSED_OPS, _use_twin)
_swaps: list[Swap] = []


def watch(swap: Swap = _FUSED) -> None:
    """Notes that some graph now holds such an op: by default, a fused one."""
    if swap not in _swaps:
        _swaps.append(swap)
    if _transform not in graph_transforms():
        graph_transforms().append(_transform)


def _transform(graph: Any) -> None:
    if in_save_context():
        # Every export traces its own save and restore functions inside the graph that it writes.
        portable.watch(graph)
    # A branch or a loop's body is seen again as part of its function.
    if getattr(graph, "is_control_flow_graph", False) or not function_names(graph):
        return
    if was_traced_for_xla(graph):
        _Adapter(graph).redirect(graph)


class _Adapter:
    """Adapts all that one graph calls."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._verdicts: dict[str, bool] = {}

    def _is_unfit(self, name: str) -> bool:
        if name not in self._verdicts:
            self._verdicts[name] = False  # For a function that calls itself.
            nodes = function_definition(self._root, name).node_def
            own = any(swap.matches(node) for node in nodes for swap in _swaps)
            called = callees(self._root, name)
            self._verdicts[name] = own or any(map(self._is_unfit, called))
        return self._verdicts[name]

    def redirect(self, graph: Any) -> None:
        """Points a graph's calls at adapted copies, and takes the originals out of its library."""
        unfit = set(filter(self._is_unfit, function_names(graph)))
        copies: dict[str, str] = {}
        for op in graph.get_operations() if unfit else ():
            for key, attribute in op.node_def.attr.items():
                stale = [function for function in functions_in(attribute) if function.name in unfit]
                for function in stale:
                    if function.name not in copies:
                        copies[function.name] = self._adapted(graph, function.name)
                    function.name = copies[function.name]
                if stale:
                    set_attributes(op, {key: attribute})
        for name in unfit:
            remove_function(graph, name)

    def _adapted(self, caller: Any, name: str) -> str:
        body = copy_function_graph(caller, name)
        self.redirect(body)
        unused = []
        with adding_ops(body, xla=False):
            for op in body.get_operations():
                for swap in _swaps:
                    if swap.matches(op.node_def):
                        with tf.device(op.device):
                            unused += swap.replace(op)
        leave_out(body, unused)
        return add_function(caller, body, name)
