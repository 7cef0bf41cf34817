"""How long autocast's pass takes: `python -m benchmarks.autocast_pass`."""

import gc
import time

import tensorflow as tf

from benchmarks.timing import print_table, ratio
from tf_lossscale.precision.narrowing import narrow

ROUNDS = 3
DEPTHS = 20, 200


def seconds(depth: int, compiled: bool) -> tuple[float, float]:
    """This thread's time to trace a network's gradients, and then to narrow them."""
    weights = [tf.Variable(tf.zeros([16, 16])) for _ in range(depth)]

    @tf.function(jit_compile=compiled, autograph=False)
    def gradients(x):
        with tf.GradientTape() as tape:
            for weight in weights:
                x += tf.nn.gelu(x @ weight)
        return tape.gradient(x, weights)

    gc.collect()
    start = time.thread_time()
    graph = gradients.get_concrete_function(tf.TensorSpec([16, 16])).graph
    traced = time.thread_time()
    narrow(graph)
    return traced - start, time.thread_time() - traced


def column(compiled: bool) -> dict[str, str]:
    rounds = [[seconds(depth, compiled) for depth in DEPTHS] for _ in range(ROUNDS)]
    (_, small), (tracing, large) = (zip(*runs, strict=True) for runs in zip(*rounds, strict=True))
    return {
        f"The pass on {DEPTHS[1]} layers, over {DEPTHS[0]}": ratio(large, small),
        "The pass, over tracing": ratio(large, tracing),
        "ms for each product": f"{1e3 * min(large) / (3 * DEPTHS[1]):.0f}",
    }


if __name__ == "__main__":
    print_table("Time", {"Without XLA": column(False), "For XLA": column(True)})
