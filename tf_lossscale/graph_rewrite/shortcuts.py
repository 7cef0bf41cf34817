"""Calls a `tf.function` sooner than it would itself, for arguments like those of earlier calls.

TensorFlow takes as long to find a small step's trace as to run it.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.tracing import EagerTensor

# TensorFlow warns of retracing by the share of its calls that trace, so it has to see some others.
_CALLS_THE_LONG_WAY = 3
_MOST_KINDS = 1024


class Shortcuts:
    """One function's traces for eager calls, by the types and shapes of positional tensors."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._traces: dict[Hashable, Any] = {}
        self._calls: collections.Counter[Hashable] = collections.Counter()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What `function(*args, **kwargs)` gives."""
        if kwargs or any(type(one) is not EagerTensor for one in args):
            return self._function(*args, **kwargs)
        # A step may be traced otherwise in a strategy's scope.
        kind = (tf.distribute.get_strategy(), *((one.dtype, *one.shape) for one in args))
        if (trace := self._traces.get(kind)) is not None:
            return trace(*args)
        results = self._function(*args)
        if kind in self._calls or len(self._calls) < _MOST_KINDS:
            self._calls[kind] += 1
            if self._calls[kind] >= _CALLS_THE_LONG_WAY:
                self._traces[kind] = self._function.get_concrete_function(*args)
        return results
