"""What the rewrite decided, in words for the user."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class PlannedPass:
    """A backward pass that is scaled.

    Attributes:
        graph: The function that it is in.
        seeds: The ops whose outputs it starts from.
        gradients: What leaves it: variables' names, or ops' where no variable is known.
    """

    graph: str
    seeds: tuple[str, ...]
    gradients: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Plan:
    """What the rewrite found in a graph. Print it.

    Attributes:
        backward_passes: The passes that are scaled, in order.
        guarded_variables: The variables that a skipped step leaves as they were.
        copied_variables: The variables that are copied on every step, as they are written before
            the verdict is known.
        unscaled: The first op of each backward pass that runs at true size as a whole.
        updates: How many update ops were added: one for each training step in the graph.
        islands: The parts of scaled passes that run at true size.
        reasons: Each variable that the step writes, with what a skip does to it and why.
    """

    backward_passes: tuple[PlannedPass, ...]
    guarded_variables: tuple[str, ...]
    copied_variables: tuple[str, ...]
    unscaled: tuple[str, ...]
    updates: int
    islands: tuple[str, ...] = ()
    reasons: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        lines = []
        for number, found in enumerate(self.backward_passes, 1):
            lines.append(
                f"Backward pass {number}, in {found.graph}, from {', '.join(found.seeds)}:"
            )
            lines += [f"  gradient {name}" for name in found.gradients]
        lines += [f"Island at true size: {island}" for island in self.islands]
        lines += [f"At true size: the backward pass from {name}" for name in self.unscaled]
        lines.append("On a skipped step:")
        copied = set(self.copied_variables)
        lines += [f"  {name} {why}{' (copied)' * (name in copied)}" for name, why in self.reasons]
        return "\n".join([*lines, f"Updates of the scale: {self.updates}"])


def joined(plans: Sequence[Plan]) -> Plan:
    """One plan for graphs that were rewritten one by one."""
    columns = ([getattr(plan, field.name) for plan in plans] for field in dataclasses.fields(Plan))
    return Plan(*(sum(column[1:], column[0]) for column in columns))
