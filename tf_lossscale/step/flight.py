"""The record of a step in flight, from the scaling of its loss until its update.

Each thread, graph and replica has its own. So another thread or worker may move the scale at any
time, and a record ends with the graph or thread that it belongs to.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.contexts import is_eager
from tf_lossscale._tf.control_flow import in_v1_control_flow
from tf_lossscale._tf.strategies import local_replica, users_thread
from tf_lossscale._tf.tapes import tape_is_recording
from tf_lossscale._tf.traces import accompany, kept_on
from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.step import model_state
from tf_lossscale.step.kept import Kept
from tf_lossscale.step.skipping import in_session
from tf_lossscale.step.state import ScalerState

_UNKNOWN_SCALE = (
    "{} the scale at any time, and `unscale` cannot tell which one these gradients got. Call "
    "`scale` in the same function, or read `scale = scaler.loss_scale` once and pass "
    "`scale=scale` to both."
)


class Stage(enum.Flag):
    """What is waiting in a step. With micro-batches, both may be."""

    IDLE = 0
    SCALED = 1  #: A loss, for its gradients to be unscaled.
    UNSCALED = 2  #: Gradients, to be applied.


@dataclasses.dataclass(eq=False)
class Tally:
    """The calls on an optimizer wrapper. Each scaling pays for one update of each variable.

    Attributes:
        scale: What the latest loss got. A second loss's gradients may follow the update.
        usable: Whether a scaled loss was differentiated, or could have been out of our sight.
        passes: What each unscaling found. Eagerly only the latest is kept.
        is_whole: Whether these are all of the step's calls, and none was in another function.
    """

    scale: tf.Tensor | None = None
    scalings: int = 0
    unscalings: int = 0
    updates: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    usable: bool = False
    passes: list[GradientStats] = dataclasses.field(default_factory=list)
    is_whole: bool = True


@dataclasses.dataclass(eq=False)
class Flight:
    """One step.

    Attributes:
        scale: What its latest loss was multiplied by.
        loss_finite: Whether the losses that wait for unscaling are finite.
        inner_overflow: Whether a gradient overflowed that goes into a loss, as a penalty's does.
        unrecorded: Whether all that `apply(update=False)` has decided in this graph was applied.
        start: The `version` that the graph had when the step began.
        kept: Eagerly, the protected variables as they were then, by the id of each handle.
        is_modelled: Whether a Keras model is running the step, and looks after its state.
        others_updates: How many updates other threads had begun and ended when it was scaled.
        tally, notes: What a wrapper knows of it, while tracing and at run time.
    """

    stage: Stage = Stage.IDLE
    scale: tf.Tensor | None = None
    loss_finite: tf.Tensor | None = None
    inner_overflow: tf.Tensor | None = None
    unrecorded: tf.Tensor | None = None
    start: int = 0
    kept: dict[int, Kept] = dataclasses.field(default_factory=dict)
    is_modelled: bool = False
    others_updates: int | None = None
    tally: Tally = dataclasses.field(default_factory=Tally)
    notes: Any = None

    @property
    def has_scale(self) -> bool:
        """Whether a loss of this step got a scale that can be used from here."""
        if self.scale is None:
            return False
        return not (tf.is_symbolic_tensor(self.scale) and in_v1_control_flow(self.scale.op))

    def scale_to_share(self) -> tf.Tensor | None:
        """In a graph, all the losses of a step get the first one's scale."""
        shares = Stage.SCALED in self.stage and self.has_scale and not tf.executing_eagerly()
        return self.scale if shares else None

    def scaled(self, scale: tf.Tensor | None, loss_finite: tf.Tensor) -> None:
        """Notes a loss, and what it was multiplied by."""
        if self.scale_to_share() is not None and not in_session():
            loss_finite = loss_finite & self.loss_finite
        self.stage, self.scale, self.loss_finite = self.stage | Stage.SCALED, scale, loss_finite

    def unscaled(self, stats: GradientStats) -> GradientStats:
        """Notes a backward pass. A loss that an earlier one has spoilt is the scale's fault."""
        self.stage = Stage.UNSCALED
        earlier, self.inner_overflow = self.inner_overflow, None
        if earlier is not None:
            stats = stats._replace(loss_finite=stats.loss_finite | (earlier & ~stats.finite))
        if tape_is_recording():
            overflow = ~stats.finite & stats.loss_finite
            self.inner_overflow = overflow if earlier is None else overflow | earlier
        return stats

    def end(self, *, updated: bool = True) -> None:
        """Notes that gradients were applied."""
        self.inner_overflow = None
        if updated:
            self.stage = Stage.IDLE
            self.scale = self.loss_finite = self.others_updates = None


