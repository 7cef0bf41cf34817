"""The manual's code runs, and its links lead somewhere."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import tensorflow as tf

import tf_lossscale as tfls

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- needs: (\w+) -->\n+)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
AVAILABLE = {
    "": True,
    "estimator": hasattr(tf, "estimator"),
    "keras3": hasattr(tf.keras, "version"),
}


def given(page):
    """The README's lines are about a step, a model and a batch that the reader has already."""
    if page.name != "README.md":
        return {}
    model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    steps = {"train_step": lambda: None, "model_fn": lambda features, mode: None}
    return {"model": model, "x": tf.ones([2, 1]), "y": tf.ones([2, 1]), **steps}


def program(page):
    """The page with all but its runnable code blanked, so that line numbers are the page's."""
    text, lines = page.read_text(), []
    for block in BLOCK.finditer(text):
        if AVAILABLE[block[1] or ""]:
            lines += [""] * (text.count("\n", 0, block.start(2)) - len(lines))
            lines += block[2].splitlines()
    return "\n".join(lines)


@pytest.mark.lengthy
@pytest.mark.parametrize("page", [page for page in PAGES if program(page)], ids=lambda p: p.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The commands of this environment, for a page that starts one.
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(program(page))  # AutoGraph reads the source from a file.
    try:
        runpy.run_path(str(script), given(page), run_name="__main__")
    finally:
        tfls.disable_graph_rewrite()
        tf.keras.mixed_precision.set_global_policy("float32")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_nothing_sends_users_to_an_index_for_this_package():
    files = [*PAGES, *(ROOT / "tf_lossscale").rglob("*.py"), *(ROOT / "examples").glob("*.py")]
    assert [
        file.name for file in files if re.search(r"pip install \W?tf.lossscale", file.read_text())
    ] == []
