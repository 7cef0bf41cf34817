"""`rewrite` on functions and methods, and the options that every entry point shares."""

import numpy as np
import pytest
import tensorflow as tf
from rewrite_bench import SCALE, TINY, WIDTH, Bench, batch, distance, op_types, spoilt

import tf_lossscale as tfls

OVERFLOWING = 2.0**60


def one_layer(bench, optimizer=None):
    weight = bench.weight()
    return bench.step(lambda x: bench.loss(bench.dense(x, weight)), optimizer)


def test_rewritten_graph_holds_the_fused_op_and_the_original_none():
    original = tf.function(one_layer(Bench()))
    step = tfls.rewrite(original)
    assert step.plan is None
    assert "TflsUnscale" in op_types(step.get_concrete_function(batch()).graph.as_graph_def())
    assert "TflsUnscale" not in op_types(
        original.get_concrete_function(batch()).graph.as_graph_def()
    )


def test_functions_that_the_step_calls_are_left_alone():
    bench = Bench()
    inner = tf.function(one_layer(bench))
    step = tfls.rewrite(lambda x: inner(x), SCALE)
    step(batch())
    inner(batch())
    assert step.scaler.report().steps == 1
    inner(spoilt())
    assert not np.isfinite(bench.values()).all()


def test_plan_lists_passes_gradients_and_reasons():
    step = tfls.rewrite(one_layer(Bench(), tf.compat.v1.train.GradientDescentOptimizer(0.1)))
    step(batch())
    assert str(step.plan).splitlines() == [
        "Backward pass 1, in step, from ones:",
        "  gradient w0",
        "On a skipped step:",
        "  w0 keeps its value: it is a weight",
        "Updates of the scale: 1",
    ]


def test_retracing_keeps_one_scaler():
    bench = Bench()
    step = tfls.rewrite(one_layer(bench), tfls.Backoff(growth_interval=1))
    step(batch())
    traces = step.experimental_get_tracing_count()
    for size in (3, 8, 5):
        step(batch()[:size])
    assert step.experimental_get_tracing_count() == traces + 2
    assert step.scaler.report().scale == SCALE * 16


def test_signature_defaults_and_keywords_are_kept():
    inner = one_layer(Bench())

    @tfls.rewrite
    @tf.function(input_signature=[tf.TensorSpec([None, WIDTH]), tf.TensorSpec([])])
    def step(x, gain=2.0):
        """Trains."""
        inner(x)
        return {"gain": gain}

    assert (step.__name__, step.__doc__) == ("step", "Trains.")
    assert step(batch())["gain"] == 2
    traces = step.experimental_get_tracing_count()
    assert step(gain=3.0, x=batch()[:3])["gain"] == 3
    assert step.experimental_get_tracing_count() == traces


@pytest.mark.parametrize("compiled", [False, True])
def test_a_rewritten_step_can_be_given_to_tf_function(compiled):
    step = tfls.rewrite(one_layer(Bench()))
    outer = tf.function(step, jit_compile=compiled)
    outer(batch())
    outer(x=spoilt())
    assert (step.scaler.report().steps, step.scaler.report().skipped_steps) == (2, 1)


def test_it_runs_as_a_graph_when_functions_run_eagerly():
    bench = Bench()
    step = tfls.rewrite(one_layer(bench), SCALE)
    start = bench.values()
    tf.config.run_functions_eagerly(True)
    try:
        with pytest.warns(RuntimeWarning, match="runs as a graph in spite of"):
            step(batch())
        assert tf.config.functions_run_eagerly()
    finally:
        tf.config.run_functions_eagerly(False)
    assert np.abs(bench.values() - start).min() > 0


class Trainer(tf.Module):
    def __init__(self):
        self.weight, self.seen = tf.Variable(1.0), tf.Variable(0.0)

    def _train(self, x):
        self.seen.assign_add(1)
        with tf.GradientTape() as tape:
            loss = self.weight * x
        self.weight.assign_sub(tape.gradient(loss, self.weight))

    @tfls.rewrite(protect=lambda self: [self.seen])
    def plain(self, x):
        self._train(x)

    @tfls.rewrite
    @tf.function(input_signature=[tf.TensorSpec([])], jit_compile=True)
    def traced(self, x):
        self._train(x)


