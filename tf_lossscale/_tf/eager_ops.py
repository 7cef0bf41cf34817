"""Running one op, given by its type and attributes, at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute

#: A context in which ops run at once, also in a program that has turned eager execution off.
eager_mode = context.eager_mode


def run_op(
    kind: str, inputs: Sequence[tf.Tensor], attributes: Mapping[str, Any], outputs: int
) -> list[tf.Tensor]:
    """The op's outputs. No tape records it."""
    flat = tuple(part for pair in attributes.items() for part in pair)
    return list(execute.quick_execute(kind, outputs, list(inputs), flat, context.context()) or ())
