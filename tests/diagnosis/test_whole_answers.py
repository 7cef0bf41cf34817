"""One call lists every fault and no harmless one, and its advice can be followed as it stands."""

import math

import numpy as np
import pytest
import tensorflow as tf
from frameworks import DEFAULT_KERAS, KERAS_VERSIONS, keras_of
from planted_models import HALF, diagnose_function, gradient_step

import tf_lossscale as tfls


def norm(x):
    return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x)))


def test_like_faults_are_all_found_and_told_once_and_harmless_ones_among_them_are_not():
    def stack(w, x):
        mask, h = tf.cast(tf.cast(x < 0, tf.float32) * -1e9, tf.float16), w * x
        for at in range(12):
            with tf.name_scope(f"block_{at}"):
                with tf.name_scope("norm"):
                    n = norm(h)
                with tf.name_scope("attention"):
                    h += tf.nn.softmax(n / (tf.abs(n) + 1e-8) + mask) * n * 20
        return h

    diagnosis = diagnose_function(stack, [-700, 500, 300])
    found = [(finding.kind, finding.layer) for finding in diagnosis.findings]
    assert found == [("overflow", f"block_{at}/norm") for at in range(12)]
    assert "1. overflow in 12 layers like block_0/norm" in str(diagnosis)
    assert "\n2. " not in str(diagnosis)


def test_faults_of_different_kinds_hide_none_of_each_other():
    def chain(w, x):
        with tf.name_scope("mask"):
            h = tf.nn.softmax(w + x * -1e9) * 2000
        with tf.name_scope("norm"):
            h = norm(h)
        with tf.name_scope("entropy"):
            h = tf.math.log(1 - tf.sigmoid(h * 7))
        with tf.name_scope("root"):
            return h + tf.sqrt(h - tf.stop_gradient(h))

    found = [(f.kind, f.layer) for f in diagnose_function(chain, [0, 0, 1]).findings]
    assert found == [
        ("bad_constant", "mask"),
        ("overflow", "norm"),
        ("overflow", "entropy"),
        ("undefined", "root"),
    ]


def test_an_overflow_that_is_masked_far_away_is_no_finding_beside_one_that_is_not():
    def both(w, x):
        with tf.name_scope("harmless"):
            far = tf.exp(x)
        with tf.name_scope("harmful"):
            h = norm(w * 300) + far
        for _ in range(40):
            h = -h
        return tf.where(x < 10, h, 0)

    assert [f.layer for f in diagnose_function(both, [1, 1, 20]).findings] == ["harmful"]


def test_a_gradient_that_overflows_at_any_scale_is_listed_beside_a_forward_fault():
    def both(w, x):
        with tf.name_scope("steep"):
            steep = tf.math.rsqrt(w * x) / 1000
        with tf.name_scope("norm"):
            return norm((w + steep) * 300) * [1, 2, 3]

    found = [(f.kind, f.layer) for f in diagnose_function(both, [1e-5] * 3).findings]
    assert found == [("overflow", "norm"), ("overflow", "steep")]


def residual_model(keras, in_float32):
    """In block 1, `up` gives 1e5 and more. The sum keeps that until the last norm."""

    def named(path):
        return {"name": path.rpartition("/")[2], "dtype": "float32" if path in in_float32 else HALF}

    class Norm(keras.layers.Layer):
        def call(self, x):
            return x / tf.reduce_max(tf.abs(x))

    class Block(keras.layers.Layer):
        def __init__(self, path, gain):
            super().__init__(**named(path))
            start = keras.initializers.Constant(gain)
            self.norm = Norm(**named(f"{path}/norm"))
            self.up = keras.layers.Dense(4, kernel_initializer=start, **named(f"{path}/up"))
            self.drop = keras.layers.Dropout(0.0, **named(f"{path}/Drop"))

        def call(self, x):
            return x + self.drop(self.up(self.norm(x)))

    class Stage(keras.layers.Layer):
        def __init__(self, path, gain):
            super().__init__(**named(path))
            self.block = Block(f"{path}/block", gain)

        def call(self, x):
            return self.block(x)

    stages = [Stage(f"stage{at}", gain) for at, gain in enumerate([1, 50000, 1])]
    last = [
        Norm(**named("norm")),
        keras.layers.Dense(2, kernel_initializer="ones", **named("head")),
    ]
    return keras.Sequential([keras.Input([4]), *stages, *last])


@pytest.mark.parametrize("version", KERAS_VERSIONS)
def test_the_layers_of_a_span_mend_it_at_once(version):
    def diagnose(in_float32):
        step = gradient_step(residual_model(keras_of(version), in_float32))
        return tfls.diagnose(step, np.float32([[1, 2, 3, 4]]), np.float32([[0, 1]]))

    (finding,) = diagnose(()).findings
    assert finding.layer == "stage1/block/up" and "as far as norm" in finding.advice
    assert {"stage1/block/Drop", "stage2", "stage2/block/Drop", "norm"} < set(finding.layers)
    assert not any(layer.startswith(("stage0", "head")) for layer in finding.layers)
    assert not [one for one in diagnose(finding.layers).findings if one.kind == "overflow"]


