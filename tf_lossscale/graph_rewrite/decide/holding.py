"""What a skipped step does to each variable that the step writes, decided by data flow.

    cursor --> batch --> forward pass --> gradient --> momentum --> weight --> average
    CURSOR                    |                      FROM_GRADIENT   WEIGHT   FROM_WEIGHT
                              v                                        ^
                      moving mean: STATE                   count: COUNTER

Where no edge tells, as of a count that nothing reads, `writers` says whose a variable is.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Collection
from typing import NamedTuple

from tf_lossscale.graph_rewrite.decide.flow import BATCH, MADE, ZERO_FILLED, Flow, Sources
from tf_lossscale.graph_rewrite.decide.lineage import Lineage
from tf_lossscale.graph_rewrite.decide.writers import metric_calls, optimizer_calls
from tf_lossscale.graph_rewrite.view.masks import bits_of, disjoint, union


class Reason(enum.Enum):
    """Why a variable is treated as it is. The first that applies decides."""

    ADVANCED = "is written: it is in `advance`"
    GLOBAL_STEP = "is written: it is the global step"
    PROTECTED = "keeps its value: it is in `protect`"
    WEIGHT = "keeps its value: it is a weight"
    FROM_GRADIENT = "keeps its value: it is written from a gradient"
    FROM_WEIGHT = "keeps its value: it follows a weight"
    CURSOR = "is written: it picks the batch or a random draw"
    COUNTER = "keeps its value: the update reads it"
    OPTIMIZER = "keeps its value: the optimizer writes it"
    GRADIENTS_METRIC = "keeps its value: it belongs to a metric of a gradient"
    LOSSES_METRIC = "keeps its value: it belongs to a metric that the loss reads"
    METRIC = "is written: it belongs to a metric"
    STATE = "stays finite: it is model state"
    UNRELATED = "is written: nothing ties it to the update"


class Decision(NamedTuple):
    """A reason, and the passes on whose overflow the variable is looked after."""

    reason: Reason
    passes: int = 0


def decide_holding(
    flow: Flow,
    lineage: Lineage,
    scaled: int,
    protected: Collection[int] = (),
    advanced: Collection[int] = (),
) -> dict[int, Decision]:
    """A decision for each written variable's bit. `protected` and `advanced` hold their keys."""
    holding = _Holding(flow, lineage, scaled)
    decisions = holding.decide()
    for variable, _ in flow.effects.writes:
        bit = flow.bit(variable)
        if variable.key in advanced:
            decisions[bit] = Decision(Reason.ADVANCED)
        elif variable.key in protected and decisions[bit].reason is not Reason.GLOBAL_STEP:
            decisions[bit] = Decision(Reason.PROTECTED, scaled)
    return decisions


