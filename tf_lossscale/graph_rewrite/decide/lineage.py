"""Which gradients reach which variables, by way of other variables too, and which are weights.

    gradient --> momentum --> weight --> the next forward pass

The trail ends at a weight. What the forward pass computes from one starts afresh.
"""

from __future__ import annotations

from tf_lossscale.graph_rewrite.decide.flow import NOTHING, Flow, Sources, merged
from tf_lossscale.graph_rewrite.view.masks import bits_of, union
from tf_lossscale.graph_rewrite.view.variables import Variable


class Lineage:
    """The written variables of a step, each under its bit in the flow.

    Attributes:
        variables: One copy of each, in the order of their first writes.
        sources: What each one's own writes are computed from.
        reached: The passes and gradients that arrive in each.
        weights: Those that a forward pass reads and a gradient arrives in.
    """

    def __init__(self, flow: Flow, *, in_session: bool) -> None:
        self.variables: dict[int, Variable] = {}
        self.sources: dict[int, Sources] = {}
        for write, sources in flow.effects.writes.items():
            bit = flow.bit(write.variable)
            self.variables.setdefault(bit, write.variable)
            self.sources[bit] = merged(self.sources.get(bit, NOTHING), sources)
        # A Session skips the forward pass, and so reads no weight, where no gradient needs it.
        self._watched = flow.effects.watched | flow.forward.direct | flow.trainable * in_session
        self._inner = flow.inner
        self.reached = {bit: Sources(s.passes, s.gradients) for bit, s in self.sources.items()}
        while True:
            self._carrying = union(bit for bit, one in self.reached.items() if one.passes)
            following = {bit: self._arriving(bit) for bit in self.reached}
            if following == self.reached:
                break
            self.reached = following
        self.weights = union(
            bit for bit in bits_of(self._carrying & self._watched) if self.passes_into(bit)
        )

    def passes_into(self, bit: int) -> int:
        """The passes that arrive in a variable, but for those that are part of a forward pass."""
        return self.reached[bit].passes & ~self._inner

    def passes_behind(self, sources: Sources) -> int:
        """The passes that arrive in one write, by way of slots and sums too."""
        slots = bits_of(sources.reads & self._carrying & ~self._watched)
        return (sources.passes | union(self.reached[bit].passes for bit in slots)) & ~self._inner

    def trained_from(self, gradients: int) -> list[Variable]:
        """The variables that a forward pass reads and that one of these gradients arrives in."""
        watched = bits_of(self._carrying & self._watched)
        return [self.variables[bit] for bit in watched if self.reached[bit].gradients & gradients]

    def _arriving(self, bit: int) -> Sources:
        read = self.sources[bit].reads & self._carrying & ~bit
        through = list(bits_of(read & ~self._watched))
        variable = self.variables[bit]
        if bit & self._watched and variable.trainable:
            # One weight may be updated from another, as from a velocity that the loss reads.
            others = bits_of(read & self._watched)
            through += [one for one in others if self.variables[one].spec == variable.spec]
        return merged(self.reached[bit], *(self.reached[one] for one in through))
