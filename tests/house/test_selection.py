"""What 2.15 and the other TensorFlows leave out, through real runs of pytest on a small suite."""

import re
import subprocess
import sys
from pathlib import Path

import selection
from processes import child_environment

ROOT = Path(__file__).parents[2]
SUITE = """
import os, pytest

OLDEST = os.environ["VERSION"] == "oldest"

@pytest.mark.parametrize("case", range(12))
def test_anywhere(case): pass

@pytest.mark.skipif(not OLDEST, reason="by a mark")
@pytest.mark.parametrize("case", range(3))
def test_marked(case): pass

@pytest.mark.parametrize("case", range(3))
def test_skipping(case):
    if not OLDEST:
        pytest.skip()

if OLDEST:
    @pytest.mark.parametrize("case", range(3))
    def test_uncollected(case): pass
"""
PLAIN, DIFFERING, INSIDE = "tests/test_plain.py", "tests/v1/test_session.py", selection.INSIDES[0]


def passing(folder, version, *options):
    """The file and the function of each test that passes."""
    for name in (PLAIN, DIFFERING, INSIDE):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(SUITE)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "selection", "-p", "xdist", "-rp", *options],
        cwd=folder,
        env=child_environment(VERSION=version, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return re.findall(r"^PASSED (\S+)::(\w+)", done.stdout, re.MULTILINE)


def test_the_oldest_leaves_out_only_what_passed_on_the_newest_and_cannot_differ(tmp_path):
    assert len(passing(tmp_path, "newest", "--note-passed=build/passed", "-n1")) == 3 * 12
    ran = passing(tmp_path, "oldest", "--passed-on-newest=build/passed")
    for function in ("test_marked", "test_skipping", "test_uncollected"):
        assert ran.count((PLAIN, function)) == 3
    counts = [ran.count((file, "test_anywhere")) for file in (PLAIN, DIFFERING, INSIDE)]
    assert counts == [2, 12, 12]


def test_without_a_run_on_the_newest_the_oldest_leaves_nothing_out(tmp_path):
    assert len(passing(tmp_path, "oldest", "--passed-on-newest=build/passed")) == 3 * 21


def test_other_tensorflows_run_the_insides_alone(tmp_path):
    assert passing(tmp_path, "newest", "--insides") == [(INSIDE, "test_anywhere")] * 12


def test_every_listed_path_exists():
    listed = [*selection.CAN_DIFFER, *selection.STARTED_FIRST]
    assert [path for path in listed if not (ROOT / path).exists()] == []
