"""Joins the calls on an optimizer wrapper into steps.

A wrapper's user scales the loss, unscales the gradients and applies them in separate calls. Those
may lie in separate functions, and any of them may be missing:

    call      needs                                       leaves
    scale     nothing                                     credit for one update of each variable
    unscale   a scaled loss                               the verdict on the gradients
    finish    credit for its variables, and a verdict     one credit less

Two records say which calls were made. The `Tally` is Python's, and knows those of this graph or
thread. The `Notes` are tensors, and know those of other functions too, but only at run time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_lossscale._tf.calls import call_of
from tf_lossscale._tf.contexts import in_xla_context
from tf_lossscale._tf.ops import set_input
from tf_lossscale._tf.strategies import local_replica, users_thread
from tf_lossscale._tf.tapes import on_backward_pass
from tf_lossscale._tf.traces import at_end_of_trace, kept_on, open_graphs
from tf_lossscale._types import Gradient, Nest, Variable
from tf_lossscale.adapters.wrapper.courier import Courier
from tf_lossscale.adapters.wrapper.degrees import refuse_distorted
from tf_lossscale.adapters.wrapper.notes import SPENDERS, Notes
from tf_lossscale.adapters.wrapper.passes import (
    combined,
    missing_call,
    scale_for_a_wrapper,
    tensors_in,
    with_verdict,
)
from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.rules import Identity
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step import scaled_twice
from tf_lossscale.step.flight import Tally
from tf_lossscale.step.graphs import ancestors, descendants
from tf_lossscale.step.replicas import copies_of
from tf_lossscale.step.skipping import measured_by, values_of

_SUPERSEDED = "_tfls_has_unscaled_twin"
# Under XLA these may return their other input in place of a NaN.
_CLIPPING = ("ClipByValue", "Maximum", "Minimum", "Relu", "Relu6")


def _supersede(grads: Nest[Gradient]) -> None:
    """Marks scaled gradients as not to be applied, and refuses those that are not scaled."""
    for tensor in tensors_in(grads):
        if measured_by(tensor) is not None:
            raise ValueError(
                "These gradients are unscaled already, and would be divided by the scale twice. "
                "Pass the gradients of the scaled loss as they come from the tape."
            )
        setattr(tensor, _SUPERSEDED, True)


def _may_lose_nan(op: tf.Operation) -> bool:
    return (op.type in _CLIPPING or bool(call_of(op, op.type))) and "tfls_" not in op.name


class _Spender(NamedTuple):
    """The variables of one update: their ids for the tally, and the set's number for the notes."""

    keys: frozenset[int]
    number: int


