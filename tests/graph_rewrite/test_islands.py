"""An op that is not known to be linear runs at true size, and the rest of its pass scaled."""

import numpy as np
import oracle
import pytest
import tensorflow as tf
from hand_made import gradient, through
from oracle import TINY
from rewrite_bench import WIDTH, batch

import tf_lossscale as tfls

LIMIT = TINY / 64
NOT_LINEAR = {
    "clip_by_value": lambda dy: tf.clip_by_value(dy, -LIMIT, LIMIT),
    "sign": lambda dy: tf.sign(dy) * LIMIT,
    "square": lambda dy: dy * dy / LIMIT,
    "threshold": lambda dy: tf.where(tf.abs(dy) > LIMIT / 8, dy, tf.zeros_like(dy)),
    "quantised": lambda dy: tf.cast(tf.cast(dy / LIMIT * 256, tf.int32), dy.dtype) * LIMIT / 256,
    "branch": lambda dy: tf.cond(tf.reduce_max(dy) > 0.001 * TINY**0.5, lambda: dy, lambda: dy * 2),
    "python": lambda dy: tf.reshape(tf.numpy_function(np.cbrt, [dy], dy.dtype), dy.shape) * LIMIT,
}
HOLDERS = {
    "bare": lambda fn: fn,
    "call": tf.function,
    "branch": lambda fn: lambda h: tf.cond(tf.size(h) > 0, lambda: fn(h), lambda: h),
    "loop": lambda fn: lambda h: tf.map_fn(fn, h),
}


def around(middle, compiled=False):
    """A case with float16 layers before and after `middle`, which runs in float32."""

    def case(run):
        start = np.random.default_rng(1).normal(size=(2, WIDTH, WIDTH)).astype("float32") / 2
        weights = [tf.Variable(one) for one in start]
        run.model(weights)

        def dense(x, weight):
            return tf.cast(tf.tanh(tf.cast(x, run.dtype) @ tf.cast(weight, run.dtype)), tf.float32)

        def step(x, gains):
            with tf.GradientTape() as tape:
                hidden = tf.reshape(middle(dense(x, weights[0])), x.shape)
                loss = tf.reduce_mean(tf.square(dense(hidden, weights[1]) - 1)) * gains[0]
            for weight, grad in zip(weights, tape.gradient(loss, weights), strict=True):
                weight.assign_sub(grad * (0.1 / TINY))

        return tf.function(step, jit_compile=True) if compiled else step

    return case


@pytest.mark.parametrize("name", NOT_LINEAR)
def test_custom_gradient(name):
    oracle.check(around(through(NOT_LINEAR[name])), batch(), ["rewrite"])


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_island_inside(holder):
    oracle.check(around(HOLDERS[holder](through(NOT_LINEAR["clip_by_value"]))), batch())


def test_an_island_under_xla():
    oracle.check(around(through(NOT_LINEAR["clip_by_value"]), True), batch(), ["rewrite"])


@pytest.mark.parametrize(
    "middle",
    [
        lambda h: tf.abs(tf.signal.fft(through(tf.tanh)(tf.complex(h, h * h)))),
        lambda h: tf.map_fn(tf.tanh, tf.RaggedTensor.from_row_lengths(h, [3, 5])).flat_values,
    ],
    ids=["complex", "ragged"],
)
def test_an_island_on_other_kinds_of_tensor(middle):
    oracle.check(around(middle), batch(), ["rewrite"])


@pytest.mark.parametrize("version_2", [False, True])
@pytest.mark.parametrize("holder", HOLDERS)
def test_an_island_in_a_session(holder, version_2):
    v1 = tf.compat.v1
    clip = HOLDERS[holder](through(lambda dy: tf.clip_by_value(dy, -0.5, 0.5)))
    (v1.enable_control_flow_v2 if version_2 else v1.disable_control_flow_v2)()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            weight, x = tf.Variable([1.0, 1.0]), v1.placeholder(tf.float32, [2])
            (grad,) = tf.gradients(tf.reduce_sum(clip(3 * weight) * x), weight)
            result = tfls.v1.rewrite_graph(weight.assign_sub(grad))
            session.run(v1.global_variables_initializer())
            assert list(session.run(grad, {x: [0.25, 8]})) == [0.75, 1.5]
            for values in ([0.25, 8], [0.25, 2.0**120]):  # The clip would hide this overflow.
                session.run(result.train_op, {x: values})
            assert list(session.run(weight)) == [0.25, -0.5]
            assert result.scaler.report(session).skipped_steps == 1
    finally:
        v1.enable_control_flow_v2()


def test_a_clipped_gradient_passed_on_as_output_gradients():
    def case(run):
        actor = tf.Variable(tf.fill([WIDTH, 2], 0.3))
        run.model([actor])

        def step(x, gains):
            with tf.GradientTape(persistent=True) as tape:
                action = tf.tanh(tf.cast(x, run.dtype) @ tf.cast(actor, run.dtype))
                action = tf.cast(action, tf.float32)
                value = tf.sin(tf.cast(action, run.dtype))
                value = tf.cast(value, tf.float32) * gains[0]
            direction = tf.clip_by_value(tape.gradient(value, action), 0, TINY * 0.9)
            actor.assign_add(tape.gradient(action, actor, output_gradients=direction) / TINY / 99)

        return step

    oracle.check(case, batch())


