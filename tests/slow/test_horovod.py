"""Two real Horovod workers on 127.0.0.1: `make horovod`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from processes import child_environment

SETUPS = [
    *("tape", "eager tape", "rewrite", "v1 rewrite", "keras rewrite"),
    *(
        f"{kind} {order}"
        for kind in ("v1", "keras", "legacy keras")
        for order in ("inside", "outside")
    ),
]
# The weight, the scale and the skips after a clean step, an overflow on the second worker, a NaN
# batch on the first and a clean step. Horovod averages the gradients.
FIRST_STEPS = [[-2, 64, 0], [-2, 32, 1], [-2, 32, 2], [-5, 32, 2]]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    directory = tmp_path_factory.mktemp("horovod")
    launch = [Path(sys.executable).with_name("horovodrun"), "--gloo", "--network-interface", "lo"]
    worker = [sys.executable, Path(__file__).with_name("horovod_worker.py"), directory]
    done = subprocess.run(
        [*launch, "--start-timeout", "200", "-np", "2", "-H", "127.0.0.1:2", *worker],
        env=child_environment(),
        capture_output=True,
        text=True,
        timeout=700,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("setup", SETUPS)
def test_workers_skip_together_and_hold_the_same_weight_and_scale(found, setup):
    for own in found:
        assert own[f"{setup}, none"] == [*FIRST_STEPS, [-40_005, 32, 2], [-105_541, 32, 2]]


@pytest.mark.parametrize("setup", SETUPS)
def test_overflow_in_float16_compression_reaches_no_weight(found, setup):
    # Neither the sum of the fifth step nor the gradient of the last fits in float16.
    for own in found:
        assert own[f"{setup}, fp16"] == [*FIRST_STEPS, [-5, 16, 3], [-5, 8, 4]]


@pytest.mark.parametrize("setup", ["v1 outside", "v1 rewrite", "keras rewrite"])
def test_passes_at_different_scales_add_up_at_their_true_size(found, setup):
    for own in found:
        assert [weight for weight, _, _ in own[f"{setup}, two passes"]] == [0, -5, -5, -5]


@pytest.mark.parametrize("setup", ["v1 inside", "keras inside"])
def test_wrapper_around_a_sum_of_scaled_passes_is_refused(found, setup):
    for own in found:
        assert "ValueError: Horovod's `backward_passes_per_step`" in own[f"{setup}, two passes"]


def test_scaler_without_the_sum_warns(found):
    for own in found:
        assert any("Horovod has 2 workers, but the scaler has no `sum_" in w for w in own["no sum"])


def test_rewrite_without_the_sum_is_refused(found):
    for own in found:
        assert "Give the scaler `sum_across_workers`" in own["no sum, rewritten"]
