"""Guards the writes inside a call, in copies of its functions."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_lossscale._tf.contexts import adding_ops
from tf_lossscale._tf.functions import add_function, copy_function_graph, functions_in
from tf_lossscale._tf.ops import set_attributes
from tf_lossscale.graph_rewrite.decide.frames import REWRITE_SCOPE, Frame, Guard
from tf_lossscale.graph_rewrite.edit.calls import Redirection
from tf_lossscale.graph_rewrite.view.graph import Body, Library, Node
from tf_lossscale.graph_rewrite.view.variables import Variable
from tf_lossscale.graph_rewrite.view.writes import leaves


def guard_inside(
    caller: Body,
    node: Node,
    guards: Sequence[tuple[Variable, Guard]],
    library: Library,
    apply: Callable[[Frame], None],
) -> None:
    """Has `apply` edit a frame for each of the call's functions, and points the call at those.

    A call that needs a verdict from outside gains an input, so a new op takes its place.
    """
    assert node.call is not None
    roots, wanted = library.resources(caller), {guard.handle: (v, guard) for v, guard in guards}
    arguments = [wanted.get(roots.get(value, value)) for value in node.arguments]
    # An earlier edit may have pointed the op at other functions than the view knows.
    attributes = {key: node.op.node_def.attr[key] for key in node.call.attributes}
    functions = [function for one in attributes.values() for function in functions_in(one)]
    graphs = [copy_function_graph(caller.graph, function.name) for function in functions]
    for graph in graphs:
        frame = _frame(Body(graph), arguments, library)
        with adding_ops(graph, xla=False), tf.name_scope(REWRITE_SCOPE):
            apply(frame)
    if any(graph.external_captures for graph in graphs):
        Redirection([node], [(graph, {}) for graph in graphs], xla=False).apply(node)
        return
    for function, graph in zip(functions, graphs, strict=True):
        function.name = add_function(caller.graph, graph, function.name)
    set_attributes(node.op, attributes)


def _frame(
    body: Body, arguments: Sequence[tuple[Variable, Guard] | None], library: Library
) -> Frame:
    frame = Frame(body, body.graph.name, False, {})
    live = (node for node in body.nodes if node in body.live)
    written = {node: {leaf.handle for leaf in leaves(library, body, node)} for node in live}
    for parameter, argument in zip(body.inputs, arguments, strict=False):
        if argument is not None:
            # A variable that is passed twice needs a guard for each of its parameters.
            variable, guard = dataclasses.replace(argument[0]), argument[1]
            writes = [node for node, handles in written.items() if parameter in handles]
            frame.variables[parameter] = variable
            frame.guards[variable] = dataclasses.replace(guard, handle=parameter, writes=writes)
    return frame
