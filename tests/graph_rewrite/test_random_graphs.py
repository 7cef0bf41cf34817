"""Random small steps: none is rewritten wrongly, and nearly all are accepted."""

import random

import numpy as np
import tensorflow as tf
from rewrite_bench import BATCH, SCALE, TINY, WIDTH, Bench, distance, movement, spoilt

import tf_lossscale as tfls

GRAPHS = 40


@tf.custom_gradient
def reverse_gradient(x):
    return tf.identity(x), lambda dy: -0.5 * dy


def in_float32(fn):
    return lambda h: tf.cast(fn(tf.cast(h, tf.float32)), h.dtype)


ELEMENTWISE = [
    tf.sigmoid,
    tf.nn.softplus,
    tf.nn.elu,
    tf.nn.leaky_relu,
    tf.nn.silu,
    tf.sin,
    reverse_gradient,
    in_float32(tf.nn.gelu),
    in_float32(tf.nn.softmax),
    in_float32(lambda h: tf.math.l2_normalize(h, 1)),
    in_float32(lambda h: h - tf.reduce_logsumexp(h, 1, keepdims=True)),
    in_float32(lambda h: tf.math.cumprod(tf.sigmoid(h), 1)),
    in_float32(lambda h: tf.pow(tf.abs(h) + 1, 0.7)),
    in_float32(lambda h: tf.sort(h, 1) + h),
    lambda h: h / (1 + tf.abs(h)),
    lambda h: h * tf.ones_like(h) + tf.ones([WIDTH], h.dtype),
    lambda h: h - tf.reduce_max(h, 1, keepdims=True) / 2,
    lambda h: h + tf.stop_gradient(tf.round(h) - h),
    lambda h: tf.where(h > 0, h, h * h),
    lambda h: tf.concat([h[:, 2:], h[:, :2] * 2], 1),
    lambda h: tf.pad(h[1:], [[0, 1], [0, 0]]) + h,
    lambda h: tf.stack(tf.unstack(h, WIDTH, 1)[::-1], 1),
    lambda h: tf.gather(h, [1, 0, 3, 3], axis=1),
    lambda h: tf.einsum("bi,bj->bi", h, tf.tanh(h)) / 2 + h,
]


def block(b, dice, depth):
    """A random function from activations to activations."""
    kind = dice.choice(["dense", "elementwise"] + ["nested"] * 3 * bool(depth))
    if kind == "elementwise":
        return dice.choice(ELEMENTWISE)
    if kind == "dense":
        weight = dice.choice(b.weights) if dice.random() < 0.3 else b.weight()
        return lambda h: b.dense(h, weight)
    first, second = block(b, dice, depth - 1), block(b, dice, depth - 1)

    def loop(h):
        body = lambda i, h: (i + 1, tf.ensure_shape(first(h), h.shape))  # noqa: E731
        return second(tf.while_loop(lambda i, _: i < 2, body, (0, h))[1])

    return dice.choice(
        [
            lambda h: second(first(h)),
            lambda h: first(h) + second(h),
            lambda h: first(h) * tf.tanh(second(h)) + h,
            lambda h: tf.cond(h[0, 0] > 0, lambda: first(h), lambda: second(h)),
            tf.function(lambda h: second(first(h))),
            lambda h: second(tf.recompute_grad(tf.tanh)(first(h))),
            loop,
        ]
    )


def random_step(b, seed):
    dice = random.Random(seed)
    weight = b.weight()
    blocks = [block(b, dice, 2) for _ in range(dice.randint(1, 2))]
    regularised = dice.random() < 0.3

    def loss(x):
        hidden = b.dense(x, weight)
        for fn in blocks:
            hidden = tf.reshape(fn(hidden), [BATCH, WIDTH])
        return b.loss(hidden) + (TINY * tf.nn.l2_loss(weight) / 100 if regularised else 0.0)

    optimizer = dice.choice(
        [
            lambda: tf.compat.v1.train.MomentumOptimizer(0.1, 0.5),
            lambda: tf.compat.v1.train.GradientDescentOptimizer(0.1),
            lambda: tf.keras.optimizers.SGD(0.1, global_clipnorm=1.0),
        ]
    )
    step = b.step(loss, optimizer())
    return dice.choice([step, step, lambda x, inner=tf.function(step): inner(x)])  # noqa: B008


def check(seed):
    """Whether the step was accepted. It fails if it was, and is wrong."""
    bench, twin = Bench(), Bench(hand_scale=SCALE)
    step = tfls.rewrite(random_step(bench, seed), SCALE)
    try:
        moved = movement(bench, step, 2)
    except tfls.RewriteError:
        return False
    assert distance(moved, movement(twin, tf.function(random_step(twin, seed)), 2)) < 1e-4, seed
    before = bench.bits()
    step(spoilt())
    assert bench.bits() == before, seed
    assert step.scaler.report().skipped_steps == 1, seed
    return True


def test_none_is_wrong_and_nearly_all_are_accepted():
    assert np.mean([check(seed) for seed in range(GRAPHS)]) >= 0.95
