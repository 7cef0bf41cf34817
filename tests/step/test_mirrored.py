"""One verdict for all replicas, on two logical CPUs."""

import math

import numpy as np
import pytest
import tensorflow as tf
from frameworks import KERAS_VERSIONS, needs_estimator
from replica_jobs import (
    ALONE,
    ENTRIES,
    MOMENTUM,
    RATE,
    RULE,
    SCRIPT,
    Job,
    Row,
    Step,
    copies,
    estimator_history,
    expected,
    fitted,
    loss_of,
    mirrored,
    new_weights,
    observe,
)

import tf_lossscale as tfls
from tf_lossscale.graph_rewrite.decide.analysis import Analysis, Options

STEPS = list(SCRIPT.values())
WRAPPERS = ("tf_keras", *(() if 3 not in KERAS_VERSIONS else ("keras",)))


@pytest.mark.parametrize("entry", ENTRIES)
def test_replicas_with_compiled_gradients_skip_together_and_hold_equal_state(entry):
    assert Job(entry, mirrored(), xla=True).play(STEPS) == expected(STEPS, 2)


@pytest.mark.parametrize("entry", [entry for entry in ENTRIES if entry != "rewrite"])
def test_eager_replicas_skip_together(entry):
    assert Job(entry, mirrored(), eager=True).play(STEPS[:6]) == expected(STEPS[:6], 2)


@pytest.mark.parametrize("entry", ENTRIES)
def test_one_device_strategy(entry):
    assert Job(entry, tf.distribute.OneDeviceStrategy("CPU:1")).play(ALONE) == expected(ALONE, 1)


def central_storage():
    return tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"])


@pytest.mark.parametrize("entry", ["apply", "minimize", "rewrite"])
def test_replicas_that_share_their_variables_skip_together(entry):
    assert Job(entry, central_storage()).play(STEPS) == expected(STEPS, 2)


@needs_estimator
@pytest.mark.parametrize("entry", ["v1", "rewrite"])
def test_estimator_replicas_that_share_their_variables_skip_together(entry, tmp_path):
    strategy = tf.compat.v1.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"])
    assert estimator_history(entry, strategy, tmp_path) == expected(STEPS, 2)


@pytest.mark.parametrize("entry", ["apply", "rewrite"])
def test_zero_mode_zeroes_the_gradients_of_every_replica(entry):
    job = Job(entry, mirrored(), eager=entry == "apply", on_overflow="zero")
    assert job.play(STEPS) == expected(STEPS, 2, zero=True)


def test_without_scaling_the_script_does_spoil_each_dense_weight():
    job = Job("bare", mirrored())
    for step in STEPS[:7]:
        job.function(job.batch(step))
    assert not any(np.isfinite(weight.numpy()) for weight in job.weights[:3])


def test_amax_driven_rule_sees_the_largest_amax_of_any_replica():
    rule = tfls.LogMax(max_scale=None, log_max=12)
    job, alone = Job("apply", mirrored(), eager=True, rule=rule), tfls.LossScaler(rule)
    for first, last in [(100.0, 9.0), (10.0, -300.0), (200.0, 200.0)]:
        job.play([Step(Row(single=first), Row(single=last))])
        alone.update(tfls.GradientStats.from_amax(max(first, abs(last))))
        assert job.scaler.report().scale == pytest.approx(alone.report().scale, rel=1e-5)
        assert job.scaler.report().scale > 1


def test_report_names_the_bad_gradients_of_all_replicas():
    job = Job("apply", mirrored(), eager=True)
    job.play([Step(Row(mixed=1e9, half=40000.0), Row(half=40000.0))])
    assert job.scaler.report().last_skip.variables == {"mixed": "inf", "half": "inf"}


def test_scaler_made_outside_the_scope_still_takes_one_verdict():
    job = Job("minimize", mirrored(), eager=True)
    job.scaler = tfls.LossScaler(RULE)
    assert job.play(STEPS) == expected(STEPS, 2)


