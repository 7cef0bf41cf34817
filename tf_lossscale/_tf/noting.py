"""Noting, while a step is traced, what its graph will not show."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import tracing_compilation

from tf_lossscale._tf import patches
from tf_lossscale._tf.patching import Call
from tf_lossscale._tf.tapes import note_targets

#: The files in which Keras 3, Keras 2 and its TensorFlow 1 mode define `Layer.__call__`.
KERAS_LAYER = re.compile(r"keras/src/(layers/layer|engine/base_layer(_v1)?)\.py$")

_HALVES = (tf.float16, tf.bfloat16)
# The hooks are the whole process's, since replicas are traced in threads of their own.
_one_at_a_time = threading.RLock()


class Noted:
    """What was noted. Ops are known by name too, as a graph may be a copy or an earlier trace."""

    def __init__(self) -> None:
        self._graphs: set[tf.Graph] = set()
        self._constants: dict[str, dict[tf.Graph, np.ndarray]] = collections.defaultdict(dict)
        self._entered: dict[str, dict[tf.Graph, list[str]]] = collections.defaultdict(dict)

    def true_value(self, constant: tf.Operation) -> np.ndarray | None:
        """A half-precision constant as it was written, if that is known."""
        rounded = tf.make_ndarray(constant.get_attr("value"))
        with np.errstate(all="ignore"):
            found = [
                true
                for true in self._of(constant.graph, self._constants[constant.name])
                if true.shape == rounded.shape and _rounds_to(true, rounded)
            ]
        is_certain = found and all(np.array_equal(one, found[0], equal_nan=True) for one in found)
        return found[0] if is_certain else None

    def scopes_entered(self, tensor: tf.Tensor) -> list[str]:
        """The name scopes of the Keras layers that took a tensor as input, in order."""
        return next(iter(self._of(tensor.graph, self._entered[tensor.name])), [])

    def _of(self, graph: tf.Graph, by_graph: dict[tf.Graph, Any]) -> list[Any]:
        if graph in self._graphs:
            return [by_graph[graph]] if graph in by_graph else []
        return list(by_graph.values())

    def _op_added(self, graph: tf.Graph, op: tf.Operation) -> None:
        self._graphs.add(graph)
        if op.type == "Const" and op.get_attr("dtype") in _HALVES:
            near = itertools.islice(patches.CONSTANTS.calls(), 15)
            maker = next(filter(_makes_constant, near), None)
            if maker is not None and (true := _as_written(maker.variable("value"), op)) is not None:
                self._constants[op.name][graph] = true

    def _scope_opened(self, scope: str) -> None:
        near = itertools.islice(patches.LAYER_INPUTS.calls(), 4)
        call = next(filter(_calls_layer, near), None)
        if call is None or not scope:
            return
        # Keras 2 casts only the first argument.
        if (inputs := call.variable("inputs")) is None:
            inputs = (call.variable("args"), call.variable("kwargs"))
        for tensor in filter(tf.is_symbolic_tensor, tf.nest.flatten(inputs)):
            self._entered[tensor.name].setdefault(tensor.graph, []).append(scope.rstrip("/"))


def _makes_constant(call: Call) -> bool:
    return call.code.co_name == "_create_graph_constant"


def _calls_layer(call: Call) -> bool:
    return call.code.co_name == "__call__" and bool(KERAS_LAYER.search(call.code.co_filename))


def _as_written(value: Any, op: tf.Operation) -> np.ndarray | None:
    array = np.asarray(value)
    if array.dtype.itemsize == 2 and array.dtype.kind not in "iu":  # It was rounded earlier.
        return array.astype(np.float32) if np.isfinite(array).all() else None
    shape = [dimension.size for dimension in op.get_attr("value").tensor_shape.dim]
    if array.dtype.kind not in "fiub" or array.size not in (1, np.prod(shape)):
        return None
    return np.resize(array.astype(np.float32), shape)


def _rounds_to(true: np.ndarray, rounded: np.ndarray) -> bool:
    # Rounding by way of float32 may end one step from rounding at once.
    again, wide = true.astype(rounded.dtype).astype(np.float32), rounded.astype(np.float32)
    return bool(np.allclose(again, wide, rtol=2.0**-7, atol=0, equal_nan=True))


@contextlib.contextmanager
def noting() -> Iterator[Noted]:
    """Notes the graphs that are built meanwhile, and changes none of them.

    A `tf.function` that reuses an earlier trace is traced once more, for the notes alone.
    """
    note_targets()
    noted = Noted()
    retraced: set[tf.Graph] = set()

    def add_op(graph: tf.Graph, op: tf.Operation) -> Any:
        number = plain_add_op(graph, op)
        noted._op_added(graph, op)
        return number

    def enter(scope: tf.name_scope) -> str:
        name: str = plain_enter(scope)
        if not tf.executing_eagerly():
            noted._scope_opened(name)
        return name

    def define(args: Any, kwargs: Any, options: Any) -> Any:
        function = plain_define(args, kwargs, options)
        graph = function.graph
        if not (tf.executing_eagerly() or graph in noted._graphs or graph in retraced):
            retraced.add(graph)
            if any(t.dtype in _HALVES for op in graph.get_operations() for t in op.outputs):
                # If it no longer traces, its constants stay unknown.
                with contextlib.suppress(Exception):
                    plain_define(args, kwargs, dataclasses.replace(options, function_cache=None))
        return function

    with _one_at_a_time:
        plain_add_op, plain_enter = tf.Graph._add_op, tf.name_scope.__enter__
        plain_define = tracing_compilation._maybe_define_function
        with (
            patches.DIAGNOSED_TRACES.lent(tf.Graph, {"_add_op": add_op}),
            patches.DIAGNOSED_TRACES.lent(tf.name_scope, {"__enter__": enter}),
            patches.DIAGNOSED_TRACES.lent(tracing_compilation, {"_maybe_define_function": define}),
            np.errstate(over="ignore"),
        ):
            yield noted
