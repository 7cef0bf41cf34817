"""OpenSeq2Seq's interface."""

import numpy as np
import pytest
import tensorflow as tf

from tf_lossscale.v1 import AutomaticLossScaler


def test_a_training_graph_in_openseq2seq_style():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x, weight = tf.compat.v1.placeholder(tf.float16, []), tf.Variable(0.0)
        scaler = AutomaticLossScaler(" backOFF ", {"step_window": 2, "scale_max": 2.0**15})
        loss, scale = tf.cast(tf.cast(weight, tf.float16) * x, tf.float32), scaler.loss_scale
        grad = tf.gradients(loss * scale, weight)[0] / scale
        has_nan, amax = AutomaticLossScaler.check_grads([(grad, weight), (None, weight)])
        count = scaler.update_op(has_nan, amax)
        with tf.control_dependencies([count]):
            skip = has_nan | tf.math.is_inf(amax)
            train = weight.assign_sub(tf.where(skip, 0.0, grad))
        session.run(tf.compat.v1.global_variables_initializer())
        history = [session.run([count, scale, train], {x: v}) for v in (2, 2, np.nan, 1, 1, 1)]
    counts, scales, weights = np.transpose(history).tolist()
    assert counts == [1, 2, 3, 4, 5, 6]
    assert np.log2(scales).tolist() == [15, 14, 14, 13, 13, 14]
    assert weights == [0, -2, -2, -3, -4, -5]


def test_logmax_follows_amax_and_heeds_the_nan_flag():
    scaler = AutomaticLossScaler("LogMax")
    scales = []
    for has_nan, amax in [(False, 0.0), (False, tf.constant(64, tf.float16)), (True, 64.0)]:
        scaler.update_op(has_nan, amax)
        scales.append(float(scaler.loss_scale))
    assert scales == pytest.approx([1, 1024, 512])


def test_check_grads_reads_sparse_gradients():
    sparse = tf.IndexedSlices(tf.constant([[-7.0]]), tf.constant([3]))
    has_nan, amax = AutomaticLossScaler.check_grads(iter([(sparse, None), (tf.ones(2), None)]))
    assert (bool(has_nan), float(amax)) == (False, 7)


def test_an_unknown_algorithm_is_refused():
    with pytest.raises(ValueError, match=r"`algorithm` 'Backof'\. Did you mean 'backoff'"):
        AutomaticLossScaler("Backof")
