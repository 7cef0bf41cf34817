"""Each kind of fault is found in its layer and on its line, and healthy models have none."""

import math
import random

import numpy as np
import planted_models as models
import pytest
import tensorflow as tf
from planted_models import FAMILIES, HALF, diagnose_function, gradient_step, marked_line, planted

import tf_lossscale as tfls

FAULTS = [
    (models.blows_up, "overflow", 1),
    (models.variance_overflows, "overflow", 1),
    (models.root_of_zero, "undefined", 1),
    (models.log_of_zero, "undefined", 1),
    (models.steep, "scale_too_high", 4096),
    (models.faint, "underflow", 1),
]


def depth_for(*case):
    return random.Random(repr(case)).randint(1, models.DEPTH)


def kinds(diagnosis):
    return [finding.kind for finding in diagnosis.findings]


def scaled_gradients(model, x, y, scale):
    """What plain TensorFlow gives at a scale."""
    with tf.GradientTape() as tape:
        loss = models.loss_of(model, x, y) * scale
    return [np.asarray(g) / scale for g in tape.gradient(loss, model.trainable_variables)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("fault", "kind", "scale"), FAULTS, ids=[f[0].__name__ for f in FAULTS])
def test_a_planted_fault_is_found_on_its_line(family, fault, kind, scale):
    model, x, y = planted(family, fault, depth_for(family, fault.__name__))
    diagnosis = tfls.diagnose(tfls.rewrite(gradient_step(model), scale), x, y)
    finding, *others = diagnosis.findings
    # What `blows_up` gives fits float16, but the attention scores of that do not.
    has_scores = (family, fault) == ("attention", models.blows_up)
    assert [one.op_type for one in others] == ["Einsum"] * has_scores
    assert (finding.kind, finding.layer) == (kind, "planted")
    assert (finding.file, finding.line) == (models.__file__, marked_line(fault))
    assert (diagnosis.scale_range is None) == (kind in ("overflow", "undefined"))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_healthy_model_has_no_finding_until_an_input_or_a_variable_is_bad(family):
    model, x, y = planted(family)
    step = tf.function(gradient_step(model))
    assert tfls.diagnose(step, x, y).findings == []

    spoilt = x.copy()
    spoilt.flat[5] = math.nan
    (finding,) = tfls.diagnose(step, spoilt, y).findings
    assert finding.kind == "bad_input" and "argument x holds NaN" in finding.advice

    layer = model.get_layer(f"block{depth_for(family) - 1}")
    kernel = layer.trainable_variables[0]
    kernel.assign(np.full(kernel.shape, math.inf, np.float32))
    (finding,) = tfls.diagnose(step, x, y).findings
    assert finding.kind == "bad_variable" and finding.layer.startswith(layer.name)
    assert f"{layer.name}/" in finding.advice and "kernel holds inf" in finding.advice


@pytest.mark.parametrize(
    ("family", "fault"),
    [("dense", None), ("convolutional", models.steep), ("recurrent", models.faint)],
)
def test_the_range_ends_where_the_real_step_stops_working(family, fault):
    model, x, y = planted(family, fault)
    lowest, highest = tfls.diagnose(gradient_step(model), x, y).scale_range
    best = scaled_gradients(model, x, y, highest)
    assert all(np.isfinite(g).all() for g in best)
    assert not all(np.isfinite(g).all() for g in scaled_gradients(model, x, y, 2 * highest))

    def worst_loss(scale):
        pairs = zip(scaled_gradients(model, x, y, scale), best, strict=True)
        return max(np.linalg.norm(g - true) / np.linalg.norm(true) for g, true in pairs)

    assert worst_loss(lowest) <= 0.05 < worst_loss(lowest / 2)


def test_the_advice_gives_the_figures():
    model, x, y = planted("dense", models.faint)
    diagnosis = tfls.diagnose(gradient_step(model), x, y)
    advice = diagnosis.findings[0].advice
    assert "block0/kernel" in advice and "block0/bias" in advice and "block1" not in advice
    assert f"A scale of {diagnosis.scale_range[0]:g} or more mends" in advice
    diagnosis = tfls.diagnose(tfls.rewrite(gradient_step(model), 2.0**20), x, y)
    assert f"that fits is {diagnosis.scale_range[1]:.0f}." in diagnosis.findings[0].advice


def test_an_overflow_gives_its_true_magnitude():
    (finding,) = diagnose_function(lambda w, x: w * x, [1, 1, 60000]).findings
    assert "1.2e+05" in finding.advice and "float32" in finding.advice


