"""Which writes a skipped step can pass over, so that it need not put a copy back.

A copy that is put back also undoes what other workers or threads have written since it was made.
"""

from __future__ import annotations

from collections.abc import Iterable

from tf_lossscale._tf.control_flow import in_v1_loop
from tf_lossscale._tf.handles import is_ref
from tf_lossscale.graph_rewrite.decide.frames import Frame
from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.graph import Library, Node, Value, reach
from tf_lossscale.graph_rewrite.view.writes import Leaf, leaves


class Passing:
    """Answers for the writes of one frame."""

    def __init__(self, frame: Frame, library: Library) -> None:
        self._frame, self._library = frame, library
        self._stubborn: dict[Node, set[Value]] = {}
        self._before_verdicts: set[Node] | None = None

    def is_possible(self, node: Node, handle: Value) -> bool:
        """Whether an op can do all else that it does, and leave this variable unwritten."""
        if node not in self._stubborn:
            found = leaves(self._library, self._frame.body, node)
            self._stubborn[node] = {leaf.handle for leaf in found if not _is_plain(leaf)}
        return not (self._frame.xla or in_v1_loop(node.op) or handle in self._stubborn[node])

    def can_wait(self, writes: Iterable[Node]) -> bool:
        """Whether these ops can be put off until every verdict is known."""
        if self._before_verdicts is None:
            frame = self._frame
            last = max((end for _, end in frame.spans.values()), default=-1)
            needed = [node for node in frame.body.calls if node.position <= last]
            for region in frame.regions:
                measured = (*region.exits, *region.losses, *region.probes)
                needed += [*region.nodes, *(value.node for value in measured)]
            self._before_verdicts = reach(needed, Node.predecessors)
        return self._before_verdicts.isdisjoint(writes)


def _is_plain(leaf: Leaf) -> bool:
    known = is_ref(leaf.op.inputs[0].dtype) or bool(
        op_kinds.VARIABLE_WRITES.fullmatch(leaf.op.type)
    )
    return known and not leaf.compiled and all(value.handle for value in leaf.op.outputs)
