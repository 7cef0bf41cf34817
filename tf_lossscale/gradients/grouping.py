"""Running a pass over parts of a list of tensors, with the results of a pass over the whole."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import numpy as np
import tensorflow as tf

#: A pass's new tensors, or none if it only measures, and a vector with each tensor's amax.
Results = tuple[list[tf.Tensor], tf.Tensor]
Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")


def by_key(
    keys: Sequence[Key], run: Callable[[Key, list[int]], tuple[list[Item], tf.Tensor]]
) -> tuple[list[Item], tf.Tensor]:
    """Calls `run` with each distinct key and its positions, and puts the results back in order."""
    groups: dict[Key, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    parts = [run(key, positions) for key, positions in groups.items()]
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(np.concatenate(list(groups.values())))
    items = [item for part, _ in parts for item in part]
    amaxes = tf.gather(tf.concat([amax for _, amax in parts], 0), order)
    return [items[at] for at in order] if items else [], amaxes


def beside(tensor: tf.Tensor) -> contextlib.AbstractContextManager[object]:
    """Puts new ops on a tensor's device, if it has one."""
    return tf.device(tensor.device) if tensor.device else contextlib.nullcontext()
