"""How long the graph rewrite takes: `python -m benchmarks.rewrite_pass`."""

import gc
import time
from typing import NamedTuple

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


class Start(NamedTuple):
    """A function's ops, and the processor's seconds for its trace and for its first run."""

    ops: int
    trace: float
    first_run: float


def start(function) -> Start:
    gc.collect()
    before = time.thread_time()
    concrete = function.get_concrete_function(tf.TensorSpec([1, 4]))
    trace, before = time.thread_time() - before, time.process_time()
    concrete(tf.ones([1, 4]))
    return Start(len(concrete.graph.get_operations()), trace, time.process_time() - before)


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
    start(tfls.rewrite(training_step(1), scaler))
    ops_per_layer = start(tf.function(training_step(20))).ops / 20
    steps = [training_step(round(ops / ops_per_layer)) for ops in (2_000, 20_000)]
    timed = TimedPass()
    plain, rewritten, passes = ([[], []] for _ in range(3))
    for _ in range(ROUNDS):
        for at, step in enumerate(steps):
            plain[at].append(start(tf.function(step)))
            timed.seconds = 0.0
            rewritten[at].append(start(tfls.rewrite(step, scaler)))
            passes[at].append(timed.seconds)

    def over(part: str, above: list[Start], below: list[Start]) -> str:
        return ratio([getattr(one, part) for one in above], [getattr(one, part) for one in below])

    columns = {
        f"{plain[at][0].ops:,} ops": {
            "Tracing with the pass, over without": over("trace", rewritten[at], plain[at]),
            "The pass, over the smaller graph's": ratio(passes[at], passes[0]),
            "The first run with the pass, over without": over(
                "first_run", rewritten[at], plain[at]
            ),
            "The first run without, over the smaller graph's": over(
                "first_run", plain[at], plain[0]
            ),
        }
        for at in range(len(steps))
    }
    print_table("Time", columns)


if __name__ == "__main__":
    main()
