"""The layer that an op belongs to."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence

import tensorflow as tf

from tf_lossscale._tf.noting import KERAS_LAYER
from tf_lossscale.graph_rewrite.view.origins import StackFrame, in_library, stack_of

_KERAS_MODEL = re.compile(r"keras/src/.*/(sequential|functional|trainer|training)\.py$")
_TENSORFLOWS_SCOPE = re.compile(
    r"(replica|while|cond|switch_case|indexed_case|TensorArray[A-Za-z2]*)(_\d+)?"
)


def layer_of(op: tf.Operation, callers: Sequence[tf.Operation] = ()) -> str:
    """The Keras layers or name scopes around a forward op, such as "encoder/query".

    The model's own name is left out, and so are the scopes that TensorFlow's functions open.
    `callers` are the calls, branches and loops that lead to the op, outermost first.
    """
    scopes, frames = _scopes(op.name.rpartition("/")[0], callers), stack_of(op)
    layers = _layers_under_way(frames)
    inner = itertools.takewhile(in_library, reversed(frames))
    functions = [_letters(frame.name) for frame in inner if "/tensorflow/" in frame.filename]
    while len(scopes) > layers and any(_opens(name, scopes[-1]) for name in functions):
        scopes.pop()
    return _path(scopes, [frames])


def layer_named(scope: str, near: Iterable[tf.Operation], callers: Sequence[tf.Operation]) -> str:
    """`layer_of` for a Keras layer's own scope, given ops that were made about then."""
    return _path(_scopes(scope, callers), map(stack_of, near))


def casts_an_input(op: tf.Operation) -> bool:
    """Whether it is Keras 3's cast of a layer's input, which lies outside the layer's scope."""
    if op.type != "Cast":
        return False
    calls = [frame for frame in stack_of(op) if frame.name in ("__call__", "call")]
    return (
        bool(calls) and calls[-1].name == "__call__" and "keras/src/layers/" in calls[-1].filename
    )


def _scopes(innermost: str, callers: Sequence[tf.Operation]) -> list[str]:
    scopes: list[str] = []
    for scope in (*(call.name.rpartition("/")[0] for call in callers), innermost):
        own = scope.split("/") if scope else []
        # The body of a branch or loop repeats its caller's scopes. A function starts afresh.
        scopes = own if own[: len(scopes)] == scopes else scopes + own
    return [scope for scope in scopes if not _TENSORFLOWS_SCOPE.fullmatch(scope)]


def _layers_under_way(frames: list[StackFrame]) -> int:
    return sum(f.name == "__call__" and bool(KERAS_LAYER.search(f.filename)) for f in frames)


def _path(scopes: list[str], stacks: Iterable[list[StackFrame]]) -> str:
    in_model = any(
        _layers_under_way(frames) and any(_KERAS_MODEL.search(f.filename) for f in frames)
        for frames in stacks
    )
    return "/".join(scopes[1:] if in_model and len(scopes) > 1 else scopes)


def _letters(name: str) -> str:
    return re.sub(r"_\d+$|_", "", name).lower()


def _opens(function: str, scope: str) -> bool:
    """Whether a scope is named after a function, as "batchnorm" is after `batch_normalization`."""
    scope = _letters(scope)
    return len(scope) > 2 and function.startswith(scope)
