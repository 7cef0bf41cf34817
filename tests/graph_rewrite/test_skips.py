"""What a skipped step does to cursors, idle weights, model state and metrics."""

import numpy as np
import pytest
import tensorflow as tf
from hand_made import gradient
from rewrite_bench import WIDTH, Bench, batch, spoilt

import tf_lossscale as tfls

v1 = tf.compat.v1
each_mode = pytest.mark.parametrize("compiled", [False, True])


def rewritten(step, compiled=False, **options):
    return tfls.rewrite(tf.function(step, jit_compile=compiled), **options)


def test_a_cursor_that_sets_the_rate_gets_past_a_bad_batch():
    data = tf.constant([0.5, np.nan, 0.25])
    weight, cursor = tf.Variable(1.0, name="dynamic_scale"), tf.Variable(0, name="iteration")

    @tfls.rewrite
    def step():
        weight.assign_sub(
            gradient(lambda w: w * data[cursor], weight) / tf.cast(cursor + 1, "float32")
        )
        cursor.assign_add(1)

    for _ in range(3):
        step()
    assert (int(cursor), float(weight)) == (3, pytest.approx(0.5 - 0.25 / 3))


@pytest.mark.parametrize("filled_by", ["tape", "user"])
def test_a_weight_with_a_zero_filled_gradient_stays(filled_by):
    bench = Bench()
    heads, optimizer = (
        [bench.weight(), bench.weight()],
        bench.optimizer(tf.keras.optimizers.AdamW(0.1)),
    )

    @tfls.rewrite
    def step(x, task):
        with tf.GradientTape() as tape:
            loss = bench.loss(bench.dense(x, heads[task]))
        grads = tape.gradient(
            loss, heads, unconnected_gradients="zero" if filled_by == "tape" else "none"
        )
        grads = [tf.zeros([WIDTH, WIDTH]) if grad is None else grad for grad in grads]
        optimizer.apply_gradients(zip(grads, heads, strict=True))

    step(batch(), 1)
    before = bench.bits()
    step(spoilt(), 0)
    assert bench.bits() == before


@pytest.mark.parametrize("on_overflow", ["skip", "zero"])
def test_a_weight_whose_gradient_is_the_given_seed_stays(on_overflow):
    weight, bias = tf.Variable(1.0), tf.Variable(0.0)

    @tfls.rewrite(scaler=tfls.LossScaler(on_overflow=on_overflow))
    def step(dy):
        with tf.GradientTape() as tape:
            output = 2 * weight + bias
        for one, grad in zip(
            [weight, bias], tape.gradient(output, [weight, bias], dy), strict=True
        ):
            one.assign_sub(grad)
        return dy

    assert [float(step(tf.constant(dy))) for dy in (0.25, np.inf)] == [0.25, np.inf]
    assert (float(weight), float(bias)) == (0.5, -0.25)


@each_mode
def test_a_recurrent_state_moves_on_but_for_the_rows_that_are_spoilt(compiled):
    bench = Bench()
    weight, state = bench.weight(), tf.Variable(tf.zeros([8, WIDTH]), trainable=False)

    def loss(x):
        return bench.loss(
            state.assign(tf.cast(bench.dense(x + state, weight), tf.float32)) * weight[0]
        )

    step = rewritten(bench.step(loss), compiled)
    step(batch())
    before = state.numpy()
    step(spoilt())
    assert list((state.numpy() == before).all(axis=1)) == [row == 2 for row in range(8)]
    assert "stays finite: it is model state" in str(step.plan)


def test_state_that_is_infinite_on_a_clean_step_is_left_so():
    weight, lowest = tf.Variable(1.0), tf.Variable([0.0], trainable=False)

    @tfls.rewrite
    def step(x):
        lowest.assign(tf.minimum(lowest, tf.math.log(x)))
        weight.assign_sub(gradient(lambda w: w * x, weight))

    step(tf.constant(0.0))
    assert lowest.numpy() == -np.inf


