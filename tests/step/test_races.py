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
