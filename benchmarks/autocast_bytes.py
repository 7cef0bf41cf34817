"""What a transformer block's step would move and hold on an H100, with no GPU.

Run it as `python -m benchmarks.autocast_bytes JAX_PYTHON`, with Keras 3. JAX_PYTHON is a Python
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
from benchmarks.stablehlo_export import transformer
from benchmarks.timing import print_table

BATCH = 32
FLOAT32, MIXED, AUTOCAST = "float32", "`mixed_float16`, rewritten", "Autocast"


def stablehlo(way: str) -> str:
    tf.keras.mixed_precision.set_global_policy("mixed_float16" if way == MIXED else "float32")
    model, tokens = transformer(BATCH, depth=1, width=768, length=128, vocabulary=8192)

    def loss(tokens, labels):
        logits = tf.cast(model(tokens, training=True), tf.float32)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    network = steps.Network(model.trainable_variables, loss)
    step = steps.make_step(steps.UNSCALED, network, compiled=True).run
    if way != FLOAT32:
        step = tfls.rewrite(step, autocast=way == AUTOCAST)
    return step.experimental_get_compiler_ir(tokens, tf.zeros([BATCH], tf.int32))("stablehlo")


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
    counts = {way: count(python, stablehlo(way)) for way in (FLOAT32, MIXED, AUTOCAST)}

    def column(key: str, peer: str) -> dict[str, str]:
        over = counts[peer][key]
        return {way: f"{n[key] / 1e6:.0f} ({n[key] / over:.2f})" for way, n in counts.items()}

    columns = {
        "MB moved (over `mixed_float16`)": column("moved", MIXED),
        "Temporary MB (over float32)": column("temporary", FLOAT32),
        "Launches": {way: str(found["launches"]) for way, found in counts.items()},
    }
    print_table("One step", columns)


if __name__ == "__main__":
    main()
