"""Random small steps, with islands and misleading names: none is refused or rewritten wrongly."""

import random

import numpy as np
import oracle
import pytest
import tensorflow as tf
from hand_made import through
from oracle import TINY

BATCH, WIDTH = 8, 4
VARIABLE_NAMES = ["iteration", "iter", "dynamic_scale", "current_loss_scale", "ones", "total", "w"]
SCOPE_NAMES = ["gradient_tape", "gradients", "ones", "Adam", "grad_ys_0", "block"]
FUNCTION_NAMES = ["__backward_f", "__forward_f", "step", "step1", "update_state"]


def in_float32(fn):
    return lambda h: tf.cast(fn(tf.cast(h, tf.float32)), h.dtype)


ELEMENTWISE = [
    tf.sigmoid,
    tf.nn.softplus,
    tf.nn.elu,
    tf.nn.leaky_relu,
    tf.nn.silu,
    tf.sin,
    through(lambda dy: -0.5 * dy),
    in_float32(tf.nn.gelu),
    in_float32(tf.nn.softmax),
    in_float32(lambda h: tf.math.l2_normalize(h, 1)),
    in_float32(lambda h: h - tf.reduce_logsumexp(h, 1, keepdims=True) / 2),
    in_float32(lambda h: tf.math.cumprod(tf.sigmoid(h), 1)),
    in_float32(lambda h: tf.pow(tf.abs(h) + 1, 0.7)),
    in_float32(lambda h: tf.sort(h, 1) + h),
    lambda h: h / (1 + tf.abs(h)),
    lambda h: h * tf.ones_like(h) + tf.ones([WIDTH], h.dtype),
    lambda h: h + tf.ones([BATCH, WIDTH], h.dtype) * h[:1],
    lambda h: h - tf.reduce_max(h, 1, keepdims=True) / 2,
    lambda h: h + tf.stop_gradient(tf.sin(h) - h),
    lambda h: tf.where(h > 0, h, h * h),
    lambda h: tf.concat([h[:, 2:], h[:, :2] * 2], 1),
    lambda h: tf.pad(h[1:], [[0, 1], [0, 0]]) + h,
    lambda h: tf.stack(tf.unstack(h, WIDTH, 1)[::-1], 1),
    lambda h: tf.gather(h, [1, 0, 3, 3], axis=1),
    lambda h: tf.einsum("bi,bj->bi", h, tf.tanh(h)) / 2 + h,
]
# Each acts at the size that the gradients have, so a scaled input would change its result.
LIMIT = TINY / 64
ISLANDS = [
    through(lambda dy: tf.clip_by_value(dy, -LIMIT, LIMIT)),
    through(lambda dy: tf.clip_by_norm(dy / LIMIT, 1.0) * LIMIT),
    through(lambda dy: tf.tanh(dy / LIMIT) * LIMIT),
    through(lambda dy: dy * tf.cast(dy > 0, dy.dtype) + dy / 2),
    through(lambda dy: dy + LIMIT),
    lambda h: tf.reshape(tf.py_function(tf.sin, [h], h.dtype), h.shape),
    lambda h: tf.math.cumulative_logsumexp(h, 1),
]