def test_a_stateful_lstm_trains_past_a_bad_batch():
    lstm = tf.keras.layers.LSTM(2, stateful=True)
    model = tf.keras.Sequential([tf.keras.Input([3, 2], batch_size=2), lstm])
    model.compile("adam", "mse", jit_compile=False)
    x, y = np.ones([2, 3, 2], "float32"), np.ones([2, 2], "float32")
    with tfls.enable_graph_rewrite() as scaler:
        for inputs in (x, x * np.nan, x):
            model.train_on_batch(inputs, y)
    assert (scaler.report().steps, scaler.report().skipped_steps) == (3, 1)
    assert all(np.isfinite(one.numpy()).all() and one.numpy().all() for one in lstm.states)


def test_updates_that_the_train_op_does_not_run_stay_finite():
    with tf.Graph().as_default(), v1.Session() as session:
        x, weight = v1.placeholder(tf.float32, [2]), tf.Variable(1.0)
        mean = tf.Variable([1.0, 1.0], trainable=False)
        inside, outside = mean.assign_add(x), mean.assign_sub(x, name="beside", read_value=False)
        for update in (inside, outside):
            v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, update)
        train_op = tf.group(v1.train.GradientDescentOptimizer(1).minimize(weight * x), inside)
        train_op = tfls.v1.rewrite_graph(train_op).train_op
        session.run(v1.global_variables_initializer())
        for fetch in (train_op, outside):
            session.run(fetch, {x: [np.inf, 0.0]})
        assert session.run(mean).tolist() == [1, 1]


@pytest.mark.parametrize("loop", ["range", "dataset", "registered"])
def test_what_is_written_between_steps_stays_finite(loop):
    weight, rate = tf.Variable(1.0), tf.Variable(0.5, trainable=False)

    def step(x):
        weight.assign_sub(rate * gradient(lambda w: w * x, weight))
        return weight * x

    def epoch(xs):
        loss, inner = 0.0, tf.function(step) if loop == "registered" else step
        for x in tf.data.Dataset.from_tensor_slices(xs) if loop == "dataset" else xs:
            loss += inner(x)
        rate.assign(rate * tf.sigmoid(loss))

    with tfls.enable_graph_rewrite() as shared:
        run = tf.function(epoch) if loop == "registered" else tfls.rewrite(epoch, shared)
        run(tf.constant([0.5, np.nan]))
        assert (float(weight), float(rate)) == (0.75, 0.5)
        run(tf.constant([0.0, 0.0]))
    assert float(rate) == 0.25
    assert (shared.report().steps, shared.report().skipped_steps) == (4, 1)


def test_moving_statistics_in_a_session():
    with tf.Graph().as_default(), v1.Session() as session:
        x, weight = v1.placeholder(tf.float32, [2]), tf.Variable(1.0)
        mean = v1.Variable([1.0, 1.0], trainable=False, use_resource=False)
        with tf.control_dependencies([v1.assign_sub(mean, (mean - x) / 2)]):
            train_op = v1.train.GradientDescentOptimizer(1).minimize(weight * x)
        result, start = tfls.v1.rewrite_graph(train_op), v1.global_variables_initializer()
        for _ in range(200):  # The order of a Session's ops differs from run to run.
            session.run(start)
            session.run(result.train_op, {x: [np.inf, 3]})
            assert list(session.run(mean)) == [1, 2]


@each_mode
def test_each_metric_moves_or_stays_as_a_whole(compiled):
    weight, metrics = tf.Variable(1.0), [tf.keras.metrics.Mean() for _ in range(2)]

    def step(x):
        grad = gradient(
            lambda w: tf.cast(tf.cast(w, tf.float16) * tf.cast(x, tf.float16), "float32"), weight
        )
        for metric, value in zip(metrics, [tf.abs(grad), x * weight], strict=True):
            metric.update_state(value)
        weight.assign_sub(grad)

    step = rewritten(step, compiled)
    for x in (0.5, 1024.0):
        step(tf.constant(x))
    assert [(float(one.total), float(one.count)) for one in metrics] == [(0.5, 1), (512.5, 2)]


def counted(weight, count):
    def step(x):
        rate = 1 / count.assign_add(1)
        return weight.assign_sub(gradient(lambda w: w * x, weight) * rate)

    return step


@pytest.mark.parametrize("entry_point", ["rewrite", "registered"])
def test_advance_names_what_a_skip_still_writes(entry_point):
    weight, count = tf.Variable(1.0), tf.Variable(0.0, trainable=False)
    if entry_point == "rewrite":
        tfls.rewrite(counted(weight, count), advance=[count])(tf.constant(np.nan))
    else:
        with tfls.enable_graph_rewrite(advance=lambda: [count]):
            tf.function(counted(weight, count))(tf.constant(np.nan))
    assert (float(weight), float(count)) == (1, 1)