def test_a_span_leads_out_of_a_loop():
    keras = keras_of(DEFAULT_KERAS)
    start = {
        f"{part}_initializer": keras.initializers.Constant(9) for part in ("kernel", "recurrent")
    }
    rnn = keras.layers.SimpleRNN(2, activation="relu", name="rnn", dtype=HALF, **start)
    small = keras.layers.Rescaling(1e-4, name="small", dtype=HALF)
    step = gradient_step(keras.Sequential([keras.Input([5, 1]), rnn, small]))
    diagnosis = tfls.diagnose(step, np.ones([1, 5, 1], "float32"), np.zeros([1, 2], "float32"))
    (finding,) = diagnosis.findings
    assert {layer.partition("/")[0] for layer in finding.layers} == {"rnn", "small"}
    assert "float16 already" not in str(diagnosis)


@pytest.mark.parametrize("version", KERAS_VERSIONS)
@pytest.mark.parametrize("kind", ["Dense", "Rescaling"])
def test_the_cast_of_a_layers_input_is_that_layers(version, kind):
    keras = keras_of(version)
    wide = keras.layers.Dense(2, kernel_initializer=keras.initializers.Constant(200))
    narrow = getattr(keras.layers, kind)(2, dtype=HALF, name="narrow")
    step = gradient_step(keras.Sequential([keras.Input([4]), wide, narrow]))
    (finding,) = tfls.diagnose(step, np.full([1, 4], 200.0), np.zeros([1, 2], "float32")).findings
    assert (finding.kind, finding.layer, finding.layers) == ("overflow", "narrow", ("narrow",))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_an_argument_beyond_float16_is_named_with_its_position(dtype):
    w = tf.Variable(1.0)

    def step(batch):
        with tf.GradientTape() as tape:
            parts = [tf.cast(batch["age"][:, at], tf.float16) for at in range(2)]
            loss = tf.square(tf.cast(w, tf.float16) * tf.add_n(parts))
        return tape.gradient(loss, w)

    age = np.ones([4, 2], dtype)
    age[2, 1], age[3, 0] = 99999, -70000
    (finding,) = tfls.diagnose(step, {"age": age}).findings
    assert finding.kind == "bad_input" and "It has 2 such values" in finding.advice
    assert "batch['age'] holds -70000 at [3, 0]" in finding.advice


def test_nan_in_an_argument_is_given_with_its_position():
    (finding,) = diagnose_function(lambda w, x: w * x, [1, math.nan, math.nan]).findings
    assert "x holds NaN at [1] and 1 more place." in finding.advice


@pytest.mark.parametrize("rows", [6000, 4100], ids=["another row", "beyond the table"])
def test_ids_that_float16_rounds(rows):
    table = tf.Variable(tf.zeros([rows, 1]), name="table")

    def step(ids):
        with tf.GradientTape() as tape:
            found = tf.gather(table, tf.cast(tf.cast(ids, tf.float16), tf.int32))
            loss = tf.reduce_sum(tf.square(found - 1))
        return tape.gradient(loss, table)

    assert tfls.diagnose(step, np.float32([7, 2048, 4096])).findings == []
    diagnosis = tfls.diagnose(step, np.float32([7, 4099]))
    (finding,) = diagnosis.findings
    assert finding.kind == "rounded" and "argument ids" in finding.advice
    assert "4099 becomes 4100" in finding.advice
    if rows > 4100:  # One row of two lacks its gradient, and another has it.
        assert diagnosis._errors["table"] == pytest.approx(1) and diagnosis.scale_range is None


def test_positions_that_float16_rounds_but_not_amounts():
    def positions(w, x):
        return tf.cast(tf.range(4096), x.dtype)[:, None]

    (finding,) = diagnose_function(lambda w, x: tf.sin(positions(w, x) * x + w) ** 2, 1).findings
    assert finding.kind == "rounded" and "4095 becomes 4096" in finding.advice
    assert diagnose_function(lambda w, x: positions(w, x) / 4096 * w / 8, 1).findings == []


def test_a_fault_that_spares_the_gradients_does_not_contradict_their_range():
    diagnosis = diagnose_function(lambda w, x: w + tf.exp(x), [1, 1, 20])
    text = " ".join(str(diagnosis).split())
    assert "spoils no gradient" in diagnosis.findings[0].advice and diagnosis.scale_range
    assert "gradients themselves are right" in text and "o scale" not in text
