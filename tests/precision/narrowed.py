"""Holds what autocast computes against float32."""

import numpy as np
import tensorflow as tf

import tf_lossscale as tfls

#: Rounding to float16 moves a tensor by about 2e-4, and float32's own noise is about 1e-7.
ROUNDED = 2e-5, 2e-3


def normal(*shape, seed=0, size=1.0):
    return tf.constant(np.random.default_rng(seed).normal(size=shape) * size, tf.float32)


def error(got, wanted):
    got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def assert_rounded(got, wanted):
    """Each tensor is close to float32's, and not so close that it could have been float32."""
    for one, other in zip(tf.nest.flatten(got), tf.nest.flatten(wanted), strict=True):
        assert one.dtype == np.float32
        assert ROUNDED[0] < error(one, other) < ROUNDED[1]


def with_gradients(fn):
    """Adds the gradients of a weighted sum of `fn`'s result."""

    def both(*arguments):
        with tf.GradientTape() as tape:
            tape.watch(arguments)
            result = fn(*arguments)
        weights = tf.random.stateless_normal(tf.shape(result), [1, 2], alg="philox")
        return result, tape.gradient(result, arguments, weights)

    return both


def check(fn, *arguments, compiled=False, share=1.0, **options):
    """Gives the plan."""
    plain = tf.function(fn, jit_compile=compiled, **options)
    narrowed = tfls.autocast(plain)
    assert_rounded(narrowed(*arguments), plain(*arguments))
    assert narrowed.plan.share == share
    return narrowed.plan
