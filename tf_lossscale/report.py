"""What a scaler has been doing, in plain Python values and in words."""

from __future__ import annotations

import dataclasses
from typing import Any

import tensorflow as tf

from tf_lossscale.state import ScalerState, check_format
from tf_lossscale.step.records import names_of, unpack_kinds
from tf_lossscale.step.skipping import EARLIER_GRADIENT

_NAMES_SHOWN = 8
# A skip belongs to start-up while fewer steps than this have been applied.
_START_UP = 100


@dataclasses.dataclass(frozen=True)
class Skip:
    """A skipped step.

    Attributes:
        step: Its number, counting from 1.
        cause: "overflow" or "non_finite_loss".
        variables: For each variable with a bad gradient, its name and "inf" or "nan".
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


class StalledError(FloatingPointError):
    """Every step is being skipped, and the scale cannot help. `report` has the details."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def fetch(state: ScalerState, session: Any = None) -> dict[str, Any]:
    """Every variable's value by name, with the scale bounded as a step would see it."""
    variables = state.by_name
    if session is not None:
        values = session.run(variables)
    elif tf.executing_eagerly() and tf.compat.v1.executing_eagerly_outside_functions():
        values = {name: variable.numpy() for name, variable in variables.items()}
    else:
        raise ValueError(
            "A scaler's values can be read only outside `tf.function`, or with `session=` for a "
            "TensorFlow 1 graph. Inside a graph, use the tensors `loss_scale`, `steps`, "
            "`skipped_steps` and `stalled`."
        )
    check_format(values["format_version"])
    values["scale"] = min(max(float(values["scale"]), state.bounds[0]), state.bounds[1])
    values["aborted"] = any(bool(values[n]) for n in variables if n.endswith("/aborted"))
    return values


def is_stalled(values: Any, patience: int) -> Any:
    """The definition of a stall, over tensors or plain values."""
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
        cause = "overflow" if values["last_skip_loss_finite"] else "non_finite_loss"
        skip = Skip(int(values["last_skip_step"]), cause, variables)
    stalled = bool(is_stalled(values, patience))
    return Report(
        scale=values["scale"],
        steps=int(values["steps"]),
        skipped_steps=int(values["skipped_steps"]),
        stalled=stalled,
        last_skip=skip,
        advice="" if skip is None else _advice(skip, values, bounds, stalled),
    )


def _advice(skip: Skip, values: dict[str, Any], bounds: tuple[float, float], stalled: bool) -> str:
    latest = skip.step == values["steps"]
    if skip.cause == "non_finite_loss":
        state = "is broken" if latest else "broke on that step"
        return (
            f"The forward pass {state}, and no loss scale can mend that. Look for NaN or inf in "
            "the batch, activations above 65504, a log or a division near zero, or a softmax or "
            "loss computed in float16."
        )
    singular = (
        "If that does not help, a gradient is infinite at any scale: look for a sqrt, log, norm "
        "or division at zero behind these variables, or lower the learning rate."
    )
    floor, ceiling = bounds
    if values["aborted"] and latest:
        return f"The rule gave up, as the scale reached `abort_scale`. Lower that. {singular}"
    if floor == ceiling:
        return (
            f"The gradients overflow at the fixed scale of {floor:g}. Lower it, or use a "
            f"dynamic rule such as Backoff. {singular}"
        )
    if values["scale"] <= floor * (1 + 1e-6):
        stuck = latest and values["fruitless_skips"] > 0
        state = "The gradients overflow even at" if stuck else "Overflows have brought the scale to"
        return (
            f"{state} the floor of {floor:g}. Lower the floor, for example with "
            f"min_scale={min(floor, 1) / 1024:g}. {singular}"
        )
    if stalled:
        return (
            "The rule is not lowering the scale in spite of the overflows. Lower its `hysteresis` "
            f"or `tolerance`, or raise `patience`. {singular}"
        )
    if skip.step - values["skipped_steps"] < _START_UP:
        return "Skips at start-up are normal: the scale starts high and falls until it fits."
    return "An occasional overflow is normal: it is how the rule finds the largest safe scale."
