"""Says so when a run does not learn, however its steps are called.

A look at the scaler waits for the device. So the alarm counts calls, and looks only when a stall
could have come about since the last look.
"""

from __future__ import annotations

import functools
import math
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from tf_lossscale._tf.contexts import is_eager
from tf_lossscale._tf.sessions import before_fetching, running_session
from tf_lossscale._tf.traces import accompany, kept_on
from tf_lossscale._tf.writes import written_by
from tf_lossscale.step.graphs import ancestors
from tf_lossscale.step.replicas import copies_of
from tf_lossscale.step.skipping import in_session

T = TypeVar("T")

_ALL_ZERO = (
    "Every gradient has been zero for {} steps, at a scale of {:g}, so the model learns nothing. "
    "They may be too small for float16: try the rule 'adaptive', which raises the scale at once, "
    "and call `tfls.diagnose` on a batch."
)


class _Look(NamedTuple):
    steps: int
    skipped: int
    scale: float
    fruitless: int


_NO_LOOK = _Look(-1, 0, 0.0, 0)


class _Trend:
    """What the looks so far say about the steps between them.

    Attributes:
        lead: How many more steps were skipped than applied, of late. It is at most `patience`.
        since: The step at which that count was last 0.
        zero_since: The step since which every look has found all gradients zero.
    """

    def __init__(self) -> None:
        self.last = _NO_LOOK
        self.lead = self.since = 0
        self.zero_since: int | None = None
        self._lowest = math.inf

    def add(self, look: _Look, all_zero: bool, patience: int) -> None:
        last, self.last = look if self.last is _NO_LOOK else self.last, look
        if look.steps < last.steps:  # An earlier checkpoint was restored.
            last, self.lead, self.zero_since = look, 0, None
        gain = 2 * (look.skipped - last.skipped) - (look.steps - last.steps)
        # Skips that take the scale to a new low are its search, as at start-up.
        searching = look.scale < min(self._lowest, last.scale) or look.skipped == look.steps
        self.lead = min(max(self.lead + (min(gain, 0) if searching else gain), 0), patience)
        self._lowest = min(self._lowest, look.scale) if self.lead else look.scale
        self.since = self.since if self.lead else look.steps
        self.zero_since = (self.zero_since or look.steps) if all_zero else None


