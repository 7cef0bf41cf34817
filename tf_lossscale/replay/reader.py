"""Traces from CSV files, as programs write them and spreadsheets save them."""

import csv
import io
import itertools
import math
import os
import pathlib
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tf_lossscale.config.misspellings import fold
from tf_lossscale.config.text import decode
from tf_lossscale.replay.trace import Trace
from tf_lossscale.rules import checks

_COLUMNS = {fold(name): name for name in ("step", "scale", "amax", "backward_amax", "outcome")}
_OUTCOMES = {fold(name): name for name in ("applied", "overflow", "non_finite_loss")}
_ANY_OUTCOME = re.compile("|".join(_OUTCOMES.values()), re.IGNORECASE)
_WRITERS_COLUMNS = ["step", "scale", "amax", "outcome"]
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 100
_END = "\N{END OF TRANSMISSION}"
_AMBIGUOUS = re.compile(r"\+?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"\+?[1-9]\d{0,2}([.,'\u2019\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d*)?")


class _LineError(ValueError):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(f"line {line}: {message}")


def read_trace(path: str | os.PathLike[str]) -> Trace:
    """Reads the column `amax`, and `step`, `scale`, `backward_amax` and `outcome` if present.

    A row that was cut short, as by a kill, is left out with a warning.

    Raises:
        OSError: The file cannot be read.
        ValueError: Something in it cannot. The message gives the path and the line.
    """
    text = decode(pathlib.Path(path).read_bytes())
    try:
        trace, torn = _parse(text)
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None
    if torn:
        warnings.warn(f"{path}: {_left_out(torn)}", stacklevel=2)
    return trace


def _left_out(torn: list[int]) -> str:
    lines = checks.shortened(", ".join(map(str, torn)))
    rows = f"the row at line {lines}" if len(torn) == 1 else f"{len(torn)} rows, at lines {lines}"
    return (
        f"left out {rows}, as cut short. A whole row has a value in each column and, if its "
        "last value is a number, a line break after it."
    )


def _parse(text: str) -> tuple[Trace, list[int]]:
    """Returns the trace, and the lines of the rows that were cut short."""
    file = io.StringIO(text)
    header_line, delimiter, header = _find_header(file)
    names = [_COLUMNS.get(fold(cell)) for cell in header]
    for name in filter(None, names):
        if names.count(name) > 1:
            raise _LineError(header_line, f"two columns are named {name}. Keep one of them.")

    lines: list[int] = []
    cells: dict[str, list[str]] = {name: [] for name in names if name}
    columns = [(at, cells[name]) for at, name in enumerate(names) if name]
    torn: list[int] = []
    last_read = columns[-1][0], list(cells)[-1]
    open_line = None if text.endswith("\n") else text.count("\n") + 1
    # Only in a trace that `TraceWriter` has continued do rows follow a torn one.
    may_be_continued = names == _WRITERS_COLUMNS
    has_outcomes = "outcome" in cells and _ANY_OUTCOME.search(text) is not None
    for line, row in _rows(file, delimiter, header, header_line):
        if (may_be_continued or line == open_line) and _is_torn(row, last_read, has_outcomes):
            torn.append(line)
            continue
        if len(row) <= columns[-1][0] or "".join(row[len(header) :]).strip():
            raise _LineError(
                line, f"the header has {len(header)} columns, but this row has {len(row)}."
            )
        lines.append(line)
        for at, column in columns:
            column.append(row[at])
    if not lines:
        raise _LineError(
            header_line, f"no steps follow the header{'; ' + _left_out(torn) if torn else '.'}"
        )
    cells = {name: c for name, c in cells.items() if name == "amax" or any(map(str.strip, c))}
    sizes = [name for name in ("amax", "backward_amax") if name in cells]

    def convert(name: str, read: Callable[[str], Any], allowed: str) -> np.ndarray:
        values: list[Any] = []
        try:
            values.extend(map(read, cells[name]))
        except (KeyError, ValueError):
            raise refusal(name, len(values), allowed) from None
        return np.array(values)

    def refusal(name: str, row: int, allowed: str) -> ValueError:
        return _LineError(
            lines[row], f"{name} is {checks.quoted(cells[name][row])}, but must be {allowed}."
        )

    def require(name: str, good: np.ndarray, allowed: str) -> None:
        if not good.all():
            raise refusal(name, int(np.argmin(good)), allowed)

    outcome = None
    if "outcome" in cells:
        kinds = {cell: _OUTCOMES.get(fold(cell), "") for cell in set(cells["outcome"])}
        outcome = convert("outcome", kinds.__getitem__, "")
        require("outcome", outcome != "", f"one of {', '.join(_OUTCOMES.values())}")
        # A skipped step has no size, and tools write that as they please: "", "NA", "#NUM!".
        for name, at in itertools.product(sizes, np.flatnonzero(outcome != "applied").tolist()):
            cells[name][at] = "inf"

    own_marks = {name: _decimal_mark(column) for name, column in cells.items() if name != "outcome"}
    # A column that does not show its mark takes its neighbours' comma. It takes a point only
    # between commas: spreadsheets that write semicolons also write 32768 as "32.768".
    fallback = "," if "," in own_marks.values() else "." if delimiter == "," else None
    table = {}
    for name, own_mark in own_marks.items():
        mark = own_mark or fallback
        like = f"a number like 0{mark}25" if mark else "an unambiguous number, like 1234 or 1.2340"
        table[name] = convert(name, _number_reader(mark), like)
    for name in sizes:
        require(name, ~(table[name] < 0), "a magnitude, so not negative")
        if outcome is not None:
            is_known = np.isfinite(table[name])
            require(name, is_known | (outcome != "applied"), "finite on an applied step")
    if "scale" in table:
        require("scale", (table["scale"] > 0) & (table["scale"] < math.inf), "positive and finite")
    if "step" in table:
        step = table["step"]
        require("step", np.isfinite(step) & (step == np.floor(step)), "a whole number")
    return Trace(**table, bad_loss=None if outcome is None else outcome == "non_finite_loss"), torn


def _is_torn(row: list[str], last_read: tuple[int, str], has_outcomes: bool) -> bool:
    """Whether a row that nothing vouches for may have lost some of a value that we read."""
    at, name = last_read
    if len(row) != at + 1:
        return len(row) <= at
    if name != "outcome":
        return True  # Any number may be the start of a longer one.
    if row[-1] in _OUTCOMES.values():
        return False
    # After a power cut, a file may end in zero bytes.
    start = fold(row[-1].rstrip("\0"))
    is_part = start not in _OUTCOMES and any(whole.startswith(start) for whole in _OUTCOMES)
    return is_part and (has_outcomes or bool(start))


def _find_header(file: io.StringIO) -> tuple[int, str, list[str]]:
    """Returns the first line that has a cell named amax, as number, delimiter and cells."""
    for line, text in zip(range(1, _HEADER_WITHIN_LINES + 1), file, strict=False):
        if "amax" not in text.lower() or len(text) > csv.field_size_limit():
            continue
        splits = {
            d: next(csv.reader([text], delimiter=d, skipinitialspace=True)) for d in _DELIMITERS
        }
        # With one column there is no delimiter, and a comma can only be a decimal one.
        delimiter = max(";" + _DELIMITERS, key=lambda d: len(splits[d]))
        if "amax" in map(fold, splits[delimiter]):
            return line, delimiter, splits[delimiter]
    raise _LineError(
        1,
        "no header with a column named amax. A trace is a CSV file that starts with "
        "step,scale,amax,outcome or step,amax,backward_amax.",
    )


def _rows(
    file: io.StringIO, delimiter: str, header: list[str], header_line: int
) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows of values with their lines, but no empty rows, comments or headers."""
    # An open quote swallows all that follows it, and so this last line too.
    reader = csv.reader(itertools.chain(file, [_END]), delimiter=delimiter, skipinitialspace=True)
    line = header_line + 1
    try:
        for row in reader:
            if row and row[-1].endswith(_END):
                if row == [_END]:
                    return
                raise _LineError(line, "a quote opens here, and is never closed.")
            # A comment has a space after its sign, unlike a spreadsheet's "#N/A".
            if "".join(row).strip() and not row[0].startswith("# ") and row != header:
                yield line, row
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise _LineError(line, f"{error}. Is a quote open?") from None


def _decimal_mark(cells: Iterable[str]) -> str | None:
    """Returns the mark of the first number that shows it, which "1,234" does not."""
    for cell in cells:
        marks = ("." in cell or "," in cell) and re.findall("[.,]", cell)
        if marks and marks.count(marks[-1]) == 1 and not _AMBIGUOUS.fullmatch(cell.strip()):
            return str(marks[-1])
    return None


def _number_reader(mark: str | None) -> Callable[[str], float]:
    other_marks = {".", ","} - {mark}

    def read(cell: str) -> float:
        if mark == "." or not ("." in cell or "," in cell):
            try:
                return float(cell)
            except ValueError:
                pass
        cell = cell.strip().replace("\N{MINUS SIGN}", "-")
        if (grouped := _GROUPED.fullmatch(cell)) and grouped[1] not in (mark or ".,"):
            cell = cell.replace(grouped[1], "")
        if not other_marks.isdisjoint(cell):
            raise ValueError(cell)
        return float(cell.replace(",", "."))

    return read
