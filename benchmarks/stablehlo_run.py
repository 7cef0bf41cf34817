"""Checks and times the steps that `benchmarks.stablehlo_export` wrote, on JAX's first device.

Run it as `python -m benchmarks.stablehlo_run FOLDER`. It needs JAX, and no TensorFlow. It
exits with 1, and prints no times, if the rewritten step fails a check.
"""

import argparse
import functools
import statistics
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from jax.extend.backend import get_backend, get_compile_options

from benchmarks import stablehlo_files as files
from benchmarks.stablehlo_files import (
    ITERATIONS,
    KERAS,
    PROBE,
    REWRITE,
    SCALE,
    SLOT,
    UNSCALED,
    WEIGHT,
)
from benchmarks.timing import interleave, print_table, ratio

TITLES = {UNSCALED: "No scaling", KERAS: "Keras's wrapper", REWRITE: "The rewrite"}
# The last is finite, as the loss then is, and overflows only once it is scaled.
FAULTS = {"NaN": np.nan, "inf": np.inf, "-inf": -np.inf, "An overflow": 3e38}
STEPS_PER_ROUND = 5


class Run:
    """One way's compiled step, and its state on the device."""

    def __init__(self, program: files.Program, arrays: dict[str, np.ndarray]) -> None:
        self._arguments, self._first = program.arguments, arrays
        options = get_compile_options(num_replicas=1, num_partitions=1)
        self._program = get_backend().compile_and_load(program.text, jax.devices()[:1], options)
        self.restart()

    def restart(self) -> None:
        # A copy, since the step writes into its arguments' memory.
        self._state = [jax.numpy.array(self._first[one.name]) for one in self._arguments]

    def get(self, *roles: str) -> list[np.ndarray]:
        pairs = zip(self._arguments, self._state, strict=True)
        return [np.array(value) for argument, value in pairs if argument.role in roles]

    def one(self, role: str) -> np.ndarray:
        (value,) = self.get(role)
        return value

    def set(self, role: str, value: object) -> None:
        (at,) = (at for at, argument in enumerate(self._arguments) if argument.role == role)
        self._state[at] = jax.numpy.array(value, self._state[at].dtype)

    def step(self, count: int = 1) -> None:
        for _ in range(count):
            results = self._program.execute(self._state)
            for at, argument in enumerate(self._arguments):
                if argument.result is not None:
                    self._state[at] = results[argument.result]
        jax.block_until_ready(results)


def fitting_scale(keras: Run) -> float:
    """A scale at which the first step is clean, with room for the gradients to grow."""
    for exponent in range(15, 3, -1):
        keras.restart()
        keras.set(SCALE, 2.0**exponent)
        keras.step()
        if keras.one(ITERATIONS) == 1:
            return 2.0 ** (exponent - 3)
    raise SystemExit(
        "Keras's step overflows at every scale from 16 up, so nothing can be compared."
    )


def first_step(run: Run, scale: float | None) -> dict[str, np.ndarray]:
    """What the first step adds to the weights and to the slots, each as one vector."""
    run.restart()
    if scale is not None:
        run.set(SCALE, scale)
    before = {role: run.get(role) for role in (WEIGHT, SLOT)}
    run.step()
    return {
        role: np.concatenate([(b - a).ravel() for a, b in zip(old, run.get(role), strict=True)])
        for role, old in before.items()
    }


def distance(found: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> float:
    """The larger relative error of the two vectors, and NaN if either is."""
    norm = np.linalg.norm
    return float(np.max([norm(found[k] - expected[k]) / norm(expected[k]) for k in expected]))


def check_skips(run: Run, scale: float) -> Iterator[tuple[str, bool]]:
    """Spoils one value of one gradient at a time, in a run whose slots are no longer zero."""

    def bits() -> list[bytes]:
        return [value.tobytes() for value in run.get(WEIGHT, SLOT, ITERATIONS)]

    clean = run.one(PROBE)
    for name, fault in FAULTS.items():
        before, scales = bits(), set()
        for position in (0, clean.size // 2, -1):
            probe = clean.copy()
            probe.flat[position] = fault
            run.set(PROBE, probe)
            run.set(SCALE, scale)
            run.step()
            scales.add(float(run.one(SCALE)))
        yield f"{name} is found, and the skip is bit-identical", bits() == before
        if np.isfinite(fault):
            yield f"{name} halves the scale", scales == {scale / 2}
    run.set(PROBE, clean)
    applied = run.one(ITERATIONS)
    run.step()
    finite = all(np.isfinite(value).all() for value in run.get(WEIGHT, SLOT))
    yield "The next clean step is applied", finite and run.one(ITERATIONS) == applied + 1


def check(runs: dict[str, Run], scale: float, tolerance: float) -> Iterator[tuple[str, bool]]:
    ours = first_step(runs[REWRITE], scale)
    to_keras = distance(ours, first_step(runs[KERAS], scale))
    # Without scaling small gradients underflow, so this one may rightly be large.
    to_unscaled = distance(ours, first_step(runs[UNSCALED], None))
    errors = f"off by {to_keras:.1e}, and by {to_unscaled:.1e} from the unscaled one"
    yield f"A clean step matches Keras's: {errors}", to_keras <= tolerance
    yield from check_skips(runs[REWRITE], scale)


def print_times(runs: dict[str, Run], scale: float, rounds: int) -> None:
    for way, run in runs.items():
        first_step(run, None if way == UNSCALED else scale)
    jobs = {way: functools.partial(run.step, STEPS_PER_ROUND) for way, run in runs.items()}
    times = interleave(jobs, rounds)
    applied = {way: int(run.one(ITERATIONS)) for way, run in runs.items()}
    if len(set(applied.values())) > 1:
        raise SystemExit(f"Timed steps were skipped ({applied} applied). Try fewer --rounds.")
    columns = {
        heading: {TITLES[way]: ratio(times[way], times[peer]) for way in runs}
        for heading, peer in (("Over no scaling", UNSCALED), ("Over Keras's", KERAS))
    }
    columns["ms"] = {
        TITLES[way]: f"{1e3 * statistics.median(times[way]) / STEPS_PER_ROUND:.3g}" for way in runs
    }
    print_table("Time of a step", columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument(
        "--tolerance", type=float, default=0.02, help="the relative error allowed in a clean step"
    )
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2, to give quartiles.")
    try:
        export = files.read(options.folder)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        parser.error(f"{options.folder} is not a whole folder from stablehlo_export: {error}")
    jax.config.update("jax_enable_x64", True)  # The counters are int64.
    print(f"{export.title}, on {jax.devices()[0].device_kind} with JAX {jax.__version__}\n")
    runs = {way: Run(program, export.arrays) for way, program in export.programs.items()}
    scale = fitting_scale(runs[KERAS])
    verdicts = dict(check(runs, scale, options.tolerance))
    results = {name: "passed" if passed else "FAILED" for name, passed in verdicts.items()}
    print_table(f"The rewrite, at a scale of {scale:g}", {"Result": results})
    if not all(verdicts.values()):
        sys.exit(1)
    print_times(runs, scale, options.rounds)


if __name__ == "__main__":
    main()
