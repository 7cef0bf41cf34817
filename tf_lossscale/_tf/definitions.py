"""Writing a function's definition without the eager runtime, whose start opens every GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.graph_to_function_def import graph_to_function_def


def define(
    name: str, body: Callable[[list[tf.Tensor]], list[tf.Tensor]], specs: Sequence[tf.TensorSpec]
) -> Any:
    """The `FunctionDef` of a body that holds no variable and calls no other function."""
    with tf.Graph().as_default() as graph:
        inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape, "input") for spec in specs]
        outputs = [tf.identity(output, "output") for output in body(inputs)]
    definition = graph_to_function_def(graph, graph.get_operations(), inputs, outputs)
    definition.signature.name = name
    return definition
