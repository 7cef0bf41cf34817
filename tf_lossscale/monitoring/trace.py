"""Recording what the scale did, step by step, for `tf-lossscale replay`."""

from __future__ import annotations

import os
from pathlib import Path

from tf_lossscale._types import Session
from tf_lossscale.report import fetch
from tf_lossscale.scaler import LossScaler

_HEADER = b"step,scale,amax,outcome\n"


class TraceWriter:
    """Appends a scaler's latest step to a CSV file, each time `write` is called.

    An existing trace is continued, so a resumed run loses nothing; any other file is refused.

    >>> from tf_lossscale.replay import read_trace
    >>> scaler, writer = tfls.LossScaler(), tfls.TraceWriter("trace.csv")
    >>> for amax in (0.5, 0.25):
    ...     _ = scaler.update(tfls.GradientStats.from_amax(amax))
    ...     writer.write(scaler)
    >>> read_trace("trace.csv").amax.tolist()
    [0.5, 0.25]
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._last_step = 0
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+b") as file:
            file.seek(0)
            first_line = file.readline(len(_HEADER) + 1)
            # A run that was killed may have left any part of the header, or none.
            if _HEADER.startswith(first_line):
                file.write(_HEADER[len(first_line) :])
            elif first_line.rstrip() != _HEADER.rstrip():
                raise ValueError(
                    f"{self._path} exists and is not a trace: its first line is not "
                    f"{_HEADER.decode().strip()!r}. Choose another path."
                )

    def write(self, scaler: LossScaler, session: Session | None = None) -> None:
        """Adds a row for the latest step, unless it has one. Call it outside `tf.function`."""
        values = fetch(scaler, session)
        step = int(values["steps"])
        if step in (0, self._last_step):
            return
        self._last_step = step
        outcome = "applied"
        if values["last_skip_step"] == step:
            outcome = "overflow" if values["last_skip_loss_finite"] else "non_finite_loss"
        row = f"{step},{values['last_scale']:.9g},{values['last_amax']:.9g},{outcome}\n"
        with self._path.open("a+b") as file:
            # A kill or a full disk may have left half a row, which must not swallow this one.
            file.seek(max(file.tell() - 1, 0))
            start = {b"": _HEADER, b"\n": b""}.get(file.read(1), b"\n")
            file.write(start + row.encode())