@pytest.mark.parametrize(("method", "seen"), [("plain", 1), ("traced", 2)])
def test_each_instance_has_a_scaler_that_its_checkpoint_holds(method, seen, tmp_path):
    first, second, resumed = Trainer(), Trainer(), Trainer()
    for x in (0.25, 2.0**120):
        getattr(first, method)(tf.constant(x))
    getattr(second, method)(tf.constant(0.5))
    assert (float(first.weight), float(first.seen), float(second.weight)) == (0.75, seen, 0.5)
    assert getattr(second, method).scaler.report().scale == SCALE
    tf.train.Checkpoint(resumed).read(tf.train.Checkpoint(first).write(str(tmp_path / "c")))
    assert getattr(resumed, method).scaler.report().scale == SCALE / 2


def test_step_in_a_checkpoint_restores_before_its_first_call(tmp_path):
    first, second = (tfls.rewrite(one_layer(Bench())) for _ in range(2))
    first.scaler.assign_scale(64)
    path = tf.train.Checkpoint(step=first).write(str(tmp_path / "c"))
    tf.train.Checkpoint(step=second).read(path).assert_consumed()
    assert second.scaler.report().scale == 64


@pytest.mark.parametrize("compiled", [False, True])
def test_returned_gradients_are_true_size_and_zero_on_overflow(compiled):
    def gradients(bench):
        weight = bench.weight()
        return lambda x: bench.gradients_of(lambda x: bench.loss(bench.dense(x, weight)), x)[0]

    step = tfls.rewrite(tf.function(gradients(Bench()), jit_compile=compiled))
    with pytest.warns(RuntimeWarning, match="last_applied"):
        assert distance(step(batch()), gradients(Bench(tf.float32))(batch())) < 0.02
    step.scaler.assign_scale(OVERFLOWING)
    assert not step(batch()).numpy().any()
    assert step.scaler.report().last_skip.cause == "overflow"


@pytest.mark.parametrize("compiled", [False, True])
def test_zero_mode_runs_the_optimizer_on_zeros(compiled):
    bench, twin = Bench(), Bench(hand_scale=SCALE)
    scaler = tfls.LossScaler(SCALE, on_overflow="zero")
    step = tfls.rewrite(tf.function(one_layer(bench), jit_compile=compiled), scaler)
    step(batch())
    step(spoilt())
    one_layer(twin)(batch())
    twin.optimizers[0].apply_gradients([(tf.zeros([WIDTH, WIDTH]), twin.weights[0])])
    np.testing.assert_allclose(bench.values(), twin.values(), atol=1e-4)
    assert (int(bench.optimizers[0].iterations), scaler.report().skipped_steps) == (2, 1)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("protected", [False, True])
def test_batch_statistics_survive_a_bad_batch_and_with_protect_any_skip(compiled, protected):
    bench = Bench()
    norm = bench.layer(tf.keras.layers.BatchNormalization, [1, WIDTH])
    # XLA may leave out a cast to float16 and back, so something has to compute in it.
    weight = bench.weight()
    train = tf.function(
        bench.step(lambda x: bench.loss(bench.dense(norm(x, training=True), weight))),
        jit_compile=compiled,
    )
    step = tfls.rewrite(train, protect=norm.non_trainable_variables if protected else ())
    step(batch())
    before = norm.moving_mean.numpy()
    assert before.all()
    step(spoilt(np.inf))
    assert np.array_equal(norm.moving_mean.numpy(), before)
    step.scaler.assign_scale(OVERFLOWING)
    step(batch(1))
    assert step.scaler.report().skipped_steps == 2
    assert np.array_equal(norm.moving_mean.numpy(), before) == protected


