"""Trains under `ParameterServerStrategy` through each entry point, and tells what came of it."""

import math

import tensorflow as tf
from cluster_member import ARGUMENTS, tell

import tf_lossscale as tfls

STEPS, BAD_EVERY = 60, 4

strategy = tf.distribute.ParameterServerStrategy(
    tf.distribute.cluster_resolver.TFConfigClusterResolver(),
    tf.distribute.experimental.partitioners.FixedShardsPartitioner(2),
)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)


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
    if entry == "rewrite":
        step = tfls.rewrite(step, scaler)
    for at in range(STEPS):
        coordinator.schedule(step, args=(tf.constant(1.0 if at % BAD_EVERY else math.nan),))
    coordinator.join()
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
    return {
        "wrapper": wrapper,
        "outside": refusal(lambda: outside.minimize(optimizer, lambda: weight * 2, [weight])),
        "second read": refusal(lambda: inside.unscale([tf.constant(1.0)])),
    }


for entry in ARGUMENTS:
    tell(entry, train(entry))
tell("misuses", misuses())