class Alarm:
    """Gives one `RuntimeWarning` for each stall of a scaler, and one for gradients that stay 0.

    Attributes:
        raises: Whether a stall raises `StalledError` instead.
    """

    def __init__(self, scaler: Any) -> None:
        self._scaler = scaler
        self.raises = False
        self._trend = _Trend()
        self._calls = 0
        self._due = 1
        self._steps_at_look = 0
        self._told_of_stall = self._told_of_zeros = False
        self._monitored = self._was_eager = self._is_witnessed = False
        self._witness: weakref.ref[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_witness": None}

    def witnessed_by(self, witness: object, call: Callable[[], T]) -> T:
        """Makes a call, and has a `Witness` explain a stall in its steps until others are run."""
        before, self._is_witnessed = self._is_witnessed, True
        self._witness = weakref.ref(witness)
        try:
            return call()
        finally:
            self._is_witnessed = before

    def error(self, report: Any, *, ends_run: bool) -> Exception | None:
        """The `StalledError` with its explanation, if the latest step had a witness."""
        witness = None if self._witness is None else self._witness()
        return None if witness is None else witness.error(self._scaler, report, ends_run=ends_run)

    def may_stall(self, steps: int) -> bool:
        """Whether the next call, of so many steps, could end in a stall that is noticed."""
        fruitless, patience = self._trend.last.fruitless, self._scaler.patience
        if not self._monitored:
            if self._calls + 1 < self._due or not tf.executing_eagerly():
                return False
            fruitless = int(self._scaler.state.fruitless_skips.numpy())
        return max(fruitless, self._trend.lead) >= max(patience - steps, min(patience - 1, 1))

    def skips_mostly(self, values: Mapping[str, Any]) -> bool:
        """Takes in the scaler's values, and says whether it has skipped most steps for long."""
        trend, patience = self._trend, self._scaler.patience
        steps, skipped = int(values["steps"]), int(values["skipped_steps"])
        look = _Look(steps, skipped, values["scale"], int(values["fruitless_skips"]))
        if look != trend.last:
            trend.add(look, bool(look.steps and values["last_amax"] == 0), patience)
        for_long = trend.lead >= patience and look.steps - trend.since >= 3 * patience
        return for_long and bool(values["last_skip_step"] >= look.steps)

    def on_update(self) -> None:
        """Counts an eager update, or from now on the runs of one in a graph."""
        if tf.executing_eagerly():
            self._count(eager=True)
        elif in_session():
            with tf.init_scope():
                self._watch_session(tf.compat.v1.get_default_graph())
        else:
            accompany(self._around_call)

    def _around_call(self, call: Callable[[], Any]) -> Any:
        results = call()
        if is_eager():
            self._count()
        return results

    def _watch_session(self, graph: tf.Graph) -> None:
        counters = {copy.handle for copy in copies_of(self._scaler.state.steps)}

        @functools.cache
        def trains(fetch: tf.Operation) -> bool:
            # An initializer or a restore assigns the count, where a step adds to it.
            writes = (op for op in ancestors([fetch]) if op.type != "AssignVariableOp")
            return any(handle in counters for op in writes for handle in written_by(op))

        def count(fetch: tf.Operation) -> None:
            if trains(fetch) and (session := running_session()) is not None:
                self._count(session)

        kept_on(graph, self, lambda: before_fetching(graph, count))

    def _count(self, session: Any = None, *, eager: bool = False) -> None:
        # A loop that goes on eagerly, as when debugging, is told again.
        if eager and not self._was_eager:
            self._was_eager, self._told_of_stall = True, self._monitored and self._told_of_stall
        self._calls += 1
        self._witness = self._witness if self._is_witnessed else None
        if self._calls >= self._due:
            self._monitored = False
            self.check(session)

    def check(self, session: Any = None) -> None:
        """Looks now, unless a monitor is doing so. Inside a graph there is nothing to see."""
        if self._monitored or not (session or (tf.executing_eagerly() and not in_session())):
            return
        report = self._scaler.report(session)
        self._plan_next_look(report)
        if report.stalled and self.raises:
            self._scaler.raise_if_stalled(session)
        if report.stalled and not self._told_of_stall:
            text = str(self.error(report, ends_run=False) or report)
            warnings.warn(text, RuntimeWarning, stacklevel=1)
        self._note(report)

    def leave_to_monitor(self, report: Any) -> None:
        """Leaves stalls to a monitor, for as long as that reads a report after each call."""
        self._calls, self._due, self._monitored = 0, 2, True
        self._note(report)

    def _note(self, report: Any) -> None:
        trend = self._trend
        self._told_of_stall = report.stalled or (self._told_of_stall and trend.lead > 0)
        zeros = 0 if trend.zero_since is None else report.steps - trend.zero_since + 1
        if zeros >= max(self._scaler.patience, 2) and not self._told_of_zeros:
            self._told_of_zeros = True
            warnings.warn(_ALL_ZERO.format(zeros, report.scale), RuntimeWarning, stacklevel=1)

    def _plan_next_look(self, report: Any) -> None:
        each = max((report.steps - self._steps_at_look) // max(self._calls, 1), 1)
        # That gradients stay zero can only be told by looking at each step's.
        following = self._trend.zero_since is not None and not self._told_of_zeros
        left = self._scaler.patience
        if not report.stalled or self.raises:
            left -= max(self._trend.last.fruitless, self._trend.lead)
        self._due = 1 if following else max(left // each, 1)
        self._calls, self._steps_at_look = 0, report.steps
