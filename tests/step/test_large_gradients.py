"""Large gradients take a path of their own to the optimizer, beside small and sparse ones."""

import numpy as np
import pytest
import tensorflow as tf

import tf_lossscale as tfls


def trained(entry, sparse, strategy, factors):
    """The weights after a step for each factor, and the step's graph."""
    with strategy.scope():
        large, small, table = (tf.Variable(tf.ones(s)) for s in ([128, 128], [128], [4, 128]))
        weights = [large, small, table] if sparse else [large, small]
        optimizer, scaler = tf.keras.optimizers.SGD(2.0**-6), tfls.LossScaler()
        optimizer.build(weights)

    def replica(factor):
        def loss():
            return tf.reduce_mean(tf.square(tf.gather(table, [1, 2]) @ large + small)) * factor

        if entry == "scaler":
            scaler.minimize(optimizer, loss, weights)
            return
        with tf.GradientTape() as tape:
            value = loss()
        optimizer.apply_gradients(zip(tape.gradient(value, weights), weights, strict=True))

    step = tf.function(lambda factor: strategy.run(replica, (factor,)), autograph=False)
    step = tfls.rewrite(step, scaler) if entry == "rewrite" else step
    for factor in factors:
        step(tf.constant(factor))
    graph = step.get_concrete_function(tf.constant(1.0)).graph
    return np.concatenate([np.ravel(weight.numpy()) for weight in weights]), graph


@pytest.mark.parametrize("entry", ["scaler", "rewrite"])
@pytest.mark.parametrize(("sparse", "replicas"), [(False, 1), (True, 1), (False, 2)])
def test_training_is_as_without_scaling(entry, sparse, replicas):
    mirrored = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]) if replicas > 1 else None
    strategy = mirrored or tf.distribute.get_strategy()
    found, graph = trained(entry, sparse, strategy, [1.0, np.inf, 1.0])
    np.testing.assert_array_equal(found, trained("plain", sparse, strategy, [1.0, 1.0])[0])
    if (sparse, replicas, tfls.backend()) == (False, 1, "fused") and entry == "scaler":
        assert 'op: "Snapshot"' in str(graph.as_graph_def())
