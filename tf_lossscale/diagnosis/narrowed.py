"""Steps under autocast, and steps that could be.

Autocast's casts would cut a backward pass in pieces. So the diagnosis reads a graph as it was
written, and runs each op that autocast narrows as a function of its own, under autocast.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from tf_lossscale._tf.functions import first_made
from tf_lossscale.graph_rewrite.autocasting import autocast
from tf_lossscale.graph_rewrite.describing import summarize_autocast
from tf_lossscale.graph_rewrite.view.graph import Body, Library, Node
from tf_lossscale.graph_rewrite.view.marks import mark_backward
from tf_lossscale.precision.advice import grappler_narrows, is_all_wide
from tf_lossscale.precision.narrowing import AUTOCAST_SCOPE, narrow

Run = Callable[..., Sequence[tf.Tensor]]


class Narrowing(Library):
    """The functions of a step as they were written, and which of its ops autocast narrows.

    Attributes:
        is_forecast: The step has no float16, and is narrowed only to show what autocast would do.
        share: The part of the heavy arithmetic that is narrowed, if that was decided here.
    """

    def __init__(self, root: Body, targets: Iterable[tf.Operation] = (), *, asked: bool) -> None:
        super().__init__()
        self._ops: set[tf.Operation] = set()
        self._runs: dict[object, Run] = {}
        self._undone: set[Body] = set()
        self._undo(root)
        self.is_forecast = not asked and not grappler_narrows() and is_all_wide(root.graph)
        self.share: float | None = None
        if (asked or self.is_forecast) and not root.graph.finalized:
            # This edits the graph, and leaves the view of it as it is.
            choices = narrow(root.graph, targets)
            self._ops.update(choice.op for choice in choices if choice.why_not is None)
            self.share = summarize_autocast(choices).share

    @property
    def is_in_force(self) -> bool:
        """Whether the step itself runs under autocast."""
        return not self.is_forecast and (bool(self._ops) or self.share is not None)

    def body(self, caller: Node, name: str) -> Body:
        body = super().body(caller, name)
        self._undo(body)
        return body

    def _undo(self, body: Body) -> None:
        """Puts the ops that autocast replaced, which are still in the graph, back in the view."""
        if body in self._undone:
            return
        self._undone.add(body)
        added = {node for node in body.nodes if f"/{AUTOCAST_SCOPE}/" in node.name}
        if not added:
            return
        body.nodes = [node for node in body.nodes if node not in added]
        named = {node.name: node for node in body.nodes}

        def original(node: Node) -> Node:
            return named[node.name.partition(f"/{AUTOCAST_SCOPE}/")[0]] if node in added else node

        for node in body.nodes:
            self._ops.update(
                first_made(original(v.node).op) for v in node.inputs if v.node in added
            )
            node.inputs = [original(value.node).outputs[value.index] for value in node.inputs]
            node.controls, node.waiters = list(map(original, node.controls)), []
            for value in node.outputs:
                value.consumers = []
        self._ops.update(first_made(original(v.node).op) for v in body.outputs if v.node in added)
        body.outputs = [original(value.node).outputs[value.index] for value in body.outputs]
        for node in body.nodes:
            for slot, value in enumerate(node.inputs):
                value.consumers.append((node, slot))
            for control in node.controls:
                control.waiters.append(node)
        mark_backward(body.nodes)

    def run_of(self, node: Node) -> Run | None:
        """What runs an op under autocast, if it is one that is narrowed."""
        if not self._ops or first_made(node.op) not in self._ops:
            return None
        attributes = {name: one for name, one in node.op.node_def.attr.items() if name[0] != "_"}
        specs = [tf.TensorSpec(value.tensor.shape, value.dtype) for value in node.inputs]
        key = node.type, repr(sorted(attributes.items())), *specs

        @tf.autograph.experimental.do_not_convert
        def alone(*inputs: tf.Tensor) -> list[tf.Tensor]:
            graph = tf.compat.v1.get_default_graph()
            return list(graph.create_op(node.type, inputs, attrs=attributes).outputs)

        if key not in self._runs:
            self._runs[key] = autocast(alone).get_concrete_function(*specs)
        return self._runs[key]
