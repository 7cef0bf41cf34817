"""The ways in which a half-precision result can fail its float32 twin."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_lossscale.diagnosis.magnitudes import MATERIAL, SMALLEST, peak
from tf_lossscale.precision.dtypes import HALVES

#: Up to this, each type holds every whole number.
LAST_WHOLE = {tf.float16: 2048, tf.bfloat16: 256}
# An activation whose largest value is below this keeps three bits or fewer.
_FAINT = 8 * SMALLEST
# A larger constant is a table, in which a few values near 0 or 1 are no matter.
_MOST_IN_A_CONSTANT = 16


class Symptom(NamedTuple):
    """How a result fails.

    Attributes:
        kind: As in `Finding`.
        dtype: The result's type.
        true, held: The worst element, as it should be and as it is.
        marred: The twin, with only this failure in it.
    """

    kind: str
    dtype: tf.DType
    true: float
    held: float
    marred: np.ndarray | None

    @property
    def is_infinite(self) -> bool:
        """Whether the result is inf or NaN, and not merely wrong."""
        return not math.isfinite(self.held)


def symptom_of(
    result: tf.Tensor, twin: tf.Tensor, *, is_gradient: bool, is_constant: bool
) -> Symptom | None:
    """What is wrong with an op's result, if more is than rounding. A gradient may be scaled."""
    if not result.dtype.is_floating or result is twin or result.shape != twin.shape:
        return None
    held, true = np.asarray(result), np.asarray(twin)
    largest = peak(held)
    if not math.isfinite(largest):
        kind = "bad_constant" if is_constant else "scale_too_high" if is_gradient else "overflow"
        return _where(~np.isfinite(held) & np.isfinite(true), kind, held, true)
    if is_gradient or result.dtype not in HALVES:
        return None
    is_a_count = is_constant and true.size == 1
    if largest >= LAST_WHOLE[result.dtype] and not is_a_count and _is_whole(true):
        return _where(
            (held != true) & (abs(true) > LAST_WHOLE[result.dtype]), "rounded", held, true
        )
    if is_constant and (true.size <= _MOST_IN_A_CONSTANT or true.min() == true.max()):
        wide = held.astype(np.float32)
        # One minus a constant just below 1 is as small as an epsilon, and as easily lost.
        lost = (abs(wide - true) > MATERIAL * abs(true)) | ((abs(wide) == 1) & (wide != true))
        return _where(lost, "bad_constant", held, true)
    if result.dtype == tf.float16 and largest <= _FAINT and 0 < peak(true) < _FAINT:
        rounded = true.astype(np.float16)
        return _where(rounded != true, "underflow", rounded, true)
    return None


def _is_whole(array: np.ndarray) -> bool:
    flat = array.reshape(-1)
    return all(np.array_equal(part, np.rint(part)) for part in (flat[:64], flat))


def _where(wrong: np.ndarray, kind: str, held: np.ndarray, true: np.ndarray) -> Symptom | None:
    if not wrong.any():
        return None
    worst = np.argmax(abs(true[wrong]))
    dtype = tf.as_dtype(held.dtype)
    marred = np.where(wrong, held.astype(true.dtype), true)
    return Symptom(kind, dtype, float(true[wrong][worst]), float(held[wrong][worst]), marred)


def may_be_rounded(tensor: tf.Tensor) -> bool:
    """Whether it has a half type and holds what a damaged value becomes: 0, 1 or infinity."""
    if tensor.dtype not in HALVES:
        return False
    return bool(np.isin(abs(np.asarray(tensor).astype(np.float32)), (0, 1, math.inf)).any())
