"""What a step records about single gradients: their names, sizes and kinds of fault."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

# Records about single gradients have a fixed size, since XLA cannot resize a variable and a
# checkpoint may be restored before the gradients are known.
AMAX_RECORD_SIZE = 2048
_KINDS_PER_WORD = 31
KIND_WORDS = 512
_KINDS = {1: "inf", 2: "nan"}

_names_by_fingerprint: dict[int, tuple[str, ...]] = {}


def fingerprint(names: Sequence[str]) -> int:
    """A number that stands for a list of gradient names in a variable, in any process."""
    digest = hashlib.blake2b("\n".join(names).encode(), digest_size=7).digest()
    number = int.from_bytes(digest, "little")
    _names_by_fingerprint[number] = tuple(names)
    return number


def names_of(number: int) -> tuple[str, ...]:
    """The names behind a fingerprint; none until this process has built the same step."""
    return _names_by_fingerprint.get(number, ())


def fit(vector: tf.Tensor, size: int) -> tf.Tensor:
    """The vector, cut or padded with zeros to `size`."""
    if vector.shape == [size]:
        return vector
    return tf.concat([vector, tf.zeros([size], vector.dtype)], 0)[:size]


def pack_kinds(per_tensor_amax: tf.Tensor) -> tf.Tensor:
    """Two bits for each gradient: finite, inf or NaN."""
    bad = tf.cast(~tf.math.is_finite(per_tensor_amax), tf.int64)
    kinds = bad + tf.cast(tf.math.is_nan(per_tensor_amax), tf.int64)
    rows = tf.reshape(fit(kinds, KIND_WORDS * _KINDS_PER_WORD), [KIND_WORDS, _KINDS_PER_WORD])
    return tf.reduce_sum(rows * 4 ** np.arange(_KINDS_PER_WORD, dtype=np.int64), axis=1)


def unpack_kinds(words: np.ndarray) -> dict[int, str]:
    """The position of each bad gradient, and "inf" or "nan"."""
    kinds = ((words[:, None] >> 2 * np.arange(_KINDS_PER_WORD)) & 3).ravel()
    return {int(at): _KINDS.get(int(kinds[at]), "nan") for at in np.flatnonzero(kinds)}
