"""Random training steps, at random magnitudes, get float32's gradients under autocast."""

import numpy as np
import pytest
import tensorflow as tf
from narrowed import error, normal

import tf_lossscale as tfls

SIDE = 16


def normalized(h, size):
    """Brings `h` back to about 1, given about how large it is."""
    h = h / size
    return h * tf.math.rsqrt(tf.reduce_mean(tf.square(h), -1, keepdims=True) + 0.1)


def convolved(h, w):
    filters = tf.stack([w, tf.transpose(w)])[None]
    return tf.reshape(tf.nn.conv2d(tf.reshape(h, [2, 2, -1, SIDE]), filters, 1, "SAME"), h.shape)


PRODUCTS = [
    tf.matmul,
    lambda h, w: tf.transpose(tf.matmul(w, h, transpose_b=True)),
    lambda h, w: tf.reshape(tf.einsum("bti,oi->bto", tf.reshape(h, [2, -1, SIDE]), w), h.shape),
    lambda h, w: tf.reshape(tf.reshape(h, [2, -1, SIDE]) @ w, h.shape),
    convolved,
]
ACTIVATIONS = [tf.identity, tf.tanh, tf.nn.gelu, tf.nn.silu, tf.nn.softmax, tf.square]
HOLDERS = [
    lambda fn: fn,
    tf.function,
    lambda fn: lambda h: tf.cond(tf.reduce_max(h) > 0, lambda: fn(h), lambda: h),
    lambda fn: (
        lambda h: tf.while_loop(
            lambda i, _: i < 2, lambda i, h: (i + 1, fn(h)), (0, h), maximum_iterations=2
        )[1]
    ),
]


def random_layer(random):
    """A weight, and a layer whose operands are each anywhere from 1e-12 to 1e12."""
    product, activation, holder = map(random.choice, (PRODUCTS, ACTIVATIONS, HOLDERS))
    inputs, weights = (float(size) for size in 10 ** random.uniform(-12, 12, 2))
    weight = tf.Variable(normal(SIDE, SIDE, seed=random.integers(999), size=weights / 4))
    skip = float(random.integers(2))

    def layer(h):
        return skip * h + activation(normalized(product(h * inputs, weight), inputs * weights))

    return weight, holder(layer)


@pytest.mark.filterwarnings("ignore:The step .* stores gradients")
@pytest.mark.parametrize("seed", range(6))
def test_random_step(seed):
    random = np.random.default_rng(seed)
    weights, layers = zip(*(random_layer(random) for _ in range(3)), strict=True)
    size, scale = float(10 ** random.uniform(-6, 6)), 2.0 ** int(random.integers(-10, 20))
    found = [tf.Variable(tf.zeros_like(weight)) for weight in weights]

    @tf.function(jit_compile=seed % 3 == 0)
    def step(h):
        with tf.GradientTape() as tape:
            for layer in layers:
                h = layer(h)
            loss = tf.reduce_mean(h * normal(*h.shape, seed=1)) * size
        for variable, gradient in zip(found, tape.gradient(loss, weights), strict=True):
            variable.assign(gradient)

    x = normal(2 * SIDE, SIDE)
    narrowed = tfls.rewrite(step, scale, autocast=True)
    narrowed(x)
    got = [variable.numpy() for variable in found]
    step(x)
    assert narrowed.plan.autocast.share > 0.5
    for one, wanted in zip(got, found, strict=True):
        assert 2e-5 < error(one, wanted) < 1e-2
