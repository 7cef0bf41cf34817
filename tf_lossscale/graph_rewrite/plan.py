"""What the rewrite decided, in words for the user."""

from __future__ import annotations

import collections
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
class HeavyOp:
    """A matrix product or a convolution, or a gradient of one.

    Attributes:
        type: The op's type.
        name: The op's name.
        origin: The user's file and line, if the op has a stack.
        arithmetic: Its multiplications, in one round of any loop that it is in.
        reason: Why it is not float16; `None` if it is.
        rehearsed: Whether it is on a CPU, where it rounds to float16 around a float32 kernel.
    """

    type: str
    name: str
    origin: str | None
    arithmetic: int
    reason: str | None = None
    rehearsed: bool = False


@dataclasses.dataclass(frozen=True)
class AutocastPlan:
    """What autocast made of a graph's heavy ops. Print it."""

    ops: tuple[HeavyOp, ...] = ()

    @property
    def left(self) -> tuple[HeavyOp, ...]:
        """The heavy ops that are not float16."""
        return tuple(op for op in self.ops if op.reason)

    @property
    def share(self) -> float:
        """The part of the heavy ops' arithmetic that is float16, from 0 to 1."""
        narrowed = sum(op.arithmetic for op in self.ops if not op.reason)
        return narrowed and narrowed / sum(op.arithmetic for op in self.ops)

    def __str__(self) -> str:
        if not self.ops:
            return "Autocast: there is no matrix product or convolution to run in float16"
        lines = [
            f"Autocast: {self.share:.1%} of the heavy arithmetic is float16, in "
            f"{len(self.ops) - len(self.left)} of {len(self.ops)} ops"
        ]
        if rehearsed := sum(op.rehearsed for op in self.ops):
            lines.append(f"  {rehearsed} only rehearse it: on a CPU they round, and gain no speed")
        by_reason = collections.defaultdict(list)
        for op in self.left:
            place = f", at {op.origin}" if op.origin else ""
            by_reason[op.reason].append(f"    {op.type} {op.name!r}{place}")
        for reason, ops in by_reason.items():
            lines += [f"  Left as it was, since {reason}:", *ops]
        return "\n".join(lines)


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
        autocast: What autocast did; `None` if it is off.
    """

    backward_passes: tuple[PlannedPass, ...]
    guarded_variables: tuple[str, ...]
    copied_variables: tuple[str, ...]
    unscaled: tuple[str, ...]
    updates: int
    islands: tuple[str, ...] = ()
    reasons: tuple[tuple[str, str], ...] = ()
    autocast: AutocastPlan | None = None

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
        lines.append(f"Updates of the scale: {self.updates}")
        return "\n".join([*lines, str(self.autocast)] if self.autocast else lines)


def joined(plans: Sequence[Plan]) -> Plan:
    """One plan for graphs that were rewritten one by one."""
    summed = [field.name for field in dataclasses.fields(Plan) if field.name != "autocast"]
    columns = ([getattr(plan, name) for plan in plans] for name in summed)
    whole = Plan(*(sum(column[1:], column[0]) for column in columns))
    parts = [plan.autocast.ops for plan in plans if plan.autocast]
    return dataclasses.replace(whole, autocast=AutocastPlan(sum(parts, ()))) if parts else whole
