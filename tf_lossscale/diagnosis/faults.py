"""Where values first go wrong, and how the blame follows them through the graph."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Iterable

import numpy as np

from tf_lossscale.diagnosis.frames import Site
from tf_lossscale.diagnosis.magnitudes import peak
from tf_lossscale.diagnosis.program import Given
from tf_lossscale.graph_rewrite.view.origins import is_ours

# One fault spreads to most of a graph, so more than a few on one tensor tell nothing new.
_MOST_BLAMED = 8


@dataclasses.dataclass(eq=False)
class Fault:
    """A value that went wrong with no earlier fault to blame. It may yet turn out harmless.

    Attributes:
        kind: As in `Finding`.
        number: Its place in time.
        site: The op that made it, or that first read it.
        given: The value, if it was given to the step.
        magnitude: The largest true magnitude among the values that went wrong.
        has_nan: Whether one of them is NaN.
        constant: The op's input is an infinite float16 constant.
    """

    kind: str
    number: int
    site: Site | None = None
    given: Given | None = None
    magnitude: float = 0.0
    has_nan: bool = False
    constant: bool = False

    @functools.cached_property
    def is_signal(self) -> bool:
        """Whether this package wrote the value out on purpose, as it does to mark a skip."""
        node = self.site.node if self.site and not self.given else None
        return node is not None and node.type in ("Const", "Bitcast") and is_ours(node.traced)

    @property
    def is_in_metric(self) -> bool:
        """Whether it is a metric's variable, in which one skipped batch leaves NaN."""
        is_variable = self.given is not None and self.given.kind == "variable"
        return is_variable and self.site is not None and self.site.node.stack.in_metrics

    @property
    def held(self) -> str:
        """The kind of non-finite value, in words."""
        return "NaN" if self.has_nan else "inf"


class Severity(enum.IntEnum):
    """How wrong a tensor is. Minus infinity comes first, since masks hold it on purpose."""

    NONE = 0
    MINUS_INFINITY = 1
    WRONG = 2
    NAN = 3


@dataclasses.dataclass(frozen=True)
class Blame:
    """The faults that a tensor is wrong by."""

    severity: Severity = Severity.NONE
    faults: tuple[Fault, ...] = ()


BLAMELESS = Blame()


def inherited(blames: Iterable[Blame]) -> Blame:
    """The faults of an op's worst inputs: a NaN is not the fault of the mask that it meets."""
    blames = [blame for blame in blames if blame.faults]
    if not blames:
        return BLAMELESS
    severity = max(blame.severity for blame in blames)
    faults = {f for blame in blames if blame.severity == severity for f in blame.faults}
    return Blame(severity, tuple(sorted(faults, key=lambda f: f.number)[:_MOST_BLAMED]))


def severity_of(array: np.ndarray) -> Severity:
    """The severity of the non-finite values in an array of floats."""
    largest = peak(array)
    if math.isfinite(largest):
        return Severity.NONE
    if math.isnan(largest):
        return Severity.NAN
    return Severity.WRONG if array.max() == math.inf else Severity.MINUS_INFINITY