class _Holding:
    def __init__(self, flow: Flow, lineage: Lineage, scaled: int) -> None:
        self._flow, self._lineage, self._scaled = flow, lineage, scaled
        self._variables, self._sources = lineage.variables, lineage.sources
        self._batch = BATCH | flow.scalar_arguments & flow.forward.reads
        scalars = (v for v in flow.variables if v.spec.shape.rank == 0)
        self._scalars = flow.scalar_arguments | union(map(flow.bit, scalars))
        self._decided: dict[int, Decision] = {}
        self._held = 0
        self._overwritten = union(
            flow.bit(variable)
            for variable, op in flow.effects.writes
            if not op.type.startswith("AssignAdd")
        )

    def decide(self) -> dict[int, Decision]:
        rules = self._from_gradient, self._from_weight, self._cursor, self._idle_weight
        for rule in (*rules, self._beside_cursor):
            for bit in self._undecided():
                self._set(bit, rule(bit))
        self._hold_what_updates_read()
        self._hold_what_optimizers_write()
        self._keep_metrics_whole()
        for bit in self._undecided():
            self._set(bit, self._state(bit) or Decision(Reason.UNRELATED))
        return self._with_whole_updates()

    def _undecided(self) -> list[int]:
        return [bit for bit in self._variables if bit not in self._decided]

    def _set(self, bit: int, decision: Decision | None) -> None:
        if decision is not None:
            self._decided[bit] = decision
            self._held |= bit if decision.passes and decision.reason is not Reason.STATE else 0

    def _passes_of(self, variables: int) -> int:
        return union(self._decided[bit].passes for bit in bits_of(variables & self._held))

    def _from_gradient(self, bit: int) -> Decision | None:
        variable, sources = self._variables[bit], self._sources[bit]
        passes = self._lineage.passes_into(bit) & self._scaled
        if variable.is_global_step and not (passes and variable.spec.dtype.is_floating):
            return Decision(Reason.GLOBAL_STEP)
        if not passes:
            return None
        if not variable.trainable and self._comes_from_a_forward_pass(sources):
            passes = self._scaled  # As in adversarial training: a later batch can spoil it too.
        is_weight = bit & self._lineage.weights
        return Decision(Reason.WEIGHT if is_weight else Reason.FROM_GRADIENT, passes)

    def _comes_from_a_forward_pass(self, sources: Sources) -> bool:
        data = sources.direct & (self._batch | MADE) or sources.picking & self._flow.forward.picking
        return bool(data and sources.direct & self._lineage.weights)

    def _from_weight(self, bit: int) -> Decision | None:
        """A variable that follows weights and no data, such as their moving average."""
        sources, shape = self._sources[bit], self._variables[bit].spec.shape
        followed = sources.direct & self._held
        if not followed or sources.reads & BATCH:
            return None
        if all(self._variables[one].spec.shape == shape for one in bits_of(followed)):
            # A scalar argument may be a scalar model's batch. For an array it sets a rate.
            follows = shape.rank != 0 or not sources.reads & self._batch
        else:
            arrays = sources.reads & ~(bit | self._held | self._scalars)
            data = arrays or sources.reads & (self._batch | self._flow.forward.picking)
            follows = bool(followed & sources.updated) and not data
        return Decision(Reason.FROM_WEIGHT, self._passes_of(followed)) if follows else None

    def _cursor(self, bit: int) -> Decision | None:
        """Holding back what picks the batch would repeat a bad batch for ever."""
        picks = bit & (self._flow.forward.picking | self._flow.drawing)
        learns = self._sources[bit].reads & (BATCH | self._held)
        if picks and not (learns and self._variables[bit].spec.dtype.is_floating):
            return Decision(Reason.CURSOR)
        return None

    def _beside_cursor(self, bit: int) -> Decision | None:
        """A count that a cursor moves, as of epochs, would never make up for a missed turn."""
        read = list(bits_of(self._sources[bit].reads & ~bit))
        cursors = all(self._decided.get(one) == Decision(Reason.CURSOR) for one in read)
        if read and cursors and self._variables[bit].spec.dtype.is_integer:
            return Decision(Reason.CURSOR)
        return None

    def _idle_weight(self, bit: int) -> Decision | None:
        """A weight or slot whose gradient is zero-filled. Decay and momentum would move it."""
        variable, sources = self._variables[bit], self._sources[bit]
        if not variable.spec.dtype.is_floating or sources.reads & self._batch:
            return None
        slots = [
            one
            for one in bits_of(sources.direct & ~bit)
            if one in self._variables and self._variables[one].spec == variable.spec
        ]
        # A trainable scalar that follows only itself is more likely a count than a weight.
        like_weight = variable.trainable and (variable.spec.shape.rank != 0 or slots)
        if not (like_weight or sources.direct & ZERO_FILLED):
            return None
        reason = Reason.WEIGHT if variable.trainable else Reason.FROM_GRADIENT
        return Decision(reason, self._nearest_update(bit))

    def _nearest_update(self, bit: int) -> int:
        """The passes of the last weight that is written before a variable, or else of the next."""
        order = list(self._variables)
        at = order.index(bit)
        others = itertools.chain(reversed(order[:at]), order[at:])
        weight = next((one for one in others if one & self._lineage.weights & self._held), 0)
        return self._passes_of(weight) or self._scaled

    def _hold_what_updates_read(self) -> None:
        free = union(self._undecided())
        pending = list(bits_of(self._held))
        while pending:
            reader = pending.pop()
            sources, passes = self._sources[reader], self._decided[reader].passes
            read = sources.direct | sources.picking & ~self._flow.forward.reads
            for bit in bits_of(read & free):
                if passes & ~self._passes_of(bit):
                    self._set(bit, Decision(Reason.COUNTER, passes | self._passes_of(bit)))
                    pending.append(bit)

    def _hold_what_optimizers_write(self) -> None:
        """Plain SGD's count is read by nothing, so only who writes it tells whose it is."""
        free, weights = union(self._undecided()), self._lineage.weights & self._held
        for call in optimizer_calls(self._flow, weights, free) if free else ():
            for bit in bits_of(call.own):
                passes = self._passes_of(call.weights) or self._nearest_update(bit)
                self._set(bit, Decision(Reason.OPTIMIZER, passes | self._passes_of(bit)))

    def _with_whole_updates(self) -> dict[int, Decision]:
        """Passes whose updates share a slot or a counter are skipped together."""
        weights = self._lineage.weights
        read = union(self._sources[bit].reads for bit in bits_of(weights)) & ~weights
        groups = disjoint(
            passes
            for bit, (reason, passes) in self._decided.items()
            if bit & self._held and (bit & read or reason is Reason.OPTIMIZER)
        )
        return {
            bit: Decision(reason, passes | union(group for group in groups if group & passes))
            for bit, (reason, passes) in self._decided.items()
        }

    def _keep_metrics_whole(self) -> None:
        """No edge joins a metric's total to its count, but one call of the metric writes both."""
        free = union(self._undecided())
        weights = self._lineage.weights
        updates = weights | union(self._sources[bit].direct for bit in bits_of(weights))
        for call in metric_calls(self._flow, excluded=updates) if free else ():
            reason, passes = self._of_metric(call.variables)
            for bit in bits_of(call.variables & free):
                if passes or bit not in self._decided:
                    self._set(bit, Decision(reason, passes | self._passes_of(bit)))

    def _of_metric(self, variables: int) -> Decision:
        if variables & self._flow.forward.reads:  # As a baseline of rewards is.
            return Decision(Reason.LOSSES_METRIC, self._scaled)
        passes = self._passes_of(variables)
        return Decision(Reason.GRADIENTS_METRIC if passes else Reason.METRIC, passes)

    def _state(self, bit: int) -> Decision | None:
        """Any other numbers that a batch can spoil, but for a hand-made metric's total."""
        variable, sources = self._variables[bit], self._sources[bit]
        if not (variable.spec.dtype.is_floating and (sources.passes or sources.reads & ~bit)):
            return None
        unread = not bit & (self._flow.forward.reads | sources.direct)
        if unread and variable.spec.shape.rank == 0 and not bit & self._overwritten:
            return None
        return Decision(Reason.STATE, self._scaled)
