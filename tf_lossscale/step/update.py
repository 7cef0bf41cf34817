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

from tf_lossscale._tf.contexts import in_save_context, in_xla_context
from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.rules import Rule, transition
from tf_lossscale.step import seeds, servers
from tf_lossscale.step.records import AMAX_RECORD_SIZE, fingerprint, fit, pack_kinds
from tf_lossscale.step.replicas import copies_of
from tf_lossscale.step.skipping import EARLIER_GRADIENT, cond

_eager_lock = threading.Lock()
# A bfloat16 seed may round the scale up by half of this.
_ROUNDING = 1 + 2.0**-7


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

    def update(*, alone: bool, after: Sequence[tf.Tensor] = ()) -> tf.Tensor:
        copies, scales = _copies(state), []
        # Each replica's copy has a branch of its own, since one branch may not span devices.
        for copy in copies:
            with tf.device(copy.scale.device) if len(copies) > 1 else contextlib.nullcontext():
                one = _Update(rule, copy, stats, names, hold_on_bad_loss, after)
                scales.append(one.run(alone=alone))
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


def announce_skip(state: Any, *, unless: tf.Tensor | None = None) -> list[Any]:
    """Tells a later update of a skip, by naming the coming step as the last one skipped."""
    step = state.steps.read_value() + 1
    if unless is not None:
        step = tf.where(unless, state.last_skip_step.read_value(), step)
    return [_assign(copy.last_skip_step, step) for copy in _copies(state)]


class _Copy:
    """One replica's plain variables, under the names that a `ScalerState` gives them."""

    def __init__(self, state: Any, replica: int) -> None:
        self._state, self._replica = state, replica
        self.rule_variables = {
            field: copies_of(variable)[replica] for field, variable in state.rule_variables.items()
        }

    def read_rule_state(self) -> Any:
        return self._state.rule_state_type(*map(_read, self.rule_variables.values()))

    def __getattr__(self, name: str) -> tf.Variable:
        return copies_of(getattr(self._state, name))[self._replica]


def _copies(state: Any) -> list[_Copy]:
    # An export has one variable for all the replicas.
    count = 1 if in_save_context() else len(copies_of(state.scale))
    return [_Copy(state, replica) for replica in range(count)]


def _read(variable: tf.Variable) -> tf.Tensor:
    """`read_value`, less the `Identity` that it adds."""
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def _assign(variable: tf.Variable, value: Any) -> Any:
    return variable.assign(value, read_value=False)


def _add(variable: tf.Variable, amount: Any) -> Any:
    return variable.assign_add(amount, read_value=False)


def _assign_start(variable: tf.Variable, vector: tf.Tensor) -> Any:
    begin, end, strides = (tf.constant([at], tf.int64) for at in (0, vector.shape[0], 1))
    return tf.raw_ops.ResourceStridedSliceAssign(
        ref=variable.handle, begin=begin, end=end, strides=strides, value=vector
    )


def _waiting_for(ops: Iterable[Any]) -> Any:
    return tf.control_dependencies([] if tf.executing_eagerly() else tf.nest.flatten(ops))


def _after(writes: Iterable[Any], value: tf.Tensor) -> tf.Tensor:
    with _waiting_for(writes):
        return tf.identity(value)


