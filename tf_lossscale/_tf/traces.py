"""A function's graph while it is traced, the end of that trace, and the calls that follow."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import tensorflow as tf

from tf_lossscale._tf import patches
from tf_lossscale._tf.contexts import adding_ops, in_xla_context, is_eager

T = TypeVar("T")
#: Takes a call of a traced function that is yet to be made, makes it, and returns its results.
Companion = Callable[[Callable[[], Any]], Any]


def kept_on(graph: tf.Graph, key: object, make: Callable[[], T]) -> T:
    """The one value that a graph has under this key. A table of ours would keep graphs alive."""
    if not hasattr(graph, "_tfls_kept"):
        graph._tfls_kept = {}
    kept = graph._tfls_kept
    if key not in kept:
        kept[key] = make()
    return kept[key]  # type: ignore[no-any-return]


def open_graphs() -> Iterator[tf.Graph]:
    """The function graphs that are being traced around the caller, innermost first."""
    graph = tf.compat.v1.get_default_graph()
    while not tf.executing_eagerly() and graph.building_function:
        yield graph
        graph = graph.outer_graph


def is_ordered(graph: tf.Graph) -> bool:
    """Whether TensorFlow will put this graph's reads and writes in program order."""
    return bool(graph.building_function and graph._add_control_dependencies)


def number_of(op: tf.Operation) -> int:
    """An op's place in its graph. It is at most the `version` that the graph had afterwards."""
    return int(op._id)


class _ControlOutputs(list[tf.Operation]):
    """TensorFlow ends a trace by extending this list. Its passes come too late for a branch."""

    def __init__(self, graph: tf.Graph) -> None:
        super().__init__(graph.control_outputs)
        self._graph, self._xla = graph, in_xla_context()
        self.edits: dict[Callable[[], None], None] = {}

    def extend(self, ops: Any) -> None:
        self._graph.control_outputs = [*self, *ops]
        with adding_ops(self._graph, xla=self._xla):
            for edit in self.edits:
                edit()


def at_end_of_trace(graph: tf.Graph, edit: Callable[[], None]) -> None:
    """Calls `edit` once in a graph that `is_ordered`, when all its ops are made and in order."""
    if not isinstance(graph.control_outputs, _ControlOutputs):
        patches.END_OF_TRACE.put(graph, "control_outputs", _ControlOutputs(graph))
    graph.control_outputs.edits[edit] = None


def accompany(companion: Companion, *, instead_of: Companion | None = None) -> None:
    """Has each call of the functions being traced, or of their callers, go through `companion`."""
    on_traced_function(_attach)
    for graph in open_graphs():
        _companions(graph).pop(instead_of, None)
        _companions(graph)[companion] = None


def _companions(graph: tf.Graph) -> dict[Any, None]:
    return kept_on(graph, accompany, dict)


def _attach(function: Any) -> None:
    for companion in _companions(function.graph):
        around_calls(function, companion, inherited=True)


class _Accompanied:
    """Stands for the method by which a concrete function is called. Every step pays for it."""

    def __init__(self, function: Any) -> None:
        self._function, self._method = weakref.ref(function), type(function)._call_flat
        self.companions: list[Companion] = []
        self.inherited: list[Companion] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_eager():
            for companion in reversed(self.inherited):
                accompany(companion)
        call: Callable[[], Any] = partial(self._method, self._function(), *args, **kwargs)
        for companion in self.companions:
            call = partial(companion, call)
        return call()


def around_calls(function: Any, companion: Companion, *, inherited: bool = False) -> None:
    """Has each call of this one concrete function go through `companion`."""
    if not isinstance(function._call_flat, _Accompanied):
        patches.FUNCTION_CALLS.put(function, "_call_flat", _Accompanied(function))
    function._call_flat.companions.append(companion)
    if inherited:
        function._call_flat.inherited.append(companion)


def on_traced_function(callback: Callable[[Any], None]) -> None:
    """Calls back with each concrete function that is traced from now on."""
    callbacks = patches.TRACED_FUNCTIONS.registry()
    if callback not in callbacks:
        callbacks.append(callback)
