"""`enable_graph_rewrite`: every training graph, and no other."""

import numpy as np
import pytest
import tensorflow as tf
from rewrite_bench import BATCH, SCALE, TINY, WIDTH, Bench, batch, distance, op_types, spoilt

import tf_lossscale as tfls

KERAS_3 = hasattr(tf.keras, "version")


def small_loss(labels, output):
    return (
        tf.reduce_mean(tf.square(tf.cast(output, tf.float32) - tf.cast(labels, tf.float32)), -1)
        * TINY
    )


def fit(dtype, batches, **options):
    bench = Bench(dtype)
    dense = bench.layer(tf.keras.layers.Dense, [1, WIDTH], WIDTH, activation="tanh")
    model = tf.keras.Sequential([tf.keras.Input([WIDTH]), dense])
    options.update({"auto_scale_loss": False} if KERAS_3 else {})
    model.compile(tf.keras.optimizers.SGD(0.1 / TINY, momentum=0.5), small_loss, **options)
    start, x = bench.values(), np.concatenate(batches)
    model.fit(x, np.ones_like(x), batch_size=BATCH, shuffle=False, verbose=0)
    model.evaluate(x, np.ones_like(x), verbose=0)
    return bench.values() - start, int(model.optimizer.iterations)


@pytest.mark.parametrize(
    ("per_execution", "compiled"), [(1, False), (1, True), (3, False), (3, True)]
)
def test_untouched_keras_fit(per_execution, compiled):
    good = [batch(seed) for seed in range(5)]
    exact, _ = fit(tf.float32, good, jit_compile=False)
    with tfls.enable_graph_rewrite(SCALE) as scaler:
        mixed = [*good[:2], spoilt(), *good[2:], spoilt()]
        moved, iterations = fit(
            tf.float16, mixed, steps_per_execution=per_execution, jit_compile=compiled
        )
    assert distance(moved, exact) < 0.02
    report = scaler.report()
    assert (iterations, report.steps, report.skipped_steps) == (5, 7, 2)


def test_the_same_fit_underflows_without_it():
    good = [batch(seed) for seed in range(5)]
    assert distance(fit(tf.float16, good)[0], fit(tf.float32, good)[0]) > 0.5


def test_only_graphs_traced_meanwhile_are_scaled():
    bench = Bench()
    weight = bench.weight()
    step = bench.step(lambda x: bench.loss(bench.dense(x, weight)))
    during, after = tf.function(step), tf.function(step)
    scaler = tfls.enable_graph_rewrite().scaler
    try:
        during(batch())
    finally:
        tfls.disable_graph_rewrite()
    during(batch())
    after(batch())
    assert scaler.report().steps == 2


@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_in_nested_functions_is_scaled_once(compiled):
    def run(bench):
        weight = bench.weight()
        inner = tf.function(bench.step(lambda x: bench.loss(bench.dense(x, weight))))
        start = bench.values()
        inner(batch())
        tf.function(lambda x: tf.function(lambda x: inner(x))(x), jit_compile=compiled)(batch(1))
        return bench.values() - start

    with tfls.enable_graph_rewrite() as scaler:
        moved = run(Bench())
    assert distance(moved, run(Bench(tf.float32))) < 0.02
    assert scaler.report().steps == 2


def test_an_explicit_rewrite_keeps_its_own_scaler():
    bench = Bench()
    weight = bench.weight()
    inner = tf.function(bench.step(lambda x: bench.loss(bench.dense(x, weight))))
    step = tfls.rewrite(lambda x: inner(x))
    with tfls.enable_graph_rewrite() as scaler:
        tf.function(lambda x: step(x))(batch())
    assert (step.scaler.report().steps, scaler.report().steps) == (1, 0)


def forward_only(weight, total):
    return lambda x: total.assign_add(tf.reduce_sum(x @ weight * tf.ones([WIDTH], name="ones")))


def saliency(weight, total):
    def fn(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            score = tf.tanh(x @ weight)
        return total.assign_add(tf.reduce_sum(tf.abs(tape.gradient(score, x))))

    return fn


@pytest.mark.parametrize("build", [forward_only, saliency])
def test_graphs_that_train_nothing_are_untouched(build):
    fn = build(Bench().weight(), tf.Variable(0.0, trainable=False))
    plain = tf.function(fn).get_concrete_function(batch()).graph.as_graph_def()
    with (
        pytest.warns(RuntimeWarning, match="scaled nothing") as caught,
        tfls.enable_graph_rewrite(),
    ):
        seen = tf.function(fn).get_concrete_function(batch()).graph.as_graph_def()
    assert sum(one.category is RuntimeWarning for one in caught) == 1
    assert [node.name for node in seen.node] == [node.name for node in plain.node]


def test_unapplied_weight_gradients_warn_once():
    bench = Bench()
    weight = bench.weight()
    fn = tf.function(lambda x: bench.gradients_of(lambda x: bench.loss(bench.dense(x, weight)), x))
    with (
        pytest.warns(RuntimeWarning, match="does not apply them") as seen,
        tfls.enable_graph_rewrite(),
    ):
        graphs = [fn.get_concrete_function(batch()[:size]).graph for size in (2, 3)]
    assert sum("does not apply" in str(one.message) for one in seen) == 1
    assert "TflsUnscale" not in op_types(graphs[0].as_graph_def())


def test_eager_functions_warn():
    tf.config.run_functions_eagerly(True)
    try:
        with pytest.warns(RuntimeWarning, match="eagerly"), tfls.enable_graph_rewrite():
            pass
    finally:
        tf.config.run_functions_eagerly(False)


def test_fit_that_keras_scales_already_is_refused():
    model = tf.keras.Sequential([tf.keras.Input([WIDTH]), tf.keras.layers.Dense(1)])
    model.compile(tf.keras.mixed_precision.LossScaleOptimizer(tf.keras.optimizers.SGD()), "mse")
    with (
        tfls.enable_graph_rewrite(),
        pytest.raises(tfls.RewriteError, match="auto_scale_loss=False"),
    ):
        model.fit(batch(), batch()[:, :1], verbose=0)
