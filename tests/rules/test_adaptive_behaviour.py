"""What Adaptive is for, on made-up traces and on recorded ones that it was not tuned on."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tf_lossscale import GradientStats
from tf_lossscale.replay import Trace, read_trace, replay
from tf_lossscale.rules import Adaptive, Backoff
from tf_lossscale.scaler import LossScaler

_TRACES = sorted((Path(__file__).parents[2] / "benchmarks" / "adaptive_traces").glob("*.csv"))


def _calm():
    """As long as most recorded traces, so that one compiled loop serves most tests."""
    return np.exp2(np.random.default_rng(0).normal(-6, 0.2, 6000))


def test_skips_less_than_keras_with_few_unused_bits():
    grid = [
        Trace(trace.amax * size, trace.backward_amax * size * gap)
        for trace in map(read_trace, _TRACES)
        for size, gap in itertools.product([2.0**-10, 1, 2.0**10], [1, 16])
    ]
    assert len(grid) == 30
    ours = [replay(Adaptive(), trace) for trace in grid]
    keras_skips = sum(replay(Backoff(min_scale=None), trace).skipped_steps for trace in grid)
    assert sum(run.skipped_steps for run in ours) <= 0.5 * keras_skips
    assert np.mean([run.mean_unused_bits for run in ours]) <= 3.0


@pytest.mark.parametrize("bits_off", [-20, 20])
def test_settles_in_ten_steps_from_20_bits_off(bits_off):
    result = replay(Adaptive(initial_scale=2.0 ** (22 + bits_off)), Trace(_calm()))
    assert (result.unused_bits[9:100] <= 4).all()


@pytest.mark.parametrize("bits_off", [-20, 20, -44])
def test_settles_on_real_float16_gradients_even_if_they_start_as_zeros(bits_off):
    gradient, weight = 2.0**-8, tf.Variable(1.0)
    scaler = LossScaler(Adaptive(initial_scale=2.0 ** (24 + bits_off)))
    for _ in range(10):
        with tf.GradientTape() as tape:
            loss = tf.cast(tf.cast(weight, tf.float16), tf.float32) * gradient
        found, stats = scaler.gradient(tape, loss, weight)
        scaler.update(stats)
    assert found == gradient
    assert 2**12 <= stats.scale * gradient < 2**16


@pytest.mark.parametrize(("bits", "steps"), [(12, 4), (-12, 40)])
def test_follows_a_lasting_jump(bits, steps):
    amax = _calm()
    amax[1000:] *= 2.0**bits
    assert (replay(Adaptive(), Trace(amax)).unused_bits[1000 + steps : 1500] <= 5).all()


@pytest.mark.parametrize("gap", [4, 8, 14, 20])
def test_learns_the_hidden_gap(gap):
    result = replay(Adaptive(), Trace(_calm(), _calm() * 2.0**gap))
    assert result.skipped[100:].sum() <= 3
    assert result.mean_unused_bits <= 3


@pytest.mark.parametrize("gap", [2, 3, 4])
def test_climbing_finds_a_small_gap_with_one_skip(gap):
    assert replay(Adaptive(), Trace(_calm(), _calm() * 2.0**gap)).skipped[:1000].sum() == 1


def test_keeps_up_with_a_gap_that_outgrows_what_lone_overflows_may_teach():
    result = replay(Adaptive(), Trace(_calm(), _calm() * np.exp2(np.linspace(0, 8, 6000))))
    assert result.skipped.mean() < 0.01


def test_a_lone_spike_costs_at_most_one_bit():
    amax = _calm()
    amax[1000] *= 2.0**10
    result, undisturbed = replay(Adaptive(), Trace(amax)), replay(Adaptive(), Trace(_calm()))
    assert result.skipped_steps == 1
    assert np.log2(undisturbed.scale / result.scale)[1002:].max() <= 1


@pytest.mark.parametrize(
    ("gap", "fields"),
    [
        (0, dict(scale=2.0**20, peak=-5.3, fall=1 / 512, headroom=0.5, base=0.5, drop=0)),
        (0, dict(scale=2.0**19, peak=-4.5, fall=8, headroom=1.5, base=1.5, drop=0)),
        (4, dict(scale=2.0**14, peak=-5.3, fall=1 / 512, headroom=5.5, base=1.5, drop=2)),
    ],
)
def test_carries_on_from_a_state_of_the_first_release(gap, fields):
    scaler, amaxes = LossScaler(Adaptive()), _calm()[:30]
    for name, value in fields.items():
        scaler.state.rule_variables[name].assign(value)
    for amax in amaxes:
        scaler.update(GradientStats.from_amax(amax))
        assert 2**12 <= scaler.loss_scale * amaxes.max() * 2**gap < 2**16


def test_zero_gradients_change_nothing():
    amax = _calm()
    amax[1000:4000] = 0
    result = replay(Adaptive(), Trace(amax))
    assert len(set(result.scale[1000:4001])) == 1
    assert result.skipped_steps == 0


def test_searches_upwards_while_everything_underflows():
    assert replay(Adaptive(), Trace(np.zeros(6000))).scale[[0, 1, 2, -1]].tolist() == [
        1,
        4,
        16,
        2**32,
    ]


@pytest.mark.parametrize(
    "bad_steps", [slice(1000, 1001), slice(1000, 1300), slice(100, None, 50)], ids=str
)
def test_spikes_and_bad_batches_cost_only_themselves_and_a_few_bits(bad_steps):
    amax = _calm()
    amax[bad_steps] = np.inf
    result, undisturbed = replay(Adaptive(), Trace(amax)), replay(Adaptive(), Trace(_calm()))
    np.testing.assert_array_equal(result.skipped, np.isinf(amax))
    after_clean_step = ~np.roll(result.skipped, 1)
    assert np.log2(undisturbed.scale / result.scale)[after_clean_step].max() <= 5


def test_endless_bursts_of_bad_batches_never_starve_the_gradients():
    amax = _calm()
    amax[np.arange(6000) % 50 >= 45] = np.inf
    assert replay(Adaptive(), Trace(amax)).scale[10::50].min() >= 1
