"""Tells, op by op, a new fault from the consequences of an earlier one."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_lossscale.diagnosis.faults import BLAMELESS, Blame, Fault, Severity, inherited, severity_of
from tf_lossscale.diagnosis.frames import Site
from tf_lossscale.diagnosis.items import Item
from tf_lossscale.diagnosis.kernels import times
from tf_lossscale.diagnosis.magnitudes import LARGEST, finite_peak, peak
from tf_lossscale.diagnosis.program import Given
from tf_lossscale.diagnosis.symptoms import Symptom, symptom_of
from tf_lossscale.diagnosis.tracks import Track
from tf_lossscale.graph_rewrite.view.graph import Value

# An op that makes a value which is too large this much larger again would overflow by itself.
_MAGNIFIES = 2.0**8
_VANISHING = 2.0**-20


class Judge:
    """Keeps the `faults` of a run, harmful or not, and marks each item with those it bears."""

    def __init__(self) -> None:
        self.faults: dict[tuple[str, Site | Value], Fault] = {}

    def given(self, value: Value, given: Given, item: Item) -> None:
        """Judges a value from outside the graph."""
        if given.tensor.dtype.is_floating and (severity := severity_of(np.asarray(item.twin))):
            kind = "bad_variable" if given.kind == "variable" else "bad_input"
            fault = Fault(kind, len(self.faults), given=given, has_nan=severity is Severity.NAN)
            item.undefined = Blame(severity, (self.faults.setdefault((kind, value), fault),))

    def twin(self, site: Site, inputs: Sequence[Item], item: Item) -> None:
        """Finds why an op's result is not finite in the twin, if it is not."""
        blame = inherited([item.undefined, *(one.undefined for one in inputs)])
        if not item.twin.dtype.is_floating:
            item.undefined = blame if item.twin.dtype == tf.variant else BLAMELESS
            return
        severity = severity_of(np.asarray(item.twin))
        if not severity:
            item.undefined = BLAMELESS
            return
        faults = blame.faults
        # An infinite constant is meant, so the op that first makes NaN of it is at fault.
        are_constants = all(f.site and f.site.node.type == "Const" for f in faults)
        if not faults or (are_constants and severity is Severity.NAN > blame.severity):
            fault = self._fault("undefined", site)
            fault.has_nan |= severity is Severity.NAN
            fault.reads_infinity, fault.doubt = bool(faults), item.doubt
            faults = (fault,)
        item.undefined = Blame(severity, faults)

    def result(self, site: Site, inputs: Sequence[Item], item: Item) -> None:
        """Holds an op's mended result against the twin's."""
        is_gradient = item.flow is not None
        symptom = symptom_of(
            item.sound, item.twin, is_gradient=is_gradient, is_constant=item.is_constant
        )
        earlier = frozenset().union(*(one.unfit for one in inputs))
        earlier = earlier and earlier & item.faults
        if symptom and not _follows(symptom, earlier, inputs, item):
            if symptom.kind == "scale_too_high" and _fails_at_any_scale(site, inputs):
                symptom = symptom._replace(kind="overflow")
            fault = self._begin(site, symptom, item)
            fault.within |= earlier - {fault}
            if item.mended is None:  # All tracks have ended, and yet the real value is spoilt.
                fault.made_of = fault.made_of.union(*(one.faults for one in inputs))
            item.unfit = frozenset([fault])
        elif earlier:
            if symptom:
                item.tracks = _with_overflow(item.tracks, earlier, symptom)
            item.unfit = _still_unfit(earlier, symptom, item)
        else:
            return
        if item.twin.dtype != tf.variant:
            item.mend()
        # A product of large factors may fit though its terms do not.
        if symptom and symptom.is_infinite and not _is_too_large(item):
            item.unfit = frozenset()
        for fault in earlier:
            fault.span[site] = fault.span.get(site, False) or fault in item.unfit
        for fault in item.unfit:
            fault.span[site] = True

    def _begin(self, site: Site, symptom: Symptom, item: Item) -> Fault:
        fault = self._fault(symptom.kind, site)
        if fault.symptom is None or abs(symptom.true) > abs(fault.symptom.true):
            fault.symptom = symptom._replace(marred=None)
        fault.span.setdefault(site, False)
        # In a loop, the fault's own track may have come round again.
        if fault in item.faults:
            item.tracks = _with_overflow(item.tracks, frozenset([fault]), symptom)
        else:
            item.tracks += (Track(frozenset([fault]), tf.constant(symptom.marred)),)
        return fault

    def _fault(self, kind: str, site: Site) -> Fault:
        return self.faults.setdefault((kind, site), Fault(kind, len(self.faults), site))


def _follows(
    symptom: Symptom, earlier: frozenset[Fault], inputs: Sequence[Item], item: Item
) -> bool:
    """Whether an op fails only because float16 cannot hold its input."""
    if not symptom.is_infinite:
        return bool(earlier)
    if not any(fault.is_too_large for fault in earlier):
        return False
    peaks = (finite_peak(np.asarray(one.twin)) for one in inputs if _is_number(one))
    largest = max(peaks, default=math.inf)
    return item.flow is not None or abs(symptom.true) <= _MAGNIFIES * max(largest, LARGEST)


def _fails_at_any_scale(site: Site, inputs: Sequence[Item]) -> bool:
    """Whether a backward op overflows even on gradients so small that they all but vanish."""
    peaks = [peak(np.asarray(one.sound)) for one in inputs if one.flow and _is_number(one)]
    if site.kernel.is_stateful or len(inputs) != len(site.node.inputs) or len(inputs) < 2:
        return False
    if not 0 < max(peaks, default=0) < math.inf:
        return False
    factor = _VANISHING / max(peaks)
    small = [
        times(one.sound, factor) if one.flow and _is_number(one) else one.sound for one in inputs
    ]
    results = site.kernel.run_as_traced(small)
    return any(t.dtype.is_floating and severity_of(np.asarray(t)) for t in results) and not any(
        _is_number(one) and severity_of(np.asarray(one.twin)) for one in inputs
    )


def _is_number(item: Item) -> bool:
    return bool(item.twin.dtype.is_floating or item.twin.dtype.is_integer)


def _is_too_large(item: Item) -> bool:
    return _is_number(item) and finite_peak(np.asarray(item.twin)) * item.scale > LARGEST


def _still_unfit(
    earlier: frozenset[Fault], symptom: Symptom | None, item: Item
) -> frozenset[Fault]:
    if item.twin.dtype == tf.variant:
        return earlier
    if _is_too_large(item):
        return frozenset(fault for fault in earlier if fault.is_too_large)
    return frozenset(fault for fault in earlier if symptom and not fault.is_too_large)


def _with_overflow(
    tracks: tuple[Track, ...], faults: frozenset[Fault], symptom: Symptom
) -> tuple[Track, ...]:
    """Puts what an op made infinite into these faults' tracks, where none of them has it yet."""
    marred = symptom.marred
    assert marred is not None
    own = [t for t in tracks if t.faults & faults and t.value.shape == marred.shape]
    new = ~np.isfinite(marred)
    for track in own:
        new &= np.isfinite(track.value)
    if not new.any():
        return tracks
    return tuple(
        dataclasses.replace(t, value=tf.where(new, marred, t.value)) if t in own else t
        for t in tracks
    )
