"""Models' gradients against float32: `python -m benchmarks.autocast_error [MODEL ...]`.

It needs what `pretrained_models` does, scikit-learn, and about 6 GB of memory. Dropout is off.
"""

import argparse
import contextlib
import functools
import gc
import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"
# Grappler would otherwise only emulate float16 on a CPU, and that crashes on some graphs.
os.environ["TF_AUTO_MIXED_PRECISION_GRAPH_REWRITE_EMULATE_FP16"] = "false"

import numpy as np
import sklearn.datasets
import tensorflow as tf
import tf_keras
from tensorflow.python.eager import context

import tf_lossscale as tfls
from benchmarks import pretrained_models
from benchmarks.timing import print_table


class SmallResNet:
    """Three blocks with fresh weights, which tell scikit-learn's digits apart."""

    def __init__(self, policy, activation="relu"):
        layers = tf_keras.layers
        tf_keras.utils.set_random_seed(0)

        def convolved(x):
            x = layers.Conv2D(32, 3, padding="same", use_bias=False, dtype=policy)(x)
            return layers.BatchNormalization(dtype=policy)(x)

        images, activated = tf_keras.Input([8, 8, 1]), layers.Activation(activation, dtype=policy)
        x = activated(convolved(images))
        for _ in range(3):
            x = activated(x + convolved(activated(convolved(x))))
        logits = layers.Dense(10)(layers.GlobalAveragePooling2D()(x))
        self.model = tf_keras.Model(images, logits)
        self.variables = self.model.trainable_variables

    def batch(self, _):
        digits = sklearn.datasets.load_digits()
        return tf.constant(digits.images[:64, ..., None], tf.float32), tf.constant(
            digits.target[:64]
        )

    def loss(self, batch, training):
        images, labels = batch
        logits = self.model(images, training=True)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


TASKS = {
    "flan-t5-small": pretrained_models.FlanT5,
    "distilgpt2": pretrained_models.DistilGpt2,
    "resnet-50": pretrained_models.ResNet,
    "resnet-8": SmallResNet,
    "resnet-8-swish": functools.partial(SmallResNet, activation="swish"),
}
# A way that needs a loss scale gets the highest of these at which it does not overflow.
SCALES = [2.0**exponent for exponent in range(15, -1, -3)]


def gradients_of(task, *, compiled=False):
    @tf.function(jit_compile=compiled)
    def gradients(batch, scale):
        with tf.GradientTape() as tape:
            loss = task.loss(batch, training=False) * scale
        return [tf.convert_to_tensor(grad) / scale for grad in tape.gradient(loss, task.variables)]

    return gradients


@contextlib.contextmanager
def grapplers_pass():
    """`auto_mixed_precision` for a CPU, which only a ConfigProto can ask for."""
    runtime, config = context.context(), context.context().config
    config.graph_options.rewrite_options.auto_mixed_precision_cpu = 1
    config.graph_options.rewrite_options.auto_mixed_precision = 1
    before = runtime.function_call_options
    runtime.function_call_options = context.FunctionCallOptions(config_proto=config)
    try:
        yield
    finally:
        runtime.function_call_options = before


def with_rounded_weights(task):
    """The least that any float16 product does. This changes the task."""
    for variable in task.variables:
        if variable.shape.rank > 1:
            variable.assign(tf.cast(tf.cast(variable, tf.float16), tf.float32))
    return gradients_of(task)


def errors(gradients, batch, exact, scales=(1.0,)) -> str:
    """The relative error of the median variable, and of the worst."""
    for scale in scales:
        found = gradients(batch, tf.constant(scale))
        if tfls.all_finite(found):
            each = [float(tf.norm(a - b) / tf.norm(b)) for a, b in zip(found, exact, strict=True)]
            return f"{np.median(each):.2%} ({max(each):.2%})"
    return "NaN at every scale"


def measure(kind) -> dict[str, str]:
    task = kind("float32")
    batch = task.batch(0)
    exact = gradients_of(task)(batch, tf.constant(1.0))
    column = {}
    for name, compiled in ("Autocast", False), ("Autocast, under XLA", True):
        narrowed = tfls.autocast(gradients_of(task, compiled=compiled))
        column[name] = errors(narrowed, batch, exact)
        column[f"{name}: share"] = f"{narrowed.plan.share:.1%}"
    with grapplers_pass():
        column["Grappler's pass"] = errors(gradients_of(task), batch, exact, SCALES)
    column["float32, with only the weights rounded"] = errors(
        with_rounded_weights(task), batch, exact
    )
    del task, narrowed
    gc.collect()
    # Only under XLA do a CPU's float16 kernels sum in float32, as a GPU's do.
    mixed = gradients_of(kind("mixed_float16"), compiled=True)
    column["`mixed_float16`, under XLA"] = errors(mixed, batch, exact, SCALES)
    return column


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(TASKS))
    names = parser.parse_args().models or list(TASKS)
    if unknown := set(names) - set(TASKS):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(TASKS)}.")
    print_table("Median variable (worst)", {name: measure(TASKS[name]) for name in names})


if __name__ == "__main__":
    main()
