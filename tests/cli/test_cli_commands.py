"""The command as a user runs it."""

import os
import re
import subprocess
import sys
import types
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest
from frameworks import HAS_ESTIMATOR

import tf_lossscale as tfls
from tf_lossscale._extras import packages_of
from tf_lossscale.cli.main import main
from tf_lossscale.config import preset_names

_PNG = b"\x89PNG"


@pytest.fixture(autouse=True)
def _in_a_folder_with_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.csv").write_text(
        "step,scale,amax,outcome\n1,1024,inf,overflow\n2,512,nan,non_finite_loss\n3,512,1,applied\n"
    )
    (tmp_path / "mine.json").write_text('{"scale_value": 256}')


def _rows(output):
    return [line.split() for line in output.splitlines()]


def test_replay_scores_each_rule_and_explains_the_gaps(capsys):
    arguments = ["--rules", "backoff,mine.json,64", "--dialect=mindspore", "--plot", "run.png"]
    assert main(["replay", "run.csv", *arguments]) == 0
    output = capsys.readouterr().out
    assert _rows(output)[2:6] == [
        ["backoff", "2", "2.00", "2**14"],
        ["mine.json", "1", "8.00", "2**8"],
        ["64", "1", "10.00", "2**6"],
        ["(as", "recorded)", "2", "7.00", "2**9"],
    ]
    for note in ("no backward_amax", "of unknown size: 1.", "non-finite loss: 1."):
        assert note in output
    with open("run.png", "rb") as picture:
        assert picture.read(4) == _PNG


@pytest.mark.parametrize("arguments", ["--plot run.csv --rules=1", "run.csv --rules=1 --plot"])
def test_a_bare_plot_flag_has_a_file_of_its_own(tmp_path, arguments):
    assert main(["replay", *arguments.split()]) == 0
    assert (tmp_path / "replay.png").read_bytes().startswith(_PNG)


def test_names_stay_text_in_the_picture(tmp_path):
    names = ["run_$lr_$bs.toml", "_$a$.toml", r"<b>&\$.toml"]
    for name in names:
        (tmp_path / name).write_text('rule = "static"')
    (tmp_path / "run.csv").rename("$x^$.csv")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert main(["replay", "$x^$.csv", "--plot=p.svg", f"--rules={','.join(names)}"]) == 0
    texts = {node.text for node in ElementTree.parse("p.svg").findall(".//{*}text")}
    assert {"$x^$.csv", *(f"{name} (2 skipped)" for name in names)} <= texts


def test_replay_warns_of_a_torn_row_in_one_line(capsys, tmp_path):
    (tmp_path / "run.csv").write_text("step,amax\n1,1\n2,0.")
    assert main(["replay", "run.csv", "--rules=1"]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Warning: run.csv: left out the row at line 3")


def test_replay_tells_of_missing_and_repeated_steps(capsys, tmp_path):
    (tmp_path / "run.csv").write_text("step,amax\n4,1\n8,1\n5,1\n")
    assert main(["replay", "run.csv", "--rules=1"]) == 0
    output = capsys.readouterr().out
    assert "missing between rows: 3." in output
    assert "after a restart: 1." in output


def test_replay_takes_all_rules(capsys):
    assert main(["replay", "run.csv", "--rules=all"]) == 0
    assert set(preset_names()) <= {row[0] for row in _rows(capsys.readouterr().out) if row}


def test_replay_simulates(capsys):
    pytest.importorskip("tensorflow_probability")
    assert main(["replay", "--simulate", "--steps=50", "--rules=1"]) == 0
    assert capsys.readouterr().out.count(": 50 steps") == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Give a command"),
        ("replya", "Did you mean 'replay'"),
        ("replay", "either a trace"),
        ("replay run.csv --simulate", "either a trace"),
        ("replay run.csv run.csv", "Expected `tf-lossscale replay"),
        ("replay none.csv", "none.csv: No such file"),
        ("replay mine.json", "mine.json, line 1"),
        ("replay run.csv --rulez=keras", "Did you mean: rules"),
        ("replay run.csv --rules=kersa", "Did you mean 'keras'"),
        ("replay run.csv --rules=", "at least one"),
        ("replay run.csv --rules=1 --plot=run.xyz", "xyz"),
        ("replay run.csv --plot=run", "a folder that exists"),
        ("replay .", "Is a directory"),
        ("replay run.csv --rules=run.csv", "run.csv: Not valid TOML"),
        ("replay run.csv --rules=-4", "positive"),
        ("replay run.csv --dialect=mindspor", "Did you mean 'mindspore'"),
        ("replay --simulate --steps=0", "--steps=0"),
        ("replay --simulate --workloads=spikey", "Did you mean 'spiking'"),
        ("rewrite only_one", "SOURCE TARGET"),
        ("demo --output=nowhere/demo.png", "a folder that exists"),
        ("doctor --steps=1", "Unknown command line flag"),
    ],
)
def test_bad_input_gets_one_line_and_a_failure(capsys, arguments, message):
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("module", "arguments", "package"),
    [
        ("matplotlib.figure", "replay run.csv --rules=1 --plot=run.png", "matplotlib"),
        ("tensorflow_probability", "replay --simulate", "tensorflow-probability"),
        ("sklearn.datasets", "demo", "scikit-learn"),
    ],
)
def test_a_missing_package_is_named_as_an_index_has_it(
    capsys, monkeypatch, module, arguments, package
):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(arguments.split()) == 2
    command = capsys.readouterr().err.partition("pip install ")[2]
    assert package in command
    assert "lossscale" not in command


