"""Finding the largest magnitude through its bits, the "peak", with ops that stay on a GPU.

Without its sign, a float's bits order like its magnitude, with NaN above inf. A floating-point
maximum may drop a NaN, as XLA's does, and reads a subnormal as zero.
"""

import math
from collections.abc import Sequence

import tensorflow as tf

from tf_lossscale._tf.contexts import in_xla_context

# Not int32, whose constants and reductions TensorFlow keeps on the host.
_BITS = {tf.float32: (tf.uint32, 2**31 - 1), tf.float64: (tf.int64, 2**63 - 1)}
_BITS |= dict.fromkeys((tf.float16, tf.bfloat16), (tf.uint16, 2**15 - 1))
#: Under XLA, a tensor with more values than this is first reduced to at most so many.
LONGEST_ROW = 4096


def peak(tensor: tf.Tensor, axis: int | None = None) -> tf.Tensor:
    """The bits of the largest magnitude in a tensor, and 0 for no values."""
    integer, mask = _BITS[tensor.dtype.base_dtype]
    bits = tf.bitwise.bitwise_and(tf.bitcast(tensor, integer), tf.constant(mask, integer))
    if not in_xla_context():
        bits = tf.cast(bits, tf.int64)  # The only integer that a GPU's own kernels reduce.
    found = tf.reduce_max(bits, axis)
    # The maximum of nothing is the lowest integer.
    return found if tensor.shape.num_elements() else tf.maximum(found, tf.constant(0, bits.dtype))


def _row(tensor: tf.Tensor) -> tf.Tensor:
    """A short vector with the tensor's largest magnitude.

    A long half is read through its own bits. XLA may widen it from the float32 that it was rounded
    from, which can be finite where the half that a branch is handed has overflowed.
    """
    count, dtype = tensor.shape.num_elements(), tensor.dtype.base_dtype
    if not count:
        return tf.reshape(magnitude(peak(tensor), dtype), [1])
    if count <= LONGEST_ROW:
        return tf.reshape(tensor, [count])
    # Down the columns, which XLA vectorises on a CPU.
    return magnitude(peak(tf.reshape(tensor, [-1, math.gcd(count, LONGEST_ROW)]), 0), dtype)


def peak_of_each(tensors: Sequence[tf.Tensor], wide: tf.DType) -> tf.Tensor:
    """The peaks of some tensors once they are widened to one type, as a vector.

    Left to itself, XLA launches a kernel to reduce a small tensor and two for a large one. As rows
    of one matrix, all share the last of these. On a CPU that matrix takes time to fill, which
    shows only in a model so small that every tensor fits a row.
    """
    tiny = all((tensor.shape.num_elements() or 0) <= LONGEST_ROW for tensor in tensors)
    if tiny or not in_xla_context():
        return tf.stack([peak(tf.cast(tensor, wide)) for tensor in tensors])
    rows = [tf.cast(_row(tensor), wide) for tensor in tensors]
    width = max(row.shape[0] for row in rows)
    padded = [part for row in rows for part in (row, tf.zeros([width - row.shape[0]], wide))]
    return peak(tf.reshape(tf.concat(padded, 0), [len(rows), width]), 1)


def magnitude(peaks: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The values that peaks of this float type stand for."""
    return tf.bitcast(tf.cast(peaks, _BITS[dtype][0]), dtype)
