"""Trains under `ParameterServerStrategy` through each entry point, and tells what came of it."""

import math

import tensorflow as tf
from cluster_member import ARGUMENTS, tell
from frameworks import keras_of

import tf_lossscale as tfls

STEPS, BAD_EVERY = 60, 4

strategy = tf.distribute.ParameterServerStrategy(
    tf.distribute.cluster_resolver.TFConfigClusterResolver(),
    tf.distribute.experimental.partitioners.FixedShardsPartitioner(2),
)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)


def run(step, steps):
    for at in range(steps):
        coordinator.schedule(step, args=(tf.constant(1.0 if at % BAD_EVERY else math.nan),))
    coordinator.join()


def train_keras():
    keras = keras_of(2)
    with strategy.scope():
        weight, optimizer = tf.Variable(0.0), keras.optimizers.SGD(1.0)
        norm = keras.layers.BatchNormalization(center=False, scale=False)
        norm.build([None, 1])
        optimizer.build([weight])

    def replica_step(x):
        with tf.GradientTape() as tape:
            loss = weight * (x + tf.reduce_sum(norm(tf.fill([2, 1], x), training=True)))
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    step = tfls.rewrite(lambda x: strategy.run(replica_step, args=(x,)))
    run(tf.function(step), 20)
    report, mean = step.scaler.report(), tf.reduce_sum(norm.moving_mean)
    values = (weight, mean, optimizer.iterations, report.steps, report.skipped_steps)
    return [float(tf.convert_to_tensor(value)) for value in values]


def train(entry):
    with strategy.scope():
        weights = tf.Variable(tf.zeros([4])).variables
        # The scale moves on every step, so any second read of it would give a wrong gradient.
        scaler = tfls.LossScaler(tfls.Backoff(initial_scale=1, growth_interval=1, max_scale=2**100))
        optimizer = tf.compat.v1.train.GradientDescentOptimizer(1.0, use_locking=True)

    def replica_step(x):
        def loss():
            return tf.reduce_sum(tf.concat(weights, 0) * x)

        if entry == "minimize":
            scaler.minimize(optimizer, loss, weights)
            return
        with tf.GradientTape() as tape:
            value = loss() if entry == "rewrite" else scaler.scale(loss())
        grads = tape.gradient(value, weights)
        if entry == "rewrite":
            optimizer.apply_gradients(zip(grads, weights, strict=True))
        else:
            grads, stats = scaler.unscale(grads)
            scaler.apply(optimizer, grads, weights, stats)

    step = tf.function(lambda x: strategy.run(replica_step, args=(x,)), autograph=False)
    run(tf.function(tfls.rewrite(step, scaler)) if entry == "rewrite" else step, STEPS)
    report = scaler.report()
    return tf.concat(weights, 0).numpy().tolist(), report.steps, report.skipped_steps


def refusal(call):
    try:
        call()
    except (ValueError, NotImplementedError) as error:
        return str(error)


def misuses():
    outside = tfls.LossScaler()
    with strategy.scope():
        weight, inside = tf.Variable(1.0), tfls.LossScaler()
        optimizer = tf.compat.v1.train.GradientDescentOptimizer(1.0)
        wrapper = refusal(lambda: tfls.v1.LossScaleOptimizer(optimizer).scaler)

    @tfls.rewrite(scaler=outside)
    def step():
        optimizer.minimize(lambda: weight * 2, var_list=[weight])

    return {
        "rewrite outside": refusal(step),
        "wrapper": wrapper,
        "outside": refusal(lambda: outside.minimize(optimizer, lambda: weight * 2, [weight])),
        "second read": refusal(lambda: inside.unscale([tf.constant(1.0)])),
    }


for entry in ARGUMENTS:
    tell(entry, train(entry))
tell("keras", train_keras())
tell("misuses", misuses())
