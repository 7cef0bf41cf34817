"""The scale as a backward pass can carry it, and what that pass may blame on the loss."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.tapes import (
    tape_is_recording,
)
from tf_lossscale.gradients.stats import GradientStats

SMALLEST_FLOAT16_SCALE = 2.0**-14
LARGEST_FLOAT16_SCALE = 2.0**15
_LARGEST_BFLOAT16_SCALE = 2.0**127
_READ = "_tfls_read_from_scaler"


def mark_read(scale: tf.Tensor) -> tf.Tensor:
    """Notes that this very tensor is a scale that a scaler had in force."""
    setattr(scale, _READ, True)
    return scale


def was_read(scale: tf.Tensor) -> bool:
    """Whether a scale is known to be a scaler's, and so neither a default nor a user's own."""
    return hasattr(scale, _READ)


def representable(scale: tf.Tensor, dtypes: Iterable[tf.DType]) -> tf.Tensor:
    """The float32 nearest to `scale` that seeds of all these types hold exactly."""
    dtypes = set(dtypes)
    if tf.float16 in dtypes:
        scale = tf.clip_by_value(scale, SMALLEST_FLOAT16_SCALE, LARGEST_FLOAT16_SCALE)
    if tf.bfloat16 in dtypes:
        return _rounded(tf.minimum(scale, _LARGEST_BFLOAT16_SCALE), dropped_bits=16)
    return _rounded(scale, dropped_bits=13) if tf.float16 in dtypes else scale


def _rounded(scale: tf.Tensor, dropped_bits: int) -> tf.Tensor:
    # Not a cast there and back, which XLA is free to leave out.
    bits = tf.bitcast(scale, tf.int32) + (1 << (dropped_bits - 1))
    return tf.bitcast(tf.bitwise.bitwise_and(bits, -(1 << dropped_bits)), tf.float32)


def is_finite(loss: Any) -> tf.Tensor:
    """Whether every value in a nest of losses is finite."""
    parts = [tf.reduce_all(tf.math.is_finite(part)) for part in tf.nest.flatten(loss)]
    return parts[0] if len(parts) == 1 else tf.reduce_all(parts)


class _InnerOverflow(threading.local):
    """Remembers an overflow in a gradient taken under another tape, as for a gradient penalty.

    Such a gradient goes into the next loss, whose NaN is then the scale's fault after all.
    """

    def __init__(self) -> None:
        self._by_graph: weakref.WeakKeyDictionary[tf.Graph, tf.Tensor] = weakref.WeakKeyDictionary()

    def account_for(self, stats: GradientStats) -> GradientStats:
        graph = tf.compat.v1.get_default_graph()
        earlier = self._by_graph.pop(graph, None)
        if earlier is not None:
            stats = stats._replace(loss_finite=stats.loss_finite | (earlier & ~stats.finite))
        if tape_is_recording():
            overflow = ~stats.finite & stats.loss_finite
            self._by_graph[graph] = overflow if earlier is None else overflow | earlier
        return stats

    def forget(self) -> None:
        self._by_graph.pop(tf.compat.v1.get_default_graph(), None)


inner_overflow = _InnerOverflow()