@pytest.mark.parametrize("where", ["replica", "scope", "outside"])
def test_update_after_apply_agrees_wherever_it_is_called(where):
    job = Job("apply", mirrored())
    scaler, weights = job.scaler, job.weights

    def replica_step(row):
        with tf.GradientTape() as tape:
            loss = loss_of(weights, row)
        grads, stats = scaler.gradient(tape, loss, weights)
        scaler.apply(job.optimizer, grads, weights, stats, update=False)
        return scaler.update(stats, weights) if where == "replica" else stats

    @tf.function(autograph=False)
    def step(rows):
        stats = job.strategy.run(replica_step, args=(rows,))
        if where == "outside":
            scaler.update(stats, weights)
        elif where == "scope":
            with job.strategy.scope():
                scaler.update(stats, weights)

    job.function = step
    assert job.play(STEPS) == expected(STEPS, 2)


def test_registered_rewrite_sees_all_replicas():
    job = Job("bare", mirrored())
    with tfls.enable_graph_rewrite(job.scaler):
        assert job.play(STEPS) == expected(STEPS, 2)


@pytest.mark.parametrize("collective", [False, True])
def test_rewrite_skips_gradients_whose_sum_over_replicas_overflows_in_float16(collective):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]) if collective else mirrored()
    with strategy.scope():
        weight = tf.Variable(0.0, aggregation=tf.VariableAggregation.MEAN)

    def replica_step(x):
        with tf.GradientTape() as tape:
            loss = weight * x
        half = tf.cast(tape.gradient(loss, weight), tf.float16)
        total = tf.distribute.get_replica_context().all_reduce("SUM", half)
        weight.assign_sub(tf.cast(total, tf.float32))

    step = tfls.rewrite(lambda x: strategy.run(replica_step, (x,)), 1.0)
    step(tf.constant(40_000.0))
    assert (weight.numpy(), step.scaler.report().skipped_steps) == (0, 1)
    step(tf.constant(4.0))
    assert (weight.numpy(), step.scaler.report().skipped_steps) == (-8, 1)


def test_rewriting_one_replica_alone_is_refused():
    job = Job("bare", mirrored())
    with pytest.raises(tfls.RewriteError, match=r"function that calls `strategy\.run`"):
        job.strategy.run(tfls.rewrite(job._bare, job.scaler), args=(job.batch(STEPS[0]),))
    assert observe(job.scaler, job.weights)["weights"] == [0] * 4


@pytest.mark.parametrize("entry", [*WRAPPERS, "rewrite", "rewrite_model"])
def test_fit_skips_an_overflow_on_the_second_replica_only(entry):
    rows = [[1, 3], [1, 60000], [1, math.nan], [2, 6]]
    model, scaler = fitted(entry, mirrored(), rows, steps_per_execution=2)
    weight = -RATE * (2 + 2 * MOMENTUM + 4)
    assert observe(scaler, model.trainable_weights)["weights"] == [weight]
    report = scaler.report()
    assert (report.steps, report.skipped_steps, report.scale) == (4, 2, 32)


@pytest.mark.parametrize("entry", [*WRAPPERS, "rewrite"])
def test_protect_restores_batch_statistics_on_every_replica(entry):
    seen = []

    def note(model):
        statistics = model.non_trainable_variables
        seen.append([copy.numpy().item() for one in statistics for copy in copies(one)])

    rows = [[1, 2, 3, 7], [1, 9, 1, math.inf], [2, 5, 0, 1]]
    fitted(entry, mirrored(), rows, normalize=True, after_batch=note)
    assert seen[0] == seen[1] != seen[2]
    assert np.isfinite(seen).all()


