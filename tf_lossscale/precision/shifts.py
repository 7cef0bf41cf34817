"""A float32 tensor as float16 values and a power of two.

    x  ~  values * unit,    with the unit such that    2^13 <= sum(values^2) < 2^15

By the Cauchy-Schwarz inequality, a sum of products of two such tensors' values is below 2^15,
however long it is, and so is each partial sum. That is half of what float16 holds.
"""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

_ops = tf.raw_ops
_FRACTION_BITS, _BIAS = 52, 1023  # Of float64.
_LEAST_SUM = 13


class Shifted(NamedTuple):
    """`values` is float16, and `unit` a float64 scalar: the unit of a product may pass float32."""

    values: tf.Tensor
    unit: tf.Tensor


def narrow(tensor: tf.Tensor) -> Shifted:
    """Measures a tensor, and rounds it."""
    unit = _unit(_half_sum_of_squares(tensor))
    return Shifted(tf.cast(_times(tensor, _ops.Reciprocal(x=unit)), tf.float16), unit)


def restore(values: tf.Tensor, unit: tf.Tensor) -> tf.Tensor:
    """The float32 tensor that these values stand for."""
    return _times(tf.cast(values, tf.float32), unit)


def _half_sum_of_squares(tensor: tf.Tensor) -> tf.Tensor:
    """Leaves out inf and NaN, so that they spoil only what they would spoil in float32."""
    finite = _ops.SelectV2(condition=_ops.IsFinite(x=tensor), t=tensor, e=tf.constant(0.0))
    # In float32 a square overflows from 2e19, and vanishes below 1e-19.
    return _ops.L2Loss(t=tf.cast(finite, tf.float64))


def _unit(half_sum: tf.Tensor) -> tf.Tensor:
    """2^floor((E - 13) / 2), for a sum between 2^E and 2^(E + 1). A logarithm is not exact."""
    fraction, one = tf.constant(_FRACTION_BITS, tf.int64), tf.constant(1, tf.int64)
    biased = _ops.RightShift(x=tf.bitcast(half_sum, tf.int64), y=fraction)
    doubled = _ops.AddV2(x=biased, y=tf.constant(1 - _LEAST_SUM + _BIAS, tf.int64))
    return tf.bitcast(_ops.LeftShift(x=_ops.RightShift(x=doubled, y=one), y=fraction), tf.float64)


def _times(tensor: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """The exact product with a power of two, in two steps, as float32 may not hold the factor."""
    least, most = tf.constant(2.0**-126, tf.float64), tf.constant(2.0**126, tf.float64)

    def held(value: tf.Tensor) -> tf.Tensor:
        return _ops.Minimum(x=_ops.Maximum(x=value, y=least), y=most)

    first = held(factor)
    for part in first, held(_ops.RealDiv(x=factor, y=first)):
        # No part is 0, so this is a plain product. But Grappler regroups chains of `Mul`.
        tensor = _ops.MulNoNan(x=tensor, y=tf.cast(part, tf.float32))
    return tensor
