"""The chief or a worker of an Estimator's cluster: `ENTRY` and then each batch's gradient.

An `ENTRY` may start with "synchronous". A last gradient of "forever" repeats the one before. The
chief takes its last step, and saves, only when the test has made the file "finish".
"""

import time

import tensorflow as tf
from cluster_member import ARGUMENTS, CONFIG, DIRECTORY, INDEX, JOB, tell

import tf_lossscale as tfls

v1 = tf.compat.v1
ENTRY, *BATCHES = ARGUMENTS
SYNCHRONOUS, WRAPPER = ENTRY.startswith("synchronous"), ENTRY.endswith("wrapper")


def model_fn(features, mode):
    split = v1.fixed_size_partitioner(2)
    weights = v1.get_variable("w", [2], initializer=v1.zeros_initializer(), partitioner=split)
    loss = tf.reduce_sum(tf.cast(tf.cast(weights, tf.float16) * 0, tf.float32))
    loss += tf.reduce_sum((weights - tf.stop_gradient(weights)) * features)
    optimizer = v1.train.GradientDescentOptimizer(1.0, use_locking=True)
    if SYNCHRONOUS:
        optimizer = v1.train.SyncReplicasOptimizer(optimizer, 3)
    if WRAPPER:
        optimizer = tfls.v1.LossScaleOptimizer(optimizer)
    train_op = optimizer.minimize(loss, v1.train.get_global_step())
    hooks = [optimizer.make_session_run_hook(JOB == "chief", 0)] if SYNCHRONOUS else []
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op, training_hooks=hooks)


def input_fn():
    values = [float(x) for x in BATCHES if x != "forever"]
    more = tf.data.Dataset.from_tensors(values[-1]).repeat(-BATCHES.count("forever"))
    return tf.data.Dataset.from_tensor_slices(values).concatenate(more)


class Telling(v1.train.SessionRunHook):
    steps = 0

    def after_create_session(self, session, coord):
        tell("ready")

    def after_run(self, context, values):
        self.steps += 1
        tell("steps", self.steps)
        tell(f"step {self.steps}")
        time.sleep(0.02)
        while JOB == "chief" and self.steps == len(BATCHES) - 1:
            if (DIRECTORY / "finish").exists():
                break
            time.sleep(0.1)


class TellingOfSave(v1.train.CheckpointSaverListener):
    def end(self, session, global_step_value):
        tell("saved")


server = tf.distribute.Server(CONFIG["cluster"], JOB, INDEX, "grpc")
rewritten = model_fn if WRAPPER else tfls.v1.rewrite_model_fn(model_fn)
config = tf.estimator.RunConfig(str(DIRECTORY / "model"), checkpoint_save_graph_def=False)
tf.estimator.Estimator(rewritten, config=config).train(
    input_fn, [Telling()], saving_listeners=[TellingOfSave()]
)
tell("done")
