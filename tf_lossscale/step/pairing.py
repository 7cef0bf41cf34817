"""Pairing a scaler's `unscale` with the `scale` before it.

Another thread or worker may move the scale in between, so the two share one read of it.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_lossscale._tf.control_flow import in_v1_control_flow

_traced: weakref.WeakSet[Any] = weakref.WeakSet()


class _Reading(NamedTuple):
    scale: tf.Tensor
    unscaled: bool


class _Readings(threading.local):
    """Each scaler's latest read in this thread, from scaling a loss until the update."""

    def __init__(self) -> None:
        self._latest: weakref.WeakKeyDictionary[Any, _Reading] = weakref.WeakKeyDictionary()

    def _usable(self, scaler: Any) -> _Reading | None:
        reading = self._latest.get(scaler)
        if reading is None:
            return None
        if not tf.is_symbolic_tensor(reading.scale):
            # A function may have made a step since, which Python does not hear of.
            return reading if tf.executing_eagerly() and scaler not in _traced else None
        here = reading.scale.graph is tf.compat.v1.get_default_graph()
        return reading if here and not in_v1_control_flow(reading.scale.op) else None

    def for_scaling(self, scaler: Any, read: Callable[[], tf.Tensor | None]) -> tf.Tensor | None:
        """The scale for a loss. In a graph, all the losses of a step share the first one's."""
        reading = self._usable(scaler)
        if reading is not None and not reading.unscaled and not tf.executing_eagerly():
            return reading.scale
        scale = read()
        if scale is not None:
            self._latest[scaler] = _Reading(scale, unscaled=False)
        return scale

    def for_unscaling(self, scaler: Any) -> tf.Tensor | None:
        """The scale that the latest loss got, if that is known."""
        reading = self._usable(scaler)
        if reading is None:
            return None
        self._latest[scaler] = reading._replace(unscaled=True)
        return reading.scale

    def forget(self, scaler: Any) -> None:
        """Ends the step."""
        note_use(scaler)
        self._latest.pop(scaler, None)


def note_use(scaler: Any) -> None:
    """Remembers whether a graph reads or moves this scaler's scale."""
    if not tf.executing_eagerly():
        _traced.add(scaler)


readings = _Readings()
