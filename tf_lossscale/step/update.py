"""The update op: one step's verdict moves the rule's state and the scaler's counts.

Threads and workers may run it at once. Python, XLA and a parameter server each let one update in
at a time. An ordinary function or Session has no lock that is cheap enough, so there the counts
move by atomic additions, and the scale is written only by a step that changes it. The
cheapest of three ways that fits a step is taken:

    _counted_or_not  -->  _routine_or_not  -->  _read_and_run
    no rule is run        additions only        anything
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.contexts import in_xla_context
from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.rules import Rule, transition
from tf_lossscale.rules.base import Counting
from tf_lossscale.step import seeds, servers
from tf_lossscale.step.records import AMAX_RECORD_SIZE, fingerprint, fit, pack_kinds
from tf_lossscale.step.skipping import cond
from tf_lossscale.step.state import ScalerState
from tf_lossscale.step.store import Draft, Store

_eager_lock = threading.Lock()
# A bfloat16 seed may round the scale up by half of this.
_ROUNDING = 1 + 2.0**-7
_ONLY_WRITTEN = {"last_scale", "last_amax", "last_amaxes"}


def update_op(
    rule: Rule,
    state: ScalerState,
    stats: GradientStats,
    names: Sequence[str],
    *,
    hold_on_bad_loss: bool,
) -> tf.Tensor:
    """Assigns the state that follows `stats`, on which all replicas must already agree.

    Returns the new scale, which waits for the assignments.
    """

    def update(*, alone: bool, after: Sequence[tf.Tensor] = ()) -> tf.Tensor:
        stores, scales = state.store.copies(), []
        # Each replica's copy has a branch of its own, since one branch may not span devices.
        for store in stores:
            device = store.slots["scale"].variable.device
            with tf.device(device) if len(stores) > 1 else contextlib.nullcontext():
                one = _Update(rule, state, store, stats, names, hold_on_bad_loss)
                scales.append(one.run(alone=alone, after=after))
        return _after(scales[1:], scales[0]) if scales[1:] else scales[0]

    if tf.executing_eagerly():
        with _eager_lock:
            return update(alone=True)
    # The state is read as late as can be, since others may move it during the backward pass.
    verdict = [stats.finite, stats.loss_finite, stats.scale, stats.amax]
    if server := servers.server_of(state.scale):
        with tf.control_dependencies([*verdict, stats.per_tensor_amax]):
            return servers.one_at_a_time(server, lambda: update(alone=True))
    return update(alone=in_xla_context(), after=verdict)


def announce_skip(state: ScalerState, *, unless: tf.Tensor | None = None) -> list[Any]:
    """Tells a later update of a skip, by naming the coming step as the last one skipped."""
    step = state.steps.read_value() + 1
    if unless is not None:
        step = tf.where(unless, state.last_skip_step.read_value(), step)
    return [store.assign({"last_skip_step": step}) for store in state.store.copies()]


def _waiting_for(ops: Iterable[Any]) -> Any:
    return tf.control_dependencies([] if tf.executing_eagerly() else tf.nest.flatten(ops))


def _after(writes: Iterable[Any], value: tf.Tensor) -> tf.Tensor:
    with _waiting_for(writes):
        return tf.identity(value)


class _Update:
    """One replica's update. Each branch makes its own writes, and returns the scale it leaves."""

    def __init__(
        self,
        rule: Rule,
        state: ScalerState,
        store: Store,
        stats: GradientStats,
        names: Sequence[str],
        hold_on_bad_loss: bool,
    ) -> None:
        self._rule, self._state, self._store = rule, state, store
        self._stats, self._hold_on_bad_loss = stats, hold_on_bad_loss
        self._names_id = fingerprint(names)

    def run(self, *, alone: bool, after: Sequence[tf.Tensor]) -> tf.Tensor:
        """Builds the update. `alone` says that no other can run at the same time."""
        counting = transition.counting_of(self._rule)
        draft = None
        if in_xla_context():
            fields = sorted(self._store.slots.keys() - _ONLY_WRITTEN)
            self._store = draft = Draft(self._store, fields)
        sizes = self._sizes(after)
        # A Session orders nothing by itself: every read has to precede every write.
        after = [*after, sizes["last_scale"]]
        if alone:
            scale = self._read_and_run(after)
        elif counting is not None and self._store.is_packed:
            scale = self._counted_or_not(counting, after)
        else:
            scale = self._routine_or_not(after)
        return _after([self._store.assign(sizes), draft.commit() if draft else []], scale)

    def _read_rule_state(self, after: Sequence[tf.Tensor]) -> Any:
        # Only the ops that touch the state wait. Constants that waited could not be merged.
        with _waiting_for(after):
            values = self._store.read(self._state.rule_keys)
        return self._state.rule_state_type(*(values[key] for key in self._state.rule_keys))

    def _usable(self, stored: Any) -> Any:
        return stored._replace(scale=self._state.bounded(stored.scale, 1.0))

    def _read_scale(self, after: Sequence[tf.Tensor] = ()) -> tf.Tensor:
        with _waiting_for(after):
            stored = self._store.read(["scale"])["scale"]
        return self._state.bounded(stored, 1.0)

    def _out_of_line(self, branch: Callable[[Sequence[tf.Tensor]], tf.Tensor]) -> tf.Tensor:
        """TensorFlow visits each op of a branch that it does not take, but none behind a call."""
        if not self._store.is_packed:
            return branch(())
        options = {"autograph": False, "experimental_attributes": {"_noinline": True}}
        return tf.function(lambda: branch(()), **options).get_concrete_function()()

    def _propose(self, old: Any) -> Any:
        return transition.typed_like(self._rule.on_finite(old, self._stats.amax), old)

    def _counted_or_not(self, counting: Counting, after: Sequence[tf.Tensor]) -> tf.Tensor:
        """Most steps of most rules only count. Those cost one comparison and one addition."""
        key_of = dict(zip(self._state.rule_state_type._fields, self._state.rule_keys, strict=True))
        ranges = {key_of[field]: ends for field, ends in counting.while_within.items()}
        ranges |= {"fruitless_skips": (0, 0), "last_names": (self._names_id, self._names_id)}
        with _waiting_for(after):
            only_counts = self._store.are_within(ranges)

        def count() -> tf.Tensor:
            gains = dict.fromkeys(["steps", *(key_of[field] for field in counting.counters)], 1)
            return _after(self._store.add(gains), self._read_scale())

        only_counts &= self._stats.finite
        return cond(only_counts, count, lambda: self._out_of_line(self._routine_or_not))

    def _routine_or_not(self, after: Sequence[tf.Tensor]) -> tf.Tensor:
        """A routine step is clean, leaves the scale alone, and adds 0 or 1 to each count."""
        stored = self._read_rule_state(after)
        old = self._usable(stored)
        proposed, gains, others = self._propose(old), {}, {}
        for key, new, before in zip(self._state.rule_keys, proposed, old, strict=True):
            if key != "scale" and new is not before:
                if new.dtype == tf.int64:
                    gains[key] = new - before
                else:
                    others[key] = new
        is_routine = self._stats.finite & tf.equal(proposed.scale, stored.scale)
        if gains:
            bits = functools.reduce(tf.bitwise.bitwise_or, gains.values())
            is_routine &= tf.equal(tf.bitwise.bitwise_and(bits, -2), 0)

        def routine() -> tf.Tensor:
            counted = self._store.add({"steps": 1, **gains})
            noted = self._store.assign(
                {**others, "fruitless_skips": 0, "last_names": self._names_id}
            )
            return _after([counted, noted], old.scale)

        # Reading again costs a routine step less than handing each field into the other branch.
        with _waiting_for(stored):
            return cond(is_routine, routine, lambda: self._out_of_line(self._read_and_run))

    def _read_and_run(self, after: Sequence[tf.Tensor]) -> tf.Tensor:
        """Any step at all."""
        store, stored = self._store, self._read_rule_state(after)
        old = self._usable(stored)

        def clean() -> tf.Tensor:
            return self._put_in_force(transition.in_force(self._rule, self._propose(old), old), 0)

        with _waiting_for(stored):
            noted = [store.add({"steps": 1}), store.assign({"last_names": self._names_id})]
        with _waiting_for(noted):
            return store.cond(self._stats.finite, clean, lambda: self._skipped(old))

    def _put_in_force(self, new: Any, fruitless: Any) -> tf.Tensor:
        values = dict(zip(self._state.rule_keys, new, strict=True))
        return _after(self._store.assign({**values, "fruitless_skips": fruitless}), new.scale)

    def _skipped(self, old: Any) -> tf.Tensor:
        store, stats = self._store, self._stats
        record = {
            "last_skip_step": store.read(["steps"])["steps"],
            "last_skip_loss_finite": stats.loss_finite,
            "last_skip_names": self._names_id,
            "last_skip_kinds": pack_kinds(stats.per_tensor_amax),
        }
        writes = [store.add({"skipped_steps": 1}), store.assign(record)]
        blamed = stats.loss_finite if self._hold_on_bad_loss else tf.constant(True)
        late = self._is_late(old.scale)

        def back_off() -> tf.Tensor:
            new = transition.after_overflow(self._rule, old, self._capped(old.scale))
            fruitless = store.read(["fruitless_skips"])["fruitless_skips"] + 1
            lowered = new.scale < old.scale
            return self._put_in_force(new, tf.where(lowered, tf.zeros_like(fruitless), fruitless))

        def hold() -> tf.Tensor:
            # A scale of the user's own may be too high for good, which has to end in a stall.
            answered = blamed & late & seeds.was_read(stats.scale)
            return _after(store.add({"fruitless_skips": tf.cast(~answered, tf.int64)}), old.scale)

        return _after(writes, store.cond(blamed & ~late, back_off, hold))

    def _is_late(self, scale: tf.Tensor) -> tf.Tensor:
        """Whether the scale has been lowered since this step read it."""
        used = self._stats.scale
        late = (used > scale * _ROUNDING) & tf.not_equal(used, seeds.SMALLEST_FLOAT16_SCALE)
        # Stats that come from no unscaling say 1.
        return late if seeds.was_read(used) else late & tf.not_equal(used, 1.0)

    def _capped(self, scale: tf.Tensor) -> tf.Tensor:
        """A float16 loss caps the scale in use. Backing off from above would change nothing."""
        cap = seeds.LARGEST_FLOAT16_SCALE
        return tf.where(tf.equal(self._stats.scale, cap), tf.minimum(scale, cap), scale)

    def _sizes(self, after: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
        """What summaries and traces show of the latest step."""
        used = self._stats.scale
        return {
            "last_scale": used if seeds.was_read(used) else self._capped(self._read_scale(after)),
            "last_amax": self._stats.amax,
            "last_amaxes": fit(self._stats.per_tensor_amax, AMAX_RECORD_SIZE),
        }
