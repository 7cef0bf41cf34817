"""Tiny models of four families, each with room for one faulty layer at any depth."""

import inspect

import numpy as np
import tensorflow as tf
from frameworks import DEFAULT_KERAS, keras_of

import tf_lossscale as tfls

HALF = "mixed_float16"
FAMILIES = ("dense", "convolutional", "recurrent", "attention")
DEPTH = 3


def blows_up(x):
    large = (tf.abs(x) + 1) * 1000
    return large * large / 1e4  # here


def variance_overflows(x):
    large = x * 300 + 300
    variance = tf.reduce_mean(tf.square(large), -1, keepdims=True)  # here
    return large * tf.math.rsqrt(variance + 1)


def root_of_zero(x):
    unused = tf.sqrt(tf.abs(x) + 1)
    return unused + tf.sqrt(x - tf.stop_gradient(x))  # here


def log_of_zero(x):
    unused = tf.math.log(tf.abs(x) + 1)
    return unused + tf.math.log(x - tf.stop_gradient(x))  # here


def steep(x):
    zero = (x - tf.stop_gradient(x)) / 4096
    return tf.stop_gradient(x) + zero * 4096  # here


def faint(x):
    zero = x - tf.stop_gradient(x)
    return tf.stop_gradient(x) + zero * 2.0**-20  # here


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if line.endswith("# here\n"))


def _blocks(family, keras):
    layers = keras.layers

    class Attention(layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.heads = layers.MultiHeadAttention(1, 4, dtype=HALF)

        def call(self, x):
            return x + self.heads(x, x, use_causal_mask=True)

    make, shape = {
        "dense": (lambda **o: layers.Dense(6, "tanh", **o), (6,)),
        "convolutional": (lambda **o: layers.Conv2D(3, 2, activation="tanh", **o), (5, 5, 2)),
        "recurrent": (lambda **o: layers.SimpleRNN(4, return_sequences=True, **o), (3, 4)),
        "attention": (Attention, (3, 4)),
    }[family]
    return [make(name=f"block{at}", dtype=HALF) for at in range(DEPTH)], shape


def planted(family, function=None, depth=1, version=DEFAULT_KERAS):
    """A model whose layer "planted" applies `function` after `depth` blocks, and a batch."""
    keras = keras_of(version)
    keras.utils.set_random_seed(depth)

    class Planted(keras.layers.Layer):
        def call(self, x):
            return function(x)

    blocks, shape = _blocks(family, keras)
    if function is not None:
        blocks.insert(depth, Planted(name="planted", dtype=HALF))
    head = [keras.layers.Flatten(dtype=HALF), keras.layers.Dense(2, name="head", dtype=HALF)]
    model = keras.Sequential([keras.Input(shape), *blocks, *head])
    random = np.random.default_rng(depth)
    x, y = (random.normal(size=size).astype(np.float32) for size in ((8, *shape), (8, 2)))
    return model, x, y


def loss_of(model, x, y):
    return tf.reduce_mean(tf.square(tf.cast(model(x, training=True), tf.float32) - y))


def gradient_step(model):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(model, x, y)
        return tape.gradient(loss, model.trainable_variables)

    return step


def diagnose_function(function, x, weights=(0.5, 1.0, 2.0), scale=1):
    """Diagnoses the sum of `function(weights, x)`, in float16."""
    w = tf.Variable(weights, name="w")

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.cast(function(tf.cast(w, tf.float16), x), tf.float32))
        return loss, tape.gradient(loss, w)

    return tfls.diagnose(tfls.rewrite(step, scale), tf.constant(x, tf.float16))


def bits(*owners):
    """The bytes of every variable in some models, optimizers, scalers and lists."""
    variables = [v for one in owners for v in (one if isinstance(one, list) else one.variables)]
    return [np.asarray(tf.convert_to_tensor(variable)).tobytes() for variable in variables]
