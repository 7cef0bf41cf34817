"""Stand-ins for the loss, to which a seed has no edge."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.graph import Body, Node, Value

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


def first_forward_values(body: Body, passes: Sequence[Any]) -> list[list[Value]]:
    """For each pass, the forward values that its ops read, up to the model's first output.

    Each path from the seed is followed until it has read a value that mixes data and weights.
    A regulariser's path reads weights alone, which would cost a second read of them for nothing.
    """
    origins = _origins(body)
    result = []
    for found in passes:
        probes: dict[Value, None] = {}
        open_ends = {seed.value for seed in found.seeds}
        for node in sorted(found.nodes, key=lambda node: node.position):
            if any(value in open_ends for value in node.inputs):
                read = [
                    value
                    for value in node.inputs
                    if value.dtype.is_floating
                    and value.node not in found.nodes
                    and origins[value.node] & _DATA
                    and node.type not in ("Enter", "Switch", "Merge")
                ][-_PER_OP:]
                probes.update(dict.fromkeys(read))
                ends = node.type in ("Enter", "Switch")
                if not ends and not any(origins[value.node] & _WEIGHTS for value in read):
                    open_ends.update(node.outputs)
        result.append(list(probes))
    return result
