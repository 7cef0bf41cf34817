"""What `diagnose` returns."""

from __future__ import annotations

import dataclasses
import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from tf_lossscale.diagnosis import picture
from tf_lossscale.diagnosis.findings import Finding, grouped
from tf_lossscale.diagnosis.layers import Row
from tf_lossscale.diagnosis.words import percent, power

_WIDTH = 96
_GROUPS_EXPLAINED = 5
_VARIABLES_SHOWN = 4


@dataclasses.dataclass(frozen=True)
class Details:
    """What the text and the picture show, besides the findings.

    Attributes:
        scale: The scale that the step was judged at.
        verdict: Which scales work, or why that is no question.
        errors: The relative error of each gradient.
        errors_title: What those are. Without it they are not shown.
        rows: Of the gradients, or if `is_forward` of the forward pass.
        notes: What else the user should know.
    """

    scale: float
    verdict: str
    errors: Mapping[str, float]
    errors_title: str
    rows: Sequence[Row]
    is_forward: bool
    notes: Sequence[str]


class Diagnosis:
    """What one instrumented step showed. It holds no tensor, and `str()` lists all that it found.

    Attributes:
        findings: What is wrong, root cause first. It is empty for a healthy step.
        scale_range: The lowest and highest power of two at which this batch neither loses
            gradient materially nor overflows, or `None` if there is none.
    """

    def __init__(
        self, findings: list[Finding], scale_range: tuple[float, float] | None, details: Details
    ) -> None:
        self.findings, self.scale_range, self._details = findings, scale_range, details
        self._errors = details.errors

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Saves a picture of each layer's magnitudes against float16's limits.

        They are those of the forward pass if the first finding is there, else of the gradients.
        """
        details = self._details
        title = "\n".join(_wrapped(f"{self._headline()} {details.verdict}"))
        scale = None if details.is_forward else details.scale
        picture.save(path, details.rows, grouped(self.findings), scale, title)

    def _headline(self) -> str:
        count, scale = len(self.findings), power(self._details.scale)
        return f"{count or 'No'} finding{'s' * (count != 1)} at a scale of {scale}."

    def _first_finding(self) -> str:
        """The start of the text, up to the second kind of finding."""
        return "\n".join([self._headline(), *(_told(grouped(self.findings)[:1]))])

    def __str__(self) -> str:
        details = self._details
        lines = [self._headline(), *_told(grouped(self.findings)), *_wrapped(details.verdict)]
        worst = sorted(details.errors.items(), key=lambda pair: -pair[1])[:_VARIABLES_SHOWN]
        if worst and details.errors_title:
            lines.append(details.errors_title)
            lines += [f"   {percent(error):>10}  {name}" for name, error in worst]
        return "\n".join([*lines, *(line for note in details.notes for line in _wrapped(note))])

    # A notebook shows this.
    __repr__ = __str__


def _told(groups: list[list[Finding]]) -> Iterator[str]:
    for number, group in enumerate(groups, 1):
        first, layers = group[0], {finding.layer for finding in group}
        where = f" in {first.layer}" if first.layer else ""
        if len(layers) > 1:
            where = f" in {len(layers)} layers like {first.layer}"
        elif len(group) > 1:
            where += f", {len(group)} times"
        place = f", {first.file}:{first.line}" if first.file else ""
        yield f"{number}. {first.kind}{where}{place}"
        if number <= _GROUPS_EXPLAINED:
            yield f"   op: {first.op}"
            yield from _wrapped(first.advice, "   ")
    if len(groups) > _GROUPS_EXPLAINED:
        yield "The advice for the rest is in `findings`."


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
