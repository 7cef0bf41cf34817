"""The demo, on a corner of its photo."""

import pytest
import sklearn.datasets

from tf_lossscale.cli.main import main


@pytest.fixture(autouse=True)
def _small_photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Old versions of TensorFlow take seconds for one float16 step on the whole photo.
    photo = sklearn.datasets.load_sample_image("flower.jpg")[:160, :200]
    monkeypatch.setattr(sklearn.datasets, "load_sample_image", lambda _: photo)


def _tables(output):
    def table(text):
        rows = [line.rsplit(maxsplit=4) for line in text.splitlines() if line.startswith("float")]
        return {name: cells for name, *cells in rows}

    return map(table, output.split("With a texture loss"))


def test_finds_a_scale_and_skips_the_planted_batch_and_says_so(capsys, tmp_path):
    assert main(["demo", "--steps=14", "--output=demo.svg"]) == 0
    output = capsys.readouterr().out
    table, _ = _tables(output)
    assert list(table) == ["float32", "float16", "float16, rewritten"]
    assert table["float32"][2:] == table["float16"][2:] == ["-", "-"]
    skipped, scale = table["float16, rewritten"][2:]
    assert int(skipped) >= 1
    assert int(scale.removeprefix("2**")) >= 18
    assert "Planted at step 10, in the rewritten run only" in output
    assert "planted, in this run only" in (tmp_path / "demo.svg").read_text()


def test_a_run_too_short_for_the_bad_batch_claims_none(capsys, tmp_path):
    assert main(["demo", "--steps=8"]) == 0
    output = capsys.readouterr().out
    table, textured = _tables(output)
    loss, _, skipped, _ = table["float16, rewritten"]
    assert float(loss) == pytest.approx(float(table["float32"][0]), rel=0.01)
    assert skipped == "0"
    assert textured["float16"][0] == textured["float16, rewritten"][0] == "NaN"
    loss, _, skipped, _ = textured["float32, autocast"]
    assert float(loss) == pytest.approx(float(textured["float32"][0]), rel=0.01)
    assert skipped == "0"
    assert "Planted" not in output
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
