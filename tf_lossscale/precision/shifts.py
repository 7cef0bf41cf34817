"""A float32 tensor as float16 values and a power of two.

    x  ~  values * unit,    with the unit such that    2^13 <= sum(values^2) < 2^15

By the Cauchy-Schwarz inequality, a sum of products of two such tensors' values is below 2^15,
however long it is, and so is each partial sum. That is half of what float16 holds.
"""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from tf_lossscale._tf.barriers import opaque
from tf_lossscale._tf.contexts import in_xla_context

Factors = list[tf.Tensor]
_ops = tf.raw_ops
_FRACTION_BITS, _BIAS = 52, 1023  # Of float64.
_LEAST_SUM = 13


class Shifted(NamedTuple):
    """`values` is float16, and `unit` a float64 scalar: the unit of a product may pass float32."""

    values: tf.Tensor
    unit: tf.Tensor


def unit_of(tensor: tf.Tensor) -> tf.Tensor:
    """Measures a tensor. inf and NaN are left out, so they spoil only what they do in float32."""
    finite = _ops.SelectV2(condition=_ops.IsFinite(x=tensor), t=tensor, e=tf.constant(0.0))
    # In float32 a square overflows from 2e19, and vanishes below 1e-19.
    return _unit(_ops.L2Loss(t=tf.cast(finite, tf.float64)))


def unit_of_softmax(tensor: tf.Tensor) -> tf.Tensor:
    """Needs no read, as the squares in each row add up to at most 1."""
    rows = tf.reduce_prod(tf.shape(tensor, tf.int64)[:-1])
    return _unit(tf.cast(rows, tf.float64) / 2)


def narrow(tensor: tf.Tensor, unit: tf.Tensor) -> Shifted:
    """Rounds a tensor."""
    return Shifted(tf.cast(times(tensor, factors(_ops.Reciprocal(x=unit))), tf.float16), unit)


def _unit(half_sum: tf.Tensor) -> tf.Tensor:
    """2^floor((E - 13) / 2), for a sum between 2^E and 2^(E + 1). A logarithm is not exact."""
    fraction, one = tf.constant(_FRACTION_BITS, tf.int64), tf.constant(1, tf.int64)
    biased = _ops.RightShift(x=tf.bitcast(half_sum, tf.int64), y=fraction)
    doubled = _ops.AddV2(x=biased, y=tf.constant(1 - _LEAST_SUM + _BIAS, tf.int64))
    return tf.bitcast(_ops.LeftShift(x=_ops.RightShift(x=doubled, y=one), y=fraction), tf.float64)


def factors(power: tf.Tensor) -> Factors:
    """A float64 power of two as two in float32, which may not hold it whole."""
    least, most = tf.constant(2.0**-126, tf.float64), tf.constant(2.0**126, tf.float64)

    def held(value: tf.Tensor) -> tf.Tensor:
        return _ops.Minimum(x=_ops.Maximum(x=value, y=least), y=most)

    first = held(power)
    parts = [tf.cast(part, tf.float32) for part in (first, held(_ops.RealDiv(x=power, y=first)))]
    # XLA would launch a kernel for each.
    return tf.unstack(opaque(tf.stack(parts), 0)) if in_xla_context() else parts


def times(tensor: tf.Tensor, parts: Factors) -> tf.Tensor:
    """The exact product, in float32."""
    # No part is 0, so either is a plain product. But Grappler regroups chains of `Mul`.
    multiply = _ops.Mul if in_xla_context() else _ops.MulNoNan
    tensor = tf.cast(tensor, tf.float32)
    for part in parts:
        tensor = multiply(x=tensor, y=part)
    return tensor
