"""A warning for a run that has stalled while no monitor or hook watches it."""

from __future__ import annotations

import warnings

import tensorflow as tf

from tf_lossscale.report import Report
from tf_lossscale.scaler import LossScaler


def _applied_steps(report: Report) -> int:
    """Only an applied step ends a stall, so their count tells one stall from the next."""
    return report.steps - report.skipped_steps


class StallAlarm:
    """Gives one `RuntimeWarning` for each stall of a scaler, with its report."""

    def __init__(self, scaler: LossScaler) -> None:
        self._scaler = scaler
        self._calls = 0
        self._applied_when_warned: int | None = None

    def after_call(self) -> None:
        """Counts a call of the step. Reading the flag waits for the device, so that is rare."""
        if tf.executing_eagerly():
            self._calls += 1
            if self._calls % self._scaler.patience == 0:
                self.check()

    def leave_to_monitor(self, report: Report) -> None:
        """Gives no warning for a stall that goes on from this report, which a monitor has read."""
        self._applied_when_warned = _applied_steps(report)

    def check(self) -> None:
        """Reads the flag now. Inside a graph there is nothing to read."""
        if not (tf.executing_eagerly() and self._scaler.stalled):
            return
        report = self._scaler.report()
        if _applied_steps(report) != self._applied_when_warned:
            self._applied_when_warned = _applied_steps(report)
            warnings.warn(str(report), RuntimeWarning, stacklevel=4)