def test_an_island_never_sees_an_overflow_and_the_plan_names_it():
    weight, seen = tf.Variable(1.0), []

    def spy(dy):
        seen.append(float(dy))
        return dy

    spied = through(lambda dy: tf.reshape(tf.numpy_function(spy, [dy], dy.dtype), []))

    @tfls.rewrite
    def step(x):
        weight.assign_sub(
            gradient(lambda w: tf.cast(spied(tf.cast(w, x.dtype)) * x, "float32"), weight)
        )

    with pytest.warns(RuntimeWarning, match="true size in float16.*PyFunc.*test_islands.py"):
        step(tf.constant(0.5, tf.float16))
    step(tf.constant(8.0, tf.float16))
    assert (seen, float(weight), step.scaler.report().skipped_steps) == ([0.5, 0], 0.5, 1)
    assert "Island at true size: PyFunc" in str(step.plan)


def test_enable_check_numerics_neither_refuses_nor_raises_on_overflow():
    weight = tf.Variable(1.0)

    @tfls.rewrite
    def step(x):
        weight.assign_sub(gradient(lambda w: tf.cast(tf.cast(w, x.dtype) * x, "float32"), weight))

    tf.debugging.enable_check_numerics()
    try:
        for x in (0.5, 8.0):
            step(tf.constant(x, tf.float16))
    finally:
        tf.debugging.disable_check_numerics()
    assert (float(weight), step.scaler.report().skipped_steps) == (0.5, 1)


@pytest.mark.parametrize("given", [False, True])
def test_a_pass_that_is_one_custom_gradient(given):
    weight = tf.Variable(1.0)

    @tf.custom_gradient
    def loss(weight, x):
        return weight * x, lambda dy: (dy * x, None)

    def step(x, dy):
        grad = gradient(lambda w: loss(tf.identity(w), x), weight, dy if given else None)
        weight.assign_sub(grad)

    with tfls.enable_graph_rewrite() as scaler:
        function = tf.function(step)
        for x in (0.25, np.nan):
            function(tf.constant(x), tf.constant(1.0))
    assert (float(weight), scaler.report().skipped_steps) == (0.75, 1)


def test_per_example_gradients():
    def case(run):
        weight = tf.Variable(tf.fill([WIDTH, WIDTH], 0.3))
        run.model([weight])

        def step(x, gains):
            def one(row):
                def loss(weight):
                    output = tf.tanh(tf.cast(row[None], run.dtype) @ tf.cast(weight, run.dtype))
                    return tf.reduce_mean(tf.cast(output, tf.float32)) * gains[0]

                return tf.clip_by_norm(gradient(loss, weight) / TINY, 0.5)

            weight.assign_sub(tf.reduce_mean(tf.vectorized_map(one, x), 0))

        return step

    oracle.check(case, batch())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("how", ["jacobian", "vectorized", "handed_in", "captured"])
def test_custom_gradient_in_a_pass_that_is_apart_from_its_forward_ops(how, compiled):
    def case(run):
        weights = [tf.Variable(tf.fill([WIDTH, WIDTH], 0.3)), tf.Variable(tf.fill([WIDTH], 0.1))]
        run.model(weights)

        def step(x, gains):
            def losses(x):
                kernel, bias = (tf.cast(weight, run.dtype) for weight in weights)
                output = tf.cast(tf.tanh(tf.cast(x, run.dtype) @ kernel + bias), tf.float32)
                return tf.reduce_mean(through(lambda dy: dy * gains[0])(output), 1)

            with tf.name_scope("outer"), tf.GradientTape() as tape:
                rows = losses(x)
            if how == "jacobian":
                grads = tape.jacobian(rows, weights)
            elif how == "vectorized":
                with tf.name_scope("rows"):
                    grads = tf.vectorized_map(
                        lambda row: gradient(lambda _: losses(row[None]), weights), x
                    )
            else:
                dy = tf.abs(x[:, 0])
                backward = tf.function(lambda dy: tape.gradient(rows, weights, dy))
                captured = tf.function(lambda: tape.gradient(rows, weights, dy))
                grads = [one[None] for one in (captured() if how == "captured" else backward(dy))]
            for weight, grad in zip(weights, grads, strict=True):
                weight.assign_sub(tf.reduce_mean(tf.clip_by_value(grad / TINY, -1, 1), 0))

        return tf.function(step, jit_compile=True) if compiled else step

    oracle.check(case, batch())


def test_a_wrong_guess_at_a_seed_leaves_no_weight_unguarded():
    kernel, bias = tf.Variable([[1.0]]), tf.Variable([1.0])

    @tfls.rewrite
    def step(x, dy):
        with tf.GradientTape() as tape:
            output = through(tf.square)(x @ kernel + bias)
        # Seen from inside this function, x is as likely a gradient as what the island hands on.
        grads = tf.function(lambda: tape.gradient(output, [kernel, bias], dy))()
        for weight, grad in zip([kernel, bias], grads, strict=True):
            weight.assign_sub(tf.reduce_mean(tf.minimum(grad, 1.0), keepdims=True))

    for dy in (0.5, np.inf):
        step(tf.constant([[2.0]]), tf.constant([[dy]]))
    assert (float(kernel[0, 0]), float(bias[0])) == (0.5, 0.75)
