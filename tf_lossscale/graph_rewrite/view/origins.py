"""Which line of the user's code made an op."""

from __future__ import annotations

import re
from typing import NamedTuple, Protocol

import tensorflow as tf

from tf_lossscale._tf import patches

_LIBRARY = re.compile(
    r"/(tensorflow(_estimator)?/(python|core)|(tf_)?keras/src)/|__autograph_generated|^<frozen "
    r"|/(contextlib|functools|threading)\.py$|-packages/(op)?tree/"
)
_OURS = __file__.removesuffix("graph_rewrite/view/origins.py")


class Origin(NamedTuple):
    """A place in a source file."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class StackFrame(Protocol):
    """One call in the stack that TensorFlow keeps with an op. `name` is the function's."""

    filename: str
    lineno: int
    name: str


def stack_of(op: tf.Operation) -> list[StackFrame]:
    """The frames that made an op, outermost first. An op that was loaded from a file has none."""
    return list(patches.OP_STACKS.of(op) or ())


def in_library(frame: StackFrame) -> bool:
    """Whether a frame is TensorFlow's or Keras's, or a helper's between two of those."""
    return _LIBRARY.search(frame.filename) is not None


def origin_of(op: tf.Operation) -> Origin | None:
    """The innermost frame outside TensorFlow, Keras and this package, if the op has a stack."""
    for frame in reversed(stack_of(op)):
        if not (in_library(frame) or frame.filename.startswith(_OURS)):
            return Origin(frame.filename, frame.lineno)
    return None


def is_ours(op: tf.Operation) -> bool:
    """Whether this package made the op itself, and not by calling Keras or the user's code."""
    for frame in reversed(stack_of(op)):
        if "keras/src/" in frame.filename or not in_library(frame):
            return frame.filename.startswith(_OURS)
    return False
