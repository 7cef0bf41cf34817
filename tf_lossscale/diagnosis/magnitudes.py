"""Summaries of how large a tensor's values are, and what float16 would lose of them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_lossscale.diagnosis.frames import Site

LARGEST = 65504.0
SMALLEST_NORMAL = 2.0**-14
SMALLEST = 2.0**-24
#: A gradient loses a material part of its value when underflow changes it by more than this.
MATERIAL = 0.05

#: The exponent of each bin of a histogram: float32's own.
EXPONENTS = np.arange(256) - 127
_SQUARES = 2.0 * 4.0**EXPONENTS
_MOST_SAMPLES = 1 << 15
_CHUNK = 1 << 20


def peak(array: np.ndarray) -> float:
    """The largest magnitude, which is NaN if any value is."""
    if not array.size:
        return 0.0
    if array.dtype.itemsize == 2 and array.dtype.kind not in "iu":
        # NumPy compares half types slowly. Their bits sort the same way, with NaN on top.
        return float((array.view(np.uint16) & np.uint16(0x7FFF)).max().view(array.dtype))
    return max(float(array.max()), -float(array.min()))


def finite_peak(array: np.ndarray) -> float:
    """The largest magnitude among the finite values."""
    largest = peak(array)
    return largest if math.isfinite(largest) else peak(array[np.isfinite(array)])


def distance(array: np.ndarray, other: np.ndarray | None = None, factor: float = 1.0) -> float:
    """The Euclidean norm of `array - factor * other`, whose squares may not fit float32."""
    if other is not None and array.shape != other.shape:
        return math.inf
    total, flat = 0.0, array.reshape(-1)
    for start in range(0, flat.size, _CHUNK):
        part = flat[start : start + _CHUNK].astype(np.float64)
        if other is not None:
            part -= np.multiply(other.reshape(-1)[start : start + _CHUNK], factor, dtype=np.float64)
        total += float(np.einsum("i,i", part, part))
    return math.sqrt(total)


def histogram(array: np.ndarray) -> tuple[np.ndarray, float]:
    """The count of each exponent in an even sample, and how many values each one stands for."""
    stride = array.size // _MOST_SAMPLES + 1
    while math.gcd(stride, array.size) > 1:  # Or it would keep to a few channels.
        stride += 1
    sample = array.reshape(-1)[::stride].astype(np.float32)
    counts = np.bincount(sample.view(np.uint32) >> 23 & 255, minlength=256).astype(np.uint16)
    counts[[0, 255]] = 0  # Zeros and non-finite values have no exponent.
    return counts, array.size / max(sample.size, 1)


@dataclasses.dataclass(eq=False)
class Flow:
    """The summary of one tensor, most often of a backward pass, at its true size in float32.

    Attributes:
        parents: The gradients that it was computed from.
        dtype: Its type in the real step.
        counts, weight: Its histogram. A list of tensors has none.
        peak, finite_peak: Its largest magnitude, and its largest finite one.
        energy: About the sum of its squares.
        scale: What the real step has multiplied it by.
        in_island: It does not change with the scale.
    """

    site: Site
    parents: Sequence[Flow]
    dtype: tf.DType
    counts: np.ndarray | None = None
    weight: float = 0.0
    peak: float = 0.0
    finite_peak: float = 0.0
    energy: float = 0.0
    scale: float = 1.0
    in_island: bool = False

    @classmethod
    def of(cls, site: Site, parents: Sequence[Flow], dtype: tf.DType, twin: tf.Tensor) -> Flow:
        """Summarizes the twin's value of a tensor."""
        if not dtype.is_floating:
            return cls(site, parents, dtype, energy=sum(parent.energy for parent in parents))
        array = np.asarray(twin)
        counts, weight = histogram(array)
        energy = weight * float(counts @ _SQUARES)
        largest = peak(array)
        finite = largest if math.isfinite(largest) else finite_peak(array)
        return cls(site, parents, dtype, counts, weight, largest, finite, energy)


@dataclasses.dataclass(frozen=True)
class Loss:
    """The share of a gradient that underflow takes, and the tensor in which most of it goes."""

    share: float = 0.0
    culprit: Flow | None = None


def estimate_losses(flows: Sequence[Flow], scale: float) -> dict[Flow, Loss]:
    """What each gradient would lose at a scale, in its own rounding and in that of its sources."""
    squared_errors = {
        (is_half, in_island): np.minimum(_SQUARES, (smallest / factor) ** 2 / 12)
        for is_half, smallest in ((True, SMALLEST), (False, 2.0**-125))
        for in_island, factor in ((True, 1.0), (False, scale))
    }
    losses: dict[Flow, Loss] = {}
    for flow in flows:
        loss = Loss()
        if total := sum(parent.energy for parent in flow.parents):
            parts = [losses[parent].share ** 2 * parent.energy for parent in flow.parents]
            worst = flow.parents[parts.index(max(parts))]
            loss = Loss(math.sqrt(sum(parts) / total), losses[worst].culprit)
        if flow.counts is not None and flow.energy:
            errors = squared_errors[flow.dtype == tf.float16, flow.in_island]
            own = math.sqrt(flow.weight * float(flow.counts @ errors) / flow.energy)
            if own > loss.share:
                loss = Loss(own, loss.culprit if loss.share > MATERIAL else flow)
        losses[flow] = loss
    return losses
