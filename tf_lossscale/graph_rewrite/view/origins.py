"""Which line of the user's code made an op."""

from __future__ import annotations

import re
from typing import NamedTuple

import tensorflow as tf

_LIBRARY = re.compile(
    r"/(tensorflow(_estimator)?/python|(tf_)?keras/src)/|__autograph_generated|^<frozen "
    r"|/(contextlib|functools|threading)\.py$"
)
_OURS = __file__.removesuffix("graph_rewrite/view/origins.py")


class Origin(NamedTuple):
    """A place in a source file."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def origin_of(op: tf.Operation) -> Origin | None:
    """The innermost frame outside TensorFlow, Keras and this package, if the op has a stack."""
    for frame in reversed(list(op.traceback or ())):
        if not (_LIBRARY.search(frame.filename) or frame.filename.startswith(_OURS)):
            return Origin(frame.filename, frame.lineno)
    return None
