"""Threads that share one scaler, and steps that another's update overtakes."""

import concurrent.futures
import math
import threading

import pytest
import tensorflow as tf
from modes import MODES, running

import tf_lossscale as tfls

THREADS = 4


def on_threads(work):
    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(work, range(THREADS)))


def stats_of(amax, scale, loss_finite=True):
    return tfls.GradientStats.from_per_tensor_amax([amax], loss_finite, scale)


@pytest.mark.parametrize("mode", MODES)
def test_threads_count_every_step(mode):
    each = 25 if mode == "eager" else 500
    with running(mode) as run:
        scaler = tfls.LossScaler(tfls.Backoff(growth_interval=10**6))
        step = run.compile(lambda x: scaler.update(stats_of(x, 1.0, loss_finite=False)), [])
        step(1.0)
        on_threads(lambda _: [step(math.nan if at % 5 == 0 else 1.0) for at in range(each)])
        report = scaler.report(run.session)
        applied = run.value(scaler.state.rule_variables["good_steps"])
    assert (report.steps, report.skipped_steps) == (THREADS * each + 1, THREADS * each // 5)
    assert (applied, report.scale) == (report.steps - report.skipped_steps, 2.0**15)


@pytest.mark.parametrize("mode", MODES)
def test_racing_overflows_lower_the_scale_once_and_no_clean_step_undoes_that(mode):
    rounds, barrier = 20 if mode == "eager" else 100, threading.Barrier(THREADS, timeout=120)
    with running(mode) as run:
        scaler = tfls.LossScaler(tfls.Backoff(initial_scale=2.0**120))
        step = run.compile(lambda x: scaler.update(stats_of(x[0], x[1])), [2])
        step([1.0, 2.0**120])

        def work(thread):
            for lowered in range(rounds):
                barrier.wait()
                step([math.inf if thread % 2 else 1.0, 2.0 ** (120 - lowered)])

        on_threads(work)
        report = scaler.report(run.session)
    assert (report.scale, report.skipped_steps) == (2.0 ** (120 - rounds), 2 * rounds)


@pytest.mark.parametrize("rule", ["backoff", "adaptive", "fairseq", "deepspeed"])
def test_overflow_at_a_scale_that_was_lowered_since_moves_nothing_and_is_no_stall(rule):
    scaler = tfls.LossScaler(rule, patience=2)
    first = scaler.loss_scale
    _, stats = scaler.unscale([tf.constant(math.inf)])
    while scaler.loss_scale == first:
        scaler.update(stats)
    before = [one.numpy() for one in scaler.state.rule_variables.values()]
    skips = scaler.report().skipped_steps
    for _ in range(3):
        scaler.update(stats)
    assert [one.numpy() for one in scaler.state.rule_variables.values()] == before
    assert (scaler.report().skipped_steps, scaler.report().stalled) == (skips + 3, False)


@pytest.mark.parametrize(
    ("start", "used"),
    [(0.5, 1.0), (1000.3, 1000.5), (1023.0, 1024.0), (2.0**-20, 2.0**-14)],
    ids=["made by hand", "rounded to float16", "rounded to bfloat16", "float16's floor"],
)
def test_overflow_that_only_seems_late_lowers_the_scale(start, used):
    scaler = tfls.LossScaler(tfls.Backoff(initial_scale=start, min_scale=None))
    assert float(scaler.update(stats_of(math.inf, used))) == pytest.approx(start / 2)


def test_scale_of_ones_own_that_always_overflows_ends_in_a_stall():
    scaler = tfls.LossScaler(patience=3)
    for _ in range(3):
        scaler.update(scaler.unscale([tf.constant(math.inf)], scale=scaler.loss_scale * 4)[1])
    assert scaler.stalled


@pytest.mark.parametrize("mode", ["eager", "function", "session"])
def test_gradients_are_unscaled_by_the_scale_that_their_losses_got(mode):
    with running(mode) as run:
        scaler = tfls.LossScaler()

        def step(x):
            scaled = scaler.scale(x)
            with tf.control_dependencies([scaled]):
                overtaken = scaler.state.scale.assign(4.0)
            with tf.control_dependencies([overtaken]):
                return scaler.unscale(scaled)[0], scaler.unscale(scaled * 2)[0]

        assert list(map(float, run.compile(step, [])(3.0))) == [3.0, 6.0]


def test_eager_unscale_does_not_go_by_a_scale_from_before_a_traced_update():
    scaler = tfls.LossScaler()
    scaler.scale(tf.constant(1.0))
    tf.function(scaler.update)(stats_of(math.inf, 2.0**15))
    assert scaler.unscale(tf.function(scaler.scale)(tf.constant(3.0)))[0] == 3.0


def overtaken_rewrite(write, **options):
    """What is in a variable after a NaN step, in the middle of which two good steps ran."""
    weight, seen = tf.Variable(0.0), tf.Variable([0.0, 0.0], trainable=False)
    arrived, allowed = threading.Event(), threading.Event()

    def wait(x):
        if math.isnan(x):
            arrived.set()
            assert allowed.wait(120)
        return x

    def step(x):
        write(seen, tf.stack([x, x]))
        late = tf.ensure_shape(tf.numpy_function(wait, [x], x.dtype, stateful=False), [])
        with tf.GradientTape() as tape:
            loss = weight * late
        weight.assign_sub(tape.gradient(loss, weight))

    step = tfls.rewrite(step, **{name: [seen] for name in options})
    step(tf.constant(1.0))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        slow = pool.submit(step, tf.constant(math.nan))
        assert arrived.wait(120)
        for x in (2.0, 4.0):
            step(tf.constant(x))
        allowed.set()
        slow.result()
    assert (weight.numpy(), step.plan.copied_variables) == (-7, ())
    return seen.numpy().tolist()


@pytest.mark.parametrize("options", [{}, {"protect": True}], ids=["state", "protected"])
@pytest.mark.parametrize(
    "write",
    [lambda seen, x: seen.assign_add(x), lambda seen, x: seen.assign_sub(-x)],
    ids=["add", "subtract"],
)
def test_rewritten_skip_undoes_no_write_of_another_thread(write, options):
    assert overtaken_rewrite(write, **options) == [7, 7]


def test_rewritten_skip_undoes_no_assignment_of_another_thread():
    assert overtaken_rewrite(lambda seen, x: seen.assign(x)) == [4, 4]


@pytest.mark.parametrize("compiled_caller", [False, True])
def test_threads_lose_no_update_that_a_called_function_makes(compiled_caller):
    weight, calls = tf.Variable(tf.zeros([1000])), tf.Variable(0)

    @tf.function
    def apply(grad):
        weight.assign_sub(grad)
        return calls.assign_add(1)

    @tfls.rewrite(advance=[calls])
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight * x)
        return apply(tape.gradient(loss, weight))

    step(tf.constant(1.0))
    if compiled_caller:  # XLA writes all that it has read, so it runs one step at a time here.
        step = tf.function(step.get_concrete_function(tf.constant(1.0)), jit_compile=True)

    def work(thread):
        for _ in range(100):
            step(tf.constant(math.nan if thread % 2 else 1.0))

    list(map(work, range(THREADS))) if compiled_caller else on_threads(work)
    assert (set(weight.numpy()), calls.numpy()) == ({-201}, 401)


def test_writes_to_neighbouring_fields_lose_nothing_of_each_other():
    (store,) = tfls.LossScaler().state.store.copies()

    @tf.function
    def add_or_assign(adds):
        for at in tf.range(1, 20001, dtype=tf.int64):
            if adds:
                store.add({"steps": 1})
            else:
                store.assign({"last_names": at})
                tf.debugging.assert_equal(store.read(["last_names"])["last_names"], at)

    steps = [add_or_assign.get_concrete_function(thread > 0) for thread in range(THREADS)]
    on_threads(lambda thread: steps[thread]())
    assert store.fetch()["steps"] == 20000 * (THREADS - 1)
