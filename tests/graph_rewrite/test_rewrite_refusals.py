"""What cannot be made safe is refused, with the graph as it was."""

import re

import pytest
import tensorflow as tf
from rewrite_bench import Bench, batch

import tf_lossscale as tfls


def refused(words):
    """A refusal that names a line of this file, its reason and the way out."""
    pattern = rf"{re.escape(__file__)}:\d+\).*{words}.*LossScaler\.gradient"
    return pytest.raises(tfls.RewriteError, match=pattern)


def test_nothing_to_rewrite():
    with refused("nothing to rewrite"):
        tfls.rewrite(lambda x: x * tf.ones([4], name="ones"))(batch())


def test_step_that_we_scale_already():
    weight, scaler, optimizer = tf.Variable(1.0), tfls.LossScaler(), tf.keras.optimizers.SGD()
    with refused("already scaled by tf_lossscale"):
        tfls.rewrite(lambda: scaler.minimize(optimizer, lambda: weight * 2, [weight]))()


def test_step_that_is_rewritten_already():
    bench = Bench()
    weight = bench.weight()
    step = tfls.rewrite(bench.step(lambda x: bench.loss(bench.dense(x, weight))))
    with refused("one scaler must be in force"):
        tfls.rewrite(step)
    with refused("one scaler must be in force"):
        tfls.rewrite(lambda x: step(x))(batch())


def test_step_that_keras_scales_already():
    weight = tf.Variable(1.0)
    optimizer = tf.keras.mixed_precision.LossScaleOptimizer(tf.keras.optimizers.SGD())
    scale = getattr(optimizer, "get_scaled_loss", None) or optimizer.scale_loss

    def step():
        with tf.GradientTape() as tape:
            loss = scale(weight * 2)
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    with refused("auto_scale_loss=False"):
        tfls.rewrite(step)()


def test_gradient_stored_in_a_table():
    weight = tf.Variable(1.0)
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

    def step():
        with tf.GradientTape() as tape:
            loss = weight * weight
        table.insert(tf.constant(1, tf.int64), tape.gradient(loss, weight))

    with refused("in a table"):
        tfls.rewrite(step)()


def test_backward_pass_in_a_function_of_a_dataset():
    bench = Bench()
    weight = bench.weight()

    def add(total, x):
        return total + bench.gradients_of(lambda x: bench.loss(bench.dense(x, weight)), x)[0]

    def step(x):
        weight.assign_sub(tf.data.Dataset.from_tensors(x).reduce(tf.zeros([4, 4]), add))

    with refused(r"iter\(dataset\)"):
        tfls.rewrite(step)(batch())


def test_weight_trained_from_a_gradient_that_is_differentiated_again():
    weight = tf.Variable(2.0, name="weight")

    def step():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = tf.sin(weight * weight)
            gradient = inner.gradient(loss, weight)
            penalty = tf.square(gradient)
        weight.assign_sub(gradient + outer.gradient(penalty, weight))

    with refused("weight weight is trained from a gradient that is also differentiated"):
        tfls.rewrite(step)()
    assert float(weight) == 2


def test_gradient_written_to_a_variable_chosen_at_run_time():
    first, second = tf.Variable(1.0), tf.Variable(2.0)

    def step(flag):
        with tf.GradientTape() as tape:
            loss = first * second
        handle = tf.cond(flag, lambda: first.handle, lambda: second.handle)
        tf.raw_ops.AssignSubVariableOp(resource=handle, value=tape.gradient(loss, first))

    with refused("chosen at run time"):
        tfls.rewrite(step)(tf.constant(True))


def test_refused_session_graph_is_unchanged():
    with tf.Graph().as_default() as graph:
        weight = tf.Variable(1.0)
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
        train_op = table.insert(tf.constant(1, tf.int64), tf.gradients(weight * weight, weight)[0])
        before = graph.as_graph_def()
        with refused("in a table"):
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
