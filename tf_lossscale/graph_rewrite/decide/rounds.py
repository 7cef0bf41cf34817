"""Steps that a Python loop has written out one after another in one graph.

    forward, backward, update | forward, backward, update | ...

A round begins where the same lines differentiate again, after the weights have been updated,
and the same variables are updated once more.
Micro-batches update no weight in between, and the two passes of a sharpness-aware step are not
the same lines, so neither is split.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools

from tf_lossscale.graph_rewrite.decide.flow import Flow
from tf_lossscale.graph_rewrite.decide.frames import Frame
from tf_lossscale.graph_rewrite.decide.lineage import Lineage
from tf_lossscale.graph_rewrite.find.regions import Region
from tf_lossscale.graph_rewrite.view.graph import Node
from tf_lossscale.graph_rewrite.view.masks import union


@dataclasses.dataclass(frozen=True)
class _Run:
    """One run of a pass, or of a call that holds it. `lines` are the user's that lead there."""

    region: Region
    start: int
    end: int
    lines: tuple[str, ...]


def _runs(frame: Frame, flow: Flow, scaled: int) -> list[_Run]:
    runs = [_Run(one, *frame.spans[one], one.first.stack.users_lines) for one in frame.regions]
    runs += [
        _Run(region, node.position, node.position, node.stack.users_lines)
        for node in frame.children
        for child in frame.below(node)
        for region in child.spans
    ]
    chosen = (run for run in runs if flow.passes.bit[run.region] & scaled)
    return sorted(chosen, key=lambda run: run.start)


def boundaries(frame: Frame, flow: Flow, lineage: Lineage, scaled: int) -> list[int]:
    """The positions at which a frame's second and later rounds begin."""
    runs = _runs(frame, flow, scaled)
    if len(runs) < 2 or not frame.body.graph.building_function:
        return []
    passes: dict[Node, int] = collections.defaultdict(int)
    trained: dict[Node, int] = collections.defaultdict(int)
    for variable, nodes in flow.by_frame.get(frame, {}).items():
        for node, sources in nodes.items():
            passes[node] |= sources.passes & scaled
            trained[node] |= flow.bit(variable) if lineage.passes_behind(sources) else 0
    first_forward_pass = [node for node in passes if node.position < runs[0].start]
    found, begun = [], [runs[0]]
    for at, run in enumerate(runs[1:]):
        between = [node for node in passes if runs[at].end < node.position < run.start]
        updated = union(trained[node] for node in between)
        again = union(trained[node] for node in passes if node.position > run.end)
        repeats = run.lines and any(one.lines == run.lines for one in begun)
        if repeats and updated & lineage.weights and not updated & ~again:
            boundary = _after_update(between, first_forward_pass)
            coming = flow.passes.mask(one.region for one in runs[at + 1 :])
            ended = flow.passes.mask(one.region for one in begun) & ~coming
            # A gradient that is used beyond its round needs a verdict that covers both.
            if not any(passes[node] & ended for node in passes if node.position >= boundary):
                found.append(boundary)
                begun = []
        begun.append(run)
    return found


def _after_update(between: list[Node], of_first_forward_pass: list[Node]) -> int:
    """Past the writes between two passes, less those that the next forward pass makes."""
    forward = {node.stack.users_lines for node in of_first_forward_pass}
    trailing = [node for node in between if node.stack.users_lines not in forward]
    return max(node.position for node in trailing or between) + 1


def split(frame: Frame, flow: Flow, starts: list[int]) -> None:
    """Gives a frame its `rounds`."""
    for start, end in itertools.pairwise([0, *starts, len(frame.body.nodes)]):
        extent = range(start, end)
        spans = {region: span for region, span in frame.spans.items() if span[0] in extent}
        part = Frame(
            frame.body,
            frame.name,
            frame.xla,
            frame.variables,
            regions=[region for region in frame.regions if region in spans],
            children={n: below for n, below in frame.children.items() if n.position in extent},
            spans=spans,
            passes=[region for region in frame.passes if region in spans],
            owned=[region for region in frame.owned if region in spans],
            private=frame.private,
            extent=extent,
        )
        flow.by_frame[part] = {
            variable: own
            for variable, nodes in flow.by_frame[frame].items()
            if (own := {node: one for node, one in nodes.items() if node.position in extent})
        }
        frame.rounds.append(part)
