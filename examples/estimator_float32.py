"""A float32 Estimator carries on under autocast. Estimators need TensorFlow 2.15."""

import tempfile

import digits
import tensorflow as tf

import tf_lossscale as tfls

v1 = tf.compat.v1


def model_fn(features, labels, mode):
    hidden = tf.keras.layers.Dense(32, "relu")(features)
    logits = tf.keras.layers.Dense(10)(hidden)
    loss = digits.cross_entropy(labels, logits)
    if mode == tf.estimator.ModeKeys.EVAL:
        metrics = {"accuracy": v1.metrics.accuracy(labels, tf.argmax(logits, axis=1))}
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
    train_op = v1.train.AdamOptimizer(0.01).minimize(loss, v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


with tempfile.TemporaryDirectory() as directory:
    config = tf.estimator.RunConfig(directory, tf_random_seed=0)
    tf.estimator.Estimator(model_fn, config=config).train(lambda: digits.batches(10))

    # The same model_fn and the same directory.
    in_float16 = tfls.v1.rewrite_model_fn(model_fn, autocast=True)
    estimator = tf.estimator.Estimator(in_float16, config=config)
    estimator.train(lambda: digits.batches(140))
    result = estimator.evaluate(lambda: tf.data.Dataset.from_tensors(digits.TEST))
    print(f"Steps: {result['global_step']}")
    print(f"Scale: {estimator.get_variable_value('loss_scaler/scale'):g}")
    print(f"Test accuracy: {result['accuracy']:.3f}")
