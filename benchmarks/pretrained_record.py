"""Fine-tunes a pretrained model in float32: python benchmarks/pretrained_record.py MODEL FOLDER.

Writes the trace MODEL.csv, and the weights before a few steps as MODEL-STEP.npz, which
pretrained_error.py reads. MODEL is distilgpt2 or minilm.
"""

import pathlib

import numpy as np
import pretrained_models
import tensorflow as tf
import tf_keras
from absl import app, flags

_STEPS = flags.DEFINE_integer("steps", 1000, "Steps to record.", lower_bound=20)
_LEARNING_RATE = 5e-5
_WARM_UP_SHARE = 0.1
_CLIP_NORM = 1.0


def _amax(tensors):
    return tf.reduce_max([tf.reduce_max(tf.abs(t)) for t in tensors if t is not None])


def _float16_activations(model, graph):
    """The tensors of a traced forward pass that a mixed-precision policy makes float16."""
    # Keras normalizes in float32 under any policy.
    normalization = tf_keras.layers.LayerNormalization
    wide = {layer.name for layer in model.submodules if isinstance(layer, normalization)}
    ops = [op for op in graph.get_operations() if op.name.startswith(model.name + "/")]
    ops = [op for op in ops if wide.isdisjoint(op.name.split("/")) and op.type != "ReadVariableOp"]
    return [tensor for op in ops for tensor in op.outputs if tensor.dtype == tf.float32]


def training_step(task, steps):
    """Returns a step of Adam with linear warm-up and decay, which also measures its gradients."""
    warm_up = int(steps * _WARM_UP_SHARE)
    optimizer = tf_keras.optimizers.Adam(epsilon=1e-8, jit_compile=False)
    optimizer.build(task.variables)

    @tf.function(jit_compile=True)
    def update(grads, variables):
        done = tf.cast(optimizer.iterations, tf.float32)
        share = tf.minimum((done + 1) / warm_up, (steps - done) / (steps - warm_up))
        optimizer.learning_rate.assign(_LEARNING_RATE * share)
        clipped, _ = tf.clip_by_global_norm(grads, _CLIP_NORM)
        optimizer.apply_gradients(zip(clipped, variables, strict=True))

    @tf.function
    def step(batch):
        with tf.GradientTape() as tape:
            loss = task.loss(batch, training=True)
        activations = _float16_activations(task.model, loss.graph)
        grads, hidden = tape.gradient(loss, (task.variables, activations))
        used = [(g, v) for g, v in zip(grads, task.variables, strict=True) if g is not None]
        grads = [tf.convert_to_tensor(grad) for grad, _ in used]
        amax = _amax(grads)
        update(grads, [variable for _, variable in used])
        return loss, amax, tf.maximum(amax, _amax(hidden))

    return step


def main(argv):
    if len(argv) != 3 or argv[1] not in pretrained_models.TASKS:
        raise app.UsageError(f"Give {' or '.join(pretrained_models.TASKS)}, and a folder.")
    name, folder, steps = argv[1], pathlib.Path(argv[2]), _STEPS.value
    folder.mkdir(parents=True, exist_ok=True)
    tf_keras.utils.set_random_seed(0)
    task = pretrained_models.TASKS[name]("float32")
    step = training_step(task, steps)
    with (folder / f"{name}.csv").open("w", buffering=1) as trace:
        trace.write("step,amax,backward_amax,loss\n")
        for number in range(steps):
            if number in (steps // 10, steps // 2, steps - 1):
                np.savez(folder / f"{name}-{number}.npz", *task.model.get_weights())
            loss, amax, backward_amax = map(float, step(task.batch(number)))
            trace.write(f"{number},{amax:.2e},{backward_amax:.2e},{loss:.3g}\n")


if __name__ == "__main__":
    app.run(main)
