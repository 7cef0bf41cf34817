"""The running report advises only what its records support."""

import math

import pytest
import tensorflow as tf

import tf_lossscale as tfls

INF, NAN = math.inf, math.nan


def advice_after(rule, *history):
    """Each step of the history is the list of its gradients' largest magnitudes."""
    scaler = tfls.LossScaler(rule)
    for amaxes in history:
        scaler.update(tfls.GradientStats.from_per_tensor_amax(amaxes))
    return scaler.report().advice


@pytest.mark.parametrize(
    ("floor", "bad_every"), [(1.0, 1), (2.0**-40, 1), (1.0, 10), (2.0**-40, 10)]
)
def test_a_root_of_zero_is_never_normal_nor_a_matter_of_the_floor(floor, bad_every):
    w, optimizer = tf.Variable([1.0, 1.0]), tf.keras.optimizers.SGD(0.01)
    scaler = tfls.LossScaler(tfls.Backoff(min_scale=floor))

    @tf.function
    def step(x):
        def loss():
            return 0.01 * tf.cast(tf.sqrt(tf.cast(w, tf.float16) * x), tf.float32)

        scaler.minimize(optimizer, loss, [w])

    for count in range(1, 201):
        step(tf.constant([float(count % bad_every > 0), 1.0], tf.float16))
        if count in (100, 101, 199, 200):
            advice = scaler.report().advice
            assert "diagnose" in advice and "normal" not in advice and "Lower" not in advice


def test_a_lower_floor_is_advised_where_the_measured_gradients_are_large():
    at_floor = tfls.Backoff(initial_scale=1)
    assert "Lower the floor, for example" in advice_after(at_floor, [NAN, 3e4])
    assert "Lower the floor, for example" in advice_after(at_floor, [INF, INF], [3e4, 1.0])
    assert "Lower the floor" not in advice_after(at_floor, [INF, 0.01])
    assert "Lower the floor" not in advice_after(at_floor, [NAN, NAN])
    assert "Lower the floor only if" in advice_after(at_floor, [INF, INF])


def test_a_scale_that_has_sunk_is_not_normal():
    sinking = [[INF]] * 10
    assert "are normal" in advice_after(None, *sinking, [500.0])
    assert "would fit one 2^21 times as large" in advice_after(None, *sinking, [2.0**-10])


def test_gradients_that_are_all_zero_are_reported_without_any_skip():
    assert advice_after(None) == advice_after(None, [0.0, 1.0]) == ""
    assert "was zero" in advice_after(None, [0.0, 0.0])


@pytest.mark.parametrize("way", ["explicit", "rewritten"])
def test_bad_variables_are_listed_nearest_the_loss_first(way):
    weights = [tf.Variable(1.0, name=f"w{depth}") for depth in range(12)]
    scaler, optimizer = tfls.LossScaler(2.0**20), tf.keras.optimizers.SGD()

    def loss():
        x = tf.constant(1, tf.float16)
        for weight in weights:
            x *= tf.cast(weight, tf.float16)
        return tf.cast(x, tf.float32)

    def step():
        with tf.GradientTape() as tape:
            value = loss()
        optimizer.apply_gradients(zip(tape.gradient(value, weights), weights, strict=True))

    if way == "explicit":
        scaler.minimize(optimizer, loss, weights)
    else:
        tfls.rewrite(step, scaler)()
    assert list(scaler.report().last_skip.variables) == [f"w{at}" for at in reversed(range(12))]
    assert "Bad gradients: w11 (inf), w10" in str(scaler.report())
