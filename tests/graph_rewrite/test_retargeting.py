"""A function that is already traced, and is later called from XLA or exported."""

import numpy as np
import pytest
import tensorflow as tf
from rewrite_bench import SCALE, Bench, batch, distance, op_types, spoilt

import tf_lossscale as tfls


def training(bench, optimizer):
    first, second = bench.weight(), bench.weight()
    return bench.step(lambda x: bench.loss(bench.dense(bench.dense(x, first), second)), optimizer())


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: tf.keras.optimizers.Adam(0.01, use_ema=True, ema_overwrite_frequency=2),
        lambda: tf.compat.v1.train.MomentumOptimizer(0.1, 0.5),
    ],
    ids=["keras", "fused"],
)
def test_traced_step_compiles_under_a_later_caller(optimizer):
    def run(compile_later):
        bench = Bench()
        step = tfls.rewrite(training(bench, optimizer), SCALE)
        start = bench.values()
        plain = tf.function(lambda x: tf.cond(x[0, 0] < 99, lambda: step(x), lambda: None))
        step(batch())
        plain(batch())
        outer = tf.function(lambda x: plain(x), jit_compile=compile_later)
        outer(batch(1))
        before = bench.bits()
        outer(spoilt())
        assert bench.bits() == before
        report = step.scaler.report()
        assert (report.steps, report.skipped_steps) == (4, 1)
        graph = plain.get_concrete_function(batch()).graph
        assert "TflsUnscale" in op_types(graph.as_graph_def())
        return bench.values() - start

    assert distance(run(True), run(False)) < 0.01


def test_traced_check_compiles_inside_a_loop():
    plain = tf.function(lambda x: tfls.check_gradients([x, tf.cast(x, tf.float16)]).amax)
    assert plain(tf.constant([1.0, -3.0])) == 3

    @tf.function(jit_compile=True)
    def outer(x):
        total = 0.0
        for _ in tf.range(2):
            total += plain(x)
        return total

    assert outer(tf.constant([1.0, -3.0])) == 6
    assert np.isnan(outer(tf.constant([np.nan, 1.0])))


def test_signature_traced_before_the_export_holds_stock_ops(tmp_path):
    module = tf.Module()
    module.scaler = tfls.LossScaler(4.0)
    signature = tf.function(lambda x: module.scaler.unscale(x)[0]).get_concrete_function(
        tf.TensorSpec([None])
    )
    assert "TflsUnscale" in op_types(signature.graph.as_graph_def())
    tf.saved_model.save(module, str(tmp_path), signatures=signature)
    assert b"Tfls" not in (tmp_path / "saved_model.pb").read_bytes()
    served = tf.saved_model.load(str(tmp_path)).signatures["serving_default"]
    assert list(served(tf.constant([8.0]))["output_0"]) == [2]