MASKS = {
    "constant": lambda x: tf.constant([0, 0, -math.inf], tf.float16),
    "cast": lambda x: tf.cast(tf.cast(x < 0, tf.float32) * -1e9, tf.float16),
    "log": lambda x: tf.math.log(tf.cast(x >= 0, tf.float16)),
    "argument": lambda x: x,
}


@pytest.mark.parametrize("mask", MASKS)
def test_an_infinite_mask_is_no_finding_and_hides_no_fault(mask):
    def attend(scores, x):
        return tf.nn.softmax(scores + MASKS[mask](x)) * [1, 2, 3]

    x = [0, 0, -math.inf]
    healthy = diagnose_function(attend, x)
    assert healthy.findings == [] and healthy.scale_range is not None
    (finding,) = diagnose_function(lambda w, x: attend(tf.exp(w * 12), x), x).findings
    assert (finding.kind, finding.op) == ("overflow", "Exp")


def test_a_row_that_is_masked_whole_is_blamed_on_its_softmax():
    diagnosis = diagnose_function(lambda w, x: tf.nn.softmax(w + x * -math.inf), [1, 1, 1])
    assert [(f.kind, f.op) for f in diagnosis.findings] == [("undefined", "Softmax")]


def test_a_constant_that_float16_cannot_hold_is_called_out():
    (finding,) = diagnose_function(lambda w, x: tf.nn.softmax(w + x * -1e9), [0, 0, 1]).findings
    assert finding.kind == "bad_constant" and "-1e+09 is -inf in float16" in finding.advice


def test_an_epsilon_that_float16_cannot_hold_is_called_out():
    (finding,) = diagnose_function(lambda w, x: tf.math.l2_normalize(w * x), [0, 0, 0]).findings
    assert "zero in float16" in finding.advice and "float32 too" not in finding.advice


@pytest.mark.parametrize("nan", [math.nan, np.float32("nan")])
def test_nan_in_an_argument_that_is_no_tensor_is_named(nan):
    w = tf.Variable(1.0)

    def step(gain):
        with tf.GradientTape() as tape:
            loss = w * gain
        return tape.gradient(loss, w)

    first = tfls.diagnose(step, nan).findings[0]
    assert first.kind == "bad_input" and "argument gain" in first.advice


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("rewritten", [False, True])
@pytest.mark.parametrize(
    ("function", "x"), [(tf.sqrt, 0), (tf.sqrt, -1), (tf.math.rsqrt, 0), (tf.math.reciprocal, 0)]
)
def test_a_masked_pole_is_a_finding_if_the_real_gradient_is_nan(function, x, rewritten, compiled):
    w = tf.Variable([x, 1.0])

    @tf.function(jit_compile=compiled)
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.where(w > 0, function(w), 0.0))
        return tape.gradient(loss, w)

    findings = tfls.diagnose(tfls.rewrite(step) if rewritten else step).findings
    assert [one.kind for one in findings] == ["undefined"] * (not np.isfinite(step()).all())


def test_one_zeroed_row_among_many_is_a_finding():
    def normalize(w, x):
        rows = w * x
        return rows / tf.sqrt(tf.reduce_sum(tf.square(rows), -1, keepdims=True))

    x = np.ones((100, 3))
    assert diagnose_function(normalize, x).findings == []
    x[7] = 200
    assert [(f.kind, f.op) for f in diagnose_function(normalize, x).findings] == [
        ("overflow", "Square")
    ]


def test_a_probability_that_float16_rounds_to_zero_is_not_undefined():
    diagnosis = diagnose_function(lambda w, x: tf.math.log(tf.nn.softmax(w * x)), [0, 0, 12])
    assert [(f.kind, f.op) for f in diagnosis.findings] == [("overflow", "Log")]


def test_gradients_too_far_apart_for_any_scale():
    w, v = tf.Variable([1.0], name="w"), tf.Variable([1.0, 2.0], name="v")

    def step(x):
        with tf.GradientTape() as tape:
            large = tf.cast(tf.cast(w, tf.float16) * 4096, tf.float32)
            loss = large + tf.cast(tf.cast(v, tf.float16) * x, tf.float32) * 1e-12
        return tape.gradient(loss, [w, v])

    diagnosis = tfls.diagnose(step, tf.ones([2], tf.float16))
    assert kinds(diagnosis) == ["underflow"] and diagnosis.scale_range is None
    assert "v (100%)" in diagnosis.findings[0].advice and "No scale mends" in str(diagnosis)


def test_activations_that_underflow_are_blamed_on_the_forward_op():
    diagnosis = diagnose_function(lambda w, x: w * tf.square(x), [1e-4] * 3, scale=1024)
    assert [(f.kind, f.op) for f in diagnosis.findings] == [("underflow", "Square")]
    assert diagnosis.scale_range is None


