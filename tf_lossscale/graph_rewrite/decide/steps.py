"""Where training steps end, and so where the scale is updated.

A called function is a step of its own if it trains in a loop, if it is called again, or if it is
the only training under a condition. So is each round of a Python loop. Different functions, such
as a GAN's halves, share one step.
"""

from __future__ import annotations

import collections

from tf_lossscale.graph_rewrite.decide import rounds
from tf_lossscale.graph_rewrite.decide.flow import Flow
from tf_lossscale.graph_rewrite.decide.frames import Frame
from tf_lossscale.graph_rewrite.decide.lineage import Lineage
from tf_lossscale.graph_rewrite.view.masks import union


def settle_steps(root: Frame, flow: Flow, lineage: Lineage, scaled: int) -> None:
    """Gives each of the `scaled` passes to the frame in which its step ends."""
    steps = _Steps(flow, lineage, scaled)
    steps.settle_below(root)
    steps.end_in(root, scaled)
    for frame in root.walk():
        frame.passes = [region for region in frame.regions if flow.passes.bit[region] & scaled]
    _share_verdicts(root, flow, 0)
    for frame in list(root.walk()):
        if starts := rounds.boundaries(frame, flow, lineage, flow.passes.mask(frame.owned)):
            rounds.split(frame, flow, starts)


def shared_by_rounds(root: Frame, flow: Flow, lineage: Lineage, scaled: int) -> set[str]:
    """The functions whose gradients several rounds of a Python loop apply."""
    steps = _Steps(flow, lineage, scaled)
    names: set[str] = set()
    for frame in root.walk():
        shared = [one for one, sites in frame.call_sites.items() if len(sites) > 1]
        shared = [child for child in shared if not steps.training(child)]
        if shared and rounds.boundaries(frame, flow, lineage, scaled):
            names.update(child.name for child in shared)
    return names


def _share_verdicts(frame: Frame, flow: Flow, written_above: int) -> None:
    """A step whose gradients are also written outside it has to tell its caller of a skip."""
    writes = [item for nodes in flow.by_frame.get(frame, {}).values() for item in nodes.items()]
    for child, sites in frame.call_sites.items():
        outside = written_above | union(one.passes for node, one in writes if node not in sites)
        child.private &= not outside & flow.passes.mask(child.owned)
        _share_verdicts(child, flow, outside)


class _Steps:
    def __init__(self, flow: Flow, lineage: Lineage, scaled: int) -> None:
        self._flow, self._lineage = flow, lineage
        self._unsettled = scaled

    def end_in(self, frame: Frame, passes: int) -> None:
        regions = self._flow.passes.members(passes & self._unsettled)
        frame.owned = sorted(regions, key=frame.spans.__getitem__)
        self._unsettled &= ~passes

    def settle_below(self, frame: Frame) -> None:
        for child in frame.call_sites:
            self.settle_below(child)
        training = {child: self.training(child) for child in frame.call_sites}
        identities = {child: self._identity(child) for child in training if training[child]}
        calls: collections.Counter[object] = collections.Counter()
        for child, identity in identities.items():
            calls[identity] += len(frame.call_sites[child])
        for child, identity in identities.items():
            node = frame.call_sites[child][0]
            assert node.call is not None
            alone = all(span[0] == node.position for span in frame.spans.values())
            child.private = node.call.kind == "loop" or calls[identity] > 1
            repeats = rounds.boundaries(child, self._flow, self._lineage, training[child])
            if child.private or repeats or (node.call.kind == "branch" and alone):
                self.end_in(child, training[child])

    def training(self, frame: Frame) -> int:
        """The frame's passes, not yet part of a step, from which it writes weights."""
        passes = union(
            self._lineage.passes_behind(sources)
            for variable, nodes in self._flow.by_frame.get(frame, {}).items()
            if self._flow.bit(variable) & self._lineage.weights
            for sources in nodes.values()
        )
        return passes & self._flow.passes.mask(frame.spans) & self._unsettled

    def _identity(self, frame: Frame) -> object:
        """Equal for two traces of one function on the same variables, whatever it is called."""
        written = self._flow.by_frame[frame]
        trained = (v.key for v in written if self._lineage.passes_into(self._flow.bit(v)))
        first = min(frame.spans, key=frame.spans.__getitem__)
        return frozenset(trained), first.first.stack.users_lines
