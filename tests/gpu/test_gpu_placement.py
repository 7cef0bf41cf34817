"""Each entry point's graph, held against the GPU kernels that TensorFlow has."""

import functools

import gpu_steps
import pretend_gpu
import pytest
import tensorflow as tf
from frameworks import needs_keras_3
from kernel_registry import audit

import tf_lossscale as tfls
from tf_lossscale.gradients.measure import check_gradients, unscale_gradients

RULES = ("adaptive", "fairseq", "openseq2seq_logmax", "paddle")
STEPS = {
    **gpu_steps.ENTRY_POINTS,
    **{rule: functools.partial(gpu_steps.traced, "minimize", rule=rule) for rule in RULES},
}
CASES = [(entry, kind) for entry in gpu_steps.ENTRY_POINTS for kind in pretend_gpu.KINDS]
CASES += [(rule, "cuda") for rule in RULES]


@functools.cache
def audited(step, kind):
    with pretend_gpu.visible(kind):
        return audit(*STEPS[step]())


def audit_of(function, *specs):
    return audit(tf.function(function, autograph=False).get_concrete_function(*specs).graph)


def test_the_audit_sees_an_op_on_the_host_and_the_copies_around_it():
    found = audit_of(
        lambda x: tf.bitcast(tf.reduce_max(tf.bitcast(x, tf.int32)), tf.float32), tf.zeros([7])
    )
    assert (found.largest_copy, len(found.to_host), len(found.to_device)) == (7, 1, 1)
    assert audit_of(lambda x: tf.as_string(x), tf.zeros([7])).without_kernel[0] == "AsString"


@needs_keras_3
def test_the_audit_counts_the_two_copies_of_keras():
    found = audit(*gpu_steps.traced("built_in"))
    assert (len(found.to_host), found.to_device) == (2, [])


@pytest.mark.parametrize("kind", pretend_gpu.KINDS)
@pytest.mark.parametrize("shape", [[3, 5], [None, 5], [0]])
def test_measuring_and_unscaling_copy_nothing(kind, shape):
    specs = [tf.TensorSpec(shape, t) for t in (tf.float16, tf.bfloat16, tf.float32, tf.float64)]

    def both(grads, scale):
        stats = tfls.GradientStats.combine(check_gradients([None, *grads]), check_gradients(grads))
        return unscale_gradients(grads, scale), stats

    with pretend_gpu.visible(kind):
        found = audit_of(both, specs, tf.TensorSpec([]))
    assert (found.without_kernel, found.to_host, found.to_device) == ([], [], [])


def test_an_exported_graph_copies_no_gradient():
    with tf.Graph().as_default() as graph:
        grad = tf.compat.v1.placeholder(tf.float16, [30])
        tf.identity(unscale_gradients([grad], 8.0)[1].amax, name="end")
    assert "TflsUnscale" in {op.type for op in graph.get_operations()}
    with tf.Graph().as_default() as imported:
        tf.graph_util.import_graph_def(graph.as_graph_def(), name="")
    found = audit(imported, [imported.get_operation_by_name("end")])
    assert (found.without_kernel, found.to_host) == ([], [])


@pytest.mark.parametrize(("step", "kind"), CASES)
def test_every_op_has_a_gpu_kernel_and_only_scalars_reach_the_host(step, kind):
    found = audited(step, kind)
    assert found.without_kernel == []
    assert found.largest_copy <= 1


@pytest.mark.parametrize(("step", "kind"), CASES)
def test_a_clean_step_makes_at_most_two_copies_to_the_host_and_none_back(step, kind):
    found = audited(step, kind)
    assert len(found.to_host) <= 2, found.to_host
    assert found.to_device == []
