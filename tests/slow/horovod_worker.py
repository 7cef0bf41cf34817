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
from functools import partial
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
TWO_PASSES = [BATCHES[at] for at in (0, 3, 0, 1)]


def loss_of(weight, x):
    # A NaN batch spoils the loss, and a large one only the gradient.
    moved = weight - tf.stop_gradient(weight)
    return tf.cast(tf.cast(moved, tf.float16), tf.float32) * x[0] + moved * x[1]


def history(step, weight, scaler, session=None, batches=BATCHES):
    seen = []
    for batch in batches:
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


def in_session(order, rule=RULE, batches=BATCHES, **horovod):
    with tf.Graph().as_default():
        weight, x = v1.Variable(0.0), v1.placeholder(tf.float32, [2])
        optimizer = v1.train.GradientDescentOptimizer(1.0)
        if order == "outside":
            optimizer = scaling = tfls.v1.LossScaleOptimizer(optimizer, rule, **SHARED)
        optimizer = hvd.DistributedOptimizer(optimizer, **horovod)
        if order == "inside":
            optimizer = scaling = tfls.v1.LossScaleOptimizer(optimizer, rule, **SHARED)
        loss = loss_of(weight, x)
        train_op = optimizer.minimize(loss, var_list=[weight])
        if order == "rewrite":
            scaling = tfls.v1.rewrite_graph(train_op, rule, loss=loss, **SHARED)
            train_op = scaling.train_op
        with v1.train.MonitoredSession() as session:
            return history(
                lambda b: session.run(train_op, {x: b}), weight, scaling.scaler, session, batches
            )


class Product(tf.keras.Model):
    def __init__(self):
        super().__init__()
        self.weight = tf.Variable(0.0)

    def call(self, x):
        return loss_of(self.weight, x[0])[None]


def in_keras(order, kind=tf.keras.optimizers.SGD, **horovod):
    model, optimizer = Product(), kind(1.0)
    if order == "outside":
        optimizer = tfls.tf_keras.LossScaleOptimizer(optimizer, RULE, **SHARED)
    optimizer = hvd_keras.DistributedOptimizer(optimizer, **horovod)
    if order == "inside":
        optimizer = tfls.tf_keras.LossScaleOptimizer(optimizer, RULE, **SHARED)
    model.compile(optimizer, lambda _, output: output)
    return history(
        lambda x: model.train_on_batch(x[None], x[:1]), model.weight, model.optimizer.scaler
    )


def rewritten_model(rule=RULE, batches=BATCHES, **horovod):
    model = Product()
    optimizer = hvd_keras.DistributedOptimizer(tf.keras.optimizers.SGD(1.0), **horovod)
    model.compile(optimizer, lambda _, output: output)
    scaler = tfls.tf_keras.rewrite_model(model, rule, **SHARED)
    return history(
        lambda x: model.train_on_batch(x[None], x[:1]), model.weight, scaler, batches=batches
    )


LEGACY = tf.keras.optimizers.legacy.SGD
SETUPS = {
    "tape": tape,
    "eager tape": partial(tape, eager=True),
    "v1 inside": partial(in_session, "inside"),
    "v1 outside": partial(in_session, "outside"),
    "keras inside": partial(in_keras, "inside"),
    "keras outside": partial(in_keras, "outside"),
    "legacy keras inside": partial(in_keras, "inside", LEGACY),
    "legacy keras outside": partial(in_keras, "outside", LEGACY),
    "rewrite": rewritten_tape,
    "keras rewrite": rewritten_model,
    "v1 rewrite": partial(in_session, "rewrite"),
}


def outcome(call):
    try:
        return call()
    except Exception as error:
        return "".join(traceback.format_exception(error))[-3000:]


def warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(one.message) for one in caught if one.category is RuntimeWarning]


signal.alarm(500)  # A worker that waits for the other in vain ends itself.
hvd.init()
found = {
    "no sum": warnings_of(lambda: tape(hvd.Compression.none, {})),
    "no sum, rewritten": outcome(lambda: rewritten_tape(hvd.Compression.none, {})),
}
for name in ("v1 inside", "keras inside"):
    found[f"{name}, two passes"] = outcome(partial(SETUPS[name], backward_passes_per_step=2))
for name in ("v1 outside", "v1 rewrite", "keras rewrite"):
    restless = tfls.Backoff(initial_scale=64, growth_interval=1)
    call = partial(SETUPS[name], rule=restless, batches=TWO_PASSES, backward_passes_per_step=2)
    found[f"{name}, two passes"] = outcome(call)
for name in sys.argv[2:] or SETUPS:
    for kind in ("none", "fp16"):
        compression = getattr(hvd.Compression, kind)
        found[f"{name}, {kind}"] = outcome(partial(SETUPS[name], compression=compression))
        Path(sys.argv[1], f"{hvd.rank()}.json").write_text(json.dumps(found))
