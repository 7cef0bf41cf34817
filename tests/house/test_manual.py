"""The manual's code runs, and its links lead somewhere."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import tensorflow as tf
from api_list import RELEASES, is_shown

import tf_lossscale as tfls

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- needs: (\w+) -->\n+)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
AVAILABLE = {
    "": True,
    "estimator": hasattr(tf, "estimator"),
    "keras2": not hasattr(tf.keras, "version"),
    "keras3": hasattr(tf.keras, "version"),
}


def name_of(page):
    return str(page.relative_to(ROOT))


def given(page):
    """The README's lines are about a step that the reader has already."""
    return {"train_step": lambda: None} if page == README else {}


def program(page):
    """The page with all but its runnable code blanked, so that line numbers are the page's."""
    text, lines = page.read_text(), []
    for block in BLOCK.finditer(text):
        if AVAILABLE[block[1] or ""]:
            lines += [""] * (text.count("\n", 0, block.start(2)) - len(lines))
            lines += block[2].splitlines()
    return "\n".join(lines)


@pytest.mark.lengthy
@pytest.mark.parametrize("page", [page for page in PAGES if program(page)], ids=name_of)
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


def links(page):
    """Each link's file, and its anchor or ""."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        yield (page.parent / path if path else page).resolve(), anchor


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), f"{target}#{anchor}"


@pytest.mark.parametrize(
    ("index", "folder"), [("README.md", "docs"), ("docs/reference/README.md", "docs/reference")]
)
def test_each_index_lists_every_page_of_its_folder(index, folder):
    listed = {target for target, _ in links(ROOT / index)} | {(ROOT / index).resolve()}
    assert {page.resolve() for page in (ROOT / folder).glob("*.md")} - listed == set()


def test_the_pages_that_the_code_names_exist():
    sources = ["tf_lossscale/**/*.py", "tests/**/*.py", "benchmarks/*.py", "examples/*.py"]
    files = [
        file for pattern in [*sources, "*/Makefile", "Makefile"] for file in ROOT.glob(pattern)
    ]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert "docs/migrating.md" in named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_manual_still_shows_every_released_name():
    lines = {line for path in RELEASES.glob("*.txt") for line in path.read_text().splitlines()}
    # `--help` documents the commands' flags.
    names = sorted(line for line in lines if not line.startswith(("$", "import ")))
    assert names and [name for name in names if not is_shown(name)] == []


def test_nothing_sends_users_to_an_index_for_this_package():
    files = [*PAGES, *(ROOT / "tf_lossscale").rglob("*.py"), *(ROOT / "examples").glob("*.py")]
    assert [
        file.name for file in files if re.search(r"pip install \W?tf.lossscale", file.read_text())
    ] == []
