"""What a transformer block's step would launch, move and hold on an H100, with no GPU.

Run it as `python -m benchmarks.gpu_counts JAX_PYTHON`, with Keras 3. JAX_PYTHON is a Python
that can run `benchmarks.stablehlo_count`.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import tensorflow as tf

import tf_lossscale as tfls
from benchmarks import steps
from benchmarks.stablehlo_export import stablehlo_of, transformer
from benchmarks.timing import print_table

BATCH = 32
FLOAT32, AUTOCAST = "float32", "Autocast"
MIXED = (steps.UNSCALED, steps.BUILT_IN, steps.WRAPPER, steps.REWRITE)


def stablehlo(way: str) -> str:
    tf.keras.mixed_precision.set_global_policy("mixed_float16" if way in MIXED else "float32")
    model, tokens = transformer(BATCH, depth=1, width=768, length=128, vocabulary=8192)

    def loss(tokens, labels):
        logits = tf.cast(model(tokens, training=True), tf.float32)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    network = steps.Network(model.trainable_variables, loss)
    step = steps.make_step(way if way in MIXED else steps.UNSCALED, network, compiled=True).run
    if way == AUTOCAST:
        step = tfls.rewrite(step, autocast=True)
    return stablehlo_of(step, tokens, tf.zeros([BATCH], tf.int32))


def count(python: str, text: str) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "step.mlir")
        path.write_text(text)
        command = [python, "-m", "benchmarks.stablehlo_count", path]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jax_python")
    python = parser.parse_args().jax_python
    counts = {way: count(python, stablehlo(way)) for way in (*MIXED, FLOAT32, AUTOCAST)}
    columns = {
        title: {way: f"{found[key] / unit:.0f}" for way, found in counts.items()}
        for title, key, unit in (
            ("Launches", "launches", 1),
            ("Conditionals", "conditionals", 1),
            ("MB moved", "moved", 1e6),
            ("Temporary MB", "temporary", 1e6),
        )
    }
    print_table("One step", columns)


if __name__ == "__main__":
    main()
