"""Recording what the scale did, step by step, for `tf-lossscale replay`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from tf_lossscale.report import fetch
from tf_lossscale.scaler import LossScaler

_HEADER = "step,scale,amax,outcome\n"


class TraceWriter:
    """Appends a scaler's latest step to a CSV file, each time `write` is called.

    An existing trace is continued, so a resumed run loses nothing; any other file is refused.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._last_step = 0
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+b") as file:
            file.seek(0)
            first_line = file.readline(len(_HEADER) + 1)
            if not first_line:
                file.write(_HEADER.encode())
            elif first_line.rstrip() != _HEADER.rstrip().encode():
                raise ValueError(
                    f"{self._path} exists and is not a trace: its first line is not "
                    f"{_HEADER.strip()!r}. Choose another path."
                )
            else:
                # A run that was killed may have left half a row, which must not swallow ours.
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":
                    file.write(b"\n")

    def write(self, scaler: LossScaler, session: Any = None) -> None:
        """Adds a row for the latest step, unless it has one. Call it outside `tf.function`."""
        values = fetch(scaler.state, session)
        step = int(values["steps"])
        if step in (0, self._last_step):
            return
        self._last_step = step
        outcome = "applied"
        if values["last_skip_step"] == step:
            outcome = "overflow" if values["last_skip_loss_finite"] else "non_finite_loss"
        with self._path.open("a", encoding="ascii", newline="") as file:
            file.write(f"{step},{values['last_scale']:.9g},{values['last_amax']:.9g},{outcome}\n")
