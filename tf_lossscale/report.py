"""What a scaler has been doing, in plain Python values and in words."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf

from tf_lossscale.step.records import names_of, unpack_kinds
from tf_lossscale.step.seeds import nearest_representable
from tf_lossscale.step.skipping import EARLIER_GRADIENT
from tf_lossscale.step.state import check_format

_NAMES_SHOWN = 8
# A skip belongs to start-up while fewer steps than this have been applied.
_START_UP = 100
_FLOAT16_LARGEST = 65504.0
# With this few doublings left, the measured gradients are near enough to overflow to explain one.
_TIGHT_BITS = 6
# With this many left, the overflows that lowered the scale were not of gradients like these.
_SUNK_BITS = 12

_DIAGNOSE = "Call `tfls.diagnose` on a batch that is skipped"
_SINGULAR = "a gradient may be infinite at any scale, as that of a sqrt, log or norm at zero is"


@dataclasses.dataclass(frozen=True)
class Skip:
    """A skipped step.

    Attributes:
        step: Its number, counting from 1.
        cause: "overflow" or "non_finite_loss".
        variables: For each variable with a bad gradient, its name and "inf" or "nan". Those
            nearest the loss come first, since a bad value spreads from there to the input.
    """

    step: int
    cause: str
    variables: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Report:
    """A scaler's state. Its `str()` is a diagnosis, with advice that fits the cause."""

    scale: float
    steps: int
    skipped_steps: int
    stalled: bool
    last_skip: Skip | None
    advice: str

    def __str__(self) -> str:
        state = "Training has stalled" if self.stalled else "Loss scaling is running"
        lines = [
            f"{state}: {self.skipped_steps} of {self.steps} steps skipped, scale {self.scale:g}."
        ]
        if self.last_skip is not None:
            skip = self.last_skip
            lines.append(f"The last skip was step {skip.step}; its cause: {skip.cause}.")
            named = [f"{name} ({kind})" for name, kind in skip.variables.items()]
            if len(named) > _NAMES_SHOWN:
                named[_NAMES_SHOWN:] = [f"and {len(named) - _NAMES_SHOWN} more"]
            if named:
                lines.append(f"Bad gradients: {', '.join(named)}.")
        return "\n".join([*lines, self.advice]).strip()


def beside_its_diagnosis(report: Report) -> Report:
    """The report of a stall whose batch is diagnosed already, so that it does not ask for that."""
    advice = report.advice.replace(_DIAGNOSE, "See the batch's diagnosis")
    return dataclasses.replace(report, advice=advice)


class StalledError(FloatingPointError):
    """Most steps are being skipped, and the scale cannot help.

    Attributes:
        report: What the scaler has seen.
        batch: A batch of the stall, as the step takes it, or `None` if none was at hand.
        diagnosis: What `diagnose` says of that batch, or `None` if it could not.
    """

    def __init__(
        self, report: Report, explanation: str = "", batch: Any = None, diagnosis: Any = None
    ) -> None:
        super().__init__(report)
        self.report, self.batch, self.diagnosis = report, batch, diagnosis
        self._explanation = explanation

    def __str__(self) -> str:
        return f"{self.report}\n{self._explanation}".rstrip()


def fetch(scaler: Any, session: Any = None) -> dict[str, Any]:
    """Each of a scaler's variables by name, with the scale as a step would use it."""
    state = scaler.state
    is_eager = tf.executing_eagerly() and tf.compat.v1.executing_eagerly_outside_functions()
    if session is None and not is_eager:
        raise ValueError(
            "A scaler's values can be read only outside `tf.function`, or with `session=` for a "
            "TensorFlow 1 graph. Inside a graph, use the tensors `loss_scale`, `steps`, "
            "`skipped_steps` and `stalled`."
        )
    values = state.fetch(session)
    check_format(values["format_version"])
    scale = min(max(float(values["scale"]), state.bounds[0]), state.bounds[1])
    values["scale"] = nearest_representable(scale, scaler._scaling.seed_types)
    values["aborted"] = any(bool(values[n]) for n in values if n.endswith("/aborted"))
    values["skips_mostly"] = scaler._alarm.skips_mostly(values)
    return values


def is_stalled(values: Any, patience: int) -> Any:
    """Whether skips in a row make a stall, over tensors or plain values."""
    just_skipped = values["last_skip_step"] >= values["steps"]
    return (values["fruitless_skips"] >= patience) | (values["aborted"] & just_skipped)


def make_report(values: dict[str, Any], bounds: tuple[float, float], patience: int) -> Report:
    """The report on what `fetch` returned."""
    skip = None
    if values["skipped_steps"] > 0:
        names = names_of(int(values["last_skip_names"]))
        variables = {
            names[at] if at < len(names) else f"gradient {at}": kind
            for at, kind in unpack_kinds(values["last_skip_kinds"]).items()
        }
        if len(variables) > 1:
            variables.pop(EARLIER_GRADIENT, None)
        # Only a list from the user has that entry. It runs from the input to the loss, whereas
        # the rewrite's follows the backward pass.
        if EARLIER_GRADIENT in names:
            variables = dict(reversed(variables.items()))
        cause = "overflow" if values["last_skip_loss_finite"] else "non_finite_loss"
        skip = Skip(int(values["last_skip_step"]), cause, variables)
    stalled = bool(is_stalled(values, patience)) or values["skips_mostly"]
    return Report(
        scale=values["scale"],
        steps=int(values["steps"]),
        skipped_steps=int(values["skipped_steps"]),
        stalled=stalled,
        last_skip=skip,
        advice=_advice(skip, values, bounds, stalled),
    )


