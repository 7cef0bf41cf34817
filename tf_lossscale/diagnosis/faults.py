"""Where values first go wrong, and how the blame follows them through the graph."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Iterable

import numpy as np

from tf_lossscale.diagnosis.frames import Site
from tf_lossscale.diagnosis.magnitudes import MATERIAL, peak
from tf_lossscale.diagnosis.program import Given
from tf_lossscale.diagnosis.symptoms import Symptom
from tf_lossscale.graph_rewrite.view.origins import is_ours

# One fault spreads to most of a graph, so more than a few on one tensor tell nothing new.
_MOST_BLAMED = 8
# An overflow is harmless if it changes no result by more than float16's own rounding does.
_HARMLESS = 1e-3
# A value that is merely rounded too far has to do well more than that.
_NOTICEABLE = 1e-2


@dataclasses.dataclass(eq=False)
class Fault:
    """A value that went wrong with no earlier fault to blame. It may yet turn out harmless.

    Attributes:
        kind: As in `Finding`.
        number: Its place in time.
        site: The op that made it, or that first read it.
        given: The value, if it was given to the step.
        symptom: How half precision fails there, at its worst.
        span: The ops that make or read what half precision cannot hold, and for each whether its
            own result is still so.
        within: The faults in whose span it arose.
        made_of: Earlier faults that make it together, though each alone does no harm there.
        has_nan: For a value that is not finite in the twin, whether it holds NaN.
        reads_infinity: The op that made that reads an infinite constant.
        doubt: As in `Item`.
    """

    kind: str
    number: int
    site: Site | None = None
    given: Given | None = None
    symptom: Symptom | None = None
    span: dict[Site, bool] = dataclasses.field(default_factory=dict)
    within: frozenset[Fault] = frozenset()
    made_of: frozenset[Fault] = frozenset()
    has_nan: bool = False
    reads_infinity: bool = False
    doubt: str | None = None

    @property
    def is_too_large(self) -> bool:
        """Whether it made inf or NaN of what is finite in float32."""
        return self.symptom is not None and self.symptom.is_infinite

    @functools.cached_property
    def source(self) -> Given | None:
        """The argument, or else the variable, that holds the very value at which a cast failed."""
        site, symptom = self.site, self.symptom
        if not (site and symptom) or site.node.type != "Cast" or self.kind == "bad_constant":
            return None
        given = site.frame.program.given.values()
        for one in (one for kind in ("argument", "variable") for one in given if one.kind == kind):
            is_number = one.tensor.dtype.is_floating or one.tensor.dtype.is_integer
            if is_number and (np.asarray(one.tensor, np.float32) == symptom.true).any():
                return one
        return None

    @property
    def is_large_argument(self) -> bool:
        """Whether the batch holds a value that is beyond float16."""
        return self.kind == "overflow" and bool(self.source and self.source.kind == "argument")

    @property
    def tolerance(self) -> float:
        """The share by which it may change a result, and still be harmless."""
        if self.is_too_large:
            return _HARMLESS
        return MATERIAL if self.kind == "underflow" else _NOTICEABLE

    @functools.cached_property
    def is_signal(self) -> bool:
        """Whether this package wrote the value out on purpose, as it does to mark a skip."""
        node = self.site.node if self.site and not self.given else None
        return node is not None and node.type in ("Const", "Bitcast") and is_ours(node.traced)

    @property
    def is_in_metric(self) -> bool:
        """Whether it is a metric's variable, in which one bad batch leaves NaN."""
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
