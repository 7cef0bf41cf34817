"""A float32 step gets a forecast of autocast's errors, and a step under autocast is judged so."""

import numpy as np
import pytest
import tensorflow as tf
from frameworks import DEFAULT_KERAS, adapter_of, keras_of, needs_estimator

import tf_lossscale as tfls

pytestmark = pytest.mark.filterwarnings("ignore:The step .* returns or stores gradients")

RANDOM = np.random.default_rng(0)
# Far beyond float16, which autocast does not mind.
X = tf.constant(RANDOM.normal(size=(32, 32)) * 1e6, tf.float32)
START = RANDOM.normal(size=(2, 32, 32)).astype(np.float32)


def loss_of(x, first, second):
    hidden = x @ first
    return tf.reduce_mean(tf.square(hidden @ second + hidden @ first))


def step_and_weights(around=lambda function: function):
    weights = [tf.Variable(START[at], name=name) for at, name in enumerate(["first", "second"])]
    forward = around(lambda x: loss_of(x, *weights))

    def step(x):
        with tf.GradientTape() as tape:
            loss = forward(x)
        return tape.gradient(loss, weights)

    return step


@pytest.fixture(scope="module")
def errors():
    """Those of the real step under autocast."""
    step = step_and_weights()
    pairs = zip(tfls.rewrite(step, 8, autocast=True)(X), step(X), strict=True)
    found = [np.linalg.norm(np.float64(a) - b) / np.linalg.norm(np.float64(b)) for a, b in pairs]
    assert 1e-5 < min(found) <= max(found) < 1e-2
    return found


@pytest.mark.parametrize("around", [lambda function: function, tf.function], ids=["flat", "nested"])
def test_a_float32_step_gets_a_forecast(around, errors):
    diagnosis = tfls.diagnose(step_and_weights(around), X)
    text = " ".join(str(diagnosis).split())
    assert diagnosis.findings == [] and "Scales from" not in text
    assert "has no float16" in text and "`autocast=True` would run 100% of" in text
    assert [diagnosis._errors[name] for name in ("first", "second")] == pytest.approx(errors, 0.05)


@pytest.mark.parametrize("is_called", [False, True])
def test_a_step_under_autocast_is_judged_as_it_is_narrowed(is_called, errors):
    step = tfls.rewrite(step_and_weights(), 8, autocast=True)
    diagnosis = tfls.diagnose((lambda x: step(x)) if is_called else step, X)
    assert diagnosis.findings == [] and "Autocast runs" in str(diagnosis)
    assert "at a scale of 8." in str(diagnosis) and "no float16" not in str(diagnosis)
    assert [diagnosis._errors[name] for name in ("first", "second")] == pytest.approx(errors, 0.05)


def test_a_keras_model_under_autocast():
    keras = keras_of(DEFAULT_KERAS)
    model = keras.Sequential([keras.Input([32]), keras.layers.Dense(32)])
    model.compile("sgd", "mse")
    adapter_of(DEFAULT_KERAS).rewrite_model(model, 8, autocast=True)
    diagnosis = tfls.diagnose(model.train_step, (X, X))
    assert diagnosis.findings == [] and "Autocast runs 100% of" in str(diagnosis)
    assert 1e-5 < max(diagnosis._errors.values()) < 1e-2


def test_a_step_that_autocast_would_leave_alone_gets_no_errors():
    w = tf.Variable(2.0)

    def step():
        with tf.GradientTape() as tape:
            loss = w * w
        return tape.gradient(loss, w)

    text = str(tfls.diagnose(step))
    assert "has no float16" in text and "%" not in text


@needs_estimator
@pytest.mark.parametrize("autocast", [False, True])
def test_an_estimator(autocast, errors, tmp_path):
    def model_fn(features, mode):
        weights = [tf.compat.v1.get_variable(f"w{at}", initializer=START[at]) for at in range(2)]
        loss = loss_of(features, *weights)
        train_op = tf.compat.v1.train.GradientDescentOptimizer(0.0).minimize(loss)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    if autocast:
        model_fn = tfls.v1.rewrite_model_fn(model_fn, 8, autocast=True)
    x = X.numpy()
    estimator = tf.estimator.Estimator(model_fn, str(tmp_path))
    diagnosis = tfls.v1.diagnose(estimator, lambda: tf.constant(x))
    assert diagnosis.findings == [] and ("Autocast runs" in str(diagnosis)) == autocast
    assert diagnosis._errors["w1"] == pytest.approx(errors[1], 0.05)
