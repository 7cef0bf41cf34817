"""How long the graph rewrite takes: `python -m benchmarks.rewrite_pass`."""

import gc
import time

import tensorflow as tf

import tf_lossscale as tfls
from benchmarks.timing import print_table, ratio
from tf_lossscale._tf.graphs import graph_transforms

ROUNDS = 5


def training_step(layers: int):
    """A float16 network under Adam, and its step."""
    dense = [tf.keras.layers.Dense(4, "tanh", dtype="mixed_float16") for _ in range(layers)]
    for layer in dense:
        layer.build([1, 4])
    weights = [weight for layer in dense for weight in layer.trainable_variables]
    optimizer = tf.keras.optimizers.Adam()
    optimizer.build(weights)

    def step(x):
        with tf.GradientTape() as tape:
            for layer in dense:
                x = layer(x)
            loss = tf.reduce_mean(tf.cast(x, tf.float32))
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    return step


def trace(function) -> tuple[float, int]:
    """This thread's seconds for a trace, and the graph's ops."""
    gc.collect()
    start = time.thread_time()
    graph = function.get_concrete_function(tf.TensorSpec([1, 4])).graph
    return time.thread_time() - start, len(graph.get_operations())


class TimedPass:
    """Times TensorFlow's graph transforms, where the pass runs, from before and after them."""

    def __init__(self) -> None:
        self.seconds = 0.0
        transforms = graph_transforms()
        transforms.insert(0, lambda _: self._add(-time.thread_time()))
        transforms.append(lambda _: self._add(time.thread_time()))

    def _add(self, seconds: float) -> None:
        self.seconds += seconds


def main() -> None:
    scaler = tfls.LossScaler()
    trace(tfls.rewrite(training_step(1), scaler))
    ops_per_layer = trace(tf.function(training_step(20)))[1] / 20
    steps = [training_step(round(ops / ops_per_layer)) for ops in (2_000, 20_000)]
    timed = TimedPass()
    plain, rewritten, passes = ([[], []] for _ in range(3))
    sizes = [0, 0]
    for _ in range(ROUNDS):
        for at, step in enumerate(steps):
            seconds, sizes[at] = trace(tf.function(step))
            plain[at].append(seconds)
            timed.seconds = 0.0
            rewritten[at].append(trace(tfls.rewrite(step, scaler))[0])
            passes[at].append(timed.seconds)
    columns = {
        f"{size:,} ops": {
            "Tracing with the pass, over without": ratio(rewritten[at], plain[at]),
            "The pass, over the smaller graph's": ratio(passes[at], passes[0]),
        }
        for at, size in enumerate(sizes)
    }
    print_table("Time", columns)


if __name__ == "__main__":
    main()
