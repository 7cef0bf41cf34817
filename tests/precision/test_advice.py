"""What a step is told about its types."""

import warnings

import pytest
import tensorflow as tf

import tf_lossscale as tfls


def training(forward):
    weight = tf.Variable(tf.ones([2, 2]))

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(forward(x, weight))
        return weight.assign_sub(1e-3 * tape.gradient(loss, weight))

    return step


def half(x):
    return tf.cast(x, tf.float16)


@tf.function
def in_float16(x, weight):
    return tf.cast(half(x) @ half(weight), tf.float32)


def said(step):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in 1, 2:
            step(tf.ones([rows, 2]))
    return [str(one.message) for one in caught if one.category is RuntimeWarning]


def test_a_step_with_no_float16_says_so_once():
    (message,) = said(tfls.rewrite(training(tf.matmul)))
    assert "no float16 op" in message and "`autocast=True`" in message


def test_no_other_step_does():
    assert said(tfls.rewrite(training(in_float16))) == []
    assert said(tfls.rewrite(training(tf.matmul), autocast=True)) == []
    assert said(tfls.rewrite(training(tf.matmul), tfls.Identity())) == []


def test_a_graph_for_a_session_says_so():
    with tf.Graph().as_default(), pytest.warns(RuntimeWarning, match="`autocast=True`"):
        tfls.v1.rewrite_graph(training(tf.matmul)(tf.ones([2, 2])))


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, weight: half(x) * weight,
        lambda x, weight: tf.function(tf.matmul)(half(x), weight),
        lambda x, weight: tf.concat([half(x), weight], 0),
        lambda x, weight: tf.cond(x[0, 0] > 0, lambda: half(x), lambda: x * weight),
    ],
)
@pytest.mark.parametrize("autograph", [False, True])
def test_float16_meeting_float32_gets_advice(forward, autograph):
    step = tf.function(training(forward), autograph=autograph)
    with pytest.raises((TypeError, ValueError)) as plain:
        step(tf.ones([2, 2]))
    with pytest.raises(plain.type, match="float32") as ours:
        tfls.rewrite(step)(tf.ones([2, 2]))
    assert str(ours.value).count("`autocast=True`") == 1


def test_another_error_gets_none():
    with pytest.raises(ValueError, match="Dimensions") as raised:
        tfls.rewrite(training(in_float16))(tf.ones([2, 3]))
    assert "autocast" not in str(raised.value)
