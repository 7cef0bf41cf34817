"""Two real worker processes on 127.0.0.1, which the tests start, kill and restart."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from frameworks import needs_estimator
from processes import child_environment
from replica_jobs import ENTRIES, MOMENTUM, RATE, SCRIPT, expected

STEPS = list(SCRIPT.values())
TIME_LIMIT = 280


class Workers:
    def __init__(self, task, directory):
        self._task, self._directory = task, directory
        self._deadline = time.monotonic() + TIME_LIMIT
        self.processes = []

    def start(self):
        with socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", 0))
            second.bind(("127.0.0.1", 0))
            cluster = {"worker": [f"127.0.0.1:{one.getsockname()[1]}" for one in (first, second)]}
        script = Path(__file__).with_name("replica_worker.py")
        for rank in range(2):
            config = {"cluster": cluster, "task": {"type": "worker", "index": rank}}
            with self._file(rank, "log").open("w") as log:
                self.processes.append(
                    subprocess.Popen(
                        [sys.executable, script, self._task, self._directory],
                        env=child_environment(TF_CONFIG=json.dumps(config)),
                        stdout=log,
                        stderr=log,
                    )
                )

    def _file(self, rank, suffix):
        return self._directory / f"{self._task}-{rank}.{suffix}"

    def told(self):
        """What each worker has found so far, by name."""
        files = [self._file(rank, "jsonl") for rank in range(2)]
        lines = [file.read_text().split("\n")[:-1] if file.exists() else [] for file in files]
        return [dict(map(json.loads, own)) for own in lines]

    def wait_for(self, name):
        while not all(name in own for own in self.told()):
            ended = [process.poll() for process in self.processes]
            if ended != [None, None] or time.monotonic() > self._deadline:
                logs = [self._file(rank, "log").read_text()[-4000:] for rank in range(2)]
                pytest.fail("\n".join([f"No {name!r}; the exit codes are {ended}.", *logs]))
            time.sleep(0.1)


@contextlib.contextmanager
def running(task, directory):
    workers = Workers(task, directory)
    try:
        workers.start()
        yield workers
    finally:
        for process in workers.processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("workers")


@pytest.fixture(scope="module")
def first_run(directory):
    """What two workers found, up to where the second was killed in the middle of training."""
    with running("first", directory) as workers:
        workers.wait_for("step 8")
        workers.processes[1].kill()
        workers.processes[1].wait()
    return workers.told()


@pytest.mark.parametrize("name", [*ENTRIES, "other engine apply", "other engine rewrite"])
def test_workers_skip_together_and_hold_equal_state(first_run, name):
    assert [own[name] for own in first_run] == [expected(STEPS, 2)] * 2


@pytest.mark.parametrize("entry", ENTRIES)
def test_verdict_costs_one_small_all_reduce_and_no_second_of_the_gradients(first_run, entry):
    weights, workers = 4, 2
    for own in first_run:
        assert own["sizes bare"] == [1, 1, 1]
        assert own[f"sizes {entry}"] == [1, 1, 1, 2 * weights + 1 + workers]


def test_fit_skips_an_overflow_on_the_second_worker_only(first_run):
    weight = -RATE * (2 + 2 * MOMENTUM + 4)
    for own in first_run:
        assert [own["fit"][key] for key in ("weights", "steps", "scale")] == [[weight], 3, 32]


def test_a_stall_would_point_to_the_other_worker(first_run):
    assert [own["has other workers"] for own in first_run] == [True, True]


def test_job_restarted_after_a_kill_continues_the_same_scales(first_run, directory):
    assert "done" not in first_run[1]
    with running("restart", directory) as workers:
        workers.wait_for("done")
    whole = expected(STEPS * 101, 2)
    for before, after in zip(first_run, workers.told(), strict=True):
        before, after = (
            [seen for name, seen in own.items() if name.startswith("step ")]
            for own in (before, after)
        )
        saved = after[0]["steps"] - 1
        assert saved >= 6
        assert before == whole[: len(before)]
        assert after == whole[saved : saved + 12]


@needs_estimator
def test_estimator_workers_skip_together(tmp_path):
    with running("estimator", tmp_path) as workers:
        workers.wait_for("done")
    for own in workers.told():
        assert own["v1"] == own["rewrite"] == expected(STEPS, 2)
