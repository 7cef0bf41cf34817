"""Each kind of file that a release wrote opens whole, and the run goes on as it did there."""

import json
import shutil

import numpy as np
import pytest
from frameworks import needs_keras_3
from released_files import AFTER, RELEASED, RULE, RUNS, Keras, Rewritten, go_on

import tf_lossscale as tfls
from tf_lossscale.replay import read_trace, replay

RELEASES = sorted(path.name for path in RELEASED.iterdir())


def assert_goes_on_as_released(run, folder):
    expected, found = json.loads((folder / "facts.json").read_text()), go_on(run)
    assert run.scaler.rule == RULE
    assert found[0] == expected[0]
    assert [one["counts"] for one in found] == [one["counts"] for one in expected]
    # A step moves a weight by about 0.005, so lost slots or statistics would show.
    weights = [[one["weights"] for one in facts] for facts in (found, expected)]
    np.testing.assert_allclose(*weights, atol=5e-4, rtol=0, equal_nan=False)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", ["rewritten_step", "saver_wrapper", "saver_rewrite"])
def test_a_run_resumes(release, name):
    folder = RELEASED / release / name
    assert_goes_on_as_released(RUNS[name](folder), folder)


def keras_files():
    for folder in sorted(RELEASED.glob("*/*keras_?")):
        marks = [needs_keras_3] if folder.name.endswith("3") else []
        for file in Keras.FILES:
            if any(folder.glob(f"{file}*")):
                name = f"{folder.parent.name}-{folder.name}-{file}"
                yield pytest.param(folder, file, marks=marks, id=name)


@pytest.mark.parametrize(("folder", "file"), list(keras_files()))
def test_a_keras_model_resumes_and_still_protects_its_statistics(folder, file):
    run = RUNS[folder.name](folder, file)
    assert_goes_on_as_released(run, folder)
    assert run.scaler.patience == (100 if type(run) is Keras else 7)
    if file == "state":
        run.status.assert_consumed()


@pytest.mark.parametrize("release", RELEASES)
def test_a_trace_is_read_replayed_and_continued(release, tmp_path):
    folder = RELEASED / release / "rewritten_step"
    path = shutil.copy(folder / "trace.csv", tmp_path)
    run = Rewritten(folder)
    run.step(*AFTER[2])
    tfls.TraceWriter(path).write(run.scaler)
    trace = read_trace(path)
    assert trace.step.tolist() == list(range(1, 25))
    assert trace.step[trace.held].tolist() == [12]
    assert trace.step[~trace.measured].tolist() == [6, 7, 12, 15, 21]
    assert trace.amax[0] == (3.58203125 if release == "0.1.0" else 3.58398438)
    assert replay(RULE, trace).scale.tolist() == trace.scale.tolist()