def test_a_large_error_from_rounding_alone_is_explained():
    def shifted(w, x):
        return w * ((x + 1000) - 1000)

    diagnosis = diagnose_function(shifted, [0.3] * 3)
    assert diagnosis.findings == [] and "67%  w" in str(diagnosis)
    assert "float16's rounding" in str(diagnosis)
    assert "float16's rounding" not in str(diagnose_function(shifted, [0.5] * 3))


def test_noise_in_float32_hides_no_underflow():
    def noisy(w, x):
        # The gradient is 1.2 of float16's smallest step, and its terms cancel in float32.
        faint = tf.cast(w * x, tf.float32) * (1.2 * 2.0**-24)
        return faint * 513 - faint * 512

    diagnosis = diagnose_function(noisy, [1.0] * 32, weights=[1.0] * 32)
    assert kinds(diagnosis) == ["underflow"] and "w (17%)" in diagnosis.findings[0].advice


def test_dead_relus_dropout_and_a_bias_before_a_normalization_are_healthy():
    layers = tf.keras.layers
    tf.keras.utils.set_random_seed(0)
    dead = tf.keras.initializers.Constant(-100)
    x = tf.keras.Input((6,))
    hidden = layers.Dense(6, dtype=HALF)(x)
    hidden = layers.Dropout(0.5, dtype=HALF)(layers.BatchNormalization(dtype=HALF)(hidden))
    hidden += layers.Dense(6, "relu", bias_initializer=dead, dtype=HALF)(hidden)
    model = tf.keras.Model(x, layers.Dense(2, dtype=HALF)(hidden))
    diagnosis = tfls.diagnose(gradient_step(model), *planted("dense")[1:])
    assert diagnosis.findings == [] and diagnosis.scale_range[0] < 1 < diagnosis.scale_range[1]
    # With other random draws the twin would be far off.
    assert 0 < max(diagnosis._errors.values()) < 0.01


def in_a_call(function, w):
    return tf.function(function)(w)


def in_a_branch(function, w):
    return tf.cond(w[0] > 0, lambda: function(w), lambda: w)


def in_a_case(function, w):
    return tf.switch_case(tf.cast(w[1], tf.int32), [lambda: w, lambda: function(w)])


def in_a_loop(function, w):
    return tf.while_loop(lambda n, _: n < 2, lambda n, x: (n + 1, function(x)), (0, w))[1]


def in_all_three(function, w):
    return in_a_call(lambda x: in_a_loop(lambda y: in_a_branch(function, y), x), w)


def recomputed(function, w):
    return tf.recompute_grad(function)(w)


@pytest.mark.parametrize(
    "place", [in_a_call, in_a_branch, in_a_case, in_a_loop, in_all_three, recomputed]
)
@pytest.mark.parametrize(
    ("fault", "kind"), [(models.blows_up, "overflow"), (models.root_of_zero, "undefined")]
)
def test_it_sees_inside(place, fault, kind):
    def scoped(w, x):
        with tf.name_scope("inner"):
            return place(fault, w * x)

    finding = diagnose_function(scoped, [1, 1, 1]).findings[0]
    assert (finding.kind, finding.line) == (kind, marked_line(fault))
    # A recomputed op is made again outside the scope.
    assert finding.layer == "inner" or place is recomputed


def test_a_custom_gradient_is_blamed_where_its_function_is_called():
    @tf.custom_gradient
    def singular(x):
        return tf.identity(x), lambda upstream: upstream / (x - x)

    def scoped(w, x):
        with tf.name_scope("inner"):
            return singular(w * x)  # here

    (finding,) = diagnose_function(scoped, [1, 1, 1]).findings
    assert (finding.kind, finding.layer, finding.line) == (
        "undefined",
        "inner",
        marked_line(scoped),
    )


def test_a_gradient_that_clips_is_judged_as_the_rewrite_runs_it():
    @tf.custom_gradient
    def clipped(x):
        return tf.identity(x), lambda upstream: tf.clip_by_value(upstream, -0.5, 0.5)

    diagnosis = diagnose_function(lambda w, x: clipped(w * x) * 4, [1, 1, 1], scale=1024)
    assert diagnosis.findings == [] and diagnosis.scale_range[1] == 2.0**13
    assert diagnosis._errors["w"] == 0


def test_a_bad_input_comes_before_what_else_is_wrong():
    diagnosis = diagnose_function(lambda w, x: tf.stack([tf.exp(w * 12), w * x]), [1, math.nan, 1])
    assert kinds(diagnosis) == ["bad_input", "overflow"]
