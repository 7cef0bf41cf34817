"""Refusing a loss that is scaled already.

In a graph its edges tell, through calls, branches and loops. Eagerly there are none, and a tape's
backward pass tells when it comes to a scaled tensor.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tf_lossscale._tf.calls import call_of
from tf_lossscale._tf.functions import traced_function_graph
from tf_lossscale._tf.tapes import on_backward_pass, tape_is_recording
from tf_lossscale._tf.traces import around_calls, kept_on, on_traced_function
from tf_lossscale.step.graphs import is_or_calls
from tf_lossscale.step.seeds import SCALED_SCOPE, UNSCALED_SCOPE

_SCALED = "_tfls_scaled"
_NO_GRADIENT = ("StopGradient", "OnesLike", "ZerosLike")
_SCALED_TWICE = (
    "This loss is scaled already, and would be scaled twice but unscaled once. Pass the plain "
    "loss: `minimize`, `gradient`, `compute_gradients` and Keras's own training step scale it "
    "themselves."
)


class _Sources(NamedTuple):
    """Whether a gradient would reach a scaled tensor, and the placeholders that it would reach."""

    scaled: bool
    parameters: list[tf.Tensor]


def _sources(tensors: Iterable[tf.Tensor]) -> _Sources:
    pending, seen, parameters = list(tensors), set(), []
    while pending:
        tensor = pending.pop()
        op, carries = tensor.op, tensor.dtype.is_floating or tensor.dtype == tf.variant
        if id(tensor) in seen or not carries or op.type in _NO_GRADIENT:
            continue
        seen.add(id(tensor))
        if op.type == "Placeholder":
            parameters.append(tensor)
        elif SCALED_SCOPE in op.name:
            return _Sources(True, [])
        elif call_of(op, op.type) and UNSCALED_SCOPE not in op.name:
            scaled, arguments = _through_call(op, tensor.value_index)
            if scaled:
                return _Sources(True, [])
            pending += arguments
        elif UNSCALED_SCOPE not in op.name:
            pending += op.inputs
    return _Sources(False, parameters)


def _bodies(call: tf.Operation) -> list[Any]:
    how, graph = call_of(call, call.type), call.graph
    names = how.bodies if how else ()
    return [kept_on(graph, name, lambda n=name: traced_function_graph(graph, n)) for name in names]  # type: ignore[misc]


def _as_arguments(call: tf.Operation, body: Any, parameters: list[tf.Tensor]) -> list[tf.Tensor]:
    """What a call passes for these parameters. A loop also passes its body's last results."""
    how = call_of(call, call.type)
    assert how is not None
    wanted, found, arguments = set(map(id, parameters)), [], call.inputs[how.first_argument :]
    for at, (parameter, argument) in enumerate(zip(body.inputs, arguments, strict=False)):
        if id(parameter) in wanted:
            found += [argument, call.outputs[at]] if call.type.endswith("While") else [argument]
    return found


def _through_call(call: tf.Operation, index: int) -> tuple[bool, list[tf.Tensor]]:
    """Whether a call scales one of its outputs, and the arguments that this is made from."""
    arguments = [call.inputs[index]] if call.type.endswith("While") else []
    for body in _bodies(call):
        scaled, parameters = _sources(body.outputs[index : index + 1])
        if scaled:
            return True, []
        arguments += _as_arguments(call, body, parameters)
    return False, arguments


def _is_scaled(tensors: list[tf.Tensor]) -> bool:
    """`_sources`, on into the graphs around one that is still being traced."""
    scaled, parameters = _sources(tensors)
    captures = (pair for one in parameters for pair in getattr(one.graph, "captures", ()))
    wanted = set(map(id, parameters))
    outer = {id(a): a for a, b in captures if id(b) in wanted and tf.is_symbolic_tensor(a)}
    return scaled or bool(outer and _is_scaled(list(outer.values())))


