"""What `diagnose` returns."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Mapping, Sequence

from tf_lossscale.diagnosis import picture
from tf_lossscale.diagnosis.findings import Finding, percent, power
from tf_lossscale.diagnosis.layers import Row

_WIDTH = 96
_FINDINGS_SHOWN = 3
_VARIABLES_SHOWN = 4


class Diagnosis:
    """What one instrumented step showed. It holds no tensor, and `str()` fits a screen.

    Attributes:
        findings: What is wrong, root cause first. It is empty for a healthy step.
        scale_range: The lowest and highest power of two at which this batch neither loses
            gradient materially nor overflows, or `None` if there is none.
    """

    def __init__(
        self,
        findings: list[Finding],
        scale_range: tuple[float, float] | None,
        scale: float,
        errors: Mapping[str, float],
        rows: Sequence[Row],
        notes: Sequence[str],
    ) -> None:
        self.findings, self.scale_range = findings, scale_range
        self._scale, self._errors, self._rows, self._notes = scale, errors, rows, notes

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Saves a picture of each layer's gradient magnitudes against float16's limits."""
        picture.save(path, self._rows, self.findings, self._scale, " ".join(self._headlines()))

    def _headlines(self) -> tuple[str, str]:
        count = len(self.findings)
        found = f"{count or 'No'} finding{'s' * (count != 1)} at a scale of {power(self._scale)}."
        if self.scale_range is None:
            return found, "No scale works for this batch."
        lowest, highest = map(power, self.scale_range)
        return found, f"Scales from {lowest} to {highest} work for this batch."

    def __str__(self) -> str:
        found, scales = self._headlines()
        lines = [found]
        for number, finding in enumerate(self.findings[:_FINDINGS_SHOWN], 1):
            layer = f" in {finding.layer}" if finding.layer else ""
            place = f", {finding.file}:{finding.line}" if finding.file else ""
            lines += [f"{number}. {finding.kind}{layer}{place}", f"   op: {finding.op}"]
            lines += _wrapped(finding.advice, "   ")
        if len(self.findings) > _FINDINGS_SHOWN:
            lines.append(f"{len(self.findings) - _FINDINGS_SHOWN} more are in `findings`.")
        lines.append(scales)
        worst = sorted(self._errors.items(), key=lambda pair: -pair[1])[:_VARIABLES_SHOWN]
        if worst:
            lines.append("The gradients furthest from float32's, by relative error:")
            lines += [f"   {percent(error):>10}  {name}" for name, error in worst]
        return "\n".join([*lines, *(line for note in self._notes for line in _wrapped(note))])

    # A notebook shows this.
    __repr__ = __str__


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
