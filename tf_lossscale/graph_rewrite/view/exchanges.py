"""Which collective ops of a step hand each other their inputs, though no edge joins them.

    replica 0    g0 --> all-reduce --> g0 + g1
    replica 1    g1 --> all-reduce --> g0 + g1

Their keys may be known only at run time. But every device has to issue its collectives in the same
order, so the first of one device meets the first of each other.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable

import tensorflow as tf

from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.graph import Library, Node


class Exchanges:
    """Numbers the exchanges of these ops and their functions.

    Where the devices issue different numbers of collectives, all count as one exchange.
    """

    def __init__(self, nodes: Iterable[Node], library: Library) -> None:
        self._library = library
        self._issued: dict[object, list[Node]] = collections.defaultdict(list)
        self._entered: set[tuple[str, str]] = set()
        self._collect(nodes, "")
        queues = list(self._issued.values()) if len(self._issued) > 1 else []
        in_step = len(set(map(len, queues))) == 1
        self._numbers = {
            node: at if in_step else 0 for queue in queues for at, node in enumerate(queue)
        }

    def _collect(self, nodes: Iterable[Node], callers_device: str) -> None:
        """Sorts the collectives by device. An op that names none runs where its caller does."""
        for node in nodes:
            if node.call is not None:
                device = node.op.device or callers_device
                for name in node.call.functions:
                    if (name, device) not in self._entered:
                        self._entered.add((name, device))
                        self._collect(self._library.body(node, name).nodes, device)
            elif _is_exchange(node) and (device := node.op.device or callers_device):
                spec = tf.DeviceSpec.from_string(device)
                self._issued[spec.device_type, spec.device_index or 0].append(node)

    def of(self, node: Node) -> int | None:
        """The exchange that an op takes part in, if it has peers in this step."""
        if not (self._numbers and _is_exchange(node)):
            return None
        return self._numbers.get(self._library.original(node.outputs[0]).node)


def _is_exchange(node: Node) -> bool:
    return op_kinds.is_collective(node.type) and bool(node.outputs)
