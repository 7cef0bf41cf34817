"""Steps that a Python loop repeats, the loss that a step never returns, and updates on zeros."""

import math
import runpy

import numpy as np
import pytest
import tensorflow as tf

import tf_lossscale as tfls

v1 = tf.compat.v1
INF, NAN = math.inf, math.nan
pytestmark = pytest.mark.filterwarnings("ignore:This step has no float16 op")


def half_product(weight, x):
    return tf.reduce_sum(tf.cast(tf.cast(weight, tf.float16) * tf.cast(x, tf.float16), tf.float32))


class Training:
    """A weight under Adam, moving statistics that the loss reads, and a counter before both."""

    def __init__(self, shape):
        self.weight = tf.Variable([1.0, 2.0])
        self.mean, self.count = tf.Variable([0.0, 0.0], False), tf.Variable(0.0, False)
        self.optimizer = tf.keras.optimizers.Adam(0.125)
        self.optimizer.build([self.weight])
        self.shape = shape
        self.traced = tf.function(self.gradient, autograph=False)

    def gradient(self, x):
        with tf.GradientTape() as tape:
            self.mean.assign_sub((self.mean - x) / 4)
            loss = half_product(self.weight, x - self.mean)
        return tape.gradient(loss, self.weight)

    def step(self, x):
        self.count.assign_add(1)
        if self.shape == "micro_batches":
            grad = sum(self.gradient(x / part) for part in (1, 2))
        else:
            grad = (self.traced if self.shape == "called" else self.gradient)(x)
        self.optimizer.apply_gradients([(grad / self.count, self.weight)])

    def values(self):
        return [v.numpy() for v in (self.weight, self.mean, self.count, *self.optimizer.variables)]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("plain", ""),
        ("plain", "xla"),
        ("plain", "protect"),
        ("plain", "zero"),
        ("plain", "nested"),
        ("micro_batches", ""),
        ("called", ""),
    ],
)
def test_a_python_loop_trains_as_separate_calls_do(shape, options):
    batches = tf.constant([[3.0, 0.5], [0.5, 0.5], [NAN, 0.5], [0.25, 0.5]])
    results = []
    for each in (4, 1):
        run = Training(shape)
        scaler = tfls.LossScaler(on_overflow="zero" if options == "zero" else "skip")

        def steps(batches, run=run):
            for x in tf.unstack(batches):
                run.step(x)

        steps = tf.function(steps, jit_compile=options == "xla", autograph=False)
        outer = (lambda x, steps=steps: steps(x)) if options == "nested" else steps
        step = tfls.rewrite(outer, scaler, protect=[run.mean] * (options == "protect"))
        for part in tf.split(batches, 4 // each):
            step(part)
        report = scaler.report()
        assert (report.steps, report.skipped_steps, report.scale) == (4, 2, 2**14)
        assert step.plan.updates == each
        results.append(run.values())
    for looped, called in zip(*results, strict=True):
        np.testing.assert_allclose(looped, called, rtol=1e-6, equal_nan=False)


def test_the_two_passes_of_a_sharpness_aware_step_stay_one_step():
    weight = tf.Variable([1.0])

    def gradient(x):
        with tf.GradientTape() as tape:
            loss = half_product(weight, x)
        return tape.gradient(loss, weight)

    @tfls.rewrite
    def step(first, second):
        before = tf.identity(weight)
        weight.assign_add(gradient(first))
        grad = gradient(second)
        weight.assign(before - grad)

    step(tf.constant([0.5]), tf.constant([NAN]))
    assert (weight.numpy(), step.scaler.report().steps) == ([1.0], 1)


@pytest.mark.parametrize("way", ["plain", "xla", "called", "loop", "registered", "session"])
def test_an_infinite_loss_that_is_never_returned_leaves_the_scale(way):
    def step(weight, target):
        with tf.GradientTape() as tape:
            loss = tf.square(half_product(weight, 2.0) - target) + tf.square(weight)
        grad = tf.gradients(loss, weight)[0] if way == "session" else tape.gradient(loss, weight)
        return weight.assign_sub(grad)

    if way == "session":
        with tf.Graph().as_default(), v1.Session() as session:
            rewritten = tfls.v1.rewrite_graph(step(tf.Variable(1.0), tf.constant(INF)))
            session.run(v1.global_variables_initializer())
            session.run(rewritten.train_op)
            report = rewritten.scaler.report(session)
    else:
        weight, scaler = tf.Variable(1.0), tfls.LossScaler()
        inner = tf.function(lambda x: step(weight, x), jit_compile=way == "xla", autograph=False)

        def outer(x):
            for _ in tf.range(1) if way == "loop" else [0]:
                inner(x)

        if way == "registered":
            with tfls.enable_graph_rewrite(scaler):
                inner(tf.constant(INF))
        else:
            tfls.rewrite(outer if way in ("called", "loop") else inner, scaler)(tf.constant(INF))
        report = scaler.report()
    assert (report.scale, report.last_skip.cause) == (2**15, "non_finite_loss")


@pytest.mark.parametrize("compiled", [False, True])
def test_an_update_on_zeros_moves_momentum_and_writes_no_nan(compiled):
    normed, plain, velocity = tf.Variable([1.0]), tf.Variable([1.0]), tf.Variable([1.0], False)

    @tfls.rewrite(scaler=tfls.LossScaler(on_overflow="zero"))
    @tf.function(jit_compile=compiled)
    def step(x):
        with tf.GradientTape() as tape:
            loss = half_product(normed, x) + half_product(plain, x)
        first, second = tape.gradient(loss, [normed, plain])
        normed.assign_sub(first / tf.norm(first))
        plain.assign_sub(velocity.assign(velocity / 2 + second))

    step(tf.constant([INF]))
    assert [one.numpy() for one in (normed, plain, velocity)] == [1, 0.5, 0.5]


def test_a_step_whose_gradient_does_not_depend_on_the_weight_is_found():
    weight = tf.Variable(0.0)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = 2.0**-30 * tf.cast(tf.cast(2 * weight, tf.float16), tf.float32)
        weight.assign_sub(tape.gradient(loss, weight))

    with tfls.enable_graph_rewrite():
        step()
    assert weight.numpy() == -(2.0**-29)


PROGRAM = """
import tensorflow as tf, tf_lossscale as tfls
weight, calls = tf.Variable(1.0), tf.Variable(0, trainable=False)
@tfls.rewrite
def steps(batches):
    for x in tf.unstack(batches):
        with tf.GradientTape() as tape:
            loss = weight * x
        weight.assign_sub(tape.gradient(loss, weight))
        calls.assign_add(1)
def apply_gradients():
    steps(tf.constant([0.5, float("inf")]))
apply_gradients()
"""


@pytest.mark.parametrize("file", ["optimizers/optimizer.py", "tensorflow/keras/metrics/base.py"])
def test_no_decision_rests_on_the_programs_path(tmp_path, file):
    script = tmp_path / file
    script.parent.mkdir(parents=True)
    script.write_text(PROGRAM)
    names = runpy.run_path(str(script))
    assert (names["weight"].numpy(), names["calls"].numpy()) == (0.5, 2)
