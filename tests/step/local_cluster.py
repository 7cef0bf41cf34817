"""Real processes that talk on 127.0.0.1, and are all ended when the test is."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from processes import child_environment

TIME_LIMIT = 280


class Cluster:
    """Free addresses for some jobs, as in `Cluster(directory, ps=1, worker=2)`."""

    def __init__(self, directory, **sizes):
        self.directory, self.processes, self.spec = directory, {}, {}
        with contextlib.ExitStack() as stack:
            for job, size in sizes.items():
                sockets = [stack.enter_context(socket.socket()) for _ in range(size)]
                for one in sockets:
                    one.bind(("127.0.0.1", 0))
                self.spec[job] = [f"127.0.0.1:{one.getsockname()[1]}" for one in sockets]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in list(self.processes):
            self.kill(name)

    def start(self, name, script, *arguments, job, index=0):
        config = {"cluster": self.spec, "task": {"type": job, "index": index}}
        with (self.directory / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                [
                    sys.executable,
                    Path(__file__).with_name(script),
                    name,
                    self.directory,
                    *arguments,
                ],
                env=child_environment(TF_CONFIG=json.dumps(config)),
                stdout=log,
                stderr=log,
            )

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def told(self, name):
        """What a process has passed to `tell` so far."""
        file = self.directory / f"{name}.jsonl"
        return dict(map(json.loads, file.read_text().split("\n")[:-1])) if file.exists() else {}

    def wait_for(self, name, key):
        deadline = time.monotonic() + TIME_LIMIT
        while key not in (told := self.told(name)):
            ended = {one: process.poll() for one, process in self.processes.items()}
            if any(ended.values()) or time.monotonic() > deadline:
                logs = [(self.directory / f"{one}.log").read_text()[-4000:] for one in ended]
                pytest.fail("\n".join([f"No {key!r} from {name}; exit codes: {ended}.", *logs]))
            time.sleep(0.1)
        return told[key]
