"""Running a pass over parts of a list of tensors, with the results of a pass over the whole."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import numpy as np
import tensorflow as tf

#: A pass's new tensors, or none if it only measures, and a vector with each tensor's amax.
Results = tuple[list[tf.Tensor], tf.Tensor]
Key = TypeVar("Key", bound=Hashable)


def by_key(keys: Sequence[Key], run: Callable[[Key, list[int]], Results]) -> Results:
    """Calls `run` with each distinct key and its positions, and puts the results back in order."""
    groups: dict[Key, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    parts = [run(key, positions) for key, positions in groups.items()]
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(np.concatenate(list(groups.values())))
    tensors = [tensor for part, _ in parts for tensor in part]
    amaxes = tf.gather(tf.concat([amax for _, amax in parts], 0), order)
    return [tensors[at] for at in order] if tensors else [], amaxes
