"""Writes a real model's compiled Adam step as StableHLO: unscaled, under Keras and rewritten.

Run it as `python -m benchmarks.stablehlo_export FOLDER`. It needs Keras 3 and no GPU.
`benchmarks.stablehlo_run` checks and times the steps where there is a GPU and JAX.
"""

import argparse
import functools
import re
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks import stablehlo_files as files
from benchmarks import steps
from benchmarks.stablehlo_files import Argument, Program

WAYS = {files.UNSCALED: steps.UNSCALED, files.KERAS: steps.BUILT_IN, files.REWRITE: steps.REWRITE}
CLASSES = 1000


def transformer(batch: int, *, depth: int, width: int, length: int, vocabulary: int):
    """An encoder that classifies a sequence of tokens, and a batch for it."""
    layers = tf.keras.layers
    tokens = tf.keras.Input([length], dtype="int32")
    x = layers.Embedding(vocabulary, width)(tokens)
    heads = max(width // 64, 1)
    for _ in range(depth):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(heads, width // heads)(x, x))
        hidden = layers.Dense(4 * width, "gelu")(x)
        x = layers.LayerNormalization()(x + layers.Dense(width)(hidden))
    logits = layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x))
    return tf.keras.Model(tokens, logits), tf.random.uniform(
        [batch, length], 0, vocabulary, "int32"
    )


def resnet50(batch: int):
    """Keras's ResNet-50 with fresh weights, and a batch for it."""
    model = tf.keras.applications.ResNet50(weights=None, classifier_activation=None)
    return model, tf.random.normal([batch, 224, 224, 3])


MODELS = {
    "BERT-base": functools.partial(transformer, depth=12, width=768, length=128, vocabulary=30522),
    "ResNet-50": resnet50,
    "small": functools.partial(transformer, depth=1, width=16, length=8, vocabulary=50),
}


def network_of(model) -> steps.Network:
    def loss(inputs, labels, probe):
        logits = tf.cast(model(inputs, training=True), tf.float32)
        entropy = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        # This adds the probe to the last kernel's gradient, so a runner can spoil any one value.
        return tf.reduce_mean(entropy) + tf.reduce_sum(probe * model.layers[-1].kernel)

    return steps.Network(model.trainable_variables, loss)


def stablehlo_of(function, *batch: tf.Tensor) -> str:
    """A compiled function's text, in a form that JAX's CUDA plug-in accepts."""
    text = function.experimental_get_compiler_ir(*batch)(stage="stablehlo")
    # The plug-in knows no `mhlo.copy`, and a conversion to the same type means the same.
    return re.sub(r"\bmhlo\.copy\b", "stablehlo.convert", text)


def results_by_argument(text: str) -> list[int | None]:
    """For each argument of `main`, the result that is its new value, if it is written."""
    aliases = re.findall(r"parameter_number = (\d+) : i64}, output_index = array<i64: (\d+)>", text)
    if not aliases:
        raise RuntimeError("This TensorFlow's StableHLO does not say which arguments are written.")
    results = {int(argument): int(result) for argument, result in aliases}
    signature = re.search(r"func\.func @main\(.*", text)[0]
    return [results.get(argument) for argument in range(signature.count("%arg"))]


def value_of(captured: tf.Tensor) -> tf.Tensor:
    if captured.dtype != tf.resource:
        return captured
    dtype = captured._handle_data.shape_and_type[0].dtype
    return tf.raw_ops.ReadVariableOp(resource=captured, dtype=dtype)


def export(way: str, model, batch: dict[str, tf.Tensor]) -> tuple[Program, dict[str, np.ndarray]]:
    """One way's program, and the first value of each of its arguments."""
    step = steps.make_step(WAYS[way], network_of(model), compiled=True)
    # The outer function is what gives the rewritten step a compiler's view.
    function = tf.function(lambda *tensors: step.run(*tensors), jit_compile=True, autograph=False)
    concrete = function.get_concrete_function(*batch.values())
    text = stablehlo_of(function, *batch.values())

    # The ways share a name for a variable only where they share its first value.
    known = {}
    for role, variables in (
        (files.OTHER, model.non_trainable_variables),
        (files.WEIGHT, model.trainable_variables),
        (files.SLOT, step.inner.variables),
    ):
        known |= {id(v.value.handle): (f"{role}_{at}", role) for at, v in enumerate(variables)}
    known[id(step.inner.iterations.value.handle)] = ("iterations", files.ITERATIONS)
    if way != files.UNSCALED:
        scale = (
            step.run.scaler.state.scale if way == files.REWRITE else step.outer.dynamic_scale.value
        )
        known[id(scale.handle)] = (f"{way}_scale", files.SCALE)

    named = [(name, files.PROBE if name == "probe" else files.OTHER) for name in batch]
    values = list(batch.values())
    for at, tensor in enumerate(concrete.captured_inputs):
        named.append(known.get(id(tensor), (f"{way}_{at}", files.OTHER)))
        values.append(value_of(tensor))
    arguments = [
        Argument(name, role, result)
        for (name, role), result in zip(named, results_by_argument(text), strict=True)
    ]
    arrays = {one.name: value.numpy() for one, value in zip(arguments, values, strict=True)}
    return Program(text, arguments), arrays


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--model", choices=MODELS, default="BERT-base")
    parser.add_argument("--batch", type=int, default=32)
    options = parser.parse_args()
    if options.batch < 1:
        parser.error(f"--batch must be at least 1, but is {options.batch}.")
    if options.folder.exists() and (options.folder.is_file() or any(options.folder.iterdir())):
        parser.error(f"{options.folder} is in use. Name a new or empty folder.")
    tf.keras.utils.set_random_seed(0)
    tf.keras.mixed_precision.set_global_policy("mixed_float16")
    model, inputs = MODELS[options.model](options.batch)
    batch = {
        "inputs": inputs,
        "labels": tf.random.uniform([options.batch], 0, CLASSES, tf.int32),
        "probe": tf.zeros(model.layers[-1].kernel.shape),
    }
    programs, arrays = {}, {}
    for way in WAYS:
        programs[way], own = export(way, model, batch)
        arrays |= own
    title = f"{options.model}, batch {options.batch}, from TensorFlow {tf.version.VERSION}"
    files.write(options.folder, files.Export(title, programs, arrays))
    print(f"Wrote {title}. Next: python -m benchmarks.stablehlo_run {options.folder}")


if __name__ == "__main__":
    main()