def test_minimize_protects_what_each_replica_wrote():
    strategy = mirrored()
    with strategy.scope():
        scaler, weights, optimizer = tfls.LossScaler(RULE), new_weights(), tf.keras.optimizers.SGD()
        shared = tf.Variable(0.0, trainable=False, aggregation=tf.VariableAggregation.SUM)
        own = tf.Variable(
            0.0,
            trainable=False,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
        )

    def replica_step(row):
        def loss():
            shared.assign_add(row[0])
            own.assign_add(row[0])
            return loss_of(weights, row)

        scaler.minimize(optimizer, loss, weights, protect=[shared, own])

    step, job = tf.function(replica_step, autograph=False), Job("bare", strategy)
    for name in ("clean", "overflow on the last replica", "clean"):
        strategy.run(step, args=(job.batch(SCRIPT[name]),))
    assert [copy.numpy() for copy in (*shared.values, *own.values)] == [-4, -4, 2, -6]


@needs_estimator
@pytest.mark.parametrize(
    ("entry", "kind"),
    [("v1", tf.compat.v1.distribute.MirroredStrategy), ("rewrite", tf.distribute.MirroredStrategy)],
)
def test_estimator_with_train_distribute(entry, kind, tmp_path):
    assert estimator_history(entry, mirrored(kind), tmp_path) == expected(STEPS, 2)


def first_replicas_result(exchange):
    """A step in which one weight takes what `exchange` gives the first replica, and no more."""
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        weight = tf.Variable([0.0], name="weight")

    def replica_step(xs):
        context = tf.distribute.get_replica_context()
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight * xs[context.replica_id_in_sync_group])
        total = exchange(tape.gradient(loss, weight))
        context.merge_call(lambda _, totals: weight.assign_sub(totals.values[0]), (total,))

    return lambda xs: strategy.run(replica_step, (xs,)), weight


def all_reduce(gradient):
    return tf.distribute.get_replica_context().all_reduce("SUM", gradient)


def nccl(gradient):
    return tf.raw_ops.NcclAllReduce(input=gradient, reduction="sum", num_devices=2, shared_name="g")


def test_one_replicas_result_of_a_collective_waits_for_every_replica():
    plain, weight = first_replicas_result(all_reduce)
    step = tfls.rewrite(plain, 8.0)
    for skips, xs in enumerate([[1.0, math.inf], [math.inf, 1.0], [1.0, 1e38]], 1):
        step(tf.constant(xs))
        assert (weight.numpy(), step.scaler.report().skipped_steps) == (0, skips)
    step(tf.constant([1.0, 2.0]))
    assert weight.numpy() == -3


def test_each_exchange_joins_only_its_own_passes_and_one_may_be_only_returned():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        first = tf.VariableAggregation.ONLY_FIRST_REPLICA
        weights = [tf.Variable([0.0], aggregation=first) for _ in range(2)]

    def replica_step(xs):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        for at, weight in enumerate(weights):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(weight * xs[at, replica])
            gradient = tape.gradient(loss, weight)
            weight.assign_sub(all_reduce(gradient))
        return all_reduce(tf.square(gradient))

    step = tfls.rewrite(lambda xs: strategy.run(replica_step, (xs,)), 8.0)
    squares = step(tf.constant([[1.0, 1e38], [1.0, 2.0]]))
    assert [[copy.numpy() for copy in one.values] for one in weights] == [[0, 0], [-3, -3]]
    assert squares.values[0].numpy() == 5


@pytest.mark.parametrize(
    "exchange",
    [nccl, tf.function(nccl), lambda gradient: tf.function(lambda g: nccl(g))(gradient)],
    ids=["bare", "in one function", "in a function each"],
)
def test_a_collective_with_no_token_is_planned_and_checked_on_every_replica(exchange):
    """NCCL's op runs only on GPUs, so this reads the plan."""
    step, _ = first_replicas_result(lambda g: kept_alive(exchange(g)))
    graph = tf.function(step).get_concrete_function(tf.zeros([2])).graph
    analysis = Analysis(graph, Options())
    guard = next(one for v, one in analysis.root.guards.items() if v.name == "weight")
    assert len(guard.passes) == 2
    guard.passes = guard.passes[:1]
    with pytest.raises(tfls.RewriteError, match="still write weight"):
        analysis.check()


def kept_alive(total):
    """TensorFlow prunes NCCL's op where nothing reads it, and its peers would wait for ever."""
    tf.print(total)
    return total
