"""A step that is not scaled, or that applies nothing, says so."""

import contextlib
import warnings

import numpy as np
import pytest
import tensorflow as tf
from hand_made import gradient

import tf_lossscale as tfls


@contextlib.contextmanager
def said():
    """The messages of our warnings, once the block has ended."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "This step has no float16 op")
        yield messages
    messages += [str(one.message) for one in caught if one.category is RuntimeWarning]


def training(weight):
    return lambda x: weight.assign_sub(gradient(lambda w: w * x, weight))


def test_each_stall_warns_once_and_as_soon_as_it_is_one():
    step = tfls.rewrite(training(tf.Variable(1.0)), tfls.LossScaler(patience=5))
    with said() as messages:
        for x in [np.nan] * 20 + [0.5] * 3 + [np.nan] * 17:
            step(tf.constant(x))
    assert [message.partition(",")[0] for message in messages] == [
        "Training has stalled: 5 of 5 steps skipped",
        "Training has stalled: 25 of 28 steps skipped",
    ]


def test_the_registered_pass_warns_of_a_stall_when_it_ends():
    with said() as messages, tfls.enable_graph_rewrite(tfls.LossScaler(patience=2)):
        step = tf.function(training(tf.Variable(1.0)))
        for _ in range(3):
            step(tf.constant(np.nan))
    assert len(messages) == 1
    assert "has stalled" in messages[0]


def test_a_healthy_lambda_warns_of_nothing(caplog):
    with said() as messages:
        tfls.rewrite(training(tf.Variable(1.0)))(tf.constant(0.5))
    assert messages == []
    assert "AutoGraph" not in caplog.text


def test_fit_that_runs_eagerly():
    model = tf.keras.Sequential([tf.keras.Input([2]), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    x, y = np.ones([4, 2]), np.zeros([4, 1])
    with said() as messages:
        with tfls.enable_graph_rewrite():
            model.fit(x, y, batch_size=2, verbose=0)
        with tfls.enable_graph_rewrite():
            model.evaluate(x, y, verbose=0)
        model.fit(x, y, verbose=0)
    eager, idle = messages
    assert "run_eagerly=True" in eager
    assert "no training function was traced" in idle


def by_hand(weight):
    def step(x):
        error = tf.cast(weight, tf.float16) * tf.cast(x, tf.float16) - 1
        weight.assign_sub(tf.reduce_sum(tf.cast(error, tf.float32) * x))

    return step


def summed_over_a_dataset(weight):
    def add(total, x):
        return total + gradient(lambda w: w * x, weight)

    return lambda x: weight.assign_sub(tf.data.Dataset.from_tensors(x).reduce(0.0, add))


@pytest.mark.parametrize(
    ("build", "words"), [(by_hand, "no backward pass"), (summed_over_a_dataset, "iter(dataset)")]
)
def test_the_registered_pass_says_when_it_leaves_training_unscaled(build, words):
    with said() as messages, tfls.enable_graph_rewrite():
        tf.function(build(tf.Variable(1.0)))(tf.ones([2]))
    assert len(messages) == 1
    assert words in messages[0]


def test_the_registered_pass_says_that_it_cannot_see_a_sessions_graph():
    with tf.Graph().as_default(), said() as messages, tfls.enable_graph_rewrite():
        pass
    assert len(messages) == 1
    assert "v1.rewrite_graph" in messages[0]


@pytest.mark.parametrize("kind", ["returned", "summed", "one of two returned"])
def test_unapplied_gradients_warn_once_and_the_caller_can_skip(kind):
    first, second = tf.Variable([1.0]), tf.Variable([1.0])
    total = tf.Variable([0.0], trainable=False)

    @tfls.rewrite
    def step(x):
        grads = gradient(lambda weights: weights[0] * weights[1] * x, [first, second])
        if kind == "summed":
            total.assign_add(grads[1])
        elif kind == "one of two returned":
            first.assign_sub(grads[0])
        return None if kind == "summed" else grads[1]

    applied = []
    with said() as messages:
        for x in ([0.5], [np.inf, 1.0], 0.5):
            step(tf.constant(x))
            applied.append(bool(step.scaler.last_applied))
    assert applied == [True, False, True]
    assert len(messages) == 1
    assert "last_applied" in messages[0]


def test_gradients_that_are_applied_and_returned_do_not_warn():
    weight = tf.Variable(1.0)

    @tfls.rewrite
    def step(x):
        grad = gradient(lambda w: w * x, weight)
        weight.assign_sub(grad)
        return grad

    with said() as messages:
        step(tf.constant(0.5))
    assert messages == []


def test_a_penalty_in_float16_is_in_the_plan_and_needs_no_warning():
    weight = tf.Variable(1.0)

    @tfls.rewrite
    def step(x):
        def penalty(weight):
            slope = gradient(lambda x: tf.tanh(tf.cast(weight, x.dtype) * x), x)
            return tf.square(tf.cast(slope, tf.float32))

        weight.assign_sub(gradient(penalty, weight))

    with said() as messages:
        step(tf.constant(0.5, tf.float16))
    assert messages == []
    assert len(step.plan.unscaled) == 1
