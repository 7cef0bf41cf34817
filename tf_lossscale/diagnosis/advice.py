"""What is wrong and what to do, in words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from tf_lossscale.diagnosis.faults import Fault
from tf_lossscale.diagnosis.frames import Site
from tf_lossscale.diagnosis.layers import row_of
from tf_lossscale.diagnosis.magnitudes import LARGEST, SMALLEST
from tf_lossscale.diagnosis.program import Given
from tf_lossscale.diagnosis.scales import Scales
from tf_lossscale.diagnosis.symptoms import LAST_WHOLE
from tf_lossscale.diagnosis.words import first_few, like_layers, percent, power

_VARIABLES_NAMED = 3
_LAYERS_NAMED = 8

MEND_BATCHES = "Mend or drop such batches in the input pipeline."
_AUTOCAST = "Or make the whole model float32, and pass `autocast=True` to the rewrite."
_EPSILON = "by adding 1e-4 (in float16, 1e-8 is zero)"
_KEEP_POSITIVE = f"Keep its input above zero, for example {_EPSILON}"
_KEEP_DIVISOR = f"Use `tf.math.divide_no_nan`, or keep the divisor from zero {_EPSILON}"
_KEEP_INSIDE = "Clip its input to just inside the range from -1 to 1"
_KEEP_A_SCORE = "A row that is masked whole has only -inf. Mask with a large finite number"
_FINITE_CONSTANT = "Use a finite constant, within 65504 if it is float16"
_REMEDIES = {
    "Acos": _KEEP_INSIDE,
    "Asin": _KEEP_INSIDE,
    "Atanh": _KEEP_INSIDE,
    "Const": _FINITE_CONSTANT,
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


def _subject(site: Site) -> str:
    forward = site.forward
    return site.node.type if forward is site else f"The gradient of {forward.node.type}"


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def _where(found: np.ndarray) -> str:
    """The first place at which an array of booleans is true, and how many others there are."""
    if not found.ndim or not found.any():
        return ""
    first = [int(at) for at in np.unravel_index(found.argmax(), found.shape)]
    others = int(np.count_nonzero(found)) - 1
    return f" at {first}" + (f" and {others} more place{'s' * (others > 1)}" if others else "")


def of_non_finite(fault: Fault, given: Given, name: str) -> str:
    """For an argument or variable that holds inf or NaN."""
    array = np.asarray(given.tensor)
    held = f"holds {fault.held}{_where(np.isnan(array) if fault.has_nan else np.isinf(array))}"
    if given.kind == "variable":
        return (
            f"The variable {name} {held} before the step begins. Reset it or restore an earlier "
            "checkpoint, and diagnose the step that wrote it."
        )
    what = f"The argument {name}" if given.kind == "argument" else name.capitalize()
    return f"{what} {held}. {MEND_BATCHES}"


def of_large_argument(fault: Fault, given: Given) -> str:
    """For an argument that does not survive its cast to float16."""
    assert fault.symptom is not None
    array = np.asarray(given.tensor, np.float32)
    first = _where(array == fault.symptom.true).partition(" and ")[0]
    count = np.count_nonzero(abs(array) > LARGEST)
    others = f" It has {count} such values." if count > 1 else ""
    return (
        f"The argument {given.name} holds {fault.symptom.true:g}{first}, and float16 ends at "
        f"{LARGEST:g}.{others} If that marks a missing value, replace it in the input pipeline. If "
        f"it is meant, normalize the input before it is cast. {_AUTOCAST}"
    )


def of_undefined(fault: Fault) -> str:
    """For a value that is not finite in the twin."""
    assert fault.site is not None
    remedy = _REMEDIES.get(fault.site.forward.node.type, "Keep its inputs where it is finite")
    if fault.reads_infinity:
        remedy = f"It is given an infinite constant. {_FINITE_CONSTANT}"
    what = f"{_subject(fault.site)} is {fault.held}"
    if fault.doubt is None:
        return f"{what} in float32 too. {remedy}."
    return f"{what}. It depends on {fault.doubt}, so float32 may do better. {remedy}."


def of_half_precision(
    fault: Fault, effect: Fault | None, layers: Sequence[str], last: Site | None
) -> str:
    """For what float32 would get right.

    Args:
        fault: The fault.
        effect: The first fault that follows from it.
        layers, last: The layers of its span, and the op at which that ends. With no such op,
            float32 is no remedy.
    """
    site, symptom = fault.site, fault.symptom
    assert site is not None and symptom is not None
    subject, size, dtype = _subject(site), abs(symptom.true), symptom.dtype
    source = fault.source
    widen = _widen(site, layers, last) if last else ""
    if fault.kind == "bad_constant":
        what, remedy = _of_constant(fault, widen)
    elif fault.kind == "rounded":
        holder = f"The {source.kind} {source.name} holds" if source else f"{subject} gives"
        what = (
            f"{holder} whole numbers such as ids or positions, and {dtype.name} rounds those above "
            f"{LAST_WHOLE[dtype]}: {symptom.true:.0f} becomes {symptom.held:.0f}."
        )
        remedy = f"Keep them in an integer type, or {widen}"
    else:
        remedy = _sentence(widen)
        if fault.kind == "underflow":
            what = f"{subject} gives at most {size:.3g}, and float16 ends at {SMALLEST:.0e}."
        elif size > LARGEST:
            subject = f"The {source.kind} {source.name}" if source else subject
            what = f"{subject} reaches {size:.3g}, and float16 ends at {LARGEST:g}."
        elif site.node.type == "Mean":
            what = f"{subject} is {size:.3g}, but the sum behind it is beyond {LARGEST:g}."
        else:
            what = (
                f"{subject} is not finite, though its true magnitude is {size:.3g}: {dtype.name} "
                "has rounded an input to zero or to the edge of its domain, or a partial result "
                "has overflowed."
            )
            remedy += ", and the op before it too"
    if effect and effect.site and effect.is_too_large and fault.kind != "overflow":
        what += f" {_subject(effect.site)} is then not finite."
    return f"{what} {remedy}. {_AUTOCAST}"


def _widen(first: Site, layers: Sequence[str], last: Site) -> str:
    if len(layers) > 1:
        listed = first_few(like_layers(layers), _LAYERS_NAMED)
        return (
            f"use float32 as far as {row_of(last)}. That takes the finding's {len(layers)} "
            f"`layers`, all at once: {listed}"
        )
    if layers:
        return "compute this layer in float32"
    if last.origin in (None, first.forward.origin):
        return "compute this line in float32"
    return f"compute in float32 from here to {row_of(last)}"


def _of_constant(fault: Fault, widen: str) -> tuple[str, str]:
    site, symptom = fault.site, fault.symptom
    assert site is not None and symptom is not None
    is_written = site.forward is site
    true = f"{symptom.true:.7g}"
    what = f"The constant {true}" if is_written else f"{_subject(site)} needs {true}, which"
    what += f" is {f'{symptom.held:.3g}' if symptom.held else 'zero'} in {symptom.dtype.name}."
    if site.kernel.is_unknown:
        what = f"A constant is {symptom.held:g} in float16, and may have been too large for it."
    if not is_written:
        return what, _sentence(widen)
    if symptom.dtype != tf.float16:
        fitting = f"that {symptom.dtype.name} holds"
    elif symptom.is_infinite:
        fitting = f"within {LARGEST:g}" + ", such as -1e4 for a mask" * (symptom.true < 0)
    else:
        nearest = "0.999" if abs(symptom.held) == 1 and abs(symptom.true) < 1 else "1e-4"
        nearest = "1.001" if abs(symptom.true) > 1 else nearest
        fitting = f"that float16 holds, such as {'-' * (symptom.true < 0)}{nearest}"
    return what, f"Use one {fitting}" + f", or {widen}" * bool(widen)


def of_losses(lost: Mapping[str, float]) -> str:
    """For the share that each variable's gradient loses."""
    worst = sorted(lost, key=lambda name: -lost[name])
    parts = [f"{name} ({percent(min(lost[name], 1))})" for name in worst]
    return f"Part of the gradient is lost for {first_few(parts, _VARIABLES_NAMED)}"


def of_high_scale(fault: Fault, scale: float, highest: float) -> str:
    """For a gradient that overflows at the step's scale, and not at a lower one."""
    assert fault.site is not None and fault.symptom is not None
    advice = (
        f"{_subject(fault.site)} reaches {abs(fault.symptom.true):.3g}, and overflows at a scale "
        f"of {power(scale)}. The highest scale that fits is {power(highest)}."
    )
    return advice + f" A rule goes so low only with min_scale={highest:g} or less." * (highest < 1)


def of_low_scale(scales: Scales, lost: Mapping[str, float]) -> str:
    """For gradients that underflow."""
    advice = f"{of_losses(lost)} at a scale of {power(scales.lost_at)}."
    if scales.lowest is not None:
        return f"{advice} A scale of {power(scales.lowest)} or more mends that."
    return (
        f"{advice} No scale mends that without overflowing. Compute this layer in float32. "
        f"{_AUTOCAST}"
    )
