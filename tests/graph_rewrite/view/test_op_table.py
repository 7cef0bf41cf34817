"""Every entry of the op table is run, and doubling its inputs doubles its outputs."""

import functools

import numpy as np
import op_samples
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.framework import op_def_registry

from tf_lossscale.graph_rewrite.view import op_table
from tf_lossscale.graph_rewrite.view.graph import Body
from tf_lossscale.graph_rewrite.view.op_table import HOMOGENEOUS, groups_of

v1 = tf.compat.v1
MATRIX = np.random.default_rng(0).normal(size=(4, 4)).astype("float32")
# Grappler would fold the doubled op into its twin.
AS_BUILT = v1.ConfigProto(graph_options={"rewrite_options": {"disable_meta_optimizer": True}})
GPU_ONLY = {"CudnnRNNBackprop", "CudnnRNNBackpropV2", "CudnnRNNBackpropV3"}
# These have no meaning one at a time, so whole functions of them are doubled.
WHOLE = [
    (op_samples.in_a_v1_loop, False, "Enter Exit Merge NextIteration Switch"),
    (
        op_samples.through_v1_arrays,
        False,
        "TensorArrayConcatV3 TensorArrayGatherV3 TensorArrayReadV3 TensorArrayScatterV3 "
        "TensorArraySplitV3 TensorArrayWriteV3",
    ),
    (op_samples.across_a_group_of_one, False, "CollectiveGatherV2 CollectiveReduceV2"),
    (
        lambda a: xla.sharding(
            xla.dynamic_update_slice(a, xla.dynamic_slice(a, [1, 1], [2, 2]), [0, 0])
        ),
        True,
        "XlaDynamicSlice XlaDynamicUpdateSlice XlaSharding",
    ),
]


def numbers(tensor):
    """A tensor, or what a list or an optional holds."""
    if tensor.dtype != tf.variant:
        return tensor
    if tensor.op.type.startswith("Optional"):
        return tf.raw_ops.OptionalGetValue(
            optional=tensor, output_types=[tf.float32], output_shapes=[None]
        )[0]
    return op_samples.rows(tensor)


def doubled_twin(node, group):
    inputs = [tf.add_n([t, t]) if at in group else t for at, t in enumerate(node.op.inputs)]
    attributes = dict(node.op.node_def.attr)
    return node.op.graph.create_op(node.type, inputs, attrs=attributes)


@functools.cache
def trials(sample):
    """For each listed op in a sample and each of its groups: whether it doubles, and is not 0."""
    with tf.Graph().as_default() as graph, v1.Session(config=AS_BUILT) as session:
        a = v1.placeholder(tf.float32, [4, 4])
        outputs = {**op_samples.SAMPLES, **op_samples.FORWARD_ONLY}[sample](a)
        if sample in op_samples.SAMPLES:
            tf.gradients([tf.sin(output) for output in outputs], a)
        pairs = [
            (node, at, doubled_twin(node, group))
            for node in Body(graph).nodes
            for at, group in enumerate(groups_of(node))
        ]
        fetches = [[[*map(numbers, op.outputs)] for op in (n.op, twin)] for n, _, twin in pairs]
        results = session.run(fetches, {a: MATRIX})
    found = []
    for (node, at, _), (once, twice) in zip(pairs, results, strict=True):
        # Batch normalisation's gradient leaves its two spare outputs unset.
        count = 3 if node.type.startswith("FusedBatchNormGrad") else len(once)
        outputs = list(zip(node.outputs, once, twice, strict=True))[:count]
        doubles = all(np.allclose(y, x * (2 if v.carrier else 1), 1e-5, 0) for v, x, y in outputs)
        found.append((node.type, at, doubles, any(np.any(x) for v, x, _ in outputs if v.carrier)))
    return found


ALL_SAMPLES = [*op_samples.SAMPLES, *op_samples.FORWARD_ONLY]


@pytest.mark.parametrize("sample", ALL_SAMPLES)
def test_doubling_the_listed_inputs_doubles_the_outputs(sample):
    assert [(kind, at) for kind, at, doubles, _ in trials(sample) if not doubles] == []


def test_a_wrong_entry_would_be_found(monkeypatch):
    monkeypatch.setitem(HOMOGENEOUS, "TanhGrad", (0,))
    assert ("TanhGrad", 0, False, True) in trials.__wrapped__("activations")


@pytest.mark.parametrize(("function", "compiled", "kinds"), WHOLE, ids=[one[2] for one in WHOLE])
def test_doubling_a_function_of_structural_ops_doubles_its_result(function, compiled, kinds):
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph, v1.Session() as session:
            a = v1.placeholder(tf.float32, [4, 4])
            result = (tf.function(function, jit_compile=True) if compiled else function)(a)
            once, twice = (session.run(result, {a: MATRIX * gain}) for gain in (1, 2))
    finally:
        v1.enable_control_flow_v2()
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(n for f in definition.library.function for n in f.node_def)]
    assert set(kinds.split()) <= {node.op for node in nodes}
    assert once.any()
    np.testing.assert_allclose(twice, 2 * once, rtol=1e-6)


@pytest.mark.parametrize("kind", sorted(GPU_ONLY))
def test_cudnn_entries_name_the_incoming_gradients(kind):
    """They have no CPU kernel, so only their positions can be checked."""
    arguments = op_def_registry.get(kind).input_arg
    listed = [arguments[slot].name for slot in HOMOGENEOUS[kind]]
    assert listed == ["output_backprop", "output_h_backprop", "output_c_backprop"]


def test_every_entry_is_run_on_values_that_are_not_zero():
    run = {(kind, at) for one in ALL_SAMPLES for kind, at, _, nonzero in trials(one) if nonzero}
    wanted = {
        (kind, at)
        for kind, entry in HOMOGENEOUS.items()
        for at in range(2 if entry is op_table.Inputs.EACH else 1)
    }
    elsewhere = GPU_ONLY | {kind for _, _, kinds in WHOLE for kind in kinds.split()}
    assert sorted(one for one in wanted - run if one[0] not in elsewhere) == []