def test_metrics_and_global_step_still_move_on_a_skip():
    bench, seen = Bench(), tf.Variable(0)
    weight, global_step = bench.weight(), tf.Variable(0, name="global_step")
    optimizer = tf.compat.v1.train.MomentumOptimizer(
        lambda: 1 / (1.0 + tf.cast(global_step, tf.float32)), 0.5
    )

    @tfls.rewrite
    def step(x):
        grads = bench.gradients_of(lambda x: bench.loss(bench.dense(x, weight)), x)
        optimizer.apply_gradients([(grads[0], weight)], global_step)
        seen.assign_add(tf.shape(x)[0])

    step(spoilt())
    assert (int(global_step), int(seen), step.scaler.report().skipped_steps) == (1, 8, 1)


@pytest.mark.parametrize("nested", [False, True])
def test_a_skip_rewinds_the_counters_of_the_update_but_not_what_picks_the_batch(nested):
    table, cursor, count = tf.Variable(tf.ones([8, WIDTH])), tf.Variable(0), tf.Variable(0.0)
    generator = tf.random.Generator.from_seed(1)
    batches = tf.stack([spoilt(), batch()])

    def train():
        at = cursor.assign_add(1) - 1
        ids = (tf.range(8) + at + generator.uniform([8], 0, 8, tf.int32)) % 8
        warm_up = count.assign_add(1) / 10
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.gather(table, ids) * batches[at])) * warm_up
        grad = tape.gradient(loss, table)
        table.scatter_sub(tf.IndexedSlices(grad.values * warm_up, grad.indices))

    inner, state = tf.function(train), generator.state.numpy()
    tfls.rewrite(lambda: inner() if nested else train())()
    assert (int(cursor), float(count)) == (1, 0)
    assert (generator.state.numpy() != state).any()


def test_returned_sparse_gradients_are_scaled_beside_dense_ones():
    bench = Bench()
    table, weight = bench.weight(6, WIDTH), bench.weight()

    def gradients(x):
        rows = bench.gradients_of(
            lambda _: bench.loss(bench.low(tf.gather(table, [1, 2]))), x, [table]
        )
        return rows[0].values, bench.gradients_of(
            lambda x: bench.loss(bench.dense(x, weight)), x, [weight]
        )

    assert tfls.rewrite(gradients)(batch())[0].numpy().all()


def test_a_gradient_that_stays_in_float16_warns():
    weight = tf.Variable(1.0, dtype=tf.float16, name="half")

    def step():
        with tf.GradientTape() as tape:
            loss = weight * weight / 4
        weight.assign_sub(tape.gradient(loss, weight))

    with pytest.warns(RuntimeWarning, match="in float16.*: half"):
        tfls.rewrite(step)()
    assert float(weight) == 0.5


@pytest.mark.parametrize("compiled", [False, True])
def test_each_optimizer_skips_on_its_own_gradients(compiled):
    bench = Bench()
    weights = bench.weight(), bench.weight()
    halves = [
        bench.step(lambda x, w=w: bench.loss(bench.dense(x, w)), weights=[w]) for w in weights
    ]
    step = tfls.rewrite(
        tf.function(lambda a, b: (halves[0](a), halves[1](b)), jit_compile=compiled)
    )
    for inputs, moves in [
        ((spoilt(), batch()), [False, True]),
        ((batch(), spoilt()), [True, False]),
    ]:
        before = [weight.numpy() for weight in weights]
        step(*inputs)
        assert [(w.numpy() != b).any() for w, b in zip(weights, before, strict=True)] == moves
    assert [int(optimizer.iterations) for optimizer in bench.optimizers] == [1, 1]
    assert step.scaler.report().steps == 2


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("picks_loss", [False, True])
def test_only_an_overflow_lowers_the_scale(compiled, picks_loss):
    bench = Bench()
    weight, optimizer = bench.weight(), bench.optimizer()

    def train(x):
        with tf.GradientTape() as tape:
            loss = bench.loss(bench.dense(x, weight))
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
        return {"loss": loss}

    loss = (lambda result: result["loss"]) if picks_loss else None
    rule = tfls.Backoff(initial_scale=OVERFLOWING)
    step = tfls.rewrite(tf.function(train, jit_compile=compiled), rule, loss=loss)
    step(spoilt())
    report = step.scaler.report()
    assert (report.scale, report.last_skip.cause) == (OVERFLOWING, "non_finite_loss")
    assert report.last_skip.variables == {"w0": "nan"}
    step(batch())
    report = step.scaler.report()
    assert (report.scale, report.last_skip.cause) == (OVERFLOWING / 2, "overflow")


