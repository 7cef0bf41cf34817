"""The folder that `stablehlo_export` writes and `stablehlo_run` reads. Needs only NumPy.

It holds a `.mlir` file for each way of scaling, `arrays.npz` with the first value of every
argument, and `steps.json`, which says what each argument is.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

UNSCALED, KERAS, REWRITE = "unscaled", "keras", "rewrite"
# An argument's role. The probe is added to one gradient, and `iterations` counts applied steps.
WEIGHT, SLOT, ITERATIONS = "weight", "slot", "iterations"
SCALE, PROBE, OTHER = "scale", "probe", "other"


class Argument(NamedTuple):
    """An argument of a step. `result` is the position of its new value, if the step writes it."""

    name: str
    role: str
    result: int | None


class Program(NamedTuple):
    text: str
    arguments: list[Argument]


class Export(NamedTuple):
    title: str
    programs: dict[str, Program]
    arrays: dict[str, np.ndarray]


def write(folder: Path, export: Export) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(folder / "arrays.npz", **export.arrays)
    for way, program in export.programs.items():
        (folder / f"{way}.mlir").write_text(program.text)
    arguments = {way: program.arguments for way, program in export.programs.items()}
    (folder / "steps.json").write_text(json.dumps({"title": export.title, "arguments": arguments}))


def read(folder: Path) -> Export:
    index = json.loads((folder / "steps.json").read_text())
    programs = {
        way: Program((folder / f"{way}.mlir").read_text(), [Argument(*one) for one in arguments])
        for way, arguments in index["arguments"].items()
    }
    with np.load(folder / "arrays.npz") as arrays:
        return Export(index["title"], programs, dict(arrays))
