"""A run that does not learn says so, and a run that does is left in peace."""

import contextlib
import math
import warnings

import pytest
import tensorflow as tf
from modes import MODES, running

import tf_lossscale as tfls

INF, NAN = math.inf, math.nan


@contextlib.contextmanager
def said():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(one.message) for one in caught if one.category is RuntimeWarning]


def drive(amaxes, mode="function", rule=None, patience=10):
    """The warnings of a run with these gradients, where NaN stands for a bad loss too."""
    with running(mode) as run, said() as messages:
        scaler = tfls.LossScaler(rule, patience=patience)
        step = run.compile(
            lambda x: scaler.update(tfls.GradientStats.from_amax(x, ~tf.math.is_nan(x))), []
        )
        for amax in amaxes:
            step(amax)
    return messages


@pytest.mark.parametrize("mode", MODES)
def test_each_stall_warns_once(mode):
    messages = drive([1] + [NAN] * 25 + [1] * 25 + [NAN] * 25, mode)
    assert ["has stalled" in one for one in messages] == [True, True]


@pytest.mark.parametrize("pattern", [[1] + [NAN] * 9, [1, NAN, NAN], [1] + [INF] * 5], ids=str)
def test_skipping_most_steps_for_long_is_one_stall(pattern):
    (message,) = drive((pattern * 40)[:120])
    assert "has stalled" in message


@pytest.mark.parametrize(
    ("amaxes", "rule"),
    [
        ([INF] * 100 + [1] * 20, tfls.Backoff(initial_scale=2.0**120)),
        ([1] + [INF] * 100 + [1] * 20, tfls.Backoff(initial_scale=2.0**120)),
        ([1, INF] * 60, tfls.Backoff(growth_interval=1)),
        (([1] * 20 + [NAN] * 9) * 4, None),
        ([0, 0, 0, 1] * 30, None),
    ],
    ids=["start-up", "a later search", "every other step", "bursts", "some zeros"],
)
def test_a_run_that_learns_hears_nothing(amaxes, rule):
    assert drive(amaxes, rule=rule) == []


@pytest.mark.parametrize("mode", MODES)
def test_gradients_that_stay_zero_warn_once(mode):
    (message,) = drive([1] * 3 + [0] * 50, mode)
    assert "too small for float16" in message


@pytest.mark.parametrize("caller", ["function", "loop", "concrete", "dataset"])
def test_a_stall_is_heard_through_callers(caller):
    scaler, weight = tfls.LossScaler(patience=3), tf.Variable(1.0)
    optimizer = tf.compat.v1.train.GradientDescentOptimizer(1.0)
    step = tf.function(lambda: scaler.minimize(optimizer, lambda: weight * NAN, [weight])[0])
    concrete = step.get_concrete_function()

    @tf.function
    def outer():
        if caller in ("loop", "dataset"):
            for _ in tf.range(4) if caller == "loop" else tf.data.Dataset.range(4):
                step()
        else:
            step() if caller == "function" else concrete()

    with pytest.warns(RuntimeWarning, match="has stalled"):
        for _ in range(1 if caller in ("loop", "dataset") else 3):
            outer()


def test_few_steps_wait_for_the_device(monkeypatch):
    looks, report = [], tfls.LossScaler.report
    monkeypatch.setattr(tfls.LossScaler, "report", lambda *args: looks.append(1) or report(*args))
    drive([1] * 301, patience=100)
    assert len(looks) == 4


def test_a_registered_rewrite_that_scaled_nothing_says_so():
    weight = tf.Variable(1.0)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.cast(tf.cast(weight, tf.float16) * 0.5, tf.float32)
        weight.assign_sub(tape.gradient(loss, weight))

    earlier, later = tf.function(step), tf.function(step)
    earlier()
    with pytest.warns(RuntimeWarning, match="scaled nothing"), tfls.enable_graph_rewrite():
        earlier()
    with said() as messages:
        with tfls.enable_graph_rewrite() as scaler:
            later()
        with tfls.enable_graph_rewrite(scaler):
            later()
    assert messages == []


@pytest.mark.parametrize("way", ["minimize", "rewrite"])
def test_the_reported_scale_is_the_one_that_a_float16_loss_gets(way):
    scaler, weight = tfls.LossScaler(tfls.Backoff(initial_scale=2.0**20)), tf.Variable(1.0)
    loss = lambda: tf.cast(weight, tf.float16) / 4  # noqa: E731

    def step():
        with tf.GradientTape() as tape:
            value = loss()
        weight.assign_sub(tape.gradient(value, weight))

    if way == "minimize":
        scaler.minimize(tf.keras.optimizers.SGD(1.0), loss, [weight])
    else:
        tfls.rewrite(step, scaler)()
    shown = (
        scaler.report().scale,
        scaler.loss_scale,
        tfls.summary_values(scaler)["loss_scale/scale"],
    )
    assert (weight.numpy(), *shown) == (0.75, 2**15, 2**15, 2**15)
