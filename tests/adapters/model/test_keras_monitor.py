"""LossScaleMonitor, in both Keras versions."""

import numpy as np
import pytest
from keras_models import BROKEN, X, fit, kit  # noqa: F401
from written_summaries import scalars

import tf_lossscale as tfls
from tf_lossscale.replay import read_trace

# ruff: noqa: F811 (`kit` is a fixture)

HUGE = X * 1e17


def test_run_is_shown_in_the_bar_history_tensorboard_and_a_trace(kit, tmp_path, capsys):
    model = kit.compiled(tfls.Backoff(initial_scale=2**20), eager=False)
    monitor = kit.monitor(
        trace=tmp_path / "trace.csv", log_dir=tmp_path / "ours", every_n_steps=3, per_variable=True
    )
    board = kit.keras.callbacks.TensorBoard(str(tmp_path / "board"), write_graph=False)
    history = fit(model, [X, HUGE, BROKEN, X], monitor, board, epochs=2, verbose=1).history

    assert (history["loss_scale"], history["skipped_steps"]) == ([2**19, 2**18], [2, 4])
    last_bar = capsys.readouterr().out.strip().splitlines()[-1]
    assert "loss_scale: 262144.0000 - skipped_steps: 4.0000" in last_bar
    assert scalars(tmp_path / "board")["epoch_loss_scale"] == {0: 2**19, 1: 2**18}

    rows = [line.split(",") for line in (tmp_path / "trace.csv").read_text().splitlines()[1:]]
    assert [int(row[0]) for row in rows] == list(range(1, 9))
    assert [float(row[1]) for row in rows[:3]] == [2**20, 2**20, 2**19]
    assert [row[3] for row in rows] == ["applied", "overflow", "non_finite_loss", "applied"] * 2
    assert read_trace(tmp_path / "trace.csv").amax[0] == pytest.approx(float(rows[0][2]))

    ours = scalars(tmp_path / "ours")
    assert ours["loss_scale/skipped_steps"] == {1: 0, 4: 2, 7: 4, 8: 4}
    headroom = np.log2(65504 / (2**20 * float(rows[0][2])))
    assert ours["loss_scale/headroom_bits"][1] == pytest.approx(headroom)
    per_variable = {tag.split("/")[-1] for tag in ours if tag.startswith("loss_scale_amax/")}
    assert per_variable == {"kernel", "bias"}


def test_stall_stops_fit_with_the_diagnosis_and_keeps_the_records(kit, tmp_path):
    model = kit.compiled(patience=3, eager=False)
    with pytest.raises(
        tfls.StalledError, match=r"(?s)kernel \((nan|inf)\).*forward pass is broken"
    ):
        fit(model, [BROKEN] * 9, kit.monitor(trace=tmp_path / "trace.csv", log_dir=tmp_path))
    assert model.optimizer.scaler.report().steps == 3
    assert len((tmp_path / "trace.csv").read_text().splitlines()) == 1 + 3
    assert scalars(tmp_path)["loss_scale/skipped_steps"][3] == 3


def test_stall_only_warns_when_asked_and_skips_do_not_flood(kit, caplog):
    model = kit.compiled(patience=3)
    fit(model, [BROKEN] * 9 + [X], kit.monitor(on_stall="warn"))
    logged = [one.args[0] for one in caplog.records if one.name == "tf_lossscale"]
    assert [report.skipped_steps for report in logged] == [1, 2, 3, 4, 8]
    assert model.optimizer.scaler.report().steps == 10


def test_monitor_follows_the_registered_rewrite(kit):
    model = kit.model()
    model.compile(kit.optimizers.SGD(), "mse")
    with pytest.raises(ValueError, match="found no scaler"):
        fit(model, [X], kit.monitor())
    with tfls.enable_graph_rewrite() as scaler:
        history = fit(model, [X, BROKEN], kit.monitor(scaler)).history
    assert history["skipped_steps"] == [1]


@pytest.mark.parametrize(
    "options", [{"scaler": "a"}, {"on_stall": "stop"}, {"every_n_steps": 0}, {"per_variable": True}]
)
def test_bad_option_is_named(kit, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        kit.monitor(**options)
