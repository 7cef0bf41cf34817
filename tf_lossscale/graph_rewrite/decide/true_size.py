"""Which float16 ops no loss scale reaches, so that they have to run in float32.

Those are the islands, and the passes that stay unscaled. If such a pass is differentiated again,
as in a gradient penalty, so are the ops that undo it:

    inner pass    1 --> x 2^-26 --> g --> x w --> penalty
    outer pass    S --> x 2^27  --> c --> x g --> gradient of w

They read its tiny g, and their c is as huge as g is tiny, whatever the scale.
"""

from __future__ import annotations

import tensorflow as tf

from tf_lossscale.graph_rewrite.decide.frames import Frame
from tf_lossscale.graph_rewrite.find.regions import Region
from tf_lossscale.graph_rewrite.view.graph import Library, Node, Value, reach


def at_true_size(frame: Frame, library: Library) -> list[Node]:
    """One frame's ops that carry no scale and have float16 near them, in order."""
    unscaled = [region.nodes for region in frame.regions if region not in frame.passes]
    # A call is edited from within only if it holds a pass that is scaled.
    unscaled += [
        [node]
        for node in frame.children
        if not any(one.passes for child in frame.below(node) for one in child.walk())
    ]
    inner = {node for group in unscaled for node in group}
    groups = [*unscaled, *(_undoing(region, inner) for region in frame.passes if inner)]
    # An island that only looks at a gradient, such as a print, loses nothing.
    groups += [one for region in frame.passes for one in region.islands if _hands_on(region, one)]
    found: set[Node] = set()
    for group in groups:
        live = [node for node in group if node in frame.body.live]
        values = (v for node in library.nodes_within(live) for v in (*node.inputs, *node.outputs))
        if any(value.dtype == tf.float16 for value in values):
            found.update(live)
    return sorted(found, key=lambda node: node.position)


def can_replace(frame: Frame, node: Node) -> bool:
    """A Session's step names each call that holds a pass, and would run it beside its twin."""
    return frame.body.graph.building_function or node not in frame.children


def _hands_on(region: Region, island: list[Node]) -> bool:
    outputs = (value for node in island for value in node.outputs)
    return any(value in region.entries or value in region.exits for value in outputs)


def _halves(values: list[Value]) -> list[Value]:
    return [value for value in values if value.dtype == tf.float16]


def _undoing(region: Region, inner: set[Node]) -> list[Node]:
    """The ops that read an inner pass in float16, and those that carry what they multiply it by."""
    members = set(region.nodes)
    readers = {node for node in members if any(v.node in inner for v in _halves(node.inputs))}

    def sources(node: Node) -> list[Node]:
        return [value.node for value in _halves(node.inputs) if value.node in members]

    def onward(node: Node) -> list[Node]:
        values = [] if node in readers else _halves(node.outputs)
        return [reader for value in values for reader, _ in value.consumers if reader in members]

    found = reach(reach(readers, sources), onward)
    return [node for node in region.nodes if node in found]
