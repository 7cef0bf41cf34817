"""Float32 graphs that Grappler narrows, under its emulation of float16 on the CPU."""

import numpy as np
import pytest
import tensorflow as tf
from frameworks import needs_estimator

import tf_lossscale as tfls
from tf_lossscale.gradients import backend
from tf_lossscale.gradients import stock as stock_ops

v1 = tf.compat.v1
# The gradient of every product is this, which is a quarter of float16's smallest number.
TINY = 2.0**-26
ONES = np.ones([1, 2], np.float32)


def narrowing():
    config = v1.ConfigProto()
    options = config.graph_options.rewrite_options
    options.auto_mixed_precision_cpu = options.ON
    return config


def training(x, entry="bare"):
    """A loss, and an op that lowers each weight by `x` if its gradient survives."""
    weight = v1.get_variable("w", initializer=tf.ones([2, 2]))
    loss = tf.reduce_sum(x @ weight) * TINY
    optimizer = v1.train.GradientDescentOptimizer(1 / TINY)
    if entry == "wrapper":
        optimizer = tfls.v1.LossScaleOptimizer(optimizer)
    train_op = optimizer.minimize(loss, v1.train.get_or_create_global_step())
    if entry == "rewrite":
        train_op = tfls.v1.rewrite_graph(train_op, loss=loss).train_op
    return loss, train_op


def one_step(entry):
    """The weights after a step, and the nodes that Grappler left of it."""
    with tf.Graph().as_default(), v1.Session(config=narrowing()) as session:
        x = v1.placeholder(tf.float32, [1, 2])
        _, train_op = training(x, entry)
        session.run(v1.global_variables_initializer())
        metadata = v1.RunMetadata()
        session.run(train_op, {x: ONES}, v1.RunOptions(output_partition_graphs=True), metadata)
        nodes = [node for graph in metadata.partition_graphs for node in graph.node]
        return session.run(v1.trainable_variables()[0]), nodes


@pytest.mark.parametrize(("entry", "expected"), [("bare", 1), ("wrapper", 0), ("rewrite", 0)])
def test_gradient_too_small_for_float16_survives(entry, expected):
    assert (one_step(entry)[0] == expected).all()


@pytest.mark.parametrize("stock", [False, True], ids=["fused", "stock"])
@pytest.mark.parametrize("entry", ["wrapper", "rewrite"])
def test_grappler_narrows_none_of_our_ops(entry, stock, monkeypatch):
    # The ops then change their type, where emulation only rounds what they read.
    monkeypatch.setenv("TF_AUTO_MIXED_PRECISION_GRAPH_REWRITE_EMULATE_FP16", "false")
    if stock:
        monkeypatch.setattr(backend, "implementation", lambda: stock_ops)
    weights, nodes = one_step(entry)
    half = tf.float16.as_datatype_enum
    narrowed = {n.name: n.op for n in nodes if "T" in n.attr and n.attr["T"].type == half}
    ours = {node.name for node in nodes if "tfls_" in node.name or "loss_scaler" in node.name}
    # The rewrite moves the last product of the backward pass, which is the user's, to its scope.
    assert {narrowed[name] for name in ours & narrowed.keys()} <= {"MatMul"}
    assert "MatMul" in narrowed.values() and len(ours) > 10
    assert (weights == 0).all()


@needs_estimator
def test_float32_directory_trains_on_in_mixed_precision(tmp_path, recwarn):
    def model_fn(features, mode):
        loss, train_op = training(features)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    def train(model_fn, session_config):
        config = tf.estimator.RunConfig(str(tmp_path), session_config=session_config)
        estimator = tf.estimator.Estimator(model_fn, config=config)
        estimator.train(lambda: tf.data.Dataset.from_tensors(ONES))
        warned = any("auto_mixed_precision" in str(one.message) for one in recwarn)
        return np.unique(estimator.get_variable_value("w")).item(), warned

    rewritten = tfls.v1.rewrite_model_fn(model_fn)
    assert train(model_fn, None) == (0, False)
    assert train(model_fn, narrowing()) == (0, False)  # Without scaling, the step is lost.
    assert train(rewritten, narrowing()) == (-1, False)
    assert train(rewritten, None) == (-2, True)
