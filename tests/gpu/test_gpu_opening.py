"""Building a TensorFlow 1 graph opens no device, so the user's Session still chooses its GPU."""

import json
from pathlib import Path

import pytest
from processes import run_script


@pytest.fixture(scope="module")
def openers(tmp_path_factory):
    path = tmp_path_factory.mktemp("opening") / "openers.json"
    run_script(Path(__file__).with_name("opened_devices.py"), path)
    return json.loads(path.read_text())


def test_the_probe_sees_every_start_of_the_runtime(openers):
    assert openers["function_call-cpu"]
    assert not openers["started"]


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_measuring_and_serializing_open_no_device(openers, device):
    assert openers[f"measuring-{device}"] is None


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("on_overflow", ["skip", "zero"])
@pytest.mark.parametrize("entry", ["wrapper", "rewrite", "scaler"])
def test_a_whole_step_opens_no_device(openers, entry, on_overflow, device):
    assert openers[f"{entry}-{on_overflow}-{device}"] is None
