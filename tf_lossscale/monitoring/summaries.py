"""The scale, the skips and the headroom, for TensorBoard."""

from __future__ import annotations

import math

import tensorflow as tf

from tf_lossscale._types import Session
from tf_lossscale.report import fetch
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step.records import names_of
from tf_lossscale.step.skipping import EARLIER_GRADIENT


def summary_values(
    scaler: LossScaler, *, per_variable: bool = False, session: Session | None = None
) -> dict[str, float]:
    """The scalars to plot, by tag.

    Headroom is how many more times the latest step's scaled gradients could have doubled in
    float16. A non-finite amax is left out, as is the headroom of a zero one.
    """
    values = fetch(scaler, session)
    scalars = {
        "loss_scale/scale": values["scale"],
        "loss_scale/skipped_steps": float(values["skipped_steps"]),
    }
    amaxes = {"loss_scale/{}": float(values["last_amax"])} if values["steps"] else {}
    if per_variable:
        for name, amax in zip(
            names_of(int(values["last_names"])), values["last_amaxes"], strict=False
        ):
            if name != EARLIER_GRADIENT:
                amaxes["loss_scale_{}/" + name] = float(amax)
    for tag, amax in amaxes.items():
        if math.isfinite(amax):
            scalars[tag.replace("{}", "amax", 1)] = amax
        if 0 < amax < math.inf:
            headroom = math.log2(float(tf.float16.max) / (amax * float(values["last_scale"])))
            scalars[tag.replace("{}", "headroom_bits", 1)] = headroom
    return scalars


def write_summaries(
    scaler: LossScaler, step: int | None = None, *, per_variable: bool = False
) -> None:
    """Writes `summary_values` to the default summary writer. Call it outside `tf.function`.

    `step` defaults to the scaler's own count.
    """
    # `tf.summary.scalar` needs TensorBoard installed, which TensorFlow no longer brings along.
    metadata = tf.compat.v1.SummaryMetadata(
        plugin_data={"plugin_name": "scalars"}, data_class="DATA_CLASS_SCALAR"
    )
    for tag, value in summary_values(scaler, per_variable=per_variable).items():
        at = scaler.steps if step is None else step
        tf.summary.write(tag, tf.constant(value, tf.float32), at, metadata)
