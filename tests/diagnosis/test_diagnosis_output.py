"""The text, the picture, and the search behind the range."""

import pickle
import sys

import pytest
import tensorflow as tf

import tf_lossscale as tfls
from tf_lossscale.diagnosis.scales import last_true


@pytest.fixture(scope="module")
def diagnosis():
    """Twenty layers side by side, each with its own fault."""
    weights = [tf.Variable([0.0, 1.0], name=f"w{at}") for at in range(20)]

    def step():
        with tf.GradientTape() as tape:
            parts = []
            for at, weight in enumerate(weights):
                with tf.name_scope(f"layer{at}"):
                    parts.append(tf.sqrt(tf.cast(weight, tf.float16)))
            loss = tf.add_n(parts)
        return tape.gradient(loss, weights)

    return tfls.diagnose(step)


def test_the_text_fits_a_screen_and_is_the_same_in_a_notebook(diagnosis):
    lines = str(diagnosis).splitlines()
    assert len(diagnosis.findings) == 20
    assert lines[1].startswith("1. undefined in 20 layers like layer0, ")
    assert len(lines) <= 24 and max(len(line) for line in lines if __file__ not in line) <= 100
    assert repr(diagnosis) == str(diagnosis) == str(pickle.loads(pickle.dumps(diagnosis)))


def test_the_picture_names_each_layer_and_marks_the_findings(diagnosis, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        diagnosis.plot(tmp_path / "picture.svg")
    text = (tmp_path / "picture.svg").read_text()
    assert all(f">layer{at}<" in text for at in range(20)) and ">1. undefined (20)<" in text
    assert "each gradient" in text


def test_a_forward_fault_among_hundreds_of_layers_is_drawn_on_one_screen(tmp_path):
    matplotlib, image = map(pytest.importorskip, ["matplotlib", "matplotlib.image"])
    weight = tf.Variable([300.0, 1.0])

    def step():
        with tf.GradientTape() as tape:
            x = tf.cast(weight, tf.float16)
            for at in range(200):
                with tf.name_scope(f"layer{at}"):
                    x = x * x / x if at == 123 else -x
        return x, tape.gradient(x, weight)

    diagnosis = tfls.diagnose(step)
    assert {row.name: row.peak for row in diagnosis._details.rows}["layer123"] == 90000
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        diagnosis.plot(tmp_path / "picture.svg")
    text = (tmp_path / "picture.svg").read_text()
    assert ">layer123<" in text and ">1. overflow<" in text and "forward pass" in text
    diagnosis.plot(tmp_path / "picture.png")
    assert image.imread(tmp_path / "picture.png").shape[0] <= 900


def test_the_picture_says_how_to_get_matplotlib(diagnosis, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r"pip install matplotlib$"):
        diagnosis.plot(tmp_path / "picture.png")


def test_the_search_finds_every_edge_from_every_guess():
    for edge in range(-6, 6):
        for guess in range(-7, 8):
            asked = []

            def holds(at, edge=edge, asked=asked):
                asked.append(at)
                return at <= edge

            assert last_true(holds, guess, -5, 5) == (edge if edge >= -5 else None)
            assert len(set(asked)) == len(asked) <= (2 if guess - edge in (0, 1) else 7)
