"""Builds TensorFlow 1 graphs in a fresh process, and writes which of them opened the devices.

The eager runtime opens every visible GPU when it starts. Here each attempt to start it fails.
"""

import json
import sys
import traceback
from pathlib import Path
from unittest import mock

import gpu_steps
import pretend_gpu
import tensorflow as tf
from tensorflow.python.eager import context

from tf_lossscale.gradients.measure import check_gradients, unscale_gradients


class Opened(BaseException):
    """Not an `Exception`, which the code under test might catch."""


def measuring():
    with tf.Graph().as_default() as graph:
        grads = [tf.cast(tf.compat.v1.placeholder(tf.float16, [n]), tf.float32) for n in (3, None)]
        unscale_gradients(grads, 2.0)
        check_gradients(grads)
    return graph


def opener(build):
    """The calls that led to the start of the runtime, if building or serializing did."""
    try:
        with mock.patch.object(context.Context, "ensure_initialized", side_effect=Opened):
            build().as_graph_def()
    except Opened as opened:
        frames = traceback.extract_tb(opened.__traceback__)
        return [f"{f.filename}:{f.lineno}" for f in frames if "unittest" not in f.filename]
    return None


def function_call():
    with tf.Graph().as_default() as graph:
        tf.function(lambda: tf.ones([]), autograph=False)()
    return graph


def main(path):
    builds = {"measuring": measuring, "function_call": function_call}
    for entry in ("wrapper", "rewrite", "scaler"):
        for mode in ("skip", "zero"):
            builds[f"{entry}-{mode}"] = lambda e=entry, m=mode: gpu_steps.for_a_session(
                e, on_overflow=m
            )[0]
    found = {f"{name}-cpu": opener(build) for name, build in builds.items()}
    with pretend_gpu.visible():
        found |= {f"{name}-gpu": opener(build) for name, build in builds.items()}
    found["started"] = context.context()._context_handle is not None
    Path(path).write_text(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
