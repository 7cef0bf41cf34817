"""Taking over the state of another library's scaler."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_lossscale._types import Session
from tf_lossscale.config.checkpoints import CheckpointContents, ForeignState
from tf_lossscale.rules import LogMax, Rule, Tolerance, rule_name
from tf_lossscale.scaler import LossScaler

_NAMES_SHOWN = 12
# In bits. Three such deviations each way are more than float16's whole range.
_WIDEST_DEVIATION = 8.0


def import_state(
    scaler: LossScaler,
    checkpoint_path: str | os.PathLike[str],
    *,
    key: str | None = None,
    session: Session | None = None,
) -> ForeignState:
    """Takes over the scale and the counter from another scaler's TensorFlow checkpoint.

    It reads the wrappers of Keras 3, Keras 2 and `tf.compat.v1`, and OpenSeq2Seq's two rules.

    >>> theirs = tf.train.Checkpoint(dynamic_scale=tf.Variable(256.0), step_counter=tf.Variable(7))
    >>> scaler = tfls.LossScaler()
    >>> tfls.import_state(scaler, theirs.write("old")).writer
    'Keras 3'
    >>> float(scaler.loss_scale)
    256.0

    Args:
        scaler: The scaler to set. The scale is clamped to its rule's bounds.
        checkpoint_path: A checkpoint's prefix, a directory for its latest one, or a SavedModel.
        key: Part of the name of the scale to take, where the checkpoint has several.
        session: The Session, for a scaler in a TensorFlow 1 graph.

    Returns:
        What was found.

    Raises:
        ValueError: There is not exactly one usable scaler. Nothing has been changed.
    """
    if not isinstance(scaler, LossScaler):
        raise TypeError(
            f"scaler must be a LossScaler, but is a {type(scaler).__name__}. For a wrapper or a "
            "rewritten step, pass its `.scaler`."
        )
    # This refuses a scaler that cannot be reached from here, before anything is written.
    scaler.report(session)
    contents = CheckpointContents(checkpoint_path)
    everything = list(contents.scalers())
    found = [one for one in everything if one.key == key]
    found = found or [one for one in everything if (key or "") in one.key]
    where = os.fspath(checkpoint_path)
    if not everything:
        raise ValueError(f"{where} holds no other library's loss scaler. {_describe(contents)}")
    if len(found) != 1:
        listed = "; ".join(f"{one.key} ({one.writer}, scale {one.scale:g})" for one in everything)
        matching = "" if key is None else f" matching {key!r}"
        raise ValueError(
            f"Expected one loss scaler{matching} in {where}, but found {len(found)}. Choose one "
            f"of these with key=: {listed}."
        )
    (state,) = found
    if not (0 < state.scale < math.inf and all(map(math.isfinite, state.averages.values()))):
        raise ValueError(
            f"The scaler at {state.key} in {where} has collapsed: its scale is {state.scale:g}, "
            "or its averages are not finite. Start with a fresh scaler."
        )
    take_over(scaler, state, session)
    return state


def take_over(scaler: LossScaler, state: ForeignState, session: Session | None = None) -> None:
    """Sets the scale and those of the rule's fields that mean the same. The others start afresh."""
    rule = scaler.rule
    fields = _initial_fields(rule)
    if isinstance(rule, LogMax) and (rule.legacy_overflow or not _saw_overflow(state.averages)):
        fields.update(state.averages)
    if state.good_steps is not None:
        good_steps = state.good_steps
        if state.writer.startswith("OpenSeq2Seq"):
            # Its count runs on through each growth.
            good_steps %= getattr(rule, "growth_interval", good_steps + 1)
        fields["step" if isinstance(rule, Tolerance) else "good_steps"] = good_steps
    low, high = scaler.state.bounds
    values = {f"rule_{rule_name(rule)}/{field}": value for field, value in fields.items()}
    scaler.state.load({**values, "scale": min(max(state.scale, low), high)}, session)


def take_over_if_usable(scaler: LossScaler, state: ForeignState | None) -> None:
    """`take_over`, but a scale that has collapsed to 0 or inf is better replaced by a fresh one."""
    if state is not None and 0 < state.scale < math.inf:
        take_over(scaler, state)


def _initial_fields(rule: Rule) -> dict[str, Any]:
    with tf.Graph().as_default():  # The scaler's own graph may be finalized.
        values = {
            name: tf.get_static_value(x) for name, x in rule.initial_state()._asdict().items()
        }
    return {name: value for name, value in values.items() if value is not None}


def _saw_overflow(averages: Mapping[str, float]) -> bool:
    """Whether OpenSeq2Seq's sample for an overflow, 2 ** 16, still distorts these averages.

    They would pin the scale at its floor for thousands of steps.
    """
    weight = 1 - averages.get("beta2_power", 1.0)
    if weight <= 0:
        return False
    variance = averages["slow_square"] / weight - (averages["slow_mean"] / weight) ** 2
    return variance > _WIDEST_DEVIATION**2


def _describe(contents: CheckpointContents) -> str:
    if any(name.endswith("/fruitless_skips") for name in contents.names):
        return "It holds tf_lossscale's own, which is restored like any other variable."
    names = [name for name in contents.names if not name.startswith("_CHECKPOINTABLE")]
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"Its variables are: {', '.join(names[:_NAMES_SHOWN])}{more}."
