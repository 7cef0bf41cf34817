"""The layer that an op belongs to."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

import tensorflow as tf

from tf_lossscale.graph_rewrite.view.origins import in_library, stack_of

_KERAS_LAYER = re.compile(r"keras/src/(layers/layer|engine/base_layer(_v1)?)\.py$")
_KERAS_MODEL = re.compile(r"keras/src/.*/(sequential|functional|trainer|training)\.py$")
_TENSORFLOWS_SCOPE = re.compile(
    r"(replica|while|cond|switch_case|indexed_case|TensorArray[A-Za-z2]*)(_\d+)?"
)


def layer_of(op: tf.Operation, callers: Sequence[tf.Operation] = ()) -> str:
    """The Keras layers or name scopes around a forward op, such as "encoder/query".

    The model's own name is left out, and so are the scopes that TensorFlow's functions open.
    `callers` are the calls, branches and loops that lead to the op, outermost first.
    """
    scopes: list[str] = []
    for one in (*callers, op):
        own = one.name.split("/")[:-1]
        # The body of a branch or loop repeats its caller's scopes. A function starts afresh.
        scopes = own if own[: len(scopes)] == scopes else scopes + own
    scopes = [scope for scope in scopes if not _TENSORFLOWS_SCOPE.fullmatch(scope)]
    frames = stack_of(op)
    layers = sum(f.name == "__call__" and bool(_KERAS_LAYER.search(f.filename)) for f in frames)
    inner = itertools.takewhile(in_library, reversed(frames))
    functions = [_letters(frame.name) for frame in inner if "/tensorflow/" in frame.filename]
    while len(scopes) > layers and any(_opens(name, scopes[-1]) for name in functions):
        scopes.pop()
    in_model = layers and any(_KERAS_MODEL.search(frame.filename) for frame in frames)
    return "/".join(scopes[1:] if in_model and len(scopes) > 1 else scopes)


def _letters(name: str) -> str:
    return re.sub(r"_\d+$|_", "", name).lower()


def _opens(function: str, scope: str) -> bool:
    """Whether a scope is named after a function, as "batchnorm" is after `batch_normalization`."""
    scope = _letters(scope)
    return len(scope) > 2 and function.startswith(scope)
