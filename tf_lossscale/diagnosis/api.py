"""`diagnose`: one training step, instrumented."""

from __future__ import annotations

import dataclasses
import inspect
import math
import warnings
from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from tf_lossscale._tf.eager_ops import eager_mode
from tf_lossscale.diagnosis.findings import Finding, findings_of, harms_that_count, spoils_gradients
from tf_lossscale.diagnosis.frames import Site
from tf_lossscale.diagnosis.gradients import Gradient
from tf_lossscale.diagnosis.interpreter import Shared, needs_what_was_left_out
from tf_lossscale.diagnosis.layers import rows_of
from tf_lossscale.diagnosis.magnitudes import peak
from tf_lossscale.diagnosis.narrowed import Narrowing
from tf_lossscale.diagnosis.program import (
    Args,
    Kwargs,
    Program,
    Step,
    cannot_diagnose,
    named_leaves,
    trace,
)
from tf_lossscale.diagnosis.result import Details, Diagnosis
from tf_lossscale.diagnosis.scales import Scales, Search
from tf_lossscale.diagnosis.twin import TwinRun
from tf_lossscale.diagnosis.words import first_few, power
from tf_lossscale.graph_rewrite.function import Rewritten
from tf_lossscale.monitoring.evidence import CallWitness, Scene
from tf_lossscale.step.skipping import unique_names, variable_name

_OPS_NAMED = 3
_LESS_ROUNDING = " Computing more layers in float32 may, and so may `autocast=True` in float32."
_UNKNOWN = "These constants were float16 already, so the twin cannot show what rounding did to them"
_NARROWED = "What Grappler's `auto_mixed_precision` then turns to float16 cannot be seen."


def diagnose(step: Step, /, *args: object, **kwargs: object) -> Diagnosis:
    """Says which op breaks float16 in one training step, on which line, and which scales work.

    It runs `step(*args, **kwargs)` beside a float32 twin, on copies of the variables, and so
    changes nothing.

    >>> weight = tf.Variable(300.0)
    >>> def step():
    ...     with tf.GradientTape() as tape:
    ...         loss = tf.square(tf.cast(weight, tf.float16))
    ...     weight.assign_sub(tape.gradient(loss, weight))
    >>> finding = tfls.diagnose(step).findings[0]
    >>> finding.kind, finding.op
    ('overflow', 'Square')

    Args:
        step: A plain function, a `tf.function`, a rewritten step or a Keras model's
            `train_step`. It is judged at its own loss scale, or at 1 if it has none.
        *args, **kwargs: The step's arguments, with one batch.

    Raises:
        ValueError: The step does not trace, computes no gradient, or needs an op that would
            change something, such as drawing from an iterator.
    """
    return diagnose_program(trace(step, args, kwargs))


