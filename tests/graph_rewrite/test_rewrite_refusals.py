"""What the pass cannot prove right, it refuses, with the graph as it was."""

import numpy as np
import pytest
import tensorflow as tf
from rewrite_bench import Bench, batch

import tf_lossscale as tfls


def through(backward):
    @tf.custom_gradient
    def identity(x):
        return tf.identity(x), backward

    return identity


NOT_LINEAR = {
    "clip_by_value": lambda dy: tf.clip_by_value(dy, -0.1, 0.1),
    "clip_by_norm": lambda dy: tf.clip_by_norm(dy, 0.1),
    "sign": tf.sign,
    "square": lambda dy: dy * dy,
    "noise": lambda dy: dy + tf.random.normal(tf.shape(dy), dtype=dy.dtype),
    "threshold": lambda dy: tf.where(tf.abs(dy) > 0.01, dy, tf.zeros_like(dy)),
    "branch": lambda dy: tf.cond(tf.reduce_max(dy) > 0.01, lambda: dy, lambda: dy * 2),
    "python": lambda dy: tf.reshape(tf.numpy_function(np.tanh, [dy], dy.dtype), tf.shape(dy)),
}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", NOT_LINEAR)
def test_custom_gradient_that_is_not_linear(name, nested):
    bench = Bench()
    first, second = bench.weight(), bench.weight()

    def model(x):
        return bench.dense(through(NOT_LINEAR[name])(bench.dense(x, first)), second)

    model = tf.function(model) if nested else model
    step = tfls.rewrite(bench.step(lambda x: bench.loss(model(x))))
    before = bench.values()
    with pytest.raises(tfls.RewriteError, match=r"at op '.+'.*linear.*LossScaler\.gradient"):
        step(batch())
    assert (bench.values() == before).all()


def test_nothing_to_rewrite():
    with pytest.raises(tfls.RewriteError, match="nothing to rewrite"):
        tfls.rewrite(lambda x: x * tf.ones([4], name="ones"))(batch())


def test_step_that_we_scale_already():
    weight, scaler, optimizer = tf.Variable(1.0), tfls.LossScaler(), tf.keras.optimizers.SGD()
    with pytest.raises(tfls.RewriteError, match="already scaled by tf_lossscale"):
        tfls.rewrite(lambda: scaler.minimize(optimizer, lambda: weight * 2, [weight]))()


def test_step_that_is_rewritten_already():
    bench = Bench()
    weight = bench.weight()
    step = tfls.rewrite(bench.step(lambda x: bench.loss(bench.dense(x, weight))))
    with pytest.raises(tfls.RewriteError, match="one scaler must be in force"):
        tfls.rewrite(step)
    with pytest.raises(tfls.RewriteError, match="one scaler must be in force"):
        tfls.rewrite(lambda x: step(x))(batch())


def test_step_that_keras_scales_already():
    weight = tf.Variable(1.0)
    optimizer = tf.keras.mixed_precision.LossScaleOptimizer(tf.keras.optimizers.SGD())
    scale = getattr(optimizer, "get_scaled_loss", None) or optimizer.scale_loss

    def step():
        with tf.GradientTape() as tape:
            loss = scale(weight * 2)
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    with pytest.raises(tfls.RewriteError, match="auto_scale_loss=False"):
        tfls.rewrite(step)()


def test_gradient_stored_in_a_table():
    weight = tf.Variable(1.0)
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

    def step():
        with tf.GradientTape() as tape:
            loss = weight * weight
        table.insert(tf.constant(1, tf.int64), tape.gradient(loss, weight))

    with pytest.raises(tfls.RewriteError, match="in a table"):
        tfls.rewrite(step)()


def test_backward_pass_in_a_function_of_a_dataset():
    bench = Bench()
    weight = bench.weight()

    def add(total, x):
        return total + bench.gradients_of(lambda x: bench.loss(bench.dense(x, weight)), x)[0]

    def step(x):
        weight.assign_sub(tf.data.Dataset.from_tensors(x).reduce(tf.zeros([4, 4]), add))

    with pytest.raises(tfls.RewriteError, match=r"iter\(dataset\)"):
        tfls.rewrite(step)(batch())


def test_refused_session_graph_is_unchanged():
    with tf.Graph().as_default() as graph:
        weight = tf.Variable(1.0)
        loss = through(tf.sign)(weight * 2) * 3
        train_op = tf.compat.v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        before = graph.as_graph_def()
        with pytest.raises(tfls.RewriteError, match="Sign"):
            tfls.v1.rewrite_graph(train_op)
        assert graph.as_graph_def() == before


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ((tfls.Backoff(),), {}, TypeError, "step function first"),
        ((abs, "bakoff"), {}, ValueError, "backoff"),
        ((abs,), {"loss": tf.constant(1.0)}, TypeError, "function of the step's result"),
    ],
)
def test_bad_arguments(arguments, options, error, words):
    with pytest.raises(error, match=words):
        tfls.rewrite(*arguments, **options)