def _advice(
    skip: Skip | None, values: dict[str, Any], bounds: tuple[float, float], stalled: bool
) -> str:
    latest = skip is not None and skip.step == values["steps"]
    if not latest and values["last_scale"] > 0 and values["last_amax"] == 0:
        return (
            "Every gradient of the latest step was zero, so it learned nothing. Call "
            "`tfls.diagnose` on a batch, to see whether float16 lost them."
        )
    if skip is None:
        return ""
    if skip.cause == "non_finite_loss":
        state = "is broken" if latest else "broke on that step"
        return (
            f"The forward pass {state}, and no loss scale can mend that. {_DIAGNOSE}, to find "
            "the NaN or inf in the batch, or the op that makes one."
        )
    return _overflow_advice(skip, values, bounds, stalled)


def _headroom(values: dict[str, Any]) -> float | None:
    """How often the latest step's largest finite gradient could double at the current scale."""
    amaxes = np.append(values["last_amaxes"], values["last_amax"])
    largest = float(amaxes[np.isfinite(amaxes)].max(initial=0))
    return math.log2(_FLOAT16_LARGEST / (values["scale"] * largest)) if largest else None


def _overflow_advice(
    skip: Skip, values: dict[str, Any], bounds: tuple[float, float], stalled: bool
) -> str:
    latest, headroom = skip.step == values["steps"], _headroom(values)
    otherwise = f"{_DIAGNOSE} if that does not help: {_SINGULAR}."
    floor, ceiling = bounds
    if floor == ceiling:
        return (
            f"The gradients overflow at the fixed scale of {floor:g}. Use a dynamic rule such as "
            f"Backoff. {_DIAGNOSE}, to see which scales fit, if any."
        )
    at_floor = values["scale"] <= floor * (1 + 1e-6)
    if not latest and headroom is not None and headroom > _SUNK_BITS:
        sunk = "The scale has sunk"
        sunk = f"Overflows have sunk the scale to the floor of {floor:g}," if at_floor else sunk
        return (
            f"{sunk} far below what the measured gradients need: they would fit one "
            f"2^{headroom:.0f} times as large, and small ones may be lost. {_DIAGNOSE}: "
            f"{_SINGULAR}."
        )
    tight = headroom is not None and headroom <= _TIGHT_BITS
    if values["aborted"] and latest:
        way_out = f"Lower that. {otherwise}" if tight else f"{_DIAGNOSE}: {_SINGULAR}."
        return f"The rule gave up, as the scale reached `abort_scale`. {way_out}"
    if at_floor:
        stuck = latest and values["fruitless_skips"] > 0
        state = "The gradients overflow even at" if stuck else "Overflows have brought the scale to"
        way_out = _at_the_floor(skip, floor, headroom)
        return f"{state} the floor of {floor:g}. {way_out}"
    if stalled and values["skips_mostly"]:
        return f"Most steps overflow, though the rule lowers the scale. {_DIAGNOSE}: {_SINGULAR}."
    if stalled:
        return (
            "The rule is not lowering the scale in spite of the overflows. Lower its `hysteresis` "
            f"or `tolerance`, or raise `patience`. {otherwise}"
        )
    if values["scale"] < 1 and not tight:
        return f"Overflows have brought the scale below 1. {_DIAGNOSE}: {_SINGULAR}."
    start_up = skip.step - values["skipped_steps"] < _START_UP
    if latest or headroom is None:
        # A skipped step measures too little to tell a healthy overflow from a sinking scale.
        how = "At start-up the scale falls until it fits"
        how = how if start_up else "An occasional overflow is how the rule finds its limit"
        return f"{how}. {_DIAGNOSE} if the scale keeps falling."
    if start_up:
        return "Skips at start-up are normal: the scale starts high and falls until it fits."
    return "An occasional overflow is normal: it is how the rule finds the largest safe scale."


def _at_the_floor(skip: Skip, floor: float, headroom: float | None) -> str:
    example = f"for example with min_scale={min(floor, 1) / 1024:g}"
    if headroom is not None and headroom <= _TIGHT_BITS:
        return (
            f"Those that were measured are near float16's limit. Lower the floor, {example}. "
            f"{_DIAGNOSE} if that does not help."
        )
    unknown = f"The scaler cannot tell why: {_SINGULAR}. {_DIAGNOSE}."
    # Gradients that are merely too large give inf, and leave none that is finite and small.
    if headroom is None and floor >= 1 and "nan" not in skip.variables.values():
        return f"{unknown} Lower the floor only if that names a scale that fits."
    return unknown
