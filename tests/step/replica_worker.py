"""One of two worker processes: `python replica_worker.py TASK DIRECTORY`, with `TF_CONFIG` set.

It appends a line of JSON, a name and a value, to its own file for each thing that it finds.
"""

import itertools
import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
from replica_jobs import (
    ENTRIES,
    MOMENTUM,
    RATE,
    SCRIPT,
    Job,
    estimator_history,
    fitted,
    observe,
)
from tensorflow.python.distribute import cross_device_utils

from tf_lossscale.monitoring.evidence import has_other_workers

RANK = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
TASK, DIRECTORY = sys.argv[1], Path(sys.argv[2])
STEPS = list(SCRIPT.values())
_instances = itertools.count(10**6)


def tell(name, value):
    with (DIRECTORY / f"{TASK}-{RANK}.jsonl").open("a") as file:
        file.write(json.dumps([name, value]) + "\n")


def all_reduce(tensor):
    """A sum over the workers that tf.distribute knows nothing of, as Horovod's is."""
    return tf.raw_ops.CollectiveReduceV2(
        input=tf.convert_to_tensor(tensor),
        group_size=2,
        group_key=10**6,
        instance_key=next(_instances),
        ordering_token=[],
        merge_op="Add",
        final_op="Id",
    )


class SummingOptimizer:
    def __init__(self):
        self._inner = tf.compat.v1.train.MomentumOptimizer(RATE, MOMENTUM)

    def apply_gradients(self, pairs):
        self._inner.apply_gradients([(all_reduce(grad), weight) for grad, weight in pairs])


class OtherEngineJob(Job):
    def __init__(self, entry):
        super().__init__(entry, tf.distribute.get_strategy(), sum_across_workers=all_reduce)
        self.optimizer = SummingOptimizer()

    def batch(self, step):
        return tf.constant(step[RANK], tf.float32)


def exchanged_sizes(job):
    """How many values each collective op of the step sends, those in its branches included."""
    graph = job.function.get_concrete_function(job.batch(STEPS[0])).graph.as_graph_def(
        add_shapes=True
    )
    nodes = [*graph.node, *(node for body in graph.library.function for node in body.node_def)]
    return sorted(
        int(np.prod([size.size for size in node.attr["_output_shapes"].list.shape[0].dim]))
        for node in nodes
        if node.op == "CollectiveReduceV2"
    )


def survey(strategy):
    tell("sizes bare", exchanged_sizes(Job("bare", strategy)))
    for entry in ENTRIES:
        job = Job(entry, strategy, xla=entry == "minimize")
        tell(entry, job.play(STEPS))
        tell(f"sizes {entry}", exchanged_sizes(job))
    for entry in ("apply", "rewrite"):
        tell(f"other engine {entry}", OtherEngineJob(entry).play(STEPS))
    model, scaler = fitted("tf_keras", strategy, [[1, 3], [1, 60000], [2, 6]])
    tell("has other workers", has_other_workers(scaler))
    tell("fit", observe(scaler, model.trainable_weights))


def train(strategy, steps):
    """Goes on from the last checkpoint, and saves a new one after every third step."""
    job = Job("minimize", strategy)
    checkpoint = tf.train.Checkpoint(weights=job.weights, opt=job.optimizer, scaler=job.scaler)
    with strategy.scope():
        checkpoint.restore(tf.train.latest_checkpoint(DIRECTORY / "worker-0"))
    manager = tf.train.CheckpointManager(checkpoint, DIRECTORY / f"worker-{RANK}", max_to_keep=2)
    for _ in range(steps):
        (seen,) = job.play([STEPS[job.scaler.report().steps % len(STEPS)]])
        if seen["steps"] % 3 == 0:
            manager.save()
        tell(f"step {seen['steps']}", seen)
        time.sleep(0.05)


def main():
    options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=1)  # Mixed types.
    strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    if TASK == "estimator":
        for entry in ("rewrite", "v1"):
            # Each Estimator's graph would number its collectives like the one before.
            cross_device_utils.INSTANCE_KEY_START_NUMBER += 10000
            tell(entry, estimator_history(entry, strategy, DIRECTORY / entry, ranks=[RANK]))
        return
    if TASK == "first":
        survey(strategy)
    train(strategy, 1000 if TASK == "first" else 12)


signal.alarm(400)  # Should the test itself be killed.
main()
tell("done", True)
# The test ends both, as a worker that left first could take the other down with it.
signal.pause()
