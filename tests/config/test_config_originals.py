"""Our dialects beside the originals that TensorFlow ships."""

import numpy as np
import tensorflow as tf

from tf_lossscale import GradientStats
from tf_lossscale.config import rule_from_config
from tf_lossscale.scaler import LossScaler

_SETTINGS = {"initial_scale": 2.0**30, "dynamic_growth_steps": 3}
_GRADS = np.random.default_rng(0).choice([1, 0, np.inf, np.nan], 200, p=[0.7, 0.1, 0.1, 0.1])


def _assert_we_match(theirs, config):
    scaler = LossScaler(rule_from_config(config, "keras"))
    update = tf.function(lambda amax: scaler.update(GradientStats.from_amax(amax)))
    assert min(theirs) >= 1
    assert len(set(theirs)) > 4
    assert [float(update(tf.constant(grad))) for grad in _GRADS] == theirs


def test_keras_dialect_matches_keras():
    keras, weight = tf.keras, tf.keras.layers.Layer().add_weight(name="w", shape=[1])
    optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(), **_SETTINGS)
    apply = tf.function(lambda grad: optimizer.apply_gradients([(grad, weight)]))
    scales = []
    for grad in _GRADS:
        apply(tf.constant([grad], tf.float32))
        scale = (
            optimizer.dynamic_scale if hasattr(optimizer, "dynamic_scale") else optimizer.loss_scale
        )
        scales.append(float(scale.numpy()))
    _assert_we_match(scales, optimizer.get_config())


def test_keras_dialect_matches_v1_dynamic_loss_scale():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        theirs = tf.compat.v1.mixed_precision.DynamicLossScale(*_SETTINGS.values())
        grad = tf.compat.v1.placeholder(tf.float32, [])
        update, scale = theirs.update([grad])[0], theirs()
        session.run(tf.compat.v1.global_variables_initializer())
        scales = []
        for value in _GRADS:
            session.run(update, {grad: value})
            scales.append(float(session.run(scale)))
    _assert_we_match(scales, _SETTINGS)
