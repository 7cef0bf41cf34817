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
    count = vector.shape.num_elements()
    if count is not None and count >= size:
        return vector if count == size else vector[:size]
    # Not `tf.pad`, which has no GPU kernel for int64.
    padded = tf.concat([vector, tf.zeros([size - (count or 0)], vector.dtype)], 0)
    return padded[:size] if count is None else padded


def pack_kinds(per_tensor_amax: tf.Tensor) -> tf.Tensor:
    """Two bits for each gradient: finite, inf or NaN."""
    # XLA runs this on every step, so only the words in use are computed.
    count = per_tensor_amax.shape.num_elements()
    words = min(-(-count // _KINDS_PER_WORD), KIND_WORDS) if count else KIND_WORDS
    rows = tf.reshape(fit(per_tensor_amax, words * _KINDS_PER_WORD), [words, _KINDS_PER_WORD])
    ones = 4 ** np.arange(_KINDS_PER_WORD, dtype=np.int64)
    kinds = tf.where(tf.math.is_nan(rows), 2 * ones, ones)
    return fit(tf.reduce_sum(tf.where(tf.math.is_finite(rows), 0 * ones, kinds), 1), KIND_WORDS)


def unpack_kinds(words: np.ndarray) -> dict[int, str]:
    """The position of each bad gradient, and "inf" or "nan"."""
    kinds = ((words[:, None] >> 2 * np.arange(_KINDS_PER_WORD)) & 3).ravel()
    return {int(at): _KINDS.get(int(kinds[at]), "nan") for at in np.flatnonzero(kinds)}
