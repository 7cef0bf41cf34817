"""Which faults matter, and in which order."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from tf_lossscale.diagnosis import advice
from tf_lossscale.diagnosis.causes import by_cause
from tf_lossscale.diagnosis.faults import Fault
from tf_lossscale.diagnosis.frames import Site
from tf_lossscale.diagnosis.gradients import Gradient
from tf_lossscale.diagnosis.scales import Scales
from tf_lossscale.diagnosis.spans import Spans
from tf_lossscale.diagnosis.twin import Harm, TwinRun
from tf_lossscale.diagnosis.words import unnumbered

_SPARES_GRADIENTS = "It spoils no gradient, but something that the step returns or stores."


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a step.

    Attributes:
        kind: "bad_input", "bad_variable", "bad_constant", "overflow", "rounded", "undefined",
            "scale_too_high" or "underflow".
        op: The op's name. For a bad input or variable, it is the first op that reads that.
        layer: The Keras layers or name scopes around it, such as "encoder/query", or "".
        file, line: The user's code that made it, or for a backward op its forward op. They are
            `None` for an op that was loaded from a file.
        advice: What is wrong, and what to do.
        layers: All that have to be float32 together to mend it, if float32 does.
        op_type: The type of the op, or for a backward op that of its forward op.
        is_backward: Whether it is a gradient that goes wrong, and not a forward value.
    """

    kind: str
    op: str
    layer: str
    file: str | None
    line: int | None
    advice: str
    layers: tuple[str, ...] = ()
    op_type: str = ""
    is_backward: bool = False


def grouped(findings: Sequence[Finding]) -> list[list[Finding]]:
    """The findings, with those together that one line of code makes in many places."""
    groups: list[list[Finding]] = []
    for finding in findings:
        like = (group for group in groups if any(_are_alike(one, finding) for one in group))
        if group := next(like, None):
            group.append(finding)
        else:
            groups.append([finding])
    return groups


def _are_alike(a: Finding, b: Finding) -> bool:
    def key(one: Finding) -> object:
        # A bad input is told by its name, and not by the op that reads it.
        named = one.advice if one.kind == "bad_input" else None
        return one.kind, one.file, one.line, one.is_backward, len(one.layers) > 1, named

    # All of a model's built-in layers have one line, that of the call of the model.
    return key(a) == key(b) and (
        a.op_type == b.op_type or unnumbered(a.layer) == unnumbered(b.layer) != ""
    )


def harms_that_count(run: TwinRun) -> list[Harm]:
    """The harms, but for a metric's old ones, and finite changes to mere rounding noise."""

    def counts(harm: Harm) -> bool:
        is_of_float16 = harm.fault.symptom and harm.fault.kind != "scale_too_high"
        if is_of_float16 and run.shared.program.library.is_forecast:
            return False  # The step itself has no such fault. The forecast's errors show it.
        if harm.gradient is None:
            return not harm.fault.is_in_metric
        return harm.gradient.is_measurable or harm.share == math.inf or not harm.gradient.norm

    return list(filter(counts, run.harms))


def spoils_gradients(harms: Sequence[Harm]) -> bool:
    """Whether some gradient is wrong at every scale."""
    return any(harm.gradient and harm.fault.kind != "scale_too_high" for harm in harms)


def findings_of(run: TwinRun, scales: Scales, names: Mapping[Gradient, str]) -> list[Finding]:
    """The findings, root cause first."""
    harms = harms_that_count(run)
    urgent = {harm.fault for harm in harms if harm.gradient}
    urgent |= {fault for fault in run.faults.values() if fault.given and fault.given.trainable}
    faults = sorted(urgent | {harm.fault for harm in harms}, key=lambda fault: fault.number)
    too_high = [fault for fault in faults if fault.kind == "scale_too_high" and fault in urgent]
    if spoils_gradients(harms):
        too_high = []
    lasting = [fault for fault in faults if fault.kind != "scale_too_high"]
    effects = by_cause(lasting + too_high[: scales.highest is None], run.faults.values())

    def rank(cause: Fault) -> tuple[bool, bool, int]:
        is_given = cause.given is not None or cause.is_large_argument
        return urgent.isdisjoint([cause, *effects[cause]]), not is_given, cause.number

    causes, spans = sorted(effects, key=rank), Spans(effects)
    findings = [
        _finding(
            "bad_input", causes[0].site, f"The argument {name} holds NaN. {advice.MEND_BATCHES}"
        )
        for name in (run.shared.program.nan_arguments[:1] if causes else ())
    ]
    for cause in causes:
        finding = _of_cause(cause, effects[cause], spans, run)
        lost = {names[h.gradient]: h.share for h in harms if h.gradient and h.fault is cause}
        if cause.kind == "underflow" and lost:
            finding = dataclasses.replace(
                finding, advice=f"{advice.of_losses(lost)}. {finding.advice}"
            )
        elif scales.lowest is not None:
            finding = dataclasses.replace(finding, advice=f"{finding.advice} {_SPARES_GRADIENTS}")
        findings.append(finding)
    if too_high and scales.highest is not None:
        fault = too_high[0]
        scale = next(h.gradient.scale for h in harms if h.fault is fault and h.gradient)
        text = advice.of_high_scale(fault, scale, scales.highest)
        findings.append(_finding(fault.kind, fault.site, text, is_backward=True))
    if scales.lost:
        site = (scales.loss.culprit or next(iter(scales.lost))).site
        text = advice.of_low_scale(scales, {names[g]: share for g, share in scales.lost.items()})
        layers = (site.forward.layer,) if scales.lowest is None and site.forward.layer else ()
        findings.append(_finding("underflow", site, text, layers, is_backward=True))
    return findings


def _of_cause(cause: Fault, effects: list[Fault], spans: Spans, run: TwinRun) -> Finding:
    site = cause.site
    if cause.given:
        name = cause.given.name
        if cause.given.kind == "variable":
            name = run.shared.program.name_of(cause.given, site.layer if site else "")
        return _finding(cause.kind, site, advice.of_non_finite(cause, cause.given, name))
    assert site is not None
    if cause.kind == "undefined":
        is_backward = site.forward is not site
        return _finding(cause.kind, site, advice.of_undefined(cause), is_backward=is_backward)
    if cause.is_large_argument and cause.source:
        return _finding("bad_input", site, advice.of_large_argument(cause, cause.source))
    last: Site | None
    layers, last = spans.of(cause)
    # A mask reaches every attention layer, and its type is seldom that of the layer that makes it.
    if cause.kind == "bad_constant" and site.forward is site and len(layers) > 1:
        layers, last = (), None
    text = advice.of_half_precision(cause, next(iter(effects), None), layers, last)
    kind = "overflow" if cause.kind == "scale_too_high" else cause.kind
    is_backward = site.forward is not site and kind != "bad_constant"
    return _finding(kind, site, text, layers, is_backward=is_backward)


def _finding(
    kind: str,
    site: Site | None,
    text: str,
    layers: tuple[str, ...] = (),
    *,
    is_backward: bool = False,
) -> Finding:
    if site is None:
        return Finding(kind, "", "", None, None, text)
    forward = site.forward
    file, line = forward.origin or (None, None)
    return Finding(
        kind,
        site.node.name,
        forward.layer,
        file,
        line,
        text,
        layers,
        forward.node.type,
        is_backward,
    )
