"""Every example runs, and learns."""

import re
import runpy
from pathlib import Path

import pytest
import tensorflow as tf
from frameworks import needs_estimator

EXAMPLES = Path(__file__).parents[2] / "examples"
CLASSIFIERS = ["custom_loop", "compiled_step", "keras_fit", "estimator", "estimator_float32"]


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name):
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.syspath_prepend(EXAMPLES)
    yield run
    tf.random.set_seed(None)


def test_no_example_is_left_out():
    others = {"gan", "digits", "fine_tune_t5"}  # `make pretrained` runs the last.
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*CLASSIFIERS, *others}


@pytest.mark.parametrize(
    "name",
    [pytest.param(one, marks=needs_estimator if "estimator" in one else ()) for one in CLASSIFIERS],
)
def test_classifier_learns_the_digits(run, name):
    assert float(re.search(r"Test accuracy: (\S+)", run(name))[1]) > 0.85


def test_gan_moves_towards_the_digits(run):
    before, after = map(float, re.search(r"(\S+) before, (\S+) after", run("gan")).groups())
    assert after < before / 2
