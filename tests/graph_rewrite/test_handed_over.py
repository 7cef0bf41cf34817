"""What reads a gradient on a skipped step sees zeros, unless all it leads to is held back."""

import numpy as np
import pytest
import tensorflow as tf
from rewrite_bench import Bench, batch, spoilt

import tf_lossscale as tfls


def rewritten(use, compiled=False, **options):
    """A step of gradient descent that returns `use(gradient)`, and its weight."""
    bench = Bench()
    weight = bench.weight()

    def step(x):
        (grad,) = bench.gradients_of(lambda x: bench.loss(bench.dense(x, weight)), x)
        weight.assign_sub(tf.sign(grad), read_value=False)
        return use(grad)

    function = tf.function(step, jit_compile=compiled, autograph=False)
    return tfls.rewrite(function, tfls.LossScaler(**options)), weight


@pytest.mark.parametrize("compiled", [False, True])
def test_gradient_that_only_guarded_writes_read_is_not_zeroed(compiled):
    step, weight = rewritten(lambda _: None, compiled)
    before = weight.numpy()
    step(spoilt(np.inf))
    np.testing.assert_array_equal(weight, before)
    step(batch())
    assert (weight.numpy() != before).all()
    graph_def = step.get_concrete_function(batch()).graph.as_graph_def()
    nodes = [*graph_def.node, *(n for f in graph_def.library.function for n in f.node_def)]
    assert not [node for node in nodes if node.op == "ZerosLike"]


@pytest.mark.parametrize(
    "use",
    [
        lambda grad: grad,
        lambda grad: tf.reduce_sum(tf.square(grad)),
        lambda grad: tf.debugging.check_numerics(grad * 2, "gradient"),
        lambda grad: tf.cast(grad, tf.int64),
    ],
    ids=["returned", "norm", "checked", "integer"],
)
def test_any_other_reader_gets_zeros(use):
    step, _ = rewritten(use)
    assert not step(spoilt()).numpy().any()


def test_writes_that_run_on_an_overflow_get_zeros():
    step, weight = rewritten(lambda _: None, on_overflow="zero")
    before = weight.numpy()
    step(spoilt())
    np.testing.assert_array_equal(weight, before)
