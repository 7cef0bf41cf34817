"""A replay does what a real run would have done."""

import math

import numpy as np
import pytest
import tensorflow as tf

from tf_lossscale.monitoring.trace import TraceWriter
from tf_lossscale.replay import Trace, read_trace, replay
from tf_lossscale.replay.simulate import WORKLOADS, simulate
from tf_lossscale.rules import Backoff
from tf_lossscale.scaler import LossScaler


def test_overflow_starts_where_float16_rounds_to_infinity():
    result = replay(2, Trace([1, 1, 1, 0], backward_amax=[32759, 32760, 65504 / 16, 0]))
    assert result.skipped.tolist() == [False, True, False, False]
    np.testing.assert_allclose(result.unused_bits, [0, np.nan, 3, np.nan], atol=1e-3)
    assert result.mean_unused_bits == pytest.approx(1.5, abs=1e-3)


def test_the_recording_rule_replays_its_own_run(tmp_path):
    rule = Backoff(initial_scale=2.0**20, growth_interval=4, backoff_factor=0.7)
    scaler, writer, weight = LossScaler(rule), TraceWriter(tmp_path / "t.csv"), tf.Variable(1.0)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.cast(tf.cast(weight, tf.float16) * x, tf.float32) / 64
        scaler.update(scaler.gradient(tape, loss, [weight])[1])

    inputs = np.exp2(np.random.default_rng(0).normal(3, 2, 80)).astype(np.float16)
    inputs[30:33] = np.nan
    for x in inputs:
        step(tf.constant(x))
        writer.write(scaler)
    trace = read_trace(tmp_path / "t.csv")
    result = replay(rule, trace)
    assert trace.held.sum() == 3
    assert result.skipped_steps == scaler.skipped_steps > 6
    np.testing.assert_array_equal(result.scale, np.float32(trace.scale))


def test_a_recorded_overflow_fits_at_a_lower_scale_if_its_scale_is_known():
    amax = [math.inf, 1.0]
    assert replay(512, Trace(amax, scale=[1024, 512])).skipped_steps == 0
    assert replay(1024, Trace(amax, scale=[1024, 512])).skipped_steps == 1
    assert replay(512, Trace(amax)).skipped_steps == 1


def test_a_trace_of_nothing_but_overflows_has_no_unused_bits():
    result = replay("backoff", Trace([math.nan] * 3, scale=[4, 2, 1]))
    assert result.skipped_steps == 3
    assert math.isnan(result.mean_unused_bits)


@pytest.mark.parametrize("columns", [{"amax": []}, {"amax": [1, 2], "scale": [1]}])
def test_a_trace_needs_equal_vectors(columns):
    with pytest.raises(ValueError, match="one length"):
        Trace(**columns)


def test_workloads_are_seeded_and_have_their_shapes():
    pytest.importorskip("tensorflow_probability")
    bits = {name: np.log2(simulate(name).amax) + 6 for name in WORKLOADS}
    np.testing.assert_array_equal(np.log2(simulate("spiking").amax) + 6, bits["spiking"])
    assert simulate("spiking", seed=1).amax[0] != simulate("spiking").amax[0]
    assert bits["log_normal"].std() == pytest.approx(0.5, abs=0.02)
    assert (abs(bits["heavy_tailed"]) > 3).sum() > 30 > (abs(bits["log_normal"]) > 3).sum()
    assert np.ptp(bits["drifting"].reshape(10, -1).mean(1)) > 1
    assert 8 <= (bits["spiking"] > 3).sum() <= 40
