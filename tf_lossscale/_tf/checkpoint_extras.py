"""Values that a `tf.train.Checkpoint` holds for an object, though they are no children of it.

They are tensors in the file, under the object's path, and the file's object graph does not name
them. So `assert_consumed` passes whichever side lacks them, even where this library is absent.
TensorFlow has no hook for that, so importing this module wraps two of its functions.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import wrapt
from tensorflow.python.checkpoint import graph_view, restore, save_util
from tensorflow.python.trackable.trackable_utils import escape_local_name


class Extra(NamedTuple):
    """One kind of values.

    Attributes:
        name: What follows the object's path in their keys.
        belongs_to: Whether an object may have such values.
        values_of: The arrays or variables to save for it, by name.
        receive: Gets it when it is restored, with the saved values. There may be none.
    """

    name: str
    belongs_to: Callable[[Any], bool]
    values_of: Callable[[Any], Mapping[str, Any]]
    receive: Callable[[Any, dict[str, np.ndarray]], None]


_extras: list[Extra] = []
_optional: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def add_to_checkpoints(extra: Extra) -> None:
    """Has every checkpoint from now on save and restore these values. An export gets none."""
    _extras.append(extra)


def track_optionally(owner: Any, child: Any, name: str) -> None:
    """Gives `owner` a child that is none of its weights, and that a checkpoint may lack."""
    owner._track_trackable(child, name, overwrite=True)
    _optional[owner] = name


def _prefix(object_graph: Any, node_id: int, extra: Extra) -> str:
    """The start of the keys: the shortest path to the object, as in its variables' keys."""
    paths = {0: ""}
    for parent, node in enumerate(object_graph.nodes[:node_id]):
        for child in node.children:
            step = escape_local_name(child.local_name)
            paths.setdefault(child.node_id, f"{paths[parent]}{step}/")
    return f"{paths[node_id]}{extra.name}/"


def _serialize(serialize: Any, _: Any, args: Any, kwargs: Any) -> Any:
    result = serialize(*args, **kwargs)
    view, tensors, object_graph = args[0] if args else kwargs["graph_view"], result[0], result[3]
    # An export has a subclass of this view.
    if type(view) is not graph_view.ObjectGraphView:
        return result
    for node_id, owner in enumerate(view.descendants()):
        for extra in _extras:
            if extra.belongs_to(owner) and (values := extra.values_of(owner)):
                prefix = _prefix(object_graph, node_id, extra)
                with tf.device("CPU:0"):
                    added = {prefix + name: tf.identity(value) for name, value in values.items()}
                # `None` stands for the tensors of no object, such as the object graph itself.
                tensors.setdefault(None, {}).update(added)
    return result


def _restore_children(queue_children: Any, _: Any, args: Any, kwargs: Any) -> Any:
    result = queue_children(*args, **kwargs)
    position = args[0]
    checkpoint, owner = position.checkpoint, position.trackable
    for extra in _extras:
        if extra.belongs_to(owner):
            prefix = _prefix(checkpoint.object_graph_proto, position.proto_id, extra)
            extra.receive(owner, _read(checkpoint, prefix))
    _excuse_optional_child(position)
    return result


def _read(checkpoint: Any, prefix: str) -> dict[str, np.ndarray]:
    keys = [key for key in checkpoint.dtype_map if key.startswith(prefix)]
    if not keys:
        return {}
    reader = tf.train.load_checkpoint(checkpoint.save_path_string)
    return {key.removeprefix(prefix): np.asarray(reader.get_tensor(key)) for key in keys}


def _excuse_optional_child(position: Any) -> None:
    """Counts an optional child that the file lacks as matched, if anything else is."""
    owner, matched = position.trackable, position.checkpoint.object_by_proto_id
    # Not every object in a checkpoint can be hashed.
    name = next((name for one, name in list(_optional.items()) if one is owner), None)
    saved = (child.local_name for child in position.object_proto.children)
    if name is not None and name not in saved and len(matched) > 1:
        for part in graph_view.ObjectGraphView(owner._lookup_dependency(name)).descendants():
            matched[-id(part)] = part


wrapt.wrap_function_wrapper(save_util, "serialize_graph_view", _serialize)
wrapt.wrap_function_wrapper(restore, "_queue_children_for_restoration", _restore_children)
