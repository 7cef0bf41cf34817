"""What no loss scale reaches runs in float32, in a step that is float16 by hand."""

import functools
import warnings

import numpy as np
import pytest
import tensorflow as tf
from narrowed import error, normal

import tf_lossscale as tfls

v1 = tf.compat.v1
TINY = 2.0**-26
pytestmark = pytest.mark.filterwarnings("error:These (backward ops|gradients):RuntimeWarning")


def with_gradient(backward):
    return tf.custom_gradient(lambda x: (tf.identity(x), backward))


def clip(dy):
    return tf.clip_by_value(dy, -1, 1)


def twice(fn):
    return lambda h: tf.while_loop(
        lambda i, _: i < 2, lambda i, h: (i + 1, fn(h)), (0, h), maximum_iterations=2
    )[1]


CLIPPED = with_gradient(clip)
ISLANDS = {
    "bare": CLIPPED,
    "by_norm": with_gradient(lambda dy: tf.clip_by_norm(dy, 1.0)),
    "call": lambda h: tf.function(lambda h: CLIPPED(tf.tanh(h)))(h),
    "branch": lambda h: tf.cond(tf.reduce_max(h) > 0, lambda: CLIPPED(h * h), lambda: h),
    "loop": twice(lambda h: CLIPPED(tf.tanh(h))),
    "map": lambda h: tf.map_fn(lambda row: CLIPPED(tf.tanh(row)), h),
}


def through(island):
    def loss_of(weight, x, dtype):
        hidden = island(tf.cast(x, dtype) @ tf.cast(weight, dtype))
        return tf.reduce_sum(tf.cast(hidden, tf.float32)) * TINY

    return loss_of


def penalty(weight, x, dtype, activation=tf.tanh):
    with tf.GradientTape() as tape:
        tape.watch(x)
        weight = tf.cast(weight, dtype)
        score = tf.cast(activation(tf.cast(x, dtype) @ weight) @ weight, tf.float32) * TINY
    return tf.reduce_sum(tf.square(tape.gradient(score, x) / TINY))


def adversarial(weight, x, dtype):
    """A pass that is neither differentiated again nor trains a weight."""
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = through(tf.tanh)(weight, x, dtype)
    return through(tf.tanh)(weight, x + tf.stop_gradient(tape.gradient(loss, x)) / TINY, dtype)


LOSSES = {
    **{name: through(island) for name, island in ISLANDS.items()},
    "penalty": penalty,
    "penalty_in_a_call": lambda *arguments: tf.function(penalty)(*arguments),
    "adversarial": adversarial,
}


def gradient(loss_of, weight, dtype):
    with tf.GradientTape() as tape:
        loss = loss_of(weight, normal(4, 4), dtype)
    return tape.gradient(loss, weight)


def training(loss_of):
    weight = tf.Variable(normal(4, 4, seed=1, size=0.3))
    return weight, lambda: weight.assign(gradient(loss_of, weight, tf.float16))


def wanted(loss_of):
    return tf.function(gradient)(loss_of, training(loss_of)[0], tf.float32)


SCALES = {name: 64 for name in LOSSES if "penalty" in name}


@pytest.mark.parametrize(
    ("name", "way"),
    [(name, "graph") for name in LOSSES]
    + [(name, way) for name in ("bare", "map", "penalty") for way in ("xla", "nested")],
)
def test_small_values_survive(name, way):
    loss_of = LOSSES[name]
    weight, step = training(loss_of)
    step = tf.function(step, jit_compile=way == "xla")
    tfls.rewrite((lambda: step()) if way == "nested" else step, SCALES.get(name, 2**24))()
    assert error(weight, wanted(loss_of)) < 5e-3


@pytest.mark.parametrize("name", ["bare", "call", "loop", "map", "penalty"])
def test_in_a_session(name):
    true = wanted(LOSSES[name])
    with tf.Graph().as_default(), v1.Session() as session:
        weight, step = training(LOSSES[name])
        train_op = tfls.v1.rewrite_graph(step(), SCALES.get(name, 2**24)).train_op
        session.run(v1.global_variables_initializer())
        session.run(train_op)
        assert error(session.run(weight), true) < 5e-3


def test_a_gradient_that_was_widened_is_not_rounded_to_be_unscaled():
    x = tf.constant(1.0)

    def loss_of(weight, _, dtype):
        with tf.GradientTape() as tape:
            tape.watch(x)
            score = tf.cast(tf.cast(weight, dtype) * tf.cast(x, dtype), tf.float32) * TINY
        return tf.square(tape.gradient(score, x) / TINY)

    weight, step = training(loss_of)
    tfls.rewrite(step, 2**40)()
    assert error(weight, wanted(loss_of)) < 5e-3


def test_an_effect_inside_happens_no_more_often():
    count = tf.Variable(0)

    def counting(dy):
        with tf.control_dependencies([count.assign_add(1)]):
            return clip(dy)

    _, step = training(through(tf.function(with_gradient(counting))))
    tf.function(step)()
    once = int(count)
    tfls.rewrite(step)()
    assert int(count) == 2 * once > 0


def test_a_loop_that_reads_a_variable_runs_once():
    """Such a loop is stateful, so it is not pruned when its twin takes its place."""
    seen, factor = [], tf.Variable(1.0)

    def spy(dy):
        with tf.control_dependencies(
            [tf.numpy_function(lambda: seen.append(1) or 1, [], tf.int64)]
        ):
            return clip(dy)

    inside = with_gradient(spy)
    loss_of = through(twice(lambda h: inside(h) * tf.cast(factor, h.dtype)))
    weight, step = training(loss_of)
    tfls.rewrite(step, 2**24)()
    assert len(seen) == 2
    assert error(weight, wanted(loss_of)) < 5e-3


def test_an_op_with_no_float32_form_is_named():
    def python(dy):
        return tf.reshape(tf.numpy_function(np.copy, [clip(dy)], dy.dtype), dy.shape)

    _, step = training(through(with_gradient(python)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tfls.rewrite(step)()
    (message,) = (str(one.message) for one in caught if one.category is RuntimeWarning)
    assert "no float32 form: PyFunc" in message and __file__ in message


def test_a_penalty_through_a_loop_warns_of_its_stacks():
    looped = functools.partial(penalty, activation=lambda h: tf.map_fn(tf.tanh, h))
    with pytest.warns(RuntimeWarning, match="no float32 form.*TensorListPushBack"):
        tfls.rewrite(training(looped)[1])()


def test_an_inner_gradient_that_is_read_in_float16_warns():
    def loss_of(weight, x, dtype):
        x = tf.cast(x, dtype)
        with tf.GradientTape() as tape:
            tape.watch(x)
            score = tf.tanh(x @ tf.cast(weight, dtype))
        return tf.cast(tf.norm(tape.gradient(score, x)), tf.float32)

    with pytest.warns(RuntimeWarning, match="leave their backward pass in float16"):
        tfls.rewrite(training(loss_of)[1])()