class Maker:
    """Builds one random step. The same seed gives the same one in any type."""

    def __init__(self, run, seed):
        self.run, self.dice = run, random.Random(seed)
        self.numbers = np.random.default_rng(seed)

    def variable(self, value, **options):
        return tf.Variable(value, name=self.dice.choice(VARIABLE_NAMES), **options)

    def weight(self):
        values = self.numbers.normal(size=(WIDTH, WIDTH)).astype("float32") / 2
        self.weights.append(self.variable(values))
        return self.weights[-1]

    def function(self, fn):
        def named(*args):
            return fn(*args)

        named.__name__ = self.dice.choice(FUNCTION_NAMES)
        return tf.function(named, autograph=False)

    def scoped(self, fn):
        name = self.dice.choice(SCOPE_NAMES)

        def inside(h):
            with tf.name_scope(name):
                return tf.identity(fn(h), name="grad_ys_0")

        return inside

    def dense(self):
        reuse = self.weights and self.dice.random() < 0.3
        weight = self.dice.choice(self.weights) if reuse else self.weight()
        return lambda h: tf.tanh(h @ tf.cast(weight, h.dtype))

    def block(self, depth, leaves):
        """A random function from activations to activations."""
        kind = self.dice.choice(["dense", "leaf"] + ["nested"] * 3 * bool(depth))
        if kind != "nested":
            return self.dense() if kind == "dense" else self.dice.choice(leaves)
        first, second = self.block(depth - 1, leaves), self.block(depth - 1, leaves)

        def loop(h):
            body = lambda i, h: (i + 1, tf.ensure_shape(first(h), h.shape))  # noqa: E731
            return second(tf.while_loop(lambda i, _: i < 2, body, (0, h))[1])

        return self.dice.choice(
            [
                lambda h: second(first(h)),
                lambda h: first(h) + second(h),
                lambda h: first(h) * tf.tanh(second(h)) + h,
                lambda h: tf.cond(tf.size(h) > 0, lambda: first(h), lambda: second(h)),
                self.function(lambda h: second(first(h))),
                self.scoped(lambda h: second(first(h))),
                lambda h: second(tf.recompute_grad(tf.tanh)(first(h))),
                loop,
            ]
        )

    def island(self):
        """A block around an island. All of it may run at true size, so it is in float32."""
        island, rest = self.dice.choice(ISLANDS), self.block(1, ELEMENTWISE[:6] + ISLANDS[:5])
        return in_float32(self.dice.choice([island, lambda h: island(rest(h))]))

    def model(self):
        dice, self.weights = self.dice, []
        blocks = [self.block(2, ELEMENTWISE)] + [self.island() for _ in range(dice.randint(0, 2))]
        blocks = [self.dense(), *dice.sample(blocks, len(blocks))]
        weights, given = self.weights, dice.random() < 0.4
        optimizer = dice.choice(
            [
                lambda: tf.compat.v1.train.MomentumOptimizer(0.1, 0.5),
                lambda: tf.compat.v1.train.GradientDescentOptimizer(0.1),
                lambda: tf.keras.optimizers.SGD(0.1, global_clipnorm=1.0),
            ]
        )()

        def slots():
            if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
                return optimizer.variables
            # Its `variables()` sorts by names that hold a counter, so "w_1000" precedes "w_999".
            names = optimizer.get_slot_names()
            return [optimizer.get_slot(weight, name) for name in names for weight in weights]

        self.run.model(weights, slots)

        def train(x, gain, rate):
            with tf.GradientTape() as tape:
                hidden = tf.cast(x, self.run.dtype)
                for fn in blocks:
                    hidden = tf.reshape(fn(hidden), [BATCH, WIDTH])
                error = tf.square(tf.cast(hidden, tf.float32) - 1)
                target = error if given else tf.reduce_mean(error) * gain
            seed = tf.fill(error.shape, gain / (BATCH * WIDTH)) if given else None
            grads = tape.gradient(target, weights, seed, unconnected_gradients="zero")
            optimizer.apply_gradients(zip([g * rate / TINY for g in grads], weights, strict=True))

        return self.function(train) if dice.random() < 0.3 else train

    def step(self):
        models = [self.model()]
        # Under the registered pass a function that trains is a step of its own.
        if not hasattr(models[0], "python_function") and self.dice.random() < 0.5:
            second = self.model()
            models.append(getattr(second, "python_function", second))
        cursor = self.variable(0)
        self.run.cursors.append(cursor)

        def step(x, gains):
            batch, rate = x[cursor % 2], 0.99 ** tf.cast(cursor, tf.float32)
            for at, train in enumerate(models):
                train(batch, gains[at], rate)
            cursor.assign_add(1)

        return tf.autograph.experimental.do_not_convert(step)


def check(seed):
    x = tf.constant(np.random.default_rng(seed).normal(size=(2, BATCH, WIDTH)), tf.float32)
    oracle.check(lambda run: Maker(run, seed).step(), x)


@pytest.mark.parametrize("seed", range(20))
def test_random_step(seed):
    check(seed)
