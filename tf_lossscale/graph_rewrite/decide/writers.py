"""Which writes one call of an optimizer or of a metric makes, as no edge of the graph tells.

    optimizer.apply(...)     w -= rate * g     iterations += 1     an `OptimizerCall`
    mean.update_state(x)     total += x        count += 1          a `MetricCall`
    seen.assign_add(1)       seen += 1                             neither

The three counts look alike, and only the code that writes them differs. Variables are bits here,
as in the flow.
"""

from __future__ import annotations

import dataclasses
import re

from tf_lossscale.graph_rewrite.decide.flow import Flow, Write
from tf_lossscale.graph_rewrite.view.stacks import Place

_ITERATIONS = re.compile(r"(.*/)?iter(ations?)?(_\d+)?")


@dataclasses.dataclass
class OptimizerCall:
    """One application of gradients.

    Attributes:
        weights: The weights that it updates.
        own: What else it writes, such as its count.
    """

    weights: int = 0
    own: int = 0


@dataclasses.dataclass
class MetricCall:
    """One update of a metric.

    Attributes:
        variables: What it writes, such as a total and a count.
        lines: Where it writes them.
    """

    variables: int = 0
    lines: set[Place] = dataclasses.field(default_factory=set)


def optimizer_calls(flow: Flow, weights: int, candidates: int) -> list[OptimizerCall]:
    """The updates of `weights` in order, each with those `candidates` that its optimizer writes.

    The first has no weights. It holds what an optimizer writes before any weight.
    """
    calls, open_call = [OptimizerCall()], None
    for write in flow.effects.writes:
        bit = flow.bit(write.variable)
        if bit & weights:
            caller = write.op.stack.optimizer_call
            if caller is None or caller != open_call:
                calls.append(OptimizerCall())
            calls[-1].weights |= bit
            open_call = caller
        elif bit & candidates and _is_an_optimizers(write):
            calls[-1].own |= bit
        if write.variable.spec.dtype.is_integer:
            open_call = None  # A count ends its call. A loop makes the next from the same line.
    return calls


def _is_an_optimizers(write: Write) -> bool:
    op = write.op
    if not op.stack.known:
        # A graph that was loaded from a file has only its names left.
        return _ITERATIONS.fullmatch(write.variable.name) is not None
    if op.stack.in_optimizer or write.variable.strategy is None:
        return op.stack.in_optimizer
    # A strategy writes in a thread of its own what a replica's thread has computed.
    source = op.inputs[-1].node
    while source.type == "Identity":
        source = source.inputs[0].node
    return source.stack.in_optimizer


def metric_calls(flow: Flow, excluded: int) -> list[MetricCall]:
    """The updates of metrics in order. None of the `excluded` variables is a metric's."""
    calls: list[MetricCall] = []
    open_call = None
    for variable, op in flow.effects.writes:
        bit = flow.bit(variable)
        may_be_one = not bit & excluded and (variable.summed or op.stack.in_metrics)
        caller = op.stack.metric_call if may_be_one else None
        if caller is not None:
            # A loop over metrics calls each from one line. The next begins with a repeat.
            if caller != open_call or op.stack.place in calls[-1].lines:
                calls.append(MetricCall())
            calls[-1].variables |= bit
            calls[-1].lines.add(op.stack.place)
        open_call = caller
    return calls
