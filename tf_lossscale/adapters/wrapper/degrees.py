"""Refusing scaled gradients that were changed in a way which unscaling cannot undo.

A tensor has degree d if doubling the scale multiplies it by 2^d. Unscaling is right for degree 1:

    g / 4, g + h, g - mean(g)      1          g / norm(g), sign(g)      0
    minimum(g, 1.0), g + 0.1 * w   mixed      anything unknown          taken on trust
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import tensorflow as tf

from tf_lossscale._types import Variable
from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.facts import is_zero
from tf_lossscale.graph_rewrite.view.graph import Body, Library, Node, Value, reach
from tf_lossscale.graph_rewrite.view.op_table import HOMOGENEOUS, Inputs
from tf_lossscale.graph_rewrite.view.stacks import Stack
from tf_lossscale.step.replicas import copies_of

_DISTORTED = (
    "These gradients were clipped, normalized or added to before `{call}`, while they still "
    "carried the loss scale, so the update would be far off. Hand them on as they come from the "
    "tape, and clip with the inner optimizer's `clipnorm`, `global_clipnorm` or `clipvalue`. For "
    "any other change, use the plain optimizer under `rewrite_model` or `tfls.rewrite`, where "
    "gradients have their true size."
)


class _Other(enum.Enum):
    ANY = "unknown, or zero, and so fitting any degree"
    MIXED = "of no one degree"


Degree = Fraction | _Other
_PLAIN, _SCALED = Fraction(0), Fraction(1)
_POWERS = {
    "L2Loss": Fraction(2),
    "Reciprocal": Fraction(-1),
    "Rsqrt": Fraction(-1, 2),
    "Sign": _PLAIN,
    "Sqrt": Fraction(1, 2),
    "Square": Fraction(2),
}
_QUOTIENTS = ("Div", "DivNoNan", "RealDiv")
_ALIKE = ("Abs", "ClipByValue", "EuclideanNorm", "Maximum", "Min", "Minimum", "Relu")
_COMPARISONS = ("Greater", "GreaterEqual", "Less", "LessEqual")
_CURVED = ("Ceil", "Exp", "Floor", "Log", "Log1p", "Relu6", "Round", "Sigmoid", "Softsign", "Tanh")
# A constant that only keeps a divisor from being zero changes no degree.
_EPSILON = 1e-6


def refuse_distorted(
    grads: Sequence[tf.Tensor], variables: Sequence[Variable], scale: tf.Variable, call: str
) -> None:
    """Raises if a graph shows that one of these gradients is not in proportion to the scale.

    `variables` are the weights, as far as they are known. Any other may hold a sum of gradients.
    """
    graph = tf.compat.v1.get_default_graph()
    own = [one for one in grads if tf.is_symbolic_tensor(one) and one.graph is graph]
    changed = [one for one in own if one.op.inputs and not Stack(one.op).differentiations]
    if not changed or not graph.building_function:
        return
    body, library = Body(graph), Library()
    inside = {id(outer): body.value_of(inner) for outer, inner in graph.captures}
    scales = {inside.get(id(copy.handle)) for copy in copies_of(scale)}
    weights = {inside.get(id(copy.handle)) for one in variables for copy in copies_of(one)}
    for value in map(body.value_of, changed):
        nodes = _leading_to([value])
        # A step that reads the scale knows of it, as when it clips at a multiple of it.
        knows = any(node.type == "ReadVariableOp" and node.inputs[0] in scales for node in nodes)
        if not knows and _is_distorted(library, value, nodes, weights):
            raise ValueError(_DISTORTED.format(call=call))


def _leading_to(values: Sequence[Value]) -> list[Node]:
    """The ops between the backward pass and these values, in order."""

    def sources(node: Node) -> list[Node]:
        stops = node.backward or node.type in op_kinds.SHAPE_ONLY
        return [] if stops else [value.node for value in node.inputs]

    return sorted(reach([value.node for value in values], sources), key=lambda one: one.position)


def _is_distorted(library: Library, value: Value, nodes: list[Node], weights: set[Any]) -> bool:
    """Where the gradient was computed elsewhere, any argument or variable like it may be it."""
    shape, given = value.tensor.shape, {}
    for node in nodes:
        if node.type in ("Placeholder", "ReadVariableOp") and node.outputs[0].numeric:
            (source,) = node.outputs
            is_setting = source.tensor.shape.rank == 0 and shape.rank != 0
            is_weight = bool(node.inputs) and node.inputs[0] in weights
            given[source] = _PLAIN if is_setting or is_weight else _Other.ANY
    unknown = (one for one, degree in given.items() if degree is _Other.ANY)
    guesses = [{one: _SCALED} for one in unknown if shape.is_compatible_with(one.tensor.shape)]
    if any(node.backward for node in library.nodes_within(nodes)):
        guesses = [{}]
    degrees = (_evaluate(library, nodes, {**given, **guess})[value] for guess in guesses)
    return bool(guesses) and all(one not in (_SCALED, _Other.ANY) for one in degrees)


def _evaluate(
    library: Library, nodes: list[Node], given: dict[Value, Degree]
) -> dict[Value, Degree]:
    degrees: dict[Value, Degree] = {}
    for node in nodes:
        inputs = [degrees.get(value, _Other.ANY) for value in node.inputs]
        if node.call and not node.backward:
            outputs = _of_call(library, node, inputs)
        else:
            outputs = [_of_op(node, inputs)] * len(node.outputs)
        for value, degree in zip(node.outputs, outputs, strict=True):
            degrees[value] = degree if degree is _Other.MIXED else given.get(value, degree)
    return degrees


def _of_call(library: Library, node: Node, inputs: list[Degree]) -> list[Degree]:
    assert node.call is not None
    results = []
    for name in node.call.bodies:
        body = library.body(node, name)
        arguments = dict(zip(body.inputs, inputs[node.call.first_argument :], strict=True))
        degrees = _evaluate(library, _leading_to(body.outputs), arguments)
        results.append([degrees[value] for value in body.outputs])
    return [_common(each) for each in zip(*results, strict=True)]


def _common(degrees: Sequence[Degree]) -> Degree:
    known = set(degrees) - {_Other.ANY}
    return _Other.MIXED if len(known) > 1 else next(iter(known), _Other.ANY)


def _of_op(node: Node, inputs: list[Degree]) -> Degree:
    kind = node.type
    if not node.outputs or is_zero(node.outputs[0]):
        return _Other.ANY
    if node.backward:
        return _SCALED
    if kind in op_kinds.SHAPE_ONLY or kind in op_kinds.UNSEEDED_DRAWS:
        return _PLAIN
    if _Other.MIXED in inputs:
        return _Other.MIXED
    if kind == "Const":
        return _Other.ANY if _is_epsilon(node) else _PLAIN
    numbers = [one for one, value in zip(inputs, node.inputs, strict=True) if value.carrier]
    if kind in _COMPARISONS:
        return _Other.MIXED if _common(numbers) is _Other.MIXED else _PLAIN
    if kind in _ALIKE or (HOMOGENEOUS.get(kind) is Inputs.ALL and numbers):
        return _common(numbers)
    known = [one for one in numbers if isinstance(one, Fraction)]
    if len(known) < len(numbers) or not node.inputs or node.inputs[0].handle:
        return _Other.ANY
    if not any(known):
        return _PLAIN
    if kind in _POWERS:
        return known[0] * _POWERS[kind]
    if kind in _QUOTIENTS:
        return known[0] - known[1]
    if HOMOGENEOUS.get(kind) is Inputs.EACH:
        return sum(known, _PLAIN)
    return _Other.MIXED if kind in _CURVED else _Other.ANY


def _is_epsilon(constant: Node) -> bool:
    (value,) = constant.outputs
    if not value.numeric or value.tensor.shape.rank != 0:
        return False
    only_guards = all(reader.type in ("AddV2", "Maximum") for reader, _ in value.consumers)
    number = tf.get_static_value(value.tensor)
    return bool(only_guards and abs(number) <= _EPSILON) or not np.isfinite(number)
