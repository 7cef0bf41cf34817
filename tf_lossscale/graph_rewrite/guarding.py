"""Decides which variables a skipped step has to keep, and by which passes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from tf_lossscale.graph_rewrite.flow import Flow
from tf_lossscale.graph_rewrite.masks import bits_of, disjoint, union
from tf_lossscale.graph_rewrite.variables import Variable
from tf_lossscale.graph_rewrite.view.graph import Value

_ITERATIONS = re.compile(r"(.*/)?iter(ations?)?")


def guarded_variables(
    flow: Flow, variables: Mapping[Value, Variable], passes: int
) -> dict[Value, int]:
    """For each variable that belongs to the update, those of `passes` that it belongs to."""
    written = {
        handle: held
        for handle, held in flow.held.items()
        if handle in variables and not variables[handle].is_global_step
    }
    direct = {handle: held & passes for handle, held in written.items() if held & passes}
    guarded = dict(direct)
    by_bit = {flow.bit[handle]: handle for handle in written}
    _add_averages(flow, variables, written, guarded)
    _add_counters(flow, written, by_bit, guarded)
    _add_optimizer_state(flow, variables, written, guarded)
    # A collective op hides the edge from one replica's gradient to another replica's weight.
    by_mirror: dict[int, int] = {}
    for handle, mask in guarded.items():
        by_mirror[variables[handle].mirror] = by_mirror.get(variables[handle].mirror, 0) | mask
    return {h: by_mirror[variables[h].mirror] for h in written if variables[h].mirror in by_mirror}


def tied_by_weights(guarded: dict[Value, int], shared: Iterable[Value]) -> dict[Value, int]:
    """Makes one step of optimizers that share a weight, since it can only be put back whole."""
    groups = disjoint(guarded[weight] for weight in shared)
    return {h: mask | union(g for g in groups if g & mask) for h, mask in guarded.items()}


def _add_averages(
    flow: Flow,
    variables: Mapping[Value, Variable],
    written: dict[Value, int],
    guarded: dict[Value, int],
) -> None:
    """Variables that follow a weight of their shape and no batch, such as its moving average."""
    batch = sum(
        bit
        for value, bit in flow.bit.items()
        if value not in variables and value.tensor.shape.rank != 0
    )
    weights = {flow.bit[handle]: handle for handle in flow.trained if handle in guarded}
    all_weights = sum(weights)
    for handle, held in written.items():
        if handle not in guarded and not held & batch:
            shape = variables[handle].spec.shape
            followed = [weights[bit] for bit in bits_of(held & all_weights)]
            if followed and all(variables[weight].spec.shape == shape for weight in followed):
                guarded[handle] = union(guarded[weight] for weight in followed)


def _add_counters(
    flow: Flow, written: dict[Value, int], by_bit: dict[int, Value], guarded: dict[Value, int]
) -> None:
    """Variables that the update reads and that the step writes without any gradient.

    One that picks the batch, such as a cursor, reaches a sparse update through its indices. Holding
    it back would repeat a bad batch for ever.
    """
    counters = sum(bit for bit, handle in by_bit.items() if handle not in guarded)
    pending = list(guarded)
    while pending:
        reader = pending.pop()
        held = written[reader]
        for bit in bits_of(held & counters & (held >> 1 | ~flow.forward)):
            counter = by_bit[bit]
            if guarded[reader] & ~guarded.get(counter, 0):
                guarded[counter] = guarded.get(counter, 0) | guarded[reader]
                pending.append(counter)


def _add_optimizer_state(
    flow: Flow,
    variables: Mapping[Value, Variable],
    written: dict[Value, int],
    guarded: dict[Value, int],
) -> None:
    """An optimizer's variables that no edge ties to its update, such as plain SGD's count.

    They are known by name, and go with the guarded write that comes last before theirs.
    """
    counts = (_ITERATIONS.fullmatch(variables[handle].name) for handle in written)
    scopes = tuple({count[1] for count in counts if count and count[1]})
    latest = 0
    writes = [(node.position, handle) for handle in written for node in flow.writes[handle]]
    for _, handle in sorted(writes, key=lambda write: (write[0], write[1] not in guarded)):
        name = variables[handle].name
        if handle in guarded:
            latest = guarded[handle]
        elif latest and (name.startswith(scopes) or _ITERATIONS.fullmatch(name)):
            guarded[handle] = latest
