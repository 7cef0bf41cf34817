"""A model that is split over two devices has each gradient measured where it lives."""

import numpy as np
import pretend_gpu
import pytest
import tensorflow as tf

import tf_lossscale as tfls
from tf_lossscale.gradients.measure import check_gradients, unscale_gradients

v1 = tf.compat.v1
SHAPE = [13, 13]


def weight_sized_transfers(make_train_op):
    """The tensors of a weight's shape that one step sends from one device to the other."""
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, [1, 13])
        with tf.device("/CPU:0"):
            hidden = tf.tanh(x @ v1.get_variable("a", SHAPE))
        with tf.device("/CPU:1"):
            loss = tf.reduce_sum(tf.tanh(hidden @ v1.get_variable("b", SHAPE)))
        train_op = make_train_op(v1.train.GradientDescentOptimizer(0.1), loss)
        options = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE, output_partition_graphs=True)
        with v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(v1.global_variables_initializer())
            session.run(train_op, {x: np.ones([1, 13])}, options, metadata := v1.RunMetadata())
    weight_sized = {
        f"{node.node_name}:{output.slot}".removesuffix(":0")
        for device in metadata.step_stats.dev_stats
        for node in device.node_stats
        for output in node.output
        if [dim.size for dim in output.tensor_description.shape.dim] == SHAPE
    }
    nodes = [node for graph in metadata.partition_graphs for node in graph.node]
    return [node.input[0] for node in nodes if node.op == "_Send" and node.input[0] in weight_sized]


def plain(optimizer, loss):
    return optimizer.minimize(loss, colocate_gradients_with_ops=True)


def rewritten(optimizer, loss):
    return tfls.v1.rewrite_graph(plain(optimizer, loss), 8.0, loss=loss).train_op


def wrapped(optimizer, loss):
    return plain(tfls.v1.LossScaleOptimizer(optimizer, 8.0), loss)


def measured(optimizer, loss):
    grads = v1.gradients(loss, v1.trainable_variables(), colocate_gradients_with_ops=True)
    unscaled, stats = unscale_gradients(grads, 8.0)
    writes = optimizer.apply_gradients(zip(unscaled, v1.trainable_variables(), strict=True))
    return writes, stats.amax, check_gradients(grads).amax


def test_the_probe_sees_a_gradient_that_is_computed_elsewhere():
    assert weight_sized_transfers(plain) == []
    assert weight_sized_transfers(lambda optimizer, loss: optimizer.minimize(loss))


@pytest.mark.parametrize("entry", [measured, wrapped, rewritten])
def test_no_gradient_leaves_its_device(entry):
    assert weight_sized_transfers(entry) == []
    with pretend_gpu.visible("plug_in"):
        assert weight_sized_transfers(entry) == []


@pytest.mark.parametrize("traced", [False, True])
def test_gradients_on_two_devices_keep_their_order(traced):
    def scan(x):
        grads = []
        for at, device in enumerate(["/CPU:1", "/CPU:0", "/CPU:1", "/CPU:0"]):
            with tf.device(device):
                grads += [tf.cast(x * (at + 1), tf.float16), None]
        unscaled, stats = unscale_gradients(grads, 2.0)
        assert [grad.device for grad in unscaled[::2]] == [grad.device for grad in grads[::2]]
        return unscaled[::2], stats.per_tensor_amax

    unscaled, amaxes = (tf.function(scan, autograph=False) if traced else scan)(tf.constant(-2.0))
    assert np.array(unscaled).tolist() == [-1, -2, -3, -4]
    assert amaxes.numpy().tolist() == [1, 0, 2, 0, 3, 0, 4, 0]