@pytest.mark.parametrize("extra", ["demo", "plot", "simulate"])
def test_the_advice_installs_what_the_extra_does(extra):
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    listed = re.findall(r'"([\w-]+)', re.search(rf"^{extra} = .*", project, re.MULTILINE)[0])
    advised = [re.match(r"[\w-]+", package)[0] for package in packages_of(extra)]
    assert advised == [name for name in listed if not (HAS_ESTIMATOR and name == "tf-keras")]


@pytest.mark.parametrize(
    ("arguments", "word"),
    [("--help", "doctor"), ("replay -h", "--simulate"), ("rewrite --help", "--train_op")],
)
def test_help(capsys, arguments, word):
    assert main(arguments.split()) == 0
    assert word in capsys.readouterr().out


def test_rewrite_gets_its_operands_and_flags(monkeypatch):
    calls = []
    module = types.SimpleNamespace(run=lambda *args, **kwargs: calls.append((args, kwargs)))
    monkeypatch.setitem(sys.modules, "tf_lossscale.cli.rewrite", module)
    assert main(["rewrite", "a", "--rule=torch", "b", "--train-op", "train", "--autocast"]) == 0
    flags = {"rule": "torch", "train_op": "train", "loss": None, "autocast": True}
    assert calls == [(("a", "b"), flags)]


def test_doctor_passes_here(capsys):
    status, output = main(["doctor"]), capsys.readouterr().out
    assert status == 0, output
    assert f"{tfls.backend()}, because" in output


def test_doctor_fails_when_the_check_loses_a_nan(capsys, monkeypatch):
    stats = tfls.GradientStats.from_per_tensor_amax([96, float("inf"), 1])
    monkeypatch.setattr(tfls, "check_gradients", lambda _: stats)
    assert main(["doctor"]) == 1
    assert capsys.readouterr().out.count("FAILED") == 1


def test_doctor_fails_on_a_backend_that_does_not_exist(capsys, monkeypatch):
    monkeypatch.setenv("TF_LOSSSCALE_BACKEND", "fastest")
    assert main(["doctor"]) == 1
    assert "Set it to auto, fused or stock" in capsys.readouterr().out


def _run_the_module(*arguments, level=None):
    environment = {**os.environ, "PYTHONPATH": os.path.dirname(tfls.__path__[0])}
    environment.pop("TF_CPP_MIN_LOG_LEVEL", None)
    environment |= {} if level is None else {"TF_CPP_MIN_LOG_LEVEL": level}
    command = [sys.executable, "-m", "tf_lossscale", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_module_answers_bad_input_with_one_line():
    result = _run_the_module("replay", "none.csv")
    assert result.returncode == 2
    assert result.stderr == "tf-lossscale: none.csv: No such file or directory.\n"


def test_doctor_hides_tensorflows_messages_unless_asked():
    quiet = _run_the_module("doctor")
    assert (quiet.returncode, quiet.stderr) == (0, "")
    assert "XLA" in _run_the_module("doctor", level="0").stderr
