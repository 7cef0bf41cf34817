"""The time and peak memory of a whole Adam step, over those of Keras's LossScaleOptimizer.

Run it as `python -m benchmarks.training_step`. Lower is better.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import tensorflow as tf

from benchmarks import steps
from benchmarks.shapes import SHAPE_SETS
from benchmarks.steps import BUILT_IN, REWRITE, UNSCALED, WRAPPER, Step
from benchmarks.timing import interleave, print_table, ratio

SMALL = "small"
MODELS = {
    SMALL: steps.three_layers,
    "ResNet-50": functools.partial(steps.stand_in, SHAPE_SETS["ResNet-50"]),
    "BERT-base": functools.partial(steps.stand_in, SHAPE_SETS["BERT-base"]),
}
# Each model, and whether its step is compiled.
CASES = [
    (SMALL, False),
    (SMALL, True),
    ("ResNet-50", False),
    ("ResNet-50", True),
    ("BERT-base", False),
]
WAYS = (UNSCALED, BUILT_IN, WRAPPER, REWRITE)
# One small step is shorter than the scheduler's noise.
SMALL_STEPS_PER_ROUND = 50

Column = dict[str, str]


def contenders(model: str, compiled: bool) -> dict[str, Step]:
    return {way: steps.make_step(way, MODELS[model](), compiled) for way in WAYS}


def run_clean(step: Step, count: int) -> None:
    one = tf.constant(1.0)
    for _ in range(count):
        loss = step.run(one)
    loss.numpy()  # Waits for the device.


def require_applied(ways: dict[str, Step]) -> None:
    applied = {way: int(step.inner.iterations.numpy()) for way, step in ways.items()}
    if len(set(applied.values())) > 1:
        raise RuntimeError(f"Clean steps were skipped, so the figures mean nothing: {applied}.")


def over_built_in(figures: dict[str, list[float]]) -> Column:
    return {way: ratio(figures[way], figures[BUILT_IN]) for way in figures if way != BUILT_IN}


def times(model: str, compiled: bool, rounds: int) -> Column:
    """Each way's clean step over the built-in wrapper's."""
    ways, count = contenders(model, compiled), SMALL_STEPS_PER_ROUND if model == SMALL else 1
    jobs = {way: functools.partial(run_clean, step, count) for way, step in ways.items()}
    seconds = interleave(jobs, rounds)
    require_applied(ways)
    own = f"{1e3 * statistics.median(seconds[BUILT_IN]) / count:.3g}"
    return {**over_built_in(seconds), "Keras's own, in ms": own}


def peak_bytes(job: Callable[[], object]) -> float:
    """The most that the allocator held during the job, beyond what it held before."""
    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    job()
    return tf.config.experimental.get_memory_info("CPU:0")["peak"] - before


def memory(model: str, compiled: bool, rounds: int) -> Column:
    """Each way's peak over the built-in wrapper's, on clean steps and then on skipped ones."""
    ways, bad = contenders(model, compiled), tf.constant(float("inf"))
    jobs = {way: functools.partial(run_clean, step, 1) for way, step in ways.items()}
    clean = interleave(jobs, rounds, peak_bytes)
    require_applied(ways)
    jobs = {way: functools.partial(ways[way].run, bad) for way in WAYS if way != UNSCALED}
    skipped = interleave(jobs, rounds, peak_bytes)
    return {
        **over_built_in(clean),
        "Keras's own, in MB": f"{statistics.median(clean[BUILT_IN]) / 1e6:.3g}",
        **{f"{way}, skipped": figure for way, figure in over_built_in(skipped).items()},
    }


def use_threads(count: int) -> None:
    tf.config.threading.set_inter_op_parallelism_threads(count)


def table(measure: Callable[..., Column], arguments: argparse.Namespace) -> dict[str, Column]:
    """Each case gets a process of its own, so that none inherits another's heap."""
    columns = {}
    for model, compiled in (case for case in CASES if case[0] in arguments.model):
        heading = f"{model}, XLA" if compiled else model
        print(f"Measuring {measure.__name__}: {heading}", file=sys.stderr)
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, spawn, use_threads, [arguments.threads]) as pool:
            columns[heading] = pool.submit(measure, model, compiled, arguments.rounds).result()
    return columns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--only", choices=("time", "memory"), help="print one of the two tables")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument(
        "--threads",
        type=int,
        default=0,
        help="how many ops may run at once; 0 is one for each core",
    )
    arguments = parser.parse_args()
    if arguments.threads < 0:
        parser.error(f"--threads must be at least 0, but is {arguments.threads}.")
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2, to give quartiles.")
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # The memory that is read is the CPU's.
    if arguments.only != "memory":
        print_table("Time, over Keras's", table(times, arguments))
    if arguments.only != "time":
        os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # The default one keeps no statistics.
        print_table("Peak memory, over Keras's", table(memory, arguments))


if __name__ == "__main__":
    main()
