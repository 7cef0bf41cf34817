"""Names for the gradients, and the plan in words."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from tf_lossscale.graph_rewrite.flow import Flow, Sources
from tf_lossscale.graph_rewrite.masks import bits_of
from tf_lossscale.graph_rewrite.plan import Frame, Plan, PlannedPass
from tf_lossscale.graph_rewrite.view.graph import Node, Value
from tf_lossscale.step.skipping import unique_names


def gradient_names(root: Frame, flow: Flow, sources: Sources) -> dict[Value, str]:
    """Each gradient's variable, where one weight alone is updated from it; else its op."""
    written = {h: root.variables[h] for h in flow.writes if h in root.variables}
    # A Session skips the forward pass, and so reads no weight, where no gradient needs it.
    weights = {v.mirror: h for h, v in written.items() if h in flow.trained or v.trainable}
    order = sorted(weights.values(), key=lambda handle: flow.writes[handle][0].position)
    labels = dict(zip(order, unique_names([root.variables[h].name for h in order]), strict=True))
    reached: dict[object, list[Value]] = collections.defaultdict(list)
    for handle in order:
        for bit in bits_of(flow.held[handle] & sources.gradients):
            reached[sources.thing[bit]].append(handle)
    names = {}
    for frame in root.walk():
        for value in (value for found in frame.passes for value in found.exits):
            fitting = reached[value]
            if len(fitting) > 1:
                shape = value.tensor.shape
                fitting = [h for h in fitting if root.variables[h].spec.shape == shape]
            names[value] = labels[fitting[0]] if len(fitting) == 1 else value.tensor.name
    return names


def summarize(root: Frame, names: dict[Value, str], unscaled: Iterable[set[Node]]) -> Plan:
    """The plan that users see."""
    frames = list(root.walk())
    home = {found: frame for frame in frames for found in frame.passes}
    guards = [(variable, guard) for frame in frames for variable, guard in frame.guards.items()]
    copied = {variable.mirror for variable, guard in guards if guard.early}
    guarded = {variable.mirror: variable.name for variable, _ in guards}
    labels = dict(zip(guarded, unique_names(list(guarded.values())), strict=True))
    return Plan(
        backward_passes=tuple(
            PlannedPass(
                home[found].name,
                tuple(seed.value.node.name for seed in found.seeds),
                tuple(names[value] for value in found.exits),
            )
            for found in sorted(home, key=root.spans.__getitem__)
        ),
        guarded_variables=tuple(labels.values()),
        copied_variables=tuple(label for mirror, label in labels.items() if mirror in copied),
        unscaled=tuple(min(nodes, key=lambda node: node.position).name for nodes in unscaled),
        updates=sum(bool(frame.owned) for frame in frames),
    )