class Handover:
    """The scale, unscale and apply calls of one wrapper.

    Args:
        scaler: The wrapper's scaler.
        scale_call: The name of the method that a user has to call on the loss.
        unscale_call: The name of the one for the gradients.
    """

    def __init__(self, scaler: LossScaler, scale_call: str, unscale_call: str) -> None:
        self._scaler, self._flights = scaler, scaler._flights
        self._scale_call, self._unscale_call = scale_call, unscale_call
        self._spenders: dict[frozenset[int], int] = {}
        self.courier = Courier(self._flights)

    def scale(self, loss: Nest[tf.Tensor]) -> Nest[tf.Tensor]:
        """The loss, or a nest of them, times the scale."""
        flight, notes = self._flights.here, self.courier.notes()
        if flight.tally.updates:
            flight.tally = Tally(is_whole=flight.tally.is_whole or tf.executing_eagerly())
        scaled = scale_for_a_wrapper(self._scaler, loss)
        scale = tf.constant(1.0) if flight.scale is None else flight.scale
        flight.notes = notes.scaled(scale, flight.loss_finite, self._nan_may_go())
        tally = flight.tally
        tally.scale, tally.scalings = flight.scale, tally.scalings + 1

        def watch(value: tf.Tensor) -> tf.Tensor:
            watched = on_backward_pass(value, lambda: setattr(tally, "usable", True))
            tally.usable |= watched is None
            return value if watched is None else scaled_twice.mark_scaled(watched)

        return tf.nest.map_structure(watch, scaled)

    def _nan_may_go(self) -> tf.Tensor:
        """Whether this function is compiled, and will turn out to clip what it has unscaled."""
        answer = tf.identity(False)
        if in_xla_context():
            graph = answer.graph

            def settle() -> None:
                if any(map(_may_lose_nan, descendants(kept_on(graph, self, list)))):
                    set_input(answer.op, 0, tf.constant(True))

            at_end_of_trace(graph, settle)
        return answer

    def _may_be_elsewhere(self) -> bool:
        """Whether a call that the tally lacks may be in another function, or outside any."""
        if self.courier.is_used or tf.executing_eagerly():
            return self.courier.is_used
        places = [*list(open_graphs())[1:], users_thread()]
        tallies = (self._flights.of(place)[local_replica()].tally for place in places)
        return any(one.scalings and not one.updates for one in tallies)

    def _require(
        self, name: str, is_tallied: bool, is_noted: Callable[[Notes], tf.Tensor] | None = None
    ) -> None:
        """Raises for a call that is missing: now if that is certain, and else at run time."""
        self.courier.notes()
        if is_tallied:
            return
        if not self._may_be_elsewhere():
            raise missing_call(name)
        if not tf.executing_eagerly():
            self.courier.connect()
        if is_noted is not None:
            self._confirm(is_noted(self._flights.here.notes), name)

    def _confirm(self, made: tf.Tensor, name: str) -> None:
        """Raises unless a call was `made`. XLA drops assertions, so there the step is skipped."""
        flight, checks = self._flights.here, []
        if tf.executing_eagerly():
            if not made:
                raise missing_call(name)
            return
        if not in_xla_context():
            checks.append(tf.debugging.Assert(made, [str(missing_call(name))]))
        with tf.control_dependencies(checks):
            scale = tf.where(made, flight.notes.scale, math.inf)
        flight.notes = flight.notes._replace(scale=scale)

    def _unscale(
        self, grads: Nest[Gradient], variables: Sequence[Variable] = ()
    ) -> tuple[Any, GradientStats]:
        """Unscales by the scale that the loss got, even if there has been an update since."""
        flight = self._flights.here
        if flight.tally.scalings and not flight.tally.usable:
            raise missing_call(self._scale_call)
        notes, scale = self.courier.notes(), None
        if not tf.executing_eagerly() and self.courier.is_used:
            scaled_twice.refuse_scaled_in_calls(tf.compat.v1.get_default_graph())
        if not isinstance(self._scaler.rule, Identity):
            _supersede(grads)
            refuse_distorted(
                tensors_in(grads), variables, self._scaler.state.scale, self._unscale_call
            )
            by_edge = flight.tally.is_whole and not tf.executing_eagerly()
            scale = flight.tally.scale if by_edge else notes.scale
        return self._scaler.unscale(grads, notes.loss, scale=scale)

    def unscale(self, grads: Nest[Gradient]) -> tuple[Any, GradientStats]:
        """The gradients at their true size. What was found in them is kept for `finish`."""
        self._require(self._scale_call, self._flights.here.tally.scalings > 0)
        grads, stats = self._unscale(grads)
        grads, flight = with_verdict(grads, stats), self._flights.here
        flight.notes, tally = flight.notes.unscaled(stats), flight.tally
        tally.unscalings += 1
        tally.passes = [stats] if tf.executing_eagerly() else [*tally.passes, stats]
        if in_xla_context():
            kept_on(tf.compat.v1.get_default_graph(), self, list).extend(tensors_in(grads))
        return grads, stats

    def _require_credit(self, variables: Sequence[Variable]) -> _Spender:
        """Raises unless a scaled loss is left for an update of these variables."""
        keys = frozenset(id(copies_of(variable)[0]) for variable in variables)
        number = self._spenders.setdefault(keys, len(self._spenders) % SPENDERS + 1)
        tally = self._flights.here.tally
        has_credit = all(tally.updates[key] < tally.scalings for key in keys)
        self._require(self._scale_call, has_credit, lambda notes: notes.pays(number))
        return _Spender(keys, number)

    def _spend(self, spender: _Spender) -> None:
        flight = self._flights.here
        flight.tally.updates.update(spender.keys)
        flight.notes = flight.notes.applied(spender.number)

    def finish(self, grads: Sequence[Gradient], variables: Sequence[Variable]) -> GradientStats:
        """Ends the step, and gives what unscaling found, before any clipping could hide it."""
        if any(hasattr(values_of(grad), _SUPERSEDED) for grad in grads):
            raise missing_call(self._unscale_call)
        spender, flight = self._require_credit(variables), self._flights.here
        self._require(self._unscale_call, flight.tally.unscalings > 0, Notes.is_unscaled)
        self._spend(spender)
        stats = self._verdict(grads)
        if flight.tally.is_whole or tf.executing_eagerly():
            return stats
        # Only the notes can tell of a call that is missing from another function.
        scale = flight.notes.scale
        amaxes = tf.where(tf.math.is_finite(scale), stats.per_tensor_amax, math.inf)
        return GradientStats.from_per_tensor_amax(amaxes, stats.loss_finite, scale)

    def _verdict(self, grads: Sequence[Gradient]) -> GradientStats:
        flight = self._flights.here
        tally, found = flight.tally, [measured_by(one) for one in tensors_in(grads)]
        if found and found[0] is not None and all(one is found[0] for one in found):
            return found[0]
        # All that one graph computes is one step. Elsewhere, a pass may be of a dropped batch.
        if tally.is_whole and len(tally.passes) == tally.unscalings:
            return combined(tally.passes)
        made = ancestors([one.op for one in tensors_in(grads)]) if in_xla_context() else ()
        return flight.notes.stats(nan_may_go=any(map(_may_lose_nan, made)))  # type: ignore[no-any-return]

    def unscale_and_finish(
        self, grads: Nest[Gradient], variables: Sequence[Variable]
    ) -> tuple[Any, GradientStats]:
        """Both in one call, which leaves nothing to be noted in between."""
        spender = self._require_credit(variables)
        results = self._unscale(grads, variables)
        self._spend(spender)
        return results
