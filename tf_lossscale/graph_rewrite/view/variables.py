"""Which variable a graph's handle stands for."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

import tensorflow as tf

from tf_lossscale import _types
from tf_lossscale._tf.handles import handle_contents, handle_of, stored_dtype
from tf_lossscale._tf.strategies import distributed_container, is_server, strategy_of
from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.graph import Body, Library, Node, Value
from tf_lossscale.step.replicas import copies_of
from tf_lossscale.step.skipping import variable_name


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """A variable, whichever graph it is seen from.

    Attributes:
        name: What plans and reports call it.
        spec: Its shape and type.
        key: Equal to one of `keys_of` the Python variable.
        mirror: Equal for the replicas' copies of one distributed variable.
        trainable: Whether it is known to be marked so.
        strategy: The strategy that distributes it, if any.
        is_global_step: Whether it is listed or named as the count of all steps.
        server: Its device, if that is a parameter server's.
        summed: Whether replicas are to add their values up, as for every metric's variable.
    """

    name: str
    spec: tf.TensorSpec
    key: int
    mirror: int
    trainable: bool = False
    strategy: tf.distribute.Strategy | None = None
    is_global_step: bool = False
    server: str | None = None
    summed: bool = False


def keys_of(variables: Iterable[_types.Variable]) -> set[int]:
    """The `Variable.key` of every copy of these variables."""
    return {id(handle_of(part)) for variable in variables for part in copies_of(variable)}


def describe(body: Body, library: Library) -> dict[Value, Variable]:
    """The variables of an outermost graph."""
    graph = body.graph
    if graph.building_function:
        known = graph.variables
        outer = {id(inside): outside for outside, inside in graph.captures}
    else:
        known = graph.get_collection("variables") + graph.get_collection("local_variables")
        outer = {}
    by_handle = {id(handle_of(part)): part for variable in known for part in copies_of(variable)}
    global_steps = keys_of(
        v for v in graph.get_collection("global_step") if not tf.is_symbolic_tensor(v)
    )
    found = {}
    for value in dict.fromkeys(library.resources(body).values()):
        key = id(outer.get(id(value.tensor), value.tensor))
        if key in by_handle:
            part = by_handle[key]
            whole = distributed_container(part)
            spec = tf.TensorSpec(part.shape, stored_dtype(part))
            strategy = strategy_of(whole)
            name = variable_name(whole)
            named = name.rpartition("/")[2] == "global_step" and part.shape.rank == 0
            counts = key in global_steps or named
            summed = whole.aggregation == tf.VariableAggregation.SUM
            found[value] = Variable(
                name, spec, key, id(whole), whole.trainable, strategy, counts, summed=summed
            )
        elif value.node.type in op_kinds.REF_VARIABLES:
            spec = tf.TensorSpec(value.tensor.shape, value.dtype.base_dtype)
            found[value] = Variable(value.node.name, spec, key, key)
        elif value.dtype == tf.resource and value.node.type in ("Placeholder", "VarHandleOp"):
            spec = handle_contents(value.tensor)
            if spec is not None and spec.dtype != tf.variant:
                found[value] = Variable(value.node.name, spec, key, key)
    for value, variable in found.items():
        if is_server(device := outer.get(id(value.tensor), value.tensor).device):
            found[value] = dataclasses.replace(variable, server=device)
    return found


def bindings(
    library: Library, body: Body, variables: Mapping[Value, Variable], call: Node
) -> tuple[Variable | None, ...]:
    """The variable, if any, that each argument of a call stands for."""
    roots = library.resources(body)
    return tuple(variables.get(roots.get(argument, argument)) for argument in call.arguments)


def bound(callee: Body, arguments: tuple[Variable | None, ...]) -> dict[Value, Variable]:
    """A function's `variables`, given the `bindings` of its call."""
    pairs = zip(callee.inputs, arguments, strict=True)
    return {parameter: variable for parameter, variable in pairs if variable is not None}
