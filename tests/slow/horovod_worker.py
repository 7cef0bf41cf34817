"""One of two Horovod workers: `horovodrun ... python horovod_worker.py DIRECTORY [SETUP...]`.

The model's gradient is its input. Each set-up trains on `BATCHES`, with and without float16
compression, and the worker writes what it holds after each step to its own file.
"""

import json
import math
import signal
import sys
import traceback
import warnings
from pathlib import Path

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import numpy as np
import tensorflow as tf

import tf_lossscale as tfls

v1 = tf.compat.v1
RULE = tfls.Backoff(initial_scale=64)
SHARED = {"sum_across_workers": lambda vector: hvd.allreduce(vector, op=hvd.Sum)}
# For each step and worker: a gradient that passes through float16, and one that does not.
BATCHES = [
    [(1, 0), (3, 0)],
    [(1, 0), (10_000, 0)],
    [(math.nan, 0), (1, 0)],
    [(2, 0), (4, 0)],
    [(0, 40_000), (0, 40_000)],
    [(0, 0), (0, 2**17)],
]


def loss_of(weight, x):
    # A NaN batch spoils the loss, and a large one only the gradient.
    moved = weight - tf.stop_gradient(weight)
    return tf.cast(tf.cast(moved, tf.float16), tf.float32) * x[0] + moved * x[1]


def history(step, weight, scaler, session=None):
    seen = []
    for batch in BATCHES:
        step(np.float32(batch[hvd.rank()]))
        report = scaler.report(session)
        value = weight.numpy() if session is None else session.run(weight)
        seen.append([float(value), report.scale, report.skipped_steps])
    return seen


def tape(compression, options=SHARED, *, eager=False):
    weight, scaler = tf.Variable(0.0), tfls.LossScaler(RULE, **options)
    optimizer = tf.keras.optimizers.SGD(1.0)

    def step(x):
        with tf.GradientTape() as recording:
            loss = loss_of(weight, x)
        recording = hvd.DistributedGradientTape(recording, compression=compression)
        grads, stats = scaler.gradient(recording, loss, [weight])
        scaler.apply(optimizer, grads, [weight], stats)

    return history(step if eager else tf.function(step), weight, scaler)


def rewritten_tape(compression, options=SHARED):
    weight, scaler = tf.Variable(0.0), tfls.LossScaler(RULE, **options)
    optimizer = tf.keras.optimizers.SGD(1.0)

    def step(x):
        with tf.GradientTape() as recording:
            loss = loss_of(weight, x)
        recording = hvd.DistributedGradientTape(recording, compression=compression)
        optimizer.apply_gradients(zip(recording.gradient(loss, [weight]), [weight], strict=True))

    return history(tfls.rewrite(step, scaler), weight, scaler)


def in_session(order, compression):
    with tf.Graph().as_default():
        weight, x = v1.Variable(0.0), v1.placeholder(tf.float32, [2])
        optimizer = v1.train.GradientDescentOptimizer(1.0)
        if order == "outside":
            optimizer = scaling = tfls.v1.LossScaleOptimizer(optimizer, RULE, **SHARED)
        optimizer = hvd.DistributedOptimizer(optimizer, compression=compression)
        if order == "inside":
            optimizer = scaling = tfls.v1.LossScaleOptimizer(optimizer, RULE, **SHARED)
        loss = loss_of(weight, x)
        train_op = optimizer.minimize(loss, var_list=[weight])
        if order == "rewrite":
            scaling = tfls.v1.rewrite_graph(train_op, RULE, loss=loss, **SHARED)
            train_op = scaling.train_op
        with v1.train.MonitoredSession() as session:
            return history(lambda b: session.run(train_op, {x: b}), weight, scaling.scaler, session)


class Product(tf.keras.Model):
    def __init__(self):
        super().__init__()
        self.weight = tf.Variable(0.0)

    def call(self, x):
        return loss_of(self.weight, x[0])[None]


def in_keras(order, compression, kind=tf.keras.optimizers.SGD):
    model, optimizer = Product(), kind(1.0)
    if order == "outside":
        optimizer = tfls.tf_keras.LossScaleOptimizer(optimizer, RULE, **SHARED)
    optimizer = hvd_keras.DistributedOptimizer(optimizer, compression=compression)
    if order == "inside":
        optimizer = tfls.tf_keras.LossScaleOptimizer(optimizer, RULE, **SHARED)
    model.compile(optimizer, lambda _, output: output)
    return history(
        lambda x: model.train_on_batch(x[None], x[:1]), model.weight, model.optimizer.scaler
    )


def rewritten_model(compression):
    model = Product()
    optimizer = hvd_keras.DistributedOptimizer(
        tf.keras.optimizers.SGD(1.0), compression=compression
    )
    model.compile(optimizer, lambda _, output: output)
    scaler = tfls.tf_keras.rewrite_model(model, RULE, **SHARED)
    return history(lambda x: model.train_on_batch(x[None], x[:1]), model.weight, scaler)


LEGACY = tf.keras.optimizers.legacy.SGD
SETUPS = {
    "tape": tape,
    "eager tape": lambda compression: tape(compression, eager=True),
    "v1 inside": lambda compression: in_session("inside", compression),
    "v1 outside": lambda compression: in_session("outside", compression),
    "keras inside": lambda compression: in_keras("inside", compression),
    "keras outside": lambda compression: in_keras("outside", compression),
    "legacy keras inside": lambda compression: in_keras("inside", compression, LEGACY),
    "legacy keras outside": lambda compression: in_keras("outside", compression, LEGACY),
    "rewrite": rewritten_tape,
    "keras rewrite": rewritten_model,
    "v1 rewrite": lambda compression: in_session("rewrite", compression),
}


def outcome(call):
    try:
        return call()
    except Exception as error:
        return "".join(traceback.format_exception(error))[-3000:]


def without_a_shared_verdict():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tape(hvd.Compression.none, {})
    return [str(one.message) for one in caught if one.category is RuntimeWarning]


signal.alarm(500)  # A worker that waits for the other in vain ends itself.
hvd.init()
found = {
    "no sum": without_a_shared_verdict(),
    "no sum, rewritten": outcome(lambda: rewritten_tape(hvd.Compression.none, {})),
}
for name in sys.argv[2:] or SETUPS:
    for kind in ("none", "fp16"):
        compression = getattr(hvd.Compression, kind)
        found[f"{name}, {kind}"] = outcome(lambda: SETUPS[name](compression))  # noqa: B023
        Path(sys.argv[1], f"{hvd.rank()}.json").write_text(json.dumps(found))