def refuse_scaled(values: Any) -> None:
    """Raises if a nest holds a tensor that is about to be scaled for the second time."""
    flat = tf.nest.flatten(values)
    if any(hasattr(value, _SCALED) for value in flat):
        raise ValueError(_SCALED_TWICE)
    symbolic = [value for value in flat if tf.is_symbolic_tensor(value)]
    if symbolic and _may_hold_scaling(symbolic[0].graph) and _is_scaled(symbolic):
        raise ValueError(_SCALED_TWICE)


def _may_hold_scaling(graph: tf.Graph) -> bool:
    here = any(is_or_calls(op, SCALED_SCOPE) for op in graph.get_operations())
    return here or (graph.building_function and _may_hold_scaling(graph.outer_graph))


def _scaled_inside(graph: tf.Graph) -> Iterator[tf.Tensor]:
    """The tensors that go into a scaling which one of this graph's calls, or loops, makes."""
    for call in graph.get_operations():
        for body in _bodies(call) if is_or_calls(call, SCALED_SCOPE) else ():
            products = (op for op in body.get_operations() if SCALED_SCOPE in op.name)
            factors = [op.inputs[0] for op in products if op.type == "Mul"]
            parameters = _sources([*factors, *_scaled_inside(body)]).parameters
            yield from _as_arguments(call, body, parameters)


def refuse_scaled_in_calls(graph: tf.Graph) -> None:
    """Raises if a function or loop was handed a scaled loss, which it could not tell, to scale."""
    if _is_scaled(list(_scaled_inside(graph))):
        raise ValueError(_SCALED_TWICE)


@dataclasses.dataclass(eq=False)
class _Scaling:
    """One eager scaling, and whether a tape recorded that it was unscaled again."""

    undone: bool = False


_latest = contextvars.ContextVar[_Scaling | None]("latest", default=None)
_met = contextvars.ContextVar[list[_Scaling] | None]("met", default=None)


def watcher() -> Callable[[tf.Tensor], tf.Tensor]:
    """A function that marks the results of one scaling, to hear of their backward pass."""
    if not tf.executing_eagerly():
        on_traced_function(_watch_calls)
        return lambda value: value
    scaling = _Scaling()
    _latest.set(scaling)

    def meet() -> None:
        if (met := _met.get()) is not None:
            met.append(scaling)

    def watch(value: tf.Tensor) -> tf.Tensor:
        copy = on_backward_pass(value, meet)
        return mark_scaled(value if copy is None else copy)

    return watch


def mark_scaled(tensor: tf.Tensor) -> tf.Tensor:
    """Notes that this very tensor is a product with the scale."""
    setattr(tensor, _SCALED, True)
    return tensor


def _watch_calls(function: Any) -> None:
    """A tape does not see inside a function, so each call counts as a scaling of its results."""
    graph = function.graph
    if not any(is_or_calls(op, SCALED_SCOPE) for op in graph.get_operations()):
        return
    results = tf.nest.flatten(graph.structured_outputs)
    chosen = [tf.is_symbolic_tensor(one) and _sources([one]).scaled for one in results]

    def watch_results(call: Callable[[], Any]) -> Any:
        results = call()
        if not (tf.executing_eagerly() and tape_is_recording()):
            return results
        watch, flat = watcher(), tf.nest.flatten(results)
        flat = [watch(one) if wanted else one for one, wanted in zip(flat, chosen, strict=True)]
        return tf.nest.pack_sequence_as(results, flat)

    if any(chosen):
        around_calls(function, watch_results)


def undo() -> None:
    """Under a tape, the latest scaling was unscaled again, and may be part of a true loss."""
    if tape_is_recording() and (latest := _latest.get()) is not None:
        latest.undone = True


@contextlib.contextmanager
def refusing(*, but_latest: bool = False) -> Iterator[None]:
    """Raises if an eager backward pass in this context went through a scaled tensor."""
    allowed = _latest.get() if but_latest else None
    met: list[_Scaling] = []
    token = _met.set(met)
    try:
        yield
    finally:
        _met.reset(token)
    if any(not scaling.undone and scaling is not allowed for scaling in met):
        raise ValueError(_SCALED_TWICE)
