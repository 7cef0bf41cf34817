"""`diagnose`: one training step, instrumented."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_lossscale._tf.eager_ops import eager_mode
from tf_lossscale.diagnosis.findings import findings_of, harms_that_count, spoils_gradients
from tf_lossscale.diagnosis.frames import Site
from tf_lossscale.diagnosis.gradients import Gradient
from tf_lossscale.diagnosis.interpreter import Shared, needs_what_was_left_out
from tf_lossscale.diagnosis.layers import rows_of
from tf_lossscale.diagnosis.magnitudes import peak
from tf_lossscale.diagnosis.program import Program, cannot_diagnose, trace
from tf_lossscale.diagnosis.result import Diagnosis
from tf_lossscale.diagnosis.scales import Scales, Search
from tf_lossscale.diagnosis.twin import TwinRun
from tf_lossscale.step.skipping import unique_names

_OPS_NAMED = 3
_NARROWED = "What Grappler's `auto_mixed_precision` then turns to float16 cannot be seen."


def diagnose(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Diagnosis:
    """Says which op breaks float16 in one training step, on which line, and which scales work.

    It runs `step(*args, **kwargs)` beside a float32 twin, on copies of the variables, and so
    changes nothing.

    Args:
        step: A plain function, a `tf.function`, a rewritten step or a Keras model's
            `train_step`. It is judged at its own loss scale, or at 1 if it has none.
        *args, **kwargs: The step's arguments, with one batch.

    Raises:
        ValueError: The step does not trace, computes no gradient, or needs an op that would
            change something, such as drawing from an iterator.
    """
    return diagnose_program(trace(step, args, kwargs))


def diagnose_program(program: Program) -> Diagnosis:
    """Diagnoses a step that is a graph already."""
    with eager_mode(), np.errstate(all="ignore"):
        shared = Shared(program)
        try:
            return _diagnose(shared)
        finally:
            # The ops reach only copies, but the user's Python may have written the originals.
            for value, handle in program.handles.items() if shared.ran_python else ():
                tf.raw_ops.AssignVariableOp(resource=handle, value=program.given[value].tensor)


def _diagnose(shared: Shared) -> Diagnosis:
    run = TwinRun(shared)
    run.run()
    if not run.gradients:
        if needed := [site for site in shared.left_out if site.node.outputs]:
            raise needs_what_was_left_out(needed[0])
        raise cannot_diagnose(
            "it computed no gradient. It has to take them itself, with `tf.GradientTape` or "
            "`tf.gradients`, and apply or return them."
        )
    failed = dict(shared.failed_assertions)
    scales = Scales() if spoils_gradients(harms_that_count(run)) else Search(run).run()
    names = _names(list(run.gradients.values()), shared.program)
    findings = findings_of(run, scales, names)
    if failed and not findings:
        raise next(iter(failed.values()))
    if shared.program.is_narrowed and not findings:
        raise cannot_diagnose(
            f"its graph shows no fault. {_NARROWED} Diagnose a version of the model that casts to "
            "float16 itself, as under Keras's `mixed_float16` policy, with that option off."
        )
    harmful = {harm.fault for harm in run.harms}
    unharmed = [
        fault.given.name
        for fault in run.faults.values()
        if fault.given and fault.kind == "bad_input" and fault.has_nan and fault not in harmful
    ]
    notes = [
        *shared.program.notes,
        *[_NARROWED] * shared.program.is_narrowed,
        *_note("These ops could not be widened, so the twin uses their results", run.not_widened),
        *_note("These ops were left out, with all that depends on them", shared.left_out),
        *_note("These assertions failed", failed),
        *(f"{name} holds NaN, which reaches no result." for name in unharmed[:_OPS_NAMED]),
    ]
    if any(fault.is_in_metric for fault in harmful):
        notes.append("A metric is not finite from an earlier batch, until it is reset.")
    if not (findings or any(gradient.norm for gradient in run.gradients.values())):
        notes.append("Every gradient is zero in float32 too, so this batch teaches nothing.")
    if not findings and any(_is_far_off(gradient) for gradient in names):
        notes.append(
            "No scale mends errors this large: they come from float16's rounding, which the model "
            "amplifies. Computing more layers in float32 may."
        )
    return Diagnosis(
        findings,
        (scales.lowest, scales.highest) if scales.lowest and scales.highest else None,
        _scale(run, scales),
        dict(_errors(names)),
        rows_of(run.flows),
        notes,
    )


def _names(gradients: list[Gradient], program: Program) -> dict[Gradient, str]:
    names = [g.name(program) if g.is_result else g.site.node.name for g in gradients]
    return dict(zip(gradients, unique_names(names), strict=True))


def _scale(run: TwinRun, scales: Scales) -> float:
    """The step's scale. Of several, it is that of a gradient which suffers."""
    harmed = [harm.gradient for harm in harms_that_count(run) if harm.gradient]
    return next(iter([*harmed, *scales.lost, *run.gradients.values()])).scale


def _errors(names: dict[Gradient, str]) -> Iterator[tuple[str, float]]:
    for gradient, name in ((g, name) for g, name in names.items() if g.is_result):
        if not math.isfinite(peak(gradient.real) + gradient.norm):
            yield name, math.inf
        elif gradient.is_measurable:
            yield name, gradient.error(gradient.real, gradient.twin)


def _is_far_off(gradient: Gradient) -> bool:
    is_judged = gradient.is_result and gradient.is_measurable
    return is_judged and gradient.error(gradient.real, gradient.twin) > gradient.allowance


def _note(text: str, sites: Iterable[Site]) -> Iterator[str]:
    named = list(dict.fromkeys(f"{site.node.name} ({site.node.type})" for site in sites))
    if len(named) > _OPS_NAMED:
        named[_OPS_NAMED:] = [f"and {len(named) - _OPS_NAMED} more"]
    if named:
        yield f"{text}: {', '.join(named)}."
