"""The twin is the float32 program, and the text claims no more of float32 than was shown."""

import math

import numpy as np
import pytest
import tensorflow as tf
from frameworks import needs_estimator
from planted_models import diagnose_function, marked_line

import tf_lossscale as tfls

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")


def masked(w, x):
    with tf.name_scope("here"):
        return tf.nn.softmax(w + x * -1e9) * [1, 2, 3]  # here


def masked_by_a_cast(w, x):
    with tf.name_scope("here"):
        return tf.nn.softmax(w + x * tf.cast(-1e9, x.dtype)) * [1, 2, 3]  # here


def clipped(w, x):
    with tf.name_scope("here"):
        p = tf.clip_by_value(tf.sigmoid(w * x * 4.5), 1e-4, 1 - 1e-4)  # here
    return tf.math.log(1 - p)


def clipped_by_a_difference(w, x):
    with tf.name_scope("here"):
        top = 1 - tf.constant(1e-4, x.dtype)  # here
    return tf.math.log(1 - tf.minimum(tf.sigmoid(w * x * 20), top))


def guarded(w, x):
    with tf.name_scope("here"):
        divisor = w * x + 1e-8  # here
    return x / divisor + w


CONSTANTS = {
    masked: "-1e+09 is -inf",
    masked_by_a_cast: "-1e+09 is -inf",
    clipped: "0.9999 is 1 ",
    clipped_by_a_difference: "0.9999 is 1 ",
    guarded: "1e-08 is zero",
}


@pytest.mark.parametrize("function", CONSTANTS, ids=lambda function: function.__name__)
def test_a_damaged_constant_is_one_finding_on_its_own_line(function):
    diagnosis = diagnose_function(function, [0, 0, 1])
    (finding,) = diagnosis.findings
    assert (finding.kind, finding.layer) == ("bad_constant", "here")
    assert finding.line == marked_line(function) and CONSTANTS[function] in finding.advice
    assert "autocast=True" in finding.advice and "float32 too" not in finding.advice


def test_damaged_constants_that_do_no_harm_are_no_finding():
    def sound(w, x):
        scores = tf.where(x > 0, w / (x + 1e-8), -1e9)
        return tf.clip_by_value(tf.nn.softmax(scores), 1e-7, 1 - 1e-7) * [1, 2, 3] * 0.9999

    assert diagnose_function(sound, [1, 2, 3]).findings == []


@pytest.mark.parametrize("is_static", [True, False])
def test_the_count_of_a_long_mean(is_static):
    def pooled(w, x):
        values = w * x if is_static else w * x[: tf.size(x) + tf.cast(x[-1], tf.int32)]
        return tf.reduce_mean(values)  # here

    diagnosis = diagnose_function(pooled, np.arange(2**16) < 16, weights=1.0, scale=1024)
    (finding,) = diagnosis.findings
    assert (finding.kind, finding.line) == ("bad_constant", marked_line(pooled))
    assert "Mean needs 65536" in finding.advice and diagnosis._errors["w"] == 1


def test_a_function_that_was_traced_before_gives_its_constants_and_keeps_its_trace():
    function = tf.function(masked)
    function(tf.ones([3], tf.float16), tf.ones([3], tf.float16))
    (finding,) = diagnose_function(function, [0, 0, 1]).findings
    assert "-1e+09 is -inf" in finding.advice and function.experimental_get_tracing_count() == 1


def test_tensorflow_is_as_it_was_after_a_trace_that_fails():
    before = tf.Graph._add_op, tf.name_scope.__enter__
    with pytest.raises(ValueError, match="cannot be diagnosed"):
        tfls.diagnose(lambda x: x.numpy(), tf.ones([]))
    assert (tf.Graph._add_op, tf.name_scope.__enter__) == before


def loaded(function, folder):
    module, spec = tf.Module(), tf.TensorSpec([3], tf.float16)
    module.function = tf.function(function, input_signature=[spec, spec])
    tf.saved_model.save(module, str(folder))
    return tf.saved_model.load(str(folder)).function


def test_constants_from_a_file_are_not_taken_for_float32s(tmp_path):
    mask = diagnose_function(loaded(masked, tmp_path / "mask"), [0, 0, 1])
    assert [finding.kind for finding in mask.findings] == ["bad_constant"]
    assert "may have been too large" in mask.findings[0].advice
    guard = diagnose_function(loaded(guarded, tmp_path / "guard"), [0, 0, 1])
    assert "float32 may do better" in guard.findings[0].advice
    assert "were float16 already" in str(guard)


def test_a_zero_that_only_float16_draws_is_not_blamed_on_float32():
    def noisy(w, x):
        uniform = tf.random.stateless_uniform([2**14], [1, 2], dtype=x.dtype)
        return w[0] * tf.math.log(uniform)

    (finding,) = diagnose_function(noisy, 0).findings
    assert finding.kind == "undefined" and "float32 too" not in finding.advice
    (finding,) = diagnose_function(lambda w, x: w * tf.math.log(x), 0).findings
    assert "Log is inf in float32 too" in finding.advice


def test_a_tensor_that_was_rounded_before_the_trace_is_not_blamed_on_float32():
    with np.errstate(all="ignore"):
        epsilon = tf.constant(1e-8, tf.float16)
    diagnosis = diagnose_function(lambda w, x: w * tf.math.log(x + epsilon), [0, 1, 1])
    assert diagnosis.findings and "float32 too" not in " ".join(str(diagnosis).split())


@needs_estimator
def test_an_estimators_constants(tmp_path):
    def model_fn(features, mode):
        w = tf.compat.v1.get_variable("w", initializer=[1.0, 2.0, 3.0])
        loss = tf.reduce_sum(tf.cast(masked(tf.cast(w, tf.float16), features), tf.float32))
        train_op = tf.compat.v1.train.GradientDescentOptimizer(1.0).minimize(loss)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    estimator = tf.estimator.Estimator(model_fn, str(tmp_path))
    diagnosis = tfls.v1.diagnose(estimator, lambda: tf.constant([0, 0, 1], tf.float16))
    assert [(f.kind, f.line) for f in diagnosis.findings] == [("bad_constant", marked_line(masked))]
    assert not math.isfinite(diagnosis._errors["w"])