class Flights:
    """A scaler's steps in flight."""

    def __init__(self) -> None:
        self._eager: weakref.WeakKeyDictionary[threading.Thread, dict[int, Flight]]
        self._eager = weakref.WeakKeyDictionary()
        self._updates: collections.Counter[int] = collections.Counter()
        self._unrecorded = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Flights, ()

    def of(self, place: tf.Graph | threading.Thread) -> dict[int, Flight]:
        """The steps of a graph, or those that a thread runs eagerly, by replica."""
        if isinstance(place, tf.Graph):
            return kept_on(place, self, lambda: collections.defaultdict(Flight))
        flights = self._eager.get(place)
        if flights is None:
            flights = self._eager.setdefault(place, collections.defaultdict(Flight))
        return flights

    @property
    def here(self) -> Flight:
        """The step that the caller is working on."""
        place = users_thread() if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        return self.of(place)[local_replica()]

    def _others_updates(self) -> int:
        counts = dict(self._updates)
        return sum(counts.values()) - counts.get(users_thread().ident or 0, 0)

    def on_scaling(self) -> None:
        """To be called where a loss is scaled."""
        if tf.executing_eagerly():
            self.here.others_updates = self._others_updates()
        else:
            accompany(self._around_scaling)
            model_state.watch()

    def _around_scaling(self, call: Callable[[], Any]) -> Any:
        self.on_scaling()
        self.here.scale = None  # The latest loss is no longer one that was scaled here.
        return call()

    def on_updating(self, call: Callable[[], Any] = lambda: None) -> Any:
        """Makes an update, or any other change of the scale. So does each call of its function."""
        if not is_eager():
            # A step that ends with its function leaves nothing to note of its scaling.
            accompany(self.on_updating, instead_of=self._around_scaling)
            self.here.end()
            return call()
        thread = users_thread().ident or 0
        self._updates[thread] += 1
        try:
            return call()
        finally:
            self._updates[thread] += 1
            if self._eager:
                self.here.end()

    def on_second_read(self, call: Callable[[], Any] = lambda: None) -> Any:
        """To be called before unscaling by the scale in force, which has to be the loss's still."""
        if not tf.executing_eagerly():
            accompany(self.on_second_read)
        elif self.here.others_updates not in (None, self._others_updates()):
            raise unknown_scale("Another thread moves")
        return call()

    @property
    def expect_unrecorded(self) -> bool:
        """Whether some step has left the counting to a later update."""
        return self._unrecorded > 0

    def leave_unrecorded(self, applied: tf.Tensor) -> None:
        """Notes the verdict of `apply(update=False)`, which may skip for a reason of its own.

        Within a function it goes along an edge, where no other thread or worker can take it. Any
        other update learns of it from `update.announce_skip`.
        """
        flight = self.here
        self._unrecorded += flight.unrecorded is None
        # A Session may well run the update without this step.
        if not (tf.executing_eagerly() or in_session()):
            earlier = flight.unrecorded
            flight.unrecorded = applied if earlier is None else applied & earlier

    def with_unrecorded(self, stats: GradientStats, state: ScalerState) -> GradientStats:
        """`stats`, with an entry more that is infinite if they alone would hide such a skip."""
        flight = self.here
        applied, flight.unrecorded = flight.unrecorded, None
        self._unrecorded -= applied is not None
        if applied is None or self.expect_unrecorded:
            # In this order, another worker's skip between the reads cannot pass for a notice.
            with tf.control_dependencies([stats.finite]):
                last_skip = state.last_skip_step.read_value()
            with tf.control_dependencies([last_skip]):
                quiet = tf.not_equal(last_skip, state.steps.read_value() + 1)
            applied = quiet if applied is None else applied & quiet
        hidden = tf.where(stats.finite & ~applied, math.inf, 0.0)
        per_tensor = tf.concat([stats.per_tensor_amax, [hidden]], 0)
        return GradientStats.from_per_tensor_amax(per_tensor, stats.loss_finite, stats.scale)


def unknown_scale(who_moves: str) -> ValueError:
    """The error for gradients whose loss was scaled elsewhere, by a scale that may be gone."""
    return ValueError(_UNKNOWN_SCALE.format(who_moves))
