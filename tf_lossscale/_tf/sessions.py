"""How a Session was configured, and what it runs."""

from __future__ import annotations

import functools
from collections.abc import Callable

import tensorflow as tf
from tensorflow.python.client.session import BaseSession

from tf_lossscale._tf import patches


def rewrites_to_half_precision(session: tf.compat.v1.Session) -> bool:
    """Whether Grappler's `auto_mixed_precision`, or one of its kin, is on in a Session."""
    return asks_for_half_precision(session._config)


def asks_for_half_precision(config: tf.compat.v1.ConfigProto | None) -> bool:
    """The same for a `ConfigProto`, or for `None`."""
    if config is None:
        return False
    options = config.graph_options.rewrite_options
    switched_on = [
        field.name
        for field, value in options.ListFields()
        if value in (options.ON, options.AGGRESSIVE)
    ]
    named = [*switched_on, *options.optimizers, *(one.name for one in options.custom_optimizers)]
    return any(name.startswith("auto_mixed_precision") for name in named)


def before_fetching(graph: tf.Graph, callback: Callable[[tf.Operation], None]) -> None:
    """Calls back with each op of this graph that a Session is about to fetch."""
    is_fetchable = graph.is_fetchable

    @functools.wraps(is_fetchable)
    def announcing(fetch: tf.Operation | tf.Tensor) -> bool:
        callback(getattr(fetch, "op", fetch))
        return bool(is_fetchable(fetch))

    patches.SESSION_FETCHES.put(graph, "is_fetchable", announcing)


def running_session() -> tf.compat.v1.Session | None:
    """The Session whose `run` is under way in this thread, or `None`."""
    return patches.RUNNING_SESSION.innermost(BaseSession)
