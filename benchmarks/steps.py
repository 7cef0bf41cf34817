"""One Adam step on a float16 model, built with each way of scaling. Needs Keras 3."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

import tf_lossscale as tfls
from benchmarks.shapes import Shape

UNSCALED = "No scaling"
BUILT_IN = "Keras's `LossScaleOptimizer`"
WRAPPER = "`tfls.keras.LossScaleOptimizer`"
REWRITE = "`tfls.rewrite`"


class Network(NamedTuple):
    """Weights, and their loss as a function of a batch."""

    weights: list[Any]
    loss: Callable[..., tf.Tensor]


class Step(NamedTuple):
    """A training step, its Adam, and the optimizer that it calls: that Adam or its wrapper."""

    run: Any
    inner: Any
    outer: Any


def three_layers() -> Network:
    """Three dense layers on a batch of 32, so small that a step's time is its count of ops.

    Its batch is one number that multiplies fixed inputs: 1 for a clean step, inf for a bad one.
    """
    tf.keras.utils.set_random_seed(0)
    layers = [tf.keras.layers.Dense(n, "tanh", dtype="mixed_float16") for n in (32, 32, 8)]
    model = tf.keras.Sequential([tf.keras.Input([32]), *layers])
    inputs, targets = tf.random.normal([32, 32]), tf.random.uniform([32, 8], -1, 1)

    def loss(factor):
        return tf.reduce_mean(tf.square(tf.cast(model(inputs * factor), tf.float32) - targets))

    return Network(model.trainable_variables, loss)


def stand_in(shapes: list[Shape]) -> Network:
    """Weights whose backward pass only gives each a float16 gradient, and costs next to nothing.

    Its batch is one number that multiplies the gradients: 1 for a clean step, inf for a bad one.
    """
    weights = [tf.keras.Variable("zeros", shape, "float32") for shape in shapes]
    stored = [tf.Variable(tf.cast(tf.random.normal(s, stddev=1e-3), tf.float16)) for s in shapes]

    def loss(factor):
        @tf.custom_gradient
        def network(*halves):
            def backward(upstream):
                upstream = tf.cast(upstream * factor, tf.float16)
                return [upstream * gradient for gradient in stored]

            return tf.constant(1.0), backward

        return network(*[tf.cast(weight, tf.float16) for weight in weights])

    return Network(weights, loss)


def make_step(way: str, network: Network, compiled: bool) -> Step:
    """A step that takes a batch and returns the loss. Every way starts from a scale of 2^15."""
    optimizer = inner = tf.keras.optimizers.Adam()
    if way == BUILT_IN:
        optimizer = tf.keras.optimizers.LossScaleOptimizer(inner)
    elif way == WRAPPER:
        optimizer = tfls.keras.LossScaleOptimizer(inner)
    optimizer.build(network.weights)

    @tf.function(jit_compile=compiled)
    def step(*batch):
        with tf.GradientTape() as tape:
            loss = network.loss(*batch)
            scaled = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled, network.weights), network.weights)
        return loss

    return Step(tfls.rewrite(step) if way == REWRITE else step, inner, optimizer)
