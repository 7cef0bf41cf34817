"""What a process that `local_cluster` started knows, and a server that only serves.

Run as a script, it serves every task of its job. Only workers load the library, so a parameter
server could not run an op of ours.
"""

import faulthandler
import json
import os
import signal
import sys
from pathlib import Path

import tensorflow as tf

CONFIG = json.loads(os.environ["TF_CONFIG"])
JOB, INDEX = CONFIG["task"]["type"], CONFIG["task"]["index"]
NAME, DIRECTORY, ARGUMENTS = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
faulthandler.dump_traceback_later(270)  # The log then shows where a process hangs.
signal.alarm(900)  # Should the test itself be killed.


def tell(key, value=True):
    with (DIRECTORY / f"{NAME}.jsonl").open("a") as file:
        file.write(json.dumps([key, value]) + "\n")


if __name__ == "__main__":
    if JOB == "worker":
        import tf_lossscale

        tf_lossscale.backend()
    # The tasks share one pool, in which each of them may block a thread.
    config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=8)
    servers = [
        tf.distribute.Server(CONFIG["cluster"], JOB, index, "grpc", config)
        for index in range(len(CONFIG["cluster"][JOB]))
    ]
    tell("serving")
    signal.pause()
