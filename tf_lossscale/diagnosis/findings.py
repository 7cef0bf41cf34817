"""Which faults matter, in which order, and what to do about each."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_lossscale.diagnosis.faults import Fault
from tf_lossscale.diagnosis.frames import Site
from tf_lossscale.diagnosis.gradients import Gradient
from tf_lossscale.diagnosis.magnitudes import LARGEST, SMALLEST
from tf_lossscale.diagnosis.program import Program
from tf_lossscale.diagnosis.scales import Scales
from tf_lossscale.diagnosis.twin import Harm, TwinRun
from tf_lossscale.graph_rewrite.view.facts import is_zero
from tf_lossscale.graph_rewrite.view.graph import Node

_VARIABLES_NAMED = 3

_MEND_BATCHES = "Mend or drop such batches in the input pipeline."
_EPSILON = "by adding 1e-4 (in float16, 1e-8 is zero)"
_KEEP_POSITIVE = f"Keep its input above zero, for example {_EPSILON}"
_KEEP_DIVISOR = f"Use `tf.math.divide_no_nan`, or keep the divisor from zero {_EPSILON}"
_KEEP_INSIDE = "Clip its input to just inside the range from -1 to 1"
_KEEP_A_SCORE = "A row that is masked whole has only -inf. Mask with a large finite number"
_REMEDIES = {
    "Acos": _KEEP_INSIDE,
    "Asin": _KEEP_INSIDE,
    "Atanh": _KEEP_INSIDE,
    "Const": "Use a finite constant. In float16, one above 65504 is infinite",
    "Div": _KEEP_DIVISOR,
    "EuclideanNorm": "Add 1e-4 to the sum of squares before taking its root",
    "Exp": "Subtract the largest input first, or clip the input",
    "Log": _KEEP_POSITIVE,
    "Log1p": "Keep its input above -1",
    "LogSoftmax": _KEEP_A_SCORE,
    "Pow": _KEEP_POSITIVE,
    "RealDiv": _KEEP_DIVISOR,
    "Reciprocal": _KEEP_DIVISOR,
    "Rsqrt": _KEEP_POSITIVE,
    "Softmax": _KEEP_A_SCORE,
    "Sqrt": _KEEP_POSITIVE,
}


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a step.

    Attributes:
        kind: "bad_input", "bad_variable", "overflow", "undefined", "scale_too_high" or
            "underflow".
        op: The op's name. For a bad input or variable, it is the first op that reads that.
        layer: The Keras layers or name scopes around it, such as "encoder/query", or "".
        file, line: The user's code that made it, or for a backward op its forward op. They are
            `None` for an op that was loaded from a file.
        advice: What is wrong, and what to do.
    """

    kind: str
    op: str
    layer: str
    file: str | None
    line: int | None
    advice: str


def power(scale: float) -> str:
    """A scale in words: "1024", or "2^-20" where digits would be hard to read."""
    fraction, exponent = math.frexp(scale)
    return f"2^{exponent - 1}" if fraction == 0.5 and not 1 <= scale < 1e6 else f"{scale:g}"


def percent(share: float) -> str:
    """A relative error in words."""
    if not math.isfinite(share):
        return "not finite"
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def harms_that_count(run: TwinRun) -> list[Harm]:
    """The harms, but for a metric's old ones, and finite changes to mere rounding noise."""

    def counts(harm: Harm) -> bool:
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
    to_gradients = {harm.fault for harm in harms if harm.gradient}
    bad_weights = {f for f in run.faults.values() if f.given and f.given.trainable}
    faults = sorted(
        {harm.fault for harm in harms} | bad_weights,
        key=lambda f: (f not in to_gradients | bad_weights, f.given is None, f.number),
    )
    # An op that fails in the forward pass tends to fail in the backward pass too.
    by_op: dict[object, list[Fault]] = {}
    for fault in faults:
        if fault.kind != "scale_too_high":
            key = fault if fault.given or fault.site is None else fault.site.forward
            by_op.setdefault(key, []).append(fault)
    nans = run.shared.program.nan_arguments[:1] if faults else ()
    findings = [
        _finding("bad_input", faults[0].site, f"The argument {name} holds NaN. {_MEND_BATCHES}")
        for name in nans
    ]
    for fault in (min(same, key=lambda fault: fault.number) for same in by_op.values()):
        lost = {h.gradient: h.share for h in harms if h.gradient and h.fault is fault}
        advice = (
            _of_given(fault, run.shared.program) if fault.given else _advice(fault, lost, names)
        )
        findings.append(_finding(fault.kind, fault.site, advice))
    too_high = [
        fault for fault in faults if fault.kind == "scale_too_high" and fault in to_gradients
    ]
    of_scale = []
    if too_high and not spoils_gradients(harms):
        scale = next(h.gradient.scale for h in harms if h.fault is too_high[0] and h.gradient)
        of_scale.append(_too_high(too_high[0], scale, scales))
    if scales.lost:
        of_scale.append(_underflow(scales, names))
    return findings + of_scale