@pytest.mark.parametrize("scale", [2.0**20, 3.3, 2.0**-20])
def test_float16_loss_is_unscaled_by_what_it_was_scaled_with(scale):
    weight = tf.Variable(0.0)

    @tfls.rewrite(scaler=scale)
    def step():
        with tf.GradientTape() as tape:
            loss = tf.cast(weight, tf.float16)
        weight.assign_sub(tape.gradient(loss, weight))

    step()
    assert float(weight) == pytest.approx(-1, rel=1e-6)


def test_float32_training_is_bit_identical_to_no_library():
    plain, scaled = Bench(tf.float32), Bench(tf.float32)
    steps = [
        wrap(one_layer(bench, tf.keras.optimizers.Adam(0.01)))
        for wrap, bench in [(tf.function, plain), (tfls.rewrite, scaled)]
    ]
    for seed in range(5):
        for step in steps:
            step(batch(seed))
    assert list(plain.bits().values()) == list(scaled.bits().values())


def test_a_sum_of_finite_gradients_that_overflows_is_skipped():
    weight = tf.Variable(0.0)

    @tfls.rewrite(scaler=1)
    def step(x):
        total = 0.0
        for _ in tf.range(4):
            with tf.GradientTape() as tape:
                loss = weight * x
            total += tape.gradient(loss, weight)
        weight.assign_sub(total * TINY)

    step(tf.constant(2.0**127))
    assert (float(weight), step.scaler.report().skipped_steps) == (0, 1)


def test_check_numerics_does_not_turn_an_overflow_into_an_error():
    weight = tf.Variable(1.0)

    @tfls.rewrite(scaler=tfls.Backoff(initial_scale=2**16))
    def step():
        with tf.GradientTape() as tape:
            half = tf.debugging.check_numerics(tf.cast(weight, tf.float16), "weight")
            loss = tf.debugging.check_numerics(tf.cast(half, tf.float32), "loss")
        weight.assign_sub(tape.gradient(loss, weight) / 4)

    step()
    step()
    assert (float(weight), step.scaler.report().skipped_steps) == (0.75, 1)


def test_a_deep_graph_needs_no_recursion():
    weight = tf.Variable(1.0)

    @tfls.rewrite
    def step():
        with tf.GradientTape() as tape:
            value = weight
            for _ in range(1100):
                value = -value
        weight.assign_sub(tape.gradient(value, weight))

    step()
    assert float(weight) == 0


@pytest.mark.parametrize("signature", [None, [tf.TensorSpec([None])]])
def test_calls_that_recur_each_find_their_own_trace(signature):
    weight, optimizer = tf.Variable(0.0), tf.compat.v1.train.GradientDescentOptimizer(1.0)

    @tf.function(input_signature=signature)
    def train(x, factor=1.0):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.cast(x, tf.float32) * weight) * factor
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
        return {"size": tf.size(x), "traced_for": x.shape[0] or 0}

    step = tfls.rewrite(train)
    batches = [tf.ones([2]), tf.ones([3])] + [tf.ones([2], tf.float64)] * (signature is None)
    for x in batches * 6:
        assert step(x) == {"size": len(x), "traced_for": 0 if signature else len(x)}
    assert step.experimental_get_tracing_count() == (1 if signature else 3)
    assert (float(weight), int(step.scaler.steps)) == (
        -6 * sum(map(len, batches)),
        6 * len(batches),
    )