def test_advance_in_a_session():
    with tf.Graph().as_default(), v1.Session() as session:
        weight, count = tf.Variable(1.0), tf.Variable(0.0, trainable=False)
        result = tfls.v1.rewrite_graph(counted(weight, count)(tf.constant(np.nan)), advance=[count])
        session.run(v1.global_variables_initializer())
        session.run(result.train_op)
        assert session.run([weight, count]) == [1, 1]


def test_advance_takes_only_variables():
    with pytest.raises(TypeError, match="advance must list variables"):
        tfls.rewrite(counted(tf.Variable(1.0), tf.Variable(0.0)), advance=["count"])(1.0)


def test_a_legacy_optimizer_does_not_count_a_skip():
    keras = tf.keras if tf.__version__.startswith("2.15") else pytest.importorskip("tf_keras")
    optimizer = keras.optimizers.legacy.SGD(momentum=0.9)
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    with tfls.enable_graph_rewrite() as scaler:
        for value in (np.nan, 0.5):
            model.train_on_batch(np.full([4, 2], value), np.zeros([4, 1]))
    assert (int(optimizer.iterations), scaler.report().skipped_steps) == (1, 1)


def test_a_weight_trained_from_what_a_loop_of_steps_returns_is_held_too():
    inner, outer = tf.Variable(1.0), tf.Variable(1.0)

    @tfls.rewrite
    def steps(xs):
        total = 0.0
        for x in xs:
            with tf.GradientTape() as tape:
                loss = (inner + 2 * outer) * x
            own, others = tape.gradient(loss, [inner, outer])
            inner.assign_sub(own)
            total += others
        outer.assign(0.5 * outer - total)

    steps(tf.constant([0.25, np.nan, 0.25]))
    assert (float(inner), float(outer)) == (0.5, 1)
    assert (steps.scaler.report().steps, steps.scaler.report().skipped_steps) == (3, 1)


@pytest.mark.parametrize("compiled_later", [False, True])
def test_an_update_in_a_called_function_is_passed_over_and_not_undone(compiled_later):
    weight = tf.Variable(1.0)
    update = tf.function(lambda grad: weight.assign(0.5 * weight - grad, read_value=False) and None)
    step = tfls.rewrite(lambda x: update(gradient(lambda w: w * x, weight)))
    graph = step.get_concrete_function(tf.constant(0.0)).graph
    writes = [op for op in graph.get_operations() if op.type == "AssignVariableOp"]
    assert not any(op.inputs[0] is graph.capture(weight.handle) for op in writes)
    plain = tf.function(lambda x: step(x))
    plain.get_concrete_function(tf.constant(0.0))
    outer = tf.function(lambda x: plain(x), jit_compile=compiled_later)
    for x in (0.25, np.nan):
        outer(tf.constant(x))
    assert float(weight) == 0.25


@each_mode
@pytest.mark.parametrize("calls", ["one", "one each", "an optimizer each"])
@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_one_optimizer_with_two_losses_skips_as_a_whole(kind, calls, compiled):
    weights = [tf.Variable([1.0]), tf.Variable([2.0])]
    optimizers = [getattr(tf.keras.optimizers, kind)(0.125) for _ in weights]
    apart = calls == "an optimizer each"
    for optimizer in optimizers:
        optimizer.build(weights)

    def step(x):
        pairs = [(gradient(lambda w, at=at: w * x[at], w), w) for at, w in enumerate(weights)]
        for at, part in enumerate([pairs] if calls == "one" else [pairs[:1], pairs[1:]]):
            optimizers[at * apart].apply_gradients(part)

    step = rewritten(step, compiled)
    for x in ([np.inf, 1.0], [1.0, np.inf]):
        before = [float(weight[0]) for weight in weights]
        step(tf.constant(x))
        moved = [float(weight[0]) != old for weight, old in zip(weights, before, strict=True)]
        assert moved == [apart and one == 1 for one in x]
    assert [int(optimizer.iterations.numpy()) for optimizer in optimizers] == [apart, apart]
