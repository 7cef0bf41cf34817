"""An analysis in words: names for the gradients, the plan, and what deserves a warning."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

import tensorflow as tf

from tf_lossscale._tf.functions import first_made
from tf_lossscale.graph_rewrite.decide.analysis import Analysis
from tf_lossscale.graph_rewrite.decide.holding import Reason
from tf_lossscale.graph_rewrite.decide.true_size import at_true_size, can_replace
from tf_lossscale.graph_rewrite.plan import AutocastPlan, HeavyOp, Plan, PlannedPass
from tf_lossscale.graph_rewrite.view.facts import ignores_scale, widens
from tf_lossscale.graph_rewrite.view.graph import Value
from tf_lossscale.graph_rewrite.view.origins import origin_of
from tf_lossscale.precision.narrowing import Choice
from tf_lossscale.precision.widening import left_in_half
from tf_lossscale.step.skipping import unique_names

_NARROW = (
    "These gradients leave their backward pass in float16, where small values are lost again once "
    "they are unscaled: {}. Differentiate with respect to float32 tensors, or cast the gradients "
    "to float32 in the function that computes them."
)
_TRUE_SIZE = (
    "These backward ops run at their true size in float16, where small gradients underflow, and "
    "have no float32 form: {}. Compute that part of the model in float32, or all of it, with "
    "`autocast=True`. The step's `plan` has the details."
)
_UNAPPLIED = (
    "The step {!r} returns or stores gradients that it does not apply. On overflow they are zeros, "
    "and whatever applies them cannot know to skip, so momentum and weight decay still move the "
    "weights. Apply them only `if scaler.last_applied:`, or compute and apply them in one step."
)


def gradient_names(analysis: Analysis) -> dict[Value, str]:
    """Each measured gradient's variable, where one weight alone is updated from it; else its op."""
    lineage = analysis.lineage
    weights = [b for b, v in lineage.variables.items() if b & lineage.weights or v.trainable]
    labels = unique_names([lineage.variables[bit].name for bit in weights])
    reached: dict[Value, list[tuple[int, str]]] = collections.defaultdict(list)
    for bit, label in zip(weights, labels, strict=True):
        for value in analysis.flow.gradients.members(lineage.reached[bit].gradients):
            reached[value].append((bit, label))
    names = {}
    for value in (value for region in analysis.root.spans for value in region.exits):
        fitting = reached[value]
        if len(fitting) > 1:
            shape = value.tensor.shape
            fitting = [one for one in fitting if lineage.variables[one[0]].spec.shape == shape]
        names[value] = fitting[0][1] if len(fitting) == 1 else value.tensor.name
    return names


def summarize(analysis: Analysis, names: dict[Value, str]) -> Plan:
    """The plan that users see."""
    root, variables = analysis.root, analysis.lineage.variables
    frames = list(root.walk())
    home = {region: frame for frame in frames for region in frame.passes}
    scaled = sorted(home, key=root.spans.__getitem__)
    guards = [(analysis.flow.bit(v), guard) for f in frames for v, guard in f.guards.items()]
    guarded = {bit for bit, guard in guards if not guard.mends}
    mended = {bit for bit, guard in guards if guard.mends}
    copied = {bit for bit, guard in guards if guard.early}
    labels = dict(zip(variables, unique_names([v.name for v in variables.values()]), strict=True))

    def why(bit: int) -> str:
        reason, passes = analysis.decisions[bit]
        if not passes or reason is Reason.STATE or bit in guarded:
            return reason.value
        if bit in mended and not analysis.options.zero:
            return "stays finite: it is written between steps"
        zeroed = analysis.options.zero
        return "is written: gradients are zeroed" if zeroed else "is written: it is in no step"

    return Plan(
        backward_passes=tuple(
            PlannedPass(
                home[region].name,
                tuple(seed.node.name for seed in region.seeds),
                tuple(names[value] for value in region.results),
            )
            for region in scaled
        ),
        guarded_variables=tuple(label for bit, label in labels.items() if bit in guarded),
        copied_variables=tuple(label for bit, label in labels.items() if bit in copied),
        unscaled=tuple(region.first.name for region in analysis.unscaled()),
        updates=sum(bool(frame.owned) for frame in frames),
        islands=tuple(
            _describe([n.op for n in island]) for region in scaled for island in region.islands
        ),
        reasons=tuple((label, why(bit)) for bit, label in labels.items()),
    )


def summarize_autocast(choices: Iterable[Choice]) -> AutocastPlan:
    """The part of the plan that autocast gives."""

    def described(choice: Choice) -> HeavyOp:
        op, origin = choice.op, origin_of(choice.op)
        place = None if origin is None else str(origin)
        return HeavyOp(op.type, op.name, place, choice.arithmetic, choice.why_not, choice.rehearsed)

    return AutocastPlan(tuple(map(described, choices)))


def concerns(analysis: Analysis, names: dict[Value, str]) -> Iterator[str]:
    """The warnings about a graph that is being rewritten."""
    scaled = analysis.flow.passes.members(analysis.scaled)
    narrow = [names[v] for region in scaled for v in region.results if v.dtype == tf.float16]
    narrow += [v.tensor.name for one in analysis.unscaled() for v in one.results if _is_rounded(v)]
    if narrow:
        yield _NARROW.format(", ".join(narrow))
    if halves := [_describe([op]) for op in _left_in_float16(analysis)]:
        yield _TRUE_SIZE.format("; ".join(dict.fromkeys(halves)))
    if not analysis.options.zero and analysis.leaves_gradients_unapplied():
        yield _UNAPPLIED.format(analysis.root.name)


def _is_rounded(gradient: Value) -> bool:
    """Whether the user's code reads a widened gradient in float16, other than to cast it up."""
    readers = [node for node, _ in gradient.consumers if not node.backward]
    harmless = all(widens(node) or ignores_scale(node) for node in readers)
    return gradient.dtype == tf.float16 and not (gradient.consumers and harmless)


def _left_in_float16(analysis: Analysis) -> Iterator[tf.Operation]:
    for frame in analysis.root.walk():
        if nodes := at_true_size(frame, analysis.library):
            yield from (node.op for node in nodes if not can_replace(frame, node))
            widened = [node.op for node in nodes if can_replace(frame, node)]
            yield from left_in_half(widened, {node.op for node in frame.body.live})


def _describe(ops: list[tf.Operation]) -> str:
    first, origin = ops[0], origin_of(first_made(ops[0]))
    more = f" and {len(ops) - 1} more" if len(ops) > 1 else ""
    return f"{first.type} {first.name!r}{more}" + (f", at {origin}" if origin else "")
