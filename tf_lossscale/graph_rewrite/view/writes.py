"""The writes to variables that hide in a call."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tf_lossscale._tf.functions import must_compile
from tf_lossscale.graph_rewrite.view import facts
from tf_lossscale.graph_rewrite.view.graph import Body, Library, Node, Value


class Leaf(NamedTuple):
    """An op that writes a variable, however deep in calls, and that variable at the top."""

    handle: Value
    op: Node
    compiled: bool = False


def leaves(library: Library, body: Body, node: Node) -> Iterator[Leaf]:
    """The writes that one op of a graph makes, by itself or in the functions that it calls."""
    roots = library.resources(body)
    if node.call is None:
        for slot, value in enumerate(node.inputs):
            if value in roots and facts.writes(node, slot):
                yield Leaf(roots[value], node)
        return
    for name in node.call.functions:
        callee, compiled = library.body(node, name), must_compile(body.graph, name)
        arguments = dict(zip(callee.inputs, node.arguments, strict=True))
        for inner in (one for one in callee.nodes if one in callee.live):
            for leaf in leaves(library, callee, inner):
                if (argument := arguments.get(leaf.handle)) in roots:
                    yield Leaf(roots[argument], leaf.op, leaf.compiled or compiled)
