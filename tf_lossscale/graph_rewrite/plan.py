"""What the analysis decided: for the edit, and in words for the user."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from tf_lossscale.graph_rewrite.backward import BackwardPass
from tf_lossscale.graph_rewrite.variables import Variable
from tf_lossscale.graph_rewrite.view.graph import Body, Node, Value


@dataclasses.dataclass(frozen=True)
class PlannedPass:
    """A backward pass that is scaled.

    Attributes:
        graph: The function that it is in.
        seeds: The ops whose outputs are multiplied by the scale.
        gradients: What is unscaled: variables' names, or ops' where no variable is known.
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
        copied_variables: Those of them that are written before the verdict is known, and so are
            copied on every step.
        unscaled: The first op of each group of backward ops that is left unscaled.
        updates: How many update ops were added: one for each training step in the graph.
    """

    backward_passes: tuple[PlannedPass, ...]
    guarded_variables: tuple[str, ...]
    copied_variables: tuple[str, ...]
    unscaled: tuple[str, ...]
    updates: int

    def __str__(self) -> str:
        lines = []
        for number, found in enumerate(self.backward_passes, 1):
            lines.append(
                f"Backward pass {number}, in {found.graph}, from {', '.join(found.seeds)}:"
            )
            lines += [f"  gradient {name}" for name in found.gradients]
        lines.append(f"Guarded variables: {len(self.guarded_variables)}")
        copied = set(self.copied_variables)
        lines += [f"  {name}{' (copied)' * (name in copied)}" for name in self.guarded_variables]
        lines += [f"Left unscaled: the backward ops from {name}" for name in self.unscaled]
        return "\n".join([*lines, f"Updates of the scale: {self.updates}"])


def joined(plans: Sequence[Plan]) -> Plan:
    """One plan for graphs that were rewritten one by one."""
    return Plan(
        tuple(found for plan in plans for found in plan.backward_passes),
        tuple(name for plan in plans for name in plan.guarded_variables),
        tuple(name for plan in plans for name in plan.copied_variables),
        tuple(name for plan in plans for name in plan.unscaled),
        sum(plan.updates for plan in plans),
    )


@dataclasses.dataclass(eq=False)
class Guard:
    """Keeps one variable as it was when any of `passes` overflows.

    `early` means that some write comes before the verdict, so the variable has to be copied.
    """

    handle: Value
    passes: tuple[BackwardPass, ...]
    writes: list[Node]
    early: bool


@dataclasses.dataclass(eq=False)
class Frame:
    """The edits in one graph: the outermost, or a private copy of a function for one call.

    Attributes:
        passes: This graph's own backward passes to scale.
        children: For each call that leads to more, a frame or `None` for each of its functions.
        guards: The variables to keep on a skipped step.
        owned: The passes, here or below, that make up the training step which ends here.
        shares_verdict: Whether the caller guards writes of its own by the passes in `owned`.
        zeroed_together: Passes whose gradients are all zeroed when one of them overflows.
        spans: For each pass here or below, the positions in this graph where it starts and ends.
    """

    body: Body
    name: str
    xla: bool
    variables: dict[Value, Variable]
    passes: list[BackwardPass] = dataclasses.field(default_factory=list)
    children: dict[Node, list[Frame | None]] = dataclasses.field(default_factory=dict)
    guards: dict[Variable, Guard] = dataclasses.field(default_factory=dict)
    owned: list[BackwardPass] = dataclasses.field(default_factory=list)
    shares_verdict: bool = False
    zeroed_together: list[tuple[BackwardPass, ...]] = dataclasses.field(default_factory=list)
    spans: dict[BackwardPass, tuple[int, int]] = dataclasses.field(default_factory=dict)

    def below(self, node: Node) -> list[Frame]:
        """The frames of one call."""
        return [frame for frame in self.children.get(node, ()) if frame is not None]

    def walk(self) -> Iterator[Frame]:
        """This frame and all below it."""
        yield self
        for node in self.children:
            for frame in self.below(node):
                yield from frame.walk()


@dataclasses.dataclass
class Analysis:
    """All that the edit needs.

    Attributes:
        root: The outermost frame.
        names: What to call each gradient.
        feeding: Passes whose gradients go into a later pass's loss.
        strategy: The strategy of the graph's variables, if any.
        unapplied: Whether gradients shaped like weights were found that train nothing.
        narrow: The gradients that have to be handed on in float16.
    """

    root: Frame
    plan: Plan
    names: dict[Value, str]
    feeding: set[BackwardPass]
    strategy: Any
    unapplied: bool
    narrow: list[str]
