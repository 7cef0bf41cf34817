"""`diagnose` against tracing and running the step once: `python -m benchmarks.diagnosis`.

Each measurement has a process of its own. Time is CPU time after the model is built, and memory
is the process's peak.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import tensorflow as tf

import tf_lossscale as tfls
from benchmarks.timing import print_table

keras = tf.keras


def resnet50(batch: int):
    model = keras.applications.ResNet50(weights=None, classifier_activation=None)
    return model, np.random.default_rng(0).normal(size=(batch, 224, 224, 3)).astype(np.float32)


def transformer(batch: int, depth: int, width: int = 768, words: int = 30522):
    """With 12 layers of width 768, it has the size of BERT-base."""
    layers = keras.layers
    tokens = keras.Input((128,), dtype="int32")
    x = layers.LayerNormalization()(layers.Embedding(words, width)(tokens))
    for _ in range(depth):
        attended = layers.MultiHeadAttention(width // 64, 64, dropout=0.1)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
        mixed = layers.Dense(width)(layers.Dense(4 * width, "gelu")(x))
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(mixed))
    model = keras.Model(tokens, layers.Dense(2)(x[:, 0]))
    return model, np.random.default_rng(0).integers(words, size=(batch, 128), dtype=np.int32)


MODELS = {
    "ResNet-50": resnet50,
    "BERT-base": lambda batch: transformer(batch, 12),
    # These two show how the cost grows with the graph.
    "4 narrow layers": lambda batch: transformer(batch, 4, 64, 1000),
    "16 narrow layers": lambda batch: transformer(batch, 16, 64, 1000),
}


def measure(name: str, batch: int, diagnosing: bool) -> tuple[float, float]:
    """CPU seconds and peak gigabytes."""
    keras.mixed_precision.set_global_policy("mixed_float16")
    keras.utils.set_random_seed(0)
    model, x = MODELS[name](batch)
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)
    scaler = tfls.LossScaler(tfls.Backoff(initial_scale=16))

    def step(x, labels):
        def loss():
            logits = tf.cast(model(x, training=True), tf.float32)
            return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

        return scaler.minimize(optimizer, loss, model.trainable_variables)

    labels = np.arange(batch) % 2
    start = time.process_time()
    if diagnosing:
        print(f"{name}:\n{tfls.diagnose(step, x, labels)}\n", flush=True)
    else:
        tf.function(step)(x, labels)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batch", type=int, default=1)
    options = parser.parse_args()
    columns = {}
    for name in options.models:
        results = []
        for diagnosing in (False, True):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results.append(pool.submit(measure, name, options.batch, diagnosing).result())
        (step_time, step_memory), (own_time, own_memory) = results
        columns[name] = {
            "CPU time": f"{own_time / step_time:.1f} ({own_time:.1f} s to {step_time:.1f} s)",
            "Peak memory": f"{own_memory / step_memory:.1f} "
            f"({own_memory:.2f} GB to {step_memory:.2f} GB)",
        }
    print_table("diagnose over the step", columns)


if __name__ == "__main__":
    main()
