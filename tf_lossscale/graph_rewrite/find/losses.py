"""The loss that a backward pass differentiates, to which its seed has no edge."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_lossscale._tf.ops import is_stateful
from tf_lossscale._tf.tapes import targets_of
from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.graph import Body, Node, Value, reach
from tf_lossscale.graph_rewrite.view.marks import GRAD_YS


class Losses:
    """Finds them in one graph. A tape's were noted as it was traced."""

    def __init__(self, body: Body) -> None:
        self._body = body

    @functools.cached_property
    def _by_op(self) -> dict[tf.Operation, Node]:
        return {node.traced: node for node in self._body.nodes}

    @functools.cached_property
    def _by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self._body.nodes}

    def of(self, seeds: Sequence[Value]) -> list[Value]:
        """The losses of the seeds that are ones. What has `output_gradients` is no loss."""
        ones = (seed.node for seed in seeds if seed.node.is_seed and seed.node.type != "Identity")
        found = [value for node in ones for value in self._targets(node) or self._terms(node)]
        return [value for value in dict.fromkeys(found) if self._can_be_read(value)]

    def _targets(self, seed: Node) -> list[Value]:
        targets = [one for one in targets_of(seed.traced) if tf.is_symbolic_tensor(one)]
        nodes = [(self._by_op.get(one.op), one.value_index) for one in targets]
        return [node.outputs[index] for node, index in nodes if node is not None]

    def _terms(self, seed: Node) -> list[Value]:
        """`tf.gradients` names a backward op after its forward op: "gradients/Mean_grad/Tile"."""
        scope = GRAD_YS.fullmatch(seed.name)
        if scope is None:
            return []
        readers = (reader.name for reader, _ in seed.outputs[0].consumers)
        names = (name.removeprefix(scope[1]).rpartition("_grad/")[0] for name in readers)
        nodes = filter(None, map(self._by_name.get, names))
        return [node.outputs[0] for node in nodes if len(node.outputs) == 1]

    def _can_be_read(self, value: Value) -> bool:
        """A Session's step may not run the loss, which must then need no further input."""
        body = self._body
        if not value.dtype.is_floating or value.enclosed:
            return False
        idle = reach([value.node], lambda node: [] if node in body.live else node.predecessors())
        return body.graph.building_function or not any(map(_takes_input, idle - body.live))


def _takes_input(node: Node) -> bool:
    has_effect = is_stateful(node.op) and node.type not in op_kinds.READS
    return has_effect or node.type == "Placeholder"
