"""A gradient of a new length compiles nothing, and changes no result."""

import numpy as np
import pretend_gpu
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import tf_lossscale as tfls
from tf_lossscale.gradients.measure import check_gradients, unscale_gradients


@pytest.fixture(autouse=True)
def _gpu():
    with pretend_gpu.visible():
        yield


def gradients(ids):
    values = tf.cast(tf.stack([ids, -2 * ids], 1), tf.float16)
    return [tf.constant([8.0, -24.0]), None, tf.IndexedSlices(values, ids), tf.ones([3], "float64")]


def scan(ids):
    unscaled, stats = unscale_gradients(gradients(ids), tf.constant(4.0))
    checked = check_gradients(gradients(ids))
    return unscaled[2].values, stats.per_tensor_amax, checked.per_tensor_amax


def assert_right(results, length):
    values, unscaled, measured = (result.numpy().tolist() for result in results)
    assert values == [[i / 4, -i / 2] for i in range(length)]
    assert measured == [24, 0, 2 * max(length - 1, 0), 1]
    assert unscaled == [amax / 4 for amax in measured]


def compiled_calls(concrete):
    """The name and the argument shapes of each compiled function, which are XLA's key."""
    return [
        (op.get_attr("f").name, [tuple(tensor.shape) for tensor in op.inputs])
        for op in concrete.graph.get_operations()
        if "_XlaMustCompile" in op.node_def.attr
    ]


def test_eagerly_a_new_length_traces_and_compiles_nothing():
    def run(length):
        assert_right(scan(tf.range(length)), length)
        assert check_gradients([tf.fill([length + 1], -3.0)]).amax == 3

    before = set(context.context().list_function_names())
    run(2)
    known = set(context.context().list_function_names())
    for length in (0, 1, 5):
        run(length)
    assert set(context.context().list_function_names()) <= known
    assert not any(context.get_function_def(f).attr["_XlaMustCompile"].b for f in known - before)


def test_in_a_function_only_fixed_shapes_are_compiled():
    function = tf.function(scan, input_signature=[tf.TensorSpec([None], tf.int32)])
    for length in (3, 0, 6):
        assert_right(function(tf.range(length)), length)
    shapes = [shapes for _, shapes in compiled_calls(function.get_concrete_function())]
    assert shapes == [[(2,), (3,), ()], [(2,), (3,)]]


def test_a_function_that_is_traced_for_each_length_reuses_what_is_compiled():
    function = tf.function(scan)
    short, long = (compiled_calls(function.get_concrete_function(tf.range(n))) for n in (2, 5))
    assert len(short) == 2
    assert long == short
    assert_right(function(tf.range(5)), 5)


def test_the_rewrite_compiles_nothing_of_a_varying_shape():
    table, bias = tf.Variable(tf.zeros([9, 2])), tf.Variable([0.0, 0.0])

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.cast(tf.gather(table, ids) + bias, tf.float16))
        rows, dense = tape.gradient(loss, [table, bias])
        table.scatter_sub(rows)
        bias.assign_sub(dense)

    rewritten = tfls.rewrite(step, 8.0)
    rewritten(tf.range(3))
    assert table.numpy()[:, 0].tolist() == 3 * [-1] + 6 * [0]
    calls = compiled_calls(rewritten.get_concrete_function(tf.range(3)))
    assert not any(None in shape for _, shapes in calls for shape in shapes)


def test_a_session_compiles_the_fixed_shapes_and_finds_nan():
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        fixed, varying = v1.placeholder(tf.float32, [40]), v1.placeholder(tf.float32, [None])
        amaxes = unscale_gradients([varying, fixed], 4.0)[1].per_tensor_amax
        metadata, options = v1.RunMetadata(), v1.RunOptions(output_partition_graphs=True)
        for position in (0, 17, 39):
            feeds = {
                fixed: np.where(np.arange(40) == position, np.nan, 1),
                varying: [-8] * position,
            }
            found = session.run(amaxes, feeds, options, metadata)
            np.testing.assert_array_equal(found, [2 if position else 0, np.nan])
    nodes = [node for graph in metadata.partition_graphs for node in graph.node]
    read = {name for node in nodes if node.op == "_XlaCompile" for name in node.input}
    assert any(f"_{fixed.op.name}_0_" in name for name in read)
    assert not any(f"_{varying.op.name}_0_" in name for name in read)
