"""Traces and TensorBoard summaries of a custom loop."""

import math

import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import tf_lossscale as tfls


def test_trace_has_a_row_for_each_step_and_survives_a_restart(tmp_path):
    path, scaler = tmp_path / "runs" / "trace.csv", tfls.LossScaler()
    for amax, loss_finite in [(0.25, True), (math.inf, True), (math.nan, False)]:
        writer = tfls.TraceWriter(path)
        scaler.update(tfls.GradientStats.from_amax(amax, loss_finite))
        writer.write(scaler)
        writer.write(scaler)
    assert path.read_text().splitlines() == [
        "step,scale,amax,outcome",
        "1,32768,0.25,applied",
        "2,32768,inf,overflow",
        "3,16384,nan,non_finite_loss",
    ]


def test_trace_never_writes_into_another_file(tmp_path):
    path = tmp_path / "results.csv"
    path.write_text("epoch,loss\n")
    with pytest.raises(ValueError, match="not a trace"):
        tfls.TraceWriter(path)
    assert path.read_text() == "epoch,loss\n"


def test_summaries_reach_tensorboard(tmp_path):
    scaler = tfls.LossScaler(1024)
    variables = [tf.Variable(0.0, name="a"), tf.Variable(0.0, name="b")]
    scaler.update(tfls.check_gradients([tf.constant(65504 / 4096), tf.constant(0.0)]), variables)
    writer = tf.summary.create_file_writer(str(tmp_path))
    with writer.as_default():
        tfls.write_summaries(scaler, per_variable=True)
    writer.close()
    events = EventAccumulator(str(tmp_path)).Reload()
    scalars = {tag: events.Tensors(tag)[0] for tag in events.PluginTagToContent("scalars")}
    assert {event.step for event in scalars.values()} == {1}
    written = {tag: float(tf.make_ndarray(event.tensor_proto)) for tag, event in scalars.items()}
    assert written == {
        "loss_scale/scale": 1024,
        "loss_scale/skipped_steps": 0,
        "loss_scale/amax": 65504 / 4096,
        "loss_scale/headroom_bits": 2,
        "loss_scale_amax/a": 65504 / 4096,
        "loss_scale_headroom_bits/a": 2,
        "loss_scale_amax/b": 0,
    }
    assert "loss_scale_amax/a" not in tfls.summary_values(scaler)