class _Update:
    """One update. Each branch makes its own writes, and returns the scale that it leaves."""

    def __init__(
        self,
        rule: Rule,
        state: _Copy,
        stats: GradientStats,
        names: Sequence[str],
        hold_on_bad_loss: bool,
        after: Sequence[tf.Tensor],
    ) -> None:
        self._rule, self._state, self._stats, self._names = rule, state, stats, names
        self._hold_on_bad_loss = hold_on_bad_loss
        self._names_id = fingerprint(names)
        self._bounds = transition.usable_bounds(rule)
        one = tf.constant(1, tf.int64)
        # Only the ops that touch the state wait. Constants that waited could not be merged.
        with _waiting_for(after):
            self._stored = state.read_rule_state()
            self._counted = _add(state.steps, one)
        self._old = self._stored._replace(
            scale=transition.bounded(self._bounds, self._stored.scale, 1.0)
        )

    def run(self, *, alone: bool) -> tf.Tensor:
        """Builds the update. `alone` says that no other can run at the same time."""
        low, high = self._bounds
        if alone or low == high:
            with self._after_reading():
                scale = self._clean_or_skipped(self._propose)
        else:
            scale = self._routine_or_not()
        return _after(self._note_sizes(), scale)

    def _after_reading(self) -> Any:
        """A Session orders nothing by itself: every read has to precede every write."""
        return _waiting_for([self._counted, self._stored])

    def _propose(self) -> Any:
        return transition.typed_like(self._rule.on_finite(self._old, self._stats.amax), self._old)

    def _clean_or_skipped(self, propose: Callable[[], Any]) -> tf.Tensor:
        def clean() -> tf.Tensor:
            return self._put_in_force(transition.in_force(self._rule, propose(), self._old), 0)

        return cond(self._stats.finite, clean, self._skipped)

    def _routine_or_not(self) -> tf.Tensor:
        """A routine step is clean, leaves the scale alone, and adds 0 or 1 to each count."""
        proposed, variables = self._propose(), self._state.rule_variables
        changed = {
            field: value
            for field, value in proposed._asdict().items()
            if field != "scale" and value is not getattr(self._old, field)
        }
        gains = {
            field: value - getattr(self._old, field)
            for field, value in changed.items()
            if value.dtype == tf.int64
        }
        is_routine = self._stats.finite & tf.equal(proposed.scale, self._stored.scale)
        if gains:
            bits = functools.reduce(tf.bitwise.bitwise_or, gains.values())
            is_routine &= tf.equal(tf.bitwise.bitwise_and(bits, -2), 0)

        def routine() -> tf.Tensor:
            writes = [
                _add(variables[field], gains[field])
                if field in gains
                else _assign(variables[field], value)
                for field, value in changed.items()
            ]
            return _after([writes, _assign(self._state.fruitless_skips, 0)], self._old.scale)

        with self._after_reading():
            return cond(is_routine, routine, lambda: self._clean_or_skipped(lambda: proposed))

    def _put_in_force(self, new: Any, fruitless: Any) -> tf.Tensor:
        writes = list(map(_assign, self._state.rule_variables.values(), new))
        return _after([writes, _assign(self._state.fruitless_skips, fruitless)], new.scale)

    def _skipped(self) -> tf.Tensor:
        state, stats, old = self._state, self._stats, self._old
        record = [
            _add(state.skipped_steps, 1),
            _assign(state.last_skip_step, _read(state.steps)),
            _assign(state.last_skip_loss_finite, stats.loss_finite),
            _assign(state.last_skip_kinds, pack_kinds(stats.per_tensor_amax)),
            _assign(state.last_skip_names, self._names_id),
        ]
        blamed = stats.loss_finite if self._hold_on_bad_loss else tf.constant(True)
        late = self._is_late()

        def back_off() -> tf.Tensor:
            new = transition.after_overflow(self._rule, old, self._capped_scale())
            fruitless = _read(state.fruitless_skips) + 1
            lowered = new.scale < old.scale
            return self._put_in_force(new, tf.where(lowered, tf.zeros_like(fruitless), fruitless))

        def hold() -> tf.Tensor:
            # A scale of the user's own may be too high for good, which has to end in a stall.
            answered = blamed & late & seeds.was_read(stats.scale)
            return _after(_add(state.fruitless_skips, tf.cast(~answered, tf.int64)), old.scale)

        return _after(record, cond(blamed & ~late, back_off, hold))

    def _is_late(self) -> tf.Tensor:
        """Whether the scale has been lowered since this step read it."""
        used = self._stats.scale
        late = (used > self._old.scale * _ROUNDING) & tf.not_equal(
            used, seeds.SMALLEST_FLOAT16_SCALE
        )
        # Stats that come from no unscaling say 1.
        return late if seeds.was_read(used) else late & tf.not_equal(used, 1.0)

    def _capped_scale(self) -> tf.Tensor:
        """A float16 loss caps the scale in use. Backing off from above would change nothing."""
        scale, cap = self._old.scale, seeds.LARGEST_FLOAT16_SCALE
        return tf.where(tf.equal(self._stats.scale, cap), tf.minimum(scale, cap), scale)

    def _note_sizes(self) -> list[Any]:
        """What summaries and traces show of the latest step."""
        state, stats = self._state, self._stats
        used = stats.scale if seeds.was_read(stats.scale) else self._capped_scale()
        # Only the entries that have a name are ever shown, so the rest can stay as they are.
        named = sum(name != EARLIER_GRADIENT for name in self._names)
        size = min(max(stats.per_tensor_amax.shape.num_elements() or 1, named), AMAX_RECORD_SIZE)
        names_id = tf.constant(self._names_id, tf.int64)
        amaxes = _assign_start(state.last_amaxes, fit(stats.per_tensor_amax, size))
        with _waiting_for([self._counted]):
            return [
                amaxes,
                _assign(state.last_scale, used),
                _assign(state.last_amax, stats.amax),
                _assign(state.last_names, names_id),
            ]
