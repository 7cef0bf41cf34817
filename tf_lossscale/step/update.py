"""The update op: one step's verdict moves the rule's state and the scaler's counts.

Threads and workers may run it at once. Python, XLA and a parameter server each let one update in
at a time. An ordinary function or Session has no lock that is cheap enough, so there the counts
move by atomic additions, and the scale is written only by a step that changes it.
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
from tf_lossscale.step import seeds, servers
from tf_lossscale.step.records import AMAX_RECORD_SIZE, fingerprint, fit, pack_kinds
from tf_lossscale.step.skipping import EARLIER_GRADIENT, cond, in_session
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


def _out_of_line(fn: Callable[[], tf.Tensor]) -> tf.Tensor:
    """Calls `fn`. TensorFlow visits each op of a branch that it does not take, but not a call's."""
    if in_session():
        return fn()
    function = tf.function(fn, autograph=False, experimental_attributes={"_noinline": True})
    return function.get_concrete_function()()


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
        self._stats, self._names, self._hold_on_bad_loss = stats, names, hold_on_bad_loss
        self._names_id = fingerprint(names)

    def run(self, *, alone: bool, after: Sequence[tf.Tensor]) -> tf.Tensor:
        """Builds the update. `alone` says that no other can run at the same time."""
        draft = None
        # Only the ops that touch the state wait. Constants that waited could not be merged.
        with _waiting_for(after):
            if in_xla_context():
                self._store = draft = Draft(
                    self._store, sorted(self._store.slots.keys() - _ONLY_WRITTEN)
                )
            stored = self._read_rule_state()
        old = self._usable(stored)
        if alone:
            with _waiting_for(stored):
                scale = self._clean_or_skipped(old)
        else:
            scale = self._routine_or_not(stored, old)
        sizes = self._sizes(old)
        with _waiting_for(stored):
            writes = [self._store.assign(sizes), draft.commit() if draft else []]
        return _after(writes, scale)

    def _read_rule_state(self) -> Any:
        values = self._store.read(self._state.rule_keys)
        return self._state.rule_state_type(*(values[key] for key in self._state.rule_keys))

    def _usable(self, stored: Any) -> Any:
        return stored._replace(scale=self._state.bounded(stored.scale, 1.0))

    def _propose(self, old: Any) -> Any:
        return transition.typed_like(self._rule.on_finite(old, self._stats.amax), old)

    def _routine_or_not(self, stored: Any, old: Any) -> tf.Tensor:
        """A routine step is clean, leaves the scale alone, and adds 0 or 1 to each count."""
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

        def rare() -> tf.Tensor:
            # Reading again costs a routine step less than handing each field into this branch.
            again = self._read_rule_state()
            with _waiting_for(again):
                return self._clean_or_skipped(self._usable(again))

        # A Session orders nothing by itself: every read has to precede every write.
        with _waiting_for(stored):
            return cond(is_routine, routine, lambda: _out_of_line(rare))

    def _clean_or_skipped(self, old: Any) -> tf.Tensor:
        def clean() -> tf.Tensor:
            return self._put_in_force(transition.in_force(self._rule, self._propose(old), old), 0)

        store = self._store
        with _waiting_for([store.add({"steps": 1}), store.assign({"last_names": self._names_id})]):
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

    def _sizes(self, old: Any) -> dict[str, tf.Tensor]:
        """What summaries and traces show of the latest step."""
        stats = self._stats
        # Only the entries that have a name are ever shown, so the rest can stay as they are.
        named = sum(name != EARLIER_GRADIENT for name in self._names)
        size = min(max(stats.per_tensor_amax.shape.num_elements() or 1, named), AMAX_RECORD_SIZE)
        return {
            "last_scale": stats.scale if seeds.was_read(stats.scale) else self._capped(old.scale),
            "last_amax": stats.amax,
            "last_amaxes": fit(stats.per_tensor_amax, size),
        }
