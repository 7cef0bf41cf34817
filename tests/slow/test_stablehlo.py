"""The exported steps run, and are checked, in a Python that has JAX and no TensorFlow.

`make stablehlo` makes that Python and names it in `JAX_PYTHON`.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from processes import child_environment

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder from which the benchmarks can be imported without the checkout's package."""
    folder = tmp_path_factory.mktemp("stablehlo")
    (folder / "benchmarks").symlink_to(BENCHMARKS)
    return folder


def command(python, module, home, *arguments, environment):
    line = [python, "-m", f"benchmarks.{module}", *map(str, arguments)]
    return subprocess.run(line, cwd=home, env=environment, capture_output=True, text=True)


def export(home, *arguments):
    environment = child_environment()
    return command(sys.executable, "stablehlo_export", home, *arguments, environment=environment)


def run(home, folder):
    assert "JAX_PYTHON" in os.environ, "Set JAX_PYTHON to a Python with JAX: `make stablehlo` does."
    python, environment = os.environ["JAX_PYTHON"], {"JAX_PLATFORMS": "cpu"}
    return command(python, "stablehlo_run", home, folder, "--rounds", 2, environment=environment)


@pytest.fixture(scope="module")
def exported(home):
    done = export(home, home / "steps", "--model", "small", "--batch", 4)
    assert done.returncode == 0, done.stderr
    return home / "steps"


def test_the_runners_python_has_no_tensorflow():
    line = [os.environ["JAX_PYTHON"], "-I", "-c", "import jax, tensorflow"]
    assert (
        "No module named 'tensorflow'" in subprocess.run(line, capture_output=True).stderr.decode()
    )


def test_the_steps_hold_no_op_that_a_gpu_plug_in_refuses(exported):
    programs = [path.read_text() for path in exported.glob("*.mlir")]
    assert len(programs) == 3
    assert not any(re.search(r"= \"?mhlo\.", text) for text in programs)


def test_the_steps_pass_every_check_and_are_timed(home, exported):
    done = run(home, exported)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("| passed |") == 7
    assert float(re.search(r"by (\S+) from the unscaled", done.stdout)[1]) < 0.2
    assert re.search(r"\| The rewrite \| \d+\.\d\d \(.*\) \| \d+\.\d\d \(", done.stdout)


@pytest.mark.parametrize(
    ("pattern", "replacement", "failed"),
    [
        # A verdict that is always "finite", and an update of the wrong sign.
        (
            r"stablehlo\.is_finite (%\w+) : \(tensor<f32>\) -> tensor<i1>",
            "stablehlo.constant dense<true> : tensor<i1>",
            "NaN is found",
        ),
        (r"stablehlo\.subtract(?= .* tensor<16x1000xf32>)", "stablehlo.add", "A clean step"),
    ],
)
def test_a_wrong_step_fails_and_is_not_timed(
    home, exported, tmp_path, pattern, replacement, failed
):
    program = Path(shutil.copytree(exported, tmp_path / "steps")) / "rewrite.mlir"
    text, count = re.subn(pattern, replacement, program.read_text())
    assert count
    program.write_text(text)
    done = run(home, program.parent)
    assert done.returncode == 1
    assert re.search(rf"\| {failed}.*\| FAILED \|", done.stdout), done.stdout + done.stderr
    assert "Time of a step" not in done.stdout


def test_a_folder_that_is_not_an_export_is_refused(home, tmp_path):
    done = run(home, tmp_path)
    assert done.returncode == 2
    assert "is not a whole folder from stablehlo_export" in done.stderr


def test_an_export_overwrites_nothing(home, exported):
    done = export(home, exported, "--model", "small")
    assert done.returncode == 2
    assert "Name a new or empty folder" in done.stderr
