"""Interleaved timing, and tables of ratios in Markdown."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

Times = dict[str, list[float]]


def seconds(job: Callable[[], object]) -> float:
    """How long the job takes, without the freeing of its result."""
    start = time.perf_counter()
    result = job()
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def interleave(
    jobs: Mapping[str, Callable[[], object]],
    rounds: int,
    cost: Callable[[Callable[[], object]], float] = seconds,
) -> Times:
    """The cost per job and round. Each round runs every job, so that drift hits all alike."""
    for job in 2 * list(jobs.values()):
        job()
    times: Times = {name: [] for name in jobs}
    shuffler = random.Random(0)
    for _ in range(rounds):
        # A job inherits the caches and the heap of the one before it.
        for name in shuffler.sample(list(jobs), len(jobs)):
            times[name].append(cost(jobs[name]))
    return times


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """The median of the rounds' ratios, with their quartiles."""
    ratios = [above / below for above, below in zip(numerators, denominators, strict=True)]
    low, median, high = statistics.quantiles(ratios)
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def print_table(title: str, columns: Mapping[str, Mapping[str, str]]) -> None:
    """Prints `columns[heading][row]`."""
    rows = dict.fromkeys(row for column in columns.values() for row in column)
    print(f"| {title} | {' | '.join(columns)} |")
    print("|---" * (len(columns) + 1) + "|")
    for row in rows:
        print(f"| {row} | {' | '.join(column.get(row, '') for column in columns.values())} |")
    print(flush=True)
