"""The update op: one step's verdict moves the rule's state and the scaler's counts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.rules import Rule, transition
from tf_lossscale.step.records import AMAX_RECORD_SIZE, fingerprint, fit, pack_kinds
from tf_lossscale.step.seeds import LARGEST_FLOAT16_SCALE


def update_op(
    rule: Rule,
    state: Any,
    stats: GradientStats,
    names: Sequence[str],
    *,
    hold_on_bad_loss: bool,
) -> tf.Tensor:
    """Assigns the state that follows `stats`, on which all replicas must already agree.

    `state` is a scaler's `ScalerState`. Returns the new scale, which waits for the assignments.
    """
    old = state.read_rule_state()
    step = state.steps.read_value() + 1
    names_id = tf.constant(fingerprint(names), tf.int64)
    # A float16 loss caps the scale in use. Backing off from above the cap would change nothing.
    capped = tf.equal(stats.scale, LARGEST_FLOAT16_SCALE)
    used = tf.where(capped, tf.minimum(old.scale, LARGEST_FLOAT16_SCALE), old.scale)
    skip_record = (
        state.skipped_steps,
        state.last_skip_step,
        state.last_skip_loss_finite,
        state.last_skip_kinds,
        state.last_skip_names,
    )
    old_record = [variable.read_value() for variable in skip_record]
    fruitless = state.fruitless_skips.read_value()

    def clean() -> tuple[Any, tf.Tensor, list[tf.Tensor]]:
        new = transition.after_clean_step(rule, old, stats.amax)
        return new, tf.zeros_like(fruitless), old_record

    def overflow() -> tuple[Any, tf.Tensor, list[tf.Tensor]]:
        new = transition.after_overflow(rule, old, used)
        if hold_on_bad_loss:
            new = transition.choose(stats.loss_finite, new, old)
        still_fruitless = tf.where(new.scale < old.scale, tf.zeros_like(fruitless), fruitless + 1)
        kinds = pack_kinds(stats.per_tensor_amax)
        return new, still_fruitless, [old_record[0] + 1, step, stats.loss_finite, kinds, names_id]

    new, fruitless, record = tf.cond(stats.finite, clean, overflow)
    assignments = [
        *zip(state.rule_variables.values(), new, strict=True),
        *zip(skip_record, record, strict=True),
        (state.fruitless_skips, fruitless),
        (state.steps, step),
        (state.last_scale, used),
        (state.last_amax, stats.amax),
        (state.last_amaxes, fit(stats.per_tensor_amax, AMAX_RECORD_SIZE)),
        (state.last_names, names_id),
    ]
    # A Session orders nothing by itself: every read above has to precede every write.
    with tf.control_dependencies([new.scale, step, used]):
        writes = [variable.assign(value, read_value=False) for variable, value in assignments]
    with tf.control_dependencies([] if tf.executing_eagerly() else [tf.group(writes)]):
        return tf.identity(new.scale)