def _finding(kind: str, site: Site | None, advice: str) -> Finding:
    if site is None:
        return Finding(kind, "", "", None, None, advice)
    file, line = site.forward.origin or (None, None)
    return Finding(kind, site.node.name, site.forward.layer, file, line, advice)


def _subject(site: Site) -> str:
    forward = site.forward
    return site.node.type if forward is site else f"The gradient of {forward.node.type}"


def _of_given(fault: Fault, program: Program) -> str:
    given = fault.given
    assert given is not None
    if given.kind == "variable":
        name = program.name_of(given, fault.site.layer if fault.site else "")
        return (
            f"The variable {name} holds {fault.held} before the step begins. Reset it or restore "
            "an earlier checkpoint, and diagnose the step that wrote it."
        )
    what = f"The argument {given.name}" if given.kind == "argument" else given.name.capitalize()
    return f"{what} holds {fault.held}. {_MEND_BATCHES}"


def _advice(fault: Fault, lost: Mapping[Gradient, float], names: Mapping[Gradient, str]) -> str:
    assert fault.site is not None
    subject = _subject(fault.site)
    if fault.kind == "undefined":
        remedy = _REMEDIES.get(fault.site.forward.node.type, "Keep its inputs where it is finite")
        if fault.constant:
            remedy = f"It is given an infinite constant. {_REMEDIES['Const']}"
        elif _has_zero_for_epsilon(fault.site.forward.node):
            return (
                f"{subject} is {fault.held}, and no scale can help. Its input is guarded by a "
                "constant that is zero in float16, as any below 3e-08 is. Compute this layer in "
                "float32, or make that constant 1e-4."
            )
        return f"{subject} is {fault.held} in float32 too, so no scale can help. {remedy}."
    if fault.kind == "underflow":
        return (
            f"{subject} gives at most {fault.magnitude:.3g} in the forward pass, and float16 ends "
            f"at {SMALLEST:.0e}. {_losses(lost, names) if lost else 'The result is lost'}, and no "
            "scale can help. Compute this layer in float32."
        )
    return _overflow(fault)


def _has_zero_for_epsilon(node: Node) -> bool:
    guards = [value.node for value in node.inputs if value.node.type in ("Add", "AddV2", "Maximum")]
    constants = (v for guard in guards for v in guard.inputs if v.node.type == "Const")
    return any(value.dtype == tf.float16 and is_zero(value) for value in constants)


def _overflow(fault: Fault) -> str:
    assert fault.site is not None
    subject = _subject(fault.site)
    if fault.magnitude > LARGEST:
        return (
            f"{subject} reaches {fault.magnitude:.3g}, and float16 ends at {LARGEST:g}. No scale "
            "can help. Compute this layer in float32."
        )
    return (
        f"{subject} is not finite, though its true magnitude is {fault.magnitude:.3g}: float16 "
        "has rounded an input to zero or to the edge of its domain, or a partial sum has "
        "overflowed. No scale can help. Compute this layer, and the op before it, in float32."
    )


def _too_high(fault: Fault, scale: float, scales: Scales) -> Finding:
    assert fault.site is not None
    if scales.highest is None:
        return _finding("overflow", fault.site, _overflow(fault))
    advice = (
        f"{_subject(fault.site)} reaches {fault.magnitude:.3g}, and overflows at a scale of "
        f"{power(scale)}. The highest scale that fits is {power(scales.highest)}."
    )
    if scales.highest < 1:
        advice += f" A rule goes so low only with min_scale={scales.highest:g} or less."
    return _finding("scale_too_high", fault.site, advice)


def _losses(lost: Mapping[Gradient, float], names: Mapping[Gradient, str]) -> str:
    worst = sorted(lost, key=lambda gradient: -lost[gradient])
    parts = [f"{names[g]} ({percent(min(lost[g], 1))})" for g in worst[:_VARIABLES_NAMED]]
    more = f" and {len(worst) - len(parts)} more" if len(worst) > len(parts) else ""
    return f"Part of the gradient is lost for {', '.join(parts)}{more}"


def _underflow(scales: Scales, names: Mapping[Gradient, str]) -> Finding:
    advice = f"{_losses(scales.lost, names)} at a scale of {power(scales.lost_at)}. "
    if scales.lowest is None:
        advice += "No scale mends that without overflowing. Compute this layer in float32."
    else:
        advice += f"A scale of {power(scales.lowest)} or more mends that."
    culprit = scales.loss.culprit or next(iter(scales.lost))
    return _finding("underflow", culprit.site, advice)
