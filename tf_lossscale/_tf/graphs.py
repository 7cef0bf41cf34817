"""Hearing of a graph being traced, serialized or added to."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf import patches


def graph_transforms() -> list[Callable[[Any], None]]:
    """TensorFlow's registry of passes over each newly traced function graph."""
    return patches.GRAPH_PASSES.registry()


def edit_when_serialized(graph: tf.Graph, edit: Callable[[tf.compat.v1.GraphDef], None]) -> None:
    """Has `edit` change each `GraphDef` made of this one graph. A Session does not read those."""
    reference = weakref.ref(graph)

    def serialize(*args: Any, **kwargs: Any) -> Any:
        graph_def, version = tf.Graph._as_graph_def(reference(), *args, **kwargs)
        edit(graph_def)
        return graph_def, version

    patches.SERIALIZED_GRAPHS.put(graph, "_as_graph_def", serialize)


def watch_collection(graph: tf.Graph, key: str, callback: Callable[[Any], Any]) -> None:
    """Calls back on each member of a graph's collection, present or future."""

    class Watched(list[Any]):
        def append(self, member: Any) -> None:
            callback(member)
            super().append(member)

    members = graph.get_collection(key)
    patches.NEW_SAVERS.registry(graph)[key] = Watched()
    for member in members:
        graph.add_to_collection(key, member)
