"""Each kind of file that a release wrote opens whole, and the run goes on as it did there."""

import json
import pickle
import shutil

import numpy as np
import pytest
import tensorflow as tf
from frameworks import needs_keras_3
from released_files import AFTER, RELEASED, RULE, RUNS, Pickled, go_on
from saved_runs import RULES, loss_of

import tf_lossscale as tfls
from tf_lossscale.replay import read_trace, replay

pytestmark = pytest.mark.parametrize("release", sorted(RELEASED.iterdir()), ids=lambda p: p.name)


def assert_goes_on_as_released(run, folder):
    expected, found = json.loads((folder / "facts.json").read_text()), go_on(run)
    assert run.scaler.rule == RULE
    assert found[0] == expected[0]
    assert [one["counts"] for one in found] == [one["counts"] for one in expected]
    # A step moves a weight by about 0.005, so lost slots or statistics would show.
    weights = [[one["weights"] for one in facts] for facts in (found, expected)]
    np.testing.assert_allclose(*weights, atol=5e-4, rtol=0, equal_nan=False)


@pytest.mark.parametrize("name", ["rewritten_step", "saver_wrapper", "saver_rewrite", "pickles"])
def test_a_run_resumes(release, name):
    assert_goes_on_as_released(RUNS[name](release / name), release / name)


@pytest.mark.parametrize("file", ["model.keras", "model.weights.h5"])
@pytest.mark.parametrize("name", ["keras_2", pytest.param("keras_3", marks=needs_keras_3)])
def test_a_keras_model_resumes_and_still_protects_its_statistics(release, name, file):
    assert_goes_on_as_released(RUNS[name](release / name, file), release / name)


def test_a_pickled_scaler_trains_a_rewritten_step(release):
    run = Pickled(release / "pickles")

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(run.weight, x, y)
        run.optimizer.apply_gradients([(tape.gradient(loss, run.weight), run.weight)])
        return loss

    run.step = tfls.rewrite(step, run.scaler, loss=lambda loss: loss)
    assert_goes_on_as_released(run, release / "pickles")


def test_a_pickled_report_and_pickled_rules_load(release):
    report, rules = (
        pickle.loads((release / "pickles" / f"{name}.pickle").read_bytes())
        for name in ("report", "rules")
    )
    assert (report.steps, report.skipped_steps, report.stalled) == (23, 5, False)
    assert (report.last_skip.step, report.last_skip.cause) == (21, "overflow")
    assert "5 of 23 steps skipped" in str(report)
    assert report == pickle.loads(pickle.dumps(report))
    assert rules.items() <= RULES.items()


def test_a_trace_is_read_replayed_and_continued(release, tmp_path):
    path = shutil.copy(release / "pickles" / "trace.csv", tmp_path)
    run = Pickled(release / "pickles")
    run.step(*AFTER[2])
    tfls.TraceWriter(path).write(run.scaler)
    trace = read_trace(path)
    assert trace.step.tolist() == list(range(1, 25))
    assert trace.step[trace.held].tolist() == [12]
    assert trace.step[~trace.measured].tolist() == [6, 7, 12, 15, 21]
    assert trace.amax[0] == 3.58203125
    assert replay(RULE, trace).scale.tolist() == trace.scale.tolist()
