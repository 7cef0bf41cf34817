"""Values that a `tf.train.Checkpoint` holds for an object, though they are no children of it.

They are tensors in the file, under the object's path, and the file's object graph does not name
them. So `assert_consumed` passes whichever side lacks them, even where this library is absent.
TensorFlow has no hook for that, so importing this module wraps its functions.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.checkpoint import graph_view
from tensorflow.python.trackable.trackable_utils import escape_local_name

from tf_lossscale._tf import patches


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
_in_exports = contextvars.ContextVar("in_exports", default=False)
_being_restored = contextvars.ContextVar[Any]("being_restored", default=None)
_optional: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
# For each asynchronous checkpoint's view, the values of the saves that have yet to be written.
_queued: weakref.WeakKeyDictionary[Any, collections.deque[Any]] = weakref.WeakKeyDictionary()


def add_to_checkpoints(extra: Extra) -> None:
    """Has every checkpoint from now on save and restore these values. An export gets none."""
    _extras.append(extra)


@contextlib.contextmanager
def also_in_exports() -> Iterator[None]:
    """For a SavedModel that is written to go on training from."""
    token = _in_exports.set(True)
    try:
        yield
    finally:
        _in_exports.reset(token)


def track_optionally(owner: Any, child: Any, name: str) -> None:
    """Gives `owner` a child that is none of its weights, and that a checkpoint may lack."""
    owner._track_trackable(child, name, overwrite=True)
    _optional[owner] = name


def children_being_restored() -> tuple[set[str], bool]:
    """The saved object's children by name, and whether it has slots. For `_lookup_dependency`."""
    position = _being_restored.get()
    if position is None:
        return set(), False
    saved = position.object_proto
    return {child.local_name for child in saved.children}, bool(saved.slot_variables)


def _prefix(object_graph: Any, node_id: int, extra: Extra) -> str:
    """The start of the keys: the shortest path to the object, as in its variables' keys."""
    paths = {0: ""}
    for parent, node in enumerate(object_graph.nodes[:node_id]):
        for child in node.children:
            step = escape_local_name(child.local_name)
            paths.setdefault(child.node_id, f"{paths.get(parent)}{step}/")
    return f"{paths.get(node_id)}{extra.name}/"


def _collect(view: Any) -> list[tuple[Any, Extra, dict[str, tf.Tensor]]]:
    """The values as they are now, each with their owner and their kind."""
    found = []
    for owner in view.descendants():
        for extra in _extras:
            if extra.belongs_to(owner) and (values := extra.values_of(owner)):
                with tf.device("CPU:0"):
                    found.append((owner, extra, {key: tf.identity(x) for key, x in values.items()}))
    return found


def _serialize(serialize: Any, _: Any, args: Any, kwargs: Any) -> Any:
    result = serialize(*args, **kwargs)
    view, tensors, object_graph = args[0] if args else kwargs["graph_view"], result[0], result[3]
    # An export has a subclass of this view.
    if type(view) is graph_view.ObjectGraphView or _in_exports.get():
        found = _queued[view].popleft() if _queued.get(view) else _collect(view)
        node_ids = {id(one): at for at, one in enumerate(view.descendants() if found else ())}
        for owner, extra, values in found:
            prefix = _prefix(object_graph, node_ids[id(owner)], extra)
            # `None` stands for the tensors of no object, such as the object graph itself.
            tensors.setdefault(None, {}).update({prefix + name: x for name, x in values.items()})
    return result


def _save_later(save: Any, helper: Any, args: Any, kwargs: Any) -> Any:
    """Another thread writes an asynchronous checkpoint, while training goes on."""
    view = helper.checkpointer()._saver._graph_view
    queue = _queued.setdefault(view, collections.deque())
    queue.append(_collect(view))
    try:
        return save(*args, **kwargs)
    except Exception:
        queue.clear()
        raise


def _restore_children(queue_children: Any, _: Any, args: Any, kwargs: Any) -> Any:
    position = args[0]
    token = _being_restored.set(position)
    try:
        result = queue_children(*args, **kwargs)
    finally:
        _being_restored.reset(token)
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


patches.CHECKPOINTS.wrap("serialize_graph_view", _serialize)
patches.CHECKPOINTS.wrap("AsyncCheckpointHelper.save", _save_later)
patches.CHECKPOINTS.wrap("AsyncCheckpointHelper._write", _save_later)
patches.CHECKPOINTS.wrap("_queue_children_for_restoration", _restore_children)
