"""The fused ops' twin, made of stock TensorFlow ops.

It follows kernels/core/element.h step by step, and gives the same bits.
"""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tf_lossscale.gradients.grouping import Results, by_key
from tf_lossscale.gradients.peaks import magnitude, peak_of_each

_FLOAT32 = np.finfo(np.float32)
#: Unscales a tensor, widening it first if need be.
Divider = Callable[[tf.Tensor], tf.Tensor]


def wide_type(dtype: tf.DType) -> tf.DType:
    """The type that a gradient is unscaled in."""
    return tf.float64 if dtype == tf.float64 else tf.float32


def widen(tensor: tf.Tensor) -> tf.Tensor:
    """Half types as float32, others as they are."""
    return tf.cast(tensor, wide_type(tensor.dtype))


def _divider(scale: tf.Tensor, peaks: tf.Tensor, dtype: tf.DType) -> Divider:
    """Division by `scale`, as multiplications, which every device rounds alike."""
    scale = tf.stop_gradient(scale)
    # No peak has every bit set, but the optimizers cannot know. Given a constant scale they
    # would merge the two factors into a subnormal, which reads as zero, or drop a factor of 1,
    # which flushes.
    usable = tf.reduce_all(tf.not_equal(peaks, np.invert(peaks.dtype.as_numpy_dtype(0))))
    usable &= (scale >= _FLOAT32.tiny) & (scale <= _FLOAT32.max)
    scale = tf.where(usable, scale, np.nan)
    guard = tf.where(scale > 2.0**126, 0.25, 1.0)
    # XLA's float32 division on a GPU is approximate. Rounding a float64 one is not.
    inverse = tf.cast(1 / tf.cast(scale * guard, tf.float64), dtype)
    guard = tf.cast(guard, dtype)
    # Neither factor is 0, so this is a plain product. But Grappler regroups chains of `Mul`.
    multiply = tf.raw_ops.MulNoNan
    return lambda values: multiply(x=multiply(x=widen(values), y=guard), y=inverse)


def _as_amax(magnitudes: tf.Tensor) -> tf.Tensor:
    if magnitudes.dtype == tf.float64:
        held = tf.minimum(magnitudes, float(_FLOAT32.max))
        magnitudes = tf.cast(tf.where(tf.math.is_finite(magnitudes), held, magnitudes), tf.float32)
    return tf.stop_gradient(tf.where(tf.math.is_nan(magnitudes), np.nan, magnitudes))


def _scan(tensors: Sequence[tf.Tensor], scale: tf.Tensor | None) -> tuple[list[Divider], tf.Tensor]:
    def of_one_type(dtype: tf.DType, positions: list[int]) -> tuple[list[Divider], tf.Tensor]:
        peaks = peak_of_each([tensors[at] for at in positions], dtype)
        if scale is None:
            return [], _as_amax(magnitude(peaks, dtype))
        divide = _divider(scale, peaks, dtype)
        return [divide] * len(positions), _as_amax(divide(magnitude(peaks, dtype)))

    return by_key([wide_type(tensor.dtype.base_dtype) for tensor in tensors], of_one_type)


def measure(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Each tensor's largest magnitude, as one float32 vector."""
    return _scan(tensors, None)[1]


def dividers(tensors: Sequence[tf.Tensor], scale: tf.Tensor) -> tuple[list[Divider], tf.Tensor]:
    """`unscale`, with each division left for the caller to make."""
    return _scan(tensors, tf.ensure_shape(scale, []))


def unscale(tensors: Sequence[tf.Tensor], scale: tf.Tensor) -> Results:
    """The tensors divided by `scale`, and the largest magnitude of each result."""
    each, amaxes = dividers(tensors, scale)
    return [divide(tensor) for divide, tensor in zip(each, tensors, strict=True)], amaxes


def backward(upstream: Sequence[tf.Tensor | None], scale: tf.Tensor) -> list[tf.Tensor | None]:
    """The gradient of `unscale`, which the fused op borrows.

    A backward graph is built later than its op, perhaps for XLA or for export.
    """
    given = [tf.convert_to_tensor(gradient) for gradient in upstream if gradient is not None]
    divided = iter(unscale(given, scale)[0] if given else [])
    return [None if gradient is None else next(divided) for gradient in upstream]
