"""Which faults are causes, and which only follow from those."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tf_lossscale.diagnosis.faults import Fault
from tf_lossscale.diagnosis.frames import Site
from tf_lossscale.diagnosis.magnitudes import LARGEST

# How many ops may lie between a constant and the op that it guards, as in log(1 - clip(p)).
_GUARDED = 5


def by_cause(harmful: Sequence[Fault], others: Iterable[Fault]) -> dict[Fault, list[Fault]]:
    """Each cause, with the faults that follow from it. A cause may be harmless by itself."""
    constants = {f.site: f for f in others if f.kind == "bad_constant" and not f.is_too_large}
    effects: dict[Fault, list[Fault]] = {}
    for fault in sorted(harmful, key=lambda fault: fault.number):
        cause = next((one for one in effects if _explains(one, fault)), None)
        cause = cause or _guard_of(fault, constants) or fault
        effects.setdefault(cause, []).extend([fault] * (cause is not fault))
    return effects


def _guard_of(fault: Fault, constants: dict[Site | None, Fault]) -> Fault | None:
    """The damaged constant that should have kept an op from failing, such as an epsilon."""
    if fault.kind != "overflow" or not (fault.site and fault.symptom):
        return None
    if abs(fault.symptom.true) > LARGEST and fault.site.forward is fault.site:
        return None
    frame, nodes = fault.site.forward.frame, [fault.site.forward.node]
    for _ in range(_GUARDED):
        nodes = list(dict.fromkeys(value.node for node in nodes for value in node.inputs))
        if found := [constants[frame.sites[n]] for n in nodes if frame.sites[n] in constants]:
            return found[0]
    return None


def _explains(cause: Fault, fault: Fault) -> bool:
    if cause.given or fault.given or cause.site is None or fault.site is None:
        return False
    forward = fault.site.forward
    # An op that fails in the forward pass tends to fail in the backward pass too.
    if forward is cause.site.forward:
        return True
    if not (cause.symptom and fault.symptom):
        return False
    if cause in fault.made_of or (forward is not fault.site and forward in cause.span):
        return True
    is_alike = cause.kind == "overflow" and not cause.is_large_argument
    # A mask that became -inf matters only beside scores which are as large, and is in their span.
    is_mask = fault.kind == "overflow" and fault.symptom.held == -math.inf
    if is_mask and is_alike and any(holds and cause.span.get(s) for s, holds in fault.span.items()):
        return True
    if cause in fault.within:
        return not is_alike or forward.layer == cause.site.layer
    return fault.is_large_argument and fault.source is cause.source
