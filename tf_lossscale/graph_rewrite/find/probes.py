"""Stand-ins for a loss that is not known, as when a pass starts from `output_gradients`."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tf_lossscale._tf.functions import function_definition
from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.graph import Body, Library, Node, Value

_DATA, _WEIGHTS = 1, 2
# A call's backward function reads every activation; the last ones are the nearest to the loss.
_PER_OP = 4


def _origins(body: Body) -> dict[Node, int]:
    """Whether each op's result comes from data, from variables, from both or from neither."""
    origins: dict[Node, int] = {}
    for node in body.nodes:
        origin = 0
        if not node.inputs and node.outputs:
            first = node.outputs[0]
            if first.handle:
                origin = _WEIGHTS
            elif node.type != "Const" or (first.carrier and first.tensor.shape.rank):
                origin = _DATA
        elif node.type.startswith(("IteratorGetNext", "Queue")):
            origin = _DATA
        elif node.type not in op_kinds.SHAPE_ONLY:
            for value in node.inputs:
                origin |= origins.get(value.node, 0)
        origins[node] = origin
    return origins


class Probes:
    """Chooses forward values to search for NaN, for the passes of one graph."""

    def __init__(self, body: Body, library: Library) -> None:
        self._library = library
        self._body = body
        self._may_be_swapped = functools.cache(self._may_be_swapped_now)

    @functools.cached_property
    def _origins(self) -> dict[Node, int]:
        return _origins(self._body)

    def choose(self, seeds: Sequence[Value], nodes: Sequence[Node], end: int) -> list[Value]:
        """The forward values that a pass's ops read, up to the model's first output.

        Each path from the seed is followed until it has read a value that mixes data and weights.
        A regulariser's path reads weights alone, which would cost a second read for nothing.
        """
        members, open_ends = set(nodes), set(seeds)
        probes: dict[Value, None] = {}
        for node in nodes:
            if node.position <= end and any(value in open_ends for value in node.inputs):
                read = [v for v in node.inputs if v.node not in members and self._suits(v)]
                probes.update(dict.fromkeys(read[-_PER_OP:]))
                if not any(self._origins[value.node] & _WEIGHTS for value in read):
                    open_ends.update(node.outputs)
        return list(probes)

    def _suits(self, value: Value) -> bool:
        if not value.dtype.is_floating or value.enclosed or not self._origins[value.node] & _DATA:
            return False
        private = value.node.call and all(reader.backward for reader, _ in value.consumers)
        return not (private and self._may_be_swapped(value.node))

    def _may_be_swapped_now(self, call: Node) -> bool:
        """Whether Grappler may put cuDNN's function, with other side outputs, in this call."""
        return any(
            "api_implements" in function_definition(node.op.graph, name).attr
            for node in self._library.nodes_within([call])
            for name in (node.call.functions if node.call else ())
        )
