"""What the Keras monitors and the Session hook do after each step."""

from __future__ import annotations

import inspect
import logging
import os
from typing import Protocol

from tf_lossscale._types import Session
from tf_lossscale.monitoring.evidence import Witness, check_evidence_dir
from tf_lossscale.monitoring.trace import TraceWriter
from tf_lossscale.report import Report
from tf_lossscale.scaler import LossScaler

_logger = logging.getLogger("tf_lossscale")


class HasScaler(Protocol):
    """An optimizer wrapper or a rewritten step."""

    @property
    def scaler(self) -> LossScaler: ...


class Watching:
    """The arguments of the monitors and the hook.

    Args:
        scaler: A `LossScaler`, or a wrapper or a rewritten step that has one. The default is
            the model's for a monitor, and every scaler in the graph for a hook.
        on_stall: "raise" ends training with a `StalledError`; "warn" only logs its text.
        trace: A CSV file that gets a row after each step, for `tf-lossscale replay`.
        log_dir: A directory for TensorBoard summaries of the scale, amax and headroom.
        every_n_steps: How many steps lie between summaries.
        per_variable: Whether summaries include each variable's amax and headroom.
        evidence_dir: A directory that gets each stall's batch, a checkpoint and their diagnosis.
    """

    def __init__(
        self,
        scaler: LossScaler | HasScaler | None = None,
        *,
        on_stall: str = "raise",
        trace: str | os.PathLike[str] | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        every_n_steps: int = 100,
        per_variable: bool = False,
        evidence_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        # A v1 wrapper is not asked for its scaler yet: that belongs to a graph still to come.
        has_scaler = inspect.getattr_static(scaler, "scaler", None) is not None
        if not (scaler is None or has_scaler or isinstance(scaler, LossScaler)):
            raise TypeError(
                "scaler must be a LossScaler, or a wrapper or a rewritten step that has one, but "
                f"is a {type(scaler).__name__}."
            )
        if on_stall not in ("raise", "warn"):
            raise ValueError(f"on_stall must be 'raise' or 'warn', but is {on_stall!r}.")
        if type(every_n_steps) is not int or every_n_steps < 1:
            raise ValueError(
                f"every_n_steps must be a whole number from 1, but is {every_n_steps!r}."
            )
        if per_variable and log_dir is None:
            raise ValueError("per_variable is about summaries, so it needs log_dir as well.")
        super().__init__()
        self._source = scaler
        self._on_stall, self._every_n_steps, self._trace = on_stall, every_n_steps, trace
        self._log_dir = None if log_dir is None else os.fspath(log_dir)
        self._per_variable = per_variable
        self._evidence_dir = check_evidence_dir(evidence_dir)

    def _watch(self, scaler: LossScaler, session: Session | None = None) -> Watcher:
        trace = None if self._trace is None else TraceWriter(self._trace)
        return Watcher(scaler, self._on_stall, self._every_n_steps, trace, session)


class Watcher:
    """Follows one scaler through one run: logs skips, writes the trace and acts on a stall."""

    def __init__(
        self,
        scaler: LossScaler,
        on_stall: str,
        every_n_steps: int,
        trace: TraceWriter | None,
        session: Session | None,
    ) -> None:
        self.scaler = scaler
        self._on_stall, self._every_n_steps, self._trace = on_stall, every_n_steps, trace
        self._first = self.latest = scaler.report(session)
        self._summarized = self._first.steps
        self._warned = False
        scaler._alarm.leave_to_monitor(self.latest)

    def after_step(self, session: Session | None = None) -> Report:
        """Reads the scaler. A stall is left to `act_on_stall`, so that records come first."""
        before, report = self.latest, self.scaler.report(session)
        self.latest = report
        self.scaler._alarm.leave_to_monitor(report)
        if self._trace is not None and report.steps != before.steps:
            self._trace.write(self.scaler, session)
        # Only the 1st, 2nd, 4th, 8th... skip of a run is logged, so a long stall is no flood.
        then, now = (one.skipped_steps - self._first.skipped_steps for one in (before, report))
        if now > then and now.bit_length() > then.bit_length():
            _logger.warning("%s", report)
        return report

    def summaries_are_due(self, *, at_end: bool = False) -> bool:
        """Whether summaries should be written now; if so, they count as written."""
        steps, last = self.latest.steps, self._summarized
        newly_stalled = self.latest.stalled and not self._warned
        urgent = at_end or newly_stalled or last == self._first.steps
        due = steps != last and (urgent or steps - last >= self._every_n_steps)
        if due:
            self._summarized = steps
        return due

    def act_on_stall(self, witness: Witness) -> None:
        """Raises `StalledError`, or warns once for each stall."""
        if self.latest.stalled and self._on_stall == "raise":
            raise witness.error(self.scaler, self.latest, ends_run=True)
        if self.latest.stalled and not self._warned:
            error = witness.error(self.scaler, self.latest, ends_run=False)
            _logger.warning("%s%s", error.report, str(error).removeprefix(str(error.report)))
        self._warned = self.latest.stalled
