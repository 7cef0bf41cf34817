"""Finding the largest magnitude through its bits, the "peak", with ops that stay on a GPU.

Without its sign, a float's bits order like its magnitude, with NaN above inf. A floating-point
maximum may drop a NaN, as XLA's does, and reads a subnormal as zero.
"""

import tensorflow as tf

from tf_lossscale._tf.contexts import in_xla_context

# Not int32, whose constants and reductions TensorFlow keeps on the host.
_BITS = {tf.float32: (tf.uint32, 2**31 - 1), tf.float64: (tf.int64, 2**63 - 1)}


def peak(tensor: tf.Tensor, axis: int | None = None) -> tf.Tensor:
    """The bits of the largest magnitude in a float32 or float64 tensor, and 0 for no values."""
    integer, mask = _BITS[tensor.dtype.base_dtype]
    bits = tf.bitwise.bitwise_and(tf.bitcast(tensor, integer), tf.constant(mask, integer))
    if not in_xla_context():
        bits = tf.cast(bits, tf.int64)  # The only integer that a GPU's own kernels reduce.
    found = tf.reduce_max(bits, axis)
    # The maximum of nothing is the lowest integer.
    return found if tensor.shape.num_elements() else tf.maximum(found, tf.constant(0, bits.dtype))


def magnitude(peaks: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The values that peaks of this float type stand for."""
    return tf.bitcast(tf.cast(peaks, _BITS[dtype][0]), dtype)
