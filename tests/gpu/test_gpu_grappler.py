"""Each step is still a valid graph once Grappler has optimised it for a GPU that is not there."""

import gpu_steps
import pretend_gpu
import pytest
import tensorflow as tf
from frameworks import DEFAULT_KERAS, keras_of
from tensorflow.core.protobuf import device_properties_pb2
from tensorflow.python.grappler import cluster, tf_optimizer

GPU = "/job:localhost/replica:0/task:0/device:GPU:0"
HALF = {"dtype": "mixed_float16"}
# Each model's Keras, its first layer and a batch. Only Keras 2 leaves cuDNN to Grappler.
MODELS = {
    "lstm": (2, lambda layers: layers.LSTM(4, **HALF), lambda: tf.ones([2, 3, 2])),
    "gru": (2, lambda layers: layers.GRU(4, **HALF), lambda: tf.ones([2, 3, 2])),
    "convolution": (
        DEFAULT_KERAS,
        lambda layers: layers.Conv2D(8, 3, activation="relu", **HALF),
        lambda: tf.ones([2, 5, 5, 8]),
    ),
    "embedding": (
        DEFAULT_KERAS,
        lambda layers: layers.Embedding(9, 4, **HALF),
        lambda: tf.ones([2, 3], tf.int32),
    ),
}
# The other passes would inline or prune the call, and with it the evidence.
_OTHER_PASSES = """
    arithmetic_optimization common_subgraph_elimination constant_folding dependency_optimization
    function_optimization layout_optimizer loop_optimization remapping shape_optimization
"""
ONLY_SWAPPING = {
    **dict.fromkeys(_OTHER_PASSES.split(), "OFF"),
    "disable_model_pruning": True,
    "memory_optimization": "NO_MEM_OPT",
    "meta_optimizer_iterations": "ONE",
}


def optimised_for_gpu(graph, **settings):
    meta = tf.compat.v1.train.export_meta_graph(graph=graph, graph_def=graph.as_graph_def())
    for node in meta.graph_def.node:
        node.device = GPU
    ends = [*graph.control_outputs, *(tensor.op for tensor in graph.outputs)]
    meta.collection_def["train_op"].node_list.value.extend(op.name for op in ends)
    config = tf.compat.v1.ConfigProto()
    options = config.graph_options.rewrite_options
    options.MergeFrom(type(options)(min_graph_nodes=-1, fail_on_optimizer_errors=True, **settings))
    device = device_properties_pb2.NamedDevice(name=GPU)
    device.properties.type = "GPU"
    device.properties.environment["architecture"] = "8.0"
    return tf_optimizer.OptimizeGraph(config, meta, cluster=cluster.Cluster(devices=[device]))


def assert_valid(graph_def):
    """Importing checks that each input exists and has the type that its reader takes."""
    with tf.Graph().as_default():
        tf.graph_util.import_graph_def(graph_def)


def callee(op):
    return op.get_attr("f").name if "f" in op.node_def.attr else ""


def step_graph(model, entry):
    version, first_layer, batch = MODELS[model]
    keras, x = keras_of(version), batch()
    network = keras.Sequential([first_layer(keras.layers), keras.layers.Dense(1, **HALF)])
    network.build(x.shape)
    with pretend_gpu.visible():
        return gpu_steps.keras_step(entry, version, network).get_concrete_function(x).graph


@pytest.mark.parametrize("entry", ["wrapper", "rewrite"])
@pytest.mark.parametrize("model", ["lstm", "gru"])
def test_a_recurrent_layer_may_be_swapped_for_cudnn(model, entry):
    graph = step_graph(model, entry)
    swapped = optimised_for_gpu(graph, **ONLY_SWAPPING)
    called = [node.attr["f"].func.name for node in swapped.node if "f" in node.attr]
    assert any(name.startswith(f"__forward_gpu_{model}") for name in called), called
    assert_valid(swapped)
    # Past the layer's own results the two functions differ, so only the backward call may read.
    (call,) = (op for op in graph.get_operations() if "__forward_standard_" in callee(op))
    side_outputs = call.outputs[{"lstm": 5, "gru": 4}[model] :]
    readers = [reader for tensor in side_outputs for reader in tensor.consumers()]
    assert readers
    assert [op.name for op in readers if "__backward_standard_" not in callee(op)] == []


@pytest.mark.parametrize("entry", ["minimize", "wrapper", "rewrite"])
@pytest.mark.parametrize("model", ["convolution", "embedding"])
def test_every_pass_leaves_a_valid_graph_that_still_checks_and_writes(model, entry):
    optimised = optimised_for_gpu(step_graph(model, entry))
    assert_valid(optimised)
    nested = [node for function in optimised.library.function for node in function.node_def]
    types = {node.op for node in [*optimised.node, *nested]}
    assert {"BitwiseAnd", "IsFinite", "AssignVariableOp"} <= types
    assert ("Conv2DBackpropFilter" in types) == (model == "convolution")