def diagnose_at_stall(step: Step, args: Args, kwargs: Kwargs) -> Diagnosis:
    """`diagnose`, where the user has not asked for it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Tracing the step has given them once already.
        program = trace(step, args, kwargs)
    return diagnose_program(dataclasses.replace(program, runs_python=False))


def _scene_of(step: Rewritten, args: Args, kwargs: Kwargs) -> Scene:
    """A stall in this call of a rewritten step."""
    bound = inspect.signature(step).bind(*args, **kwargs)

    def save(path: str) -> None:
        variables = step.get_concrete_function(*args, **kwargs).variables
        names = unique_names([variable_name(variable) for variable in variables])
        values = [variable.read_value() for variable in variables]
        tf.raw_ops.SaveV2(
            prefix=path, tensor_names=names, shape_and_slices=[""] * len(names), tensors=values
        )

    return Scene(
        dict(bound.arguments) if bound.kwargs else bound.args,
        [leaf for pair in bound.arguments.items() for leaf in named_leaves(*pair)],
        lambda: diagnose_at_stall(step, args, kwargs),
        save,
    )


CallWitness.scene_of = _scene_of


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
    run, program = TwinRun(shared), shared.program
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
    names = _names(list(run.gradients.values()), program)
    findings = findings_of(run, scales, names)
    if failed and not findings:
        raise next(iter(failed.values()))
    if program.is_narrowed and not findings:
        raise cannot_diagnose(
            f"its graph shows no fault. {_NARROWED} Diagnose a version of the model that casts to "
            "float16 itself, as under Keras's `mixed_float16` policy, with that option off."
        )
    works = (scales.lowest, scales.highest) if scales.lowest and scales.highest else None
    is_forward = bool(findings) and not findings[0].is_backward
    details = Details(
        scale=_scale(run, scales),
        verdict=_verdict(program.library, works, findings),
        errors=dict(_errors(names)),
        errors_title=_errors_title(program.library),
        rows=rows_of(run.activations if is_forward else (f for f in run.flows if f.parents)),
        is_forward=is_forward,
        notes=[*_what_was_not_seen(run, failed), *_remarks(run, findings)],
    )
    return Diagnosis(findings, works, details)


def _verdict(
    autocast: Narrowing, works: tuple[float, float] | None, findings: list[Finding]
) -> str:
    share = "" if autocast.share is None else f"{autocast.share:.0%} of "
    if autocast.is_forecast and autocast.share is None:
        return "This step has no float16, and so needs no loss scale."
    if autocast.is_forecast:
        would = f"would run {share}its heavy arithmetic in float16"
        if not autocast.share:
            would = "would find no matrix product or convolution in it to narrow"
        return f"This step has no float16, and so needs no loss scale. `autocast=True` {would}."
    under = f"Autocast runs {share}its heavy arithmetic in float16. " * autocast.is_in_force
    if works is None:
        return f"{under}No scale works for this batch."
    scales = f"from {power(works[0])} to {power(works[1])}"
    if all(one.is_backward and one.kind in ("scale_too_high", "underflow") for one in findings):
        return f"{under}Scales {scales} work for this batch."
    return f"{under}The gradients themselves are right at scales {scales}."


def _errors_title(autocast: Narrowing) -> str:
    if not autocast.is_forecast:
        return "The gradients furthest from float32's, by relative error:"
    return "The gradients that would then be furthest off, by relative error:" * bool(
        autocast.share
    )


def _what_was_not_seen(run: TwinRun, failed: Iterable[Site]) -> Iterator[str]:
    program = run.shared.program
    yield from program.notes
    if program.is_narrowed:
        yield _NARROWED
    yield from _note(
        "These ops could not be widened, so the twin uses their results", run.not_widened
    )
    yield from _note(_UNKNOWN, run.unknown)
    yield from _note("These ops were left out, with all that depends on them", run.shared.left_out)
    yield from _note("These assertions failed", failed)


def _remarks(run: TwinRun, findings: list[Finding]) -> Iterator[str]:
    """On what is odd, and no finding."""
    harmful, gradients = {harm.fault for harm in run.harms}, run.gradients.values()
    bad = (f for f in run.faults.values() if f.kind == "bad_input" and f.has_nan)
    unharmed = [fault.given.name for fault in bad if fault.given and fault not in harmful]
    yield from (f"{name} holds NaN, which reaches no result." for name in unharmed[:_OPS_NAMED])
    if any(fault.is_in_metric for fault in harmful):
        yield "A metric is not finite from an earlier batch, until it is reset."
    if findings:
        return
    if not any(gradient.norm for gradient in gradients):
        too = "" if any(gradient.doubt for gradient in gradients) else " in float32 too"
        yield f"Every gradient is zero{too}, so this batch teaches nothing."
    if any(map(_is_far_off, gradients)):
        yield (
            "No scale mends errors this large: they come from float16's rounding, which the model "
            "amplifies." + _LESS_ROUNDING * run.has_half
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
            yield name, gradient.own_error


def _is_far_off(gradient: Gradient) -> bool:
    is_judged = gradient.is_result and gradient.is_measurable
    return is_judged and gradient.own_error > gradient.allowance


def _note(text: str, sites: Iterable[Site]) -> Iterator[str]:
    named = list(dict.fromkeys(f"{site.node.name} ({site.node.type})" for site in sites))
    if named:
        yield f"{text}: {first_few(named, _OPS_NAMED)}."
