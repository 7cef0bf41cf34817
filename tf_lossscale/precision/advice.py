"""What to tell a user whose step has no float16, or has it in the wrong places."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf

from tf_lossscale._tf.functions import function_definition, function_names
from tf_lossscale.precision.dtypes import HALVES

ALL_WIDE = (
    "This step has no float16 op, so unless Grappler adds some, scaling its loss gains nothing. "
    "Pass `autocast=True` to run its matrix products and convolutions in float16. A Keras policy "
    "reaches only the layers that are made after it is set. To skip bad steps without scaling, use "
    "the rule tfls.Identity()."
)
_MIXED = (
    "\n\nfloat16 met float32 here. The simplest way out is to keep the whole model in float32, "
    "with no `mixed_float16` policy, and to pass `autocast=True`: only the matrix products and "
    "convolutions then run in float16, and your code never sees it. Or cast the float16 tensor "
    "with `tf.cast(tensor, tf.float32)`."
)


def is_all_wide(graph: tf.Graph) -> bool:
    """Whether no op computes in a half type, in the graph or in a function that it calls."""
    outputs = (tensor for op in graph.get_operations() for tensor in op.outputs)
    if any(tensor.dtype.base_dtype in HALVES for tensor in outputs):
        return False
    halves = [dtype.as_datatype_enum for dtype in HALVES]
    return not any(
        attribute.type in halves
        for name in function_names(graph)
        for node in function_definition(graph, name).node_def
        for attribute in node.attr.values()
    )


def grappler_narrows() -> bool:
    """Whether `auto_mixed_precision`, or one of its kin, is on for functions."""
    options = tf.config.optimizer.get_experimental_options()
    return any(on for name, on in options.items() if "auto_mixed_precision" in name)


@contextlib.contextmanager
def explaining_mixed_types() -> Iterator[None]:
    """Adds what to do to TensorFlow's error about float16 meeting float32."""
    try:
        yield
    except (TypeError, ValueError) as error:
        # Keras appends a layer's arguments, with their types, to any error.
        text = str(error).partition("Arguments received")[0]
        if re.search(r"\bfloat16", text) and "float32" in text and _MIXED not in str(error):
            error.args = (f"{error}{_MIXED}",)
            # AutoGraph makes a new error from the text that it noted.
            if noted := getattr(error, "ag_error_metadata", None):
                noted.cause_message += _MIXED
        raise
