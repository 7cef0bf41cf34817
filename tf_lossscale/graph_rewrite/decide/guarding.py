"""Which frame looks after which writes. The innermost that knows the whole verdict does."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from tf_lossscale.graph_rewrite.decide.flow import Flow
from tf_lossscale.graph_rewrite.decide.frames import Frame, Guard, Passes
from tf_lossscale.graph_rewrite.decide.holding import Decision, Reason
from tf_lossscale.graph_rewrite.decide.passing import Passing
from tf_lossscale.graph_rewrite.view.graph import Node, Value, reach
from tf_lossscale.graph_rewrite.view.masks import disjoint, union
from tf_lossscale.graph_rewrite.view.variables import Variable

_WHOLE_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")


class Guarding:
    """Fills in the frames' guards.

    Args:
        flow: The step's data flow.
        decisions: What to do with each variable.
        zero: Whether an overflow only zeroes the gradients.
        distributed: Whether other replicas have to agree.
    """

    def __init__(
        self, flow: Flow, decisions: Mapping[int, Decision], *, zero: bool, distributed: bool
    ) -> None:
        self._flow, self._decisions = flow, decisions
        self._zero, self._distributed = zero, distributed
        self._orders: dict[tuple[Frame, int], Passes] = {}
        self._known: dict[Frame, int] = {}

    def place(self, frame: Frame, variables: Collection[Variable] | None = None) -> None:
        """Guards these variables, or all, in a frame and below."""
        for part in frame.rounds or [frame]:
            self._place(part, variables)

    def _place(self, frame: Frame, variables: Collection[Variable] | None) -> None:
        writes = self._flow.by_frame.get(frame, {})
        for variable, nodes in writes.items():
            for node in nodes:
                frame.written.setdefault(node, set()).add(variable)
        own = [variable for variable in writes if variables is None or variable in variables]
        masks = {v: self._decision(v).passes & self._known_to(frame) for v in own}
        masks = self._tied_by_weights(frame, masks)
        delegated = {child: self._delegated(frame, child, masks) for child in frame.call_sites}
        for child, handed_down in delegated.items():
            self.place(child, handed_down)
        on_zeros = self._zero_instead(frame, masks) if self._zero else set()
        handles = {variable: handle for handle, variable in frame.variables.items()}
        for variable, mask in masks.items():
            reason, passes_anywhere = self._decision(variable)
            # No verdict covers a write between steps, but what a bad step returns may reach it.
            between = passes_anywhere and not mask and variable.spec.dtype.is_floating
            mends = reason is Reason.STATE or bool(between)
            bare = [
                node
                for node in writes[variable]
                if not self._is_covered(frame, node, variable, delegated)
            ]
            if variable in on_zeros:
                if bare and variable.spec.dtype.is_floating:
                    frame.guards[variable] = self._on_zeros(frame, handles[variable], mask, bare)
            elif bare and (mask or mends):
                passes = self._in_order(frame, mask)
                early = mends or _is_early(frame, bare[0], passes)
                frame.guards[variable] = Guard(handles[variable], passes, bare, early, mends)
        _avoid_copies(frame, Passing(frame, self._flow.library))

    def _on_zeros(self, frame: Frame, handle: Value, mask: int, writes: list[Node]) -> Guard:
        """An update that divides by the norm of its gradient makes NaN of zeros."""
        passes = self._in_order(frame, mask)
        if frame.variables[handle].server or _is_early(frame, writes[0], passes):
            return Guard(handle, passes, writes, early=True, mends=True)
        return Guard(handle, passes, writes, early=False, mends=True, on_zeros=True)

    def _decision(self, variable: Variable) -> Decision:
        return self._decisions[self._flow.bit(variable)]

    def _known_to(self, frame: Frame) -> int:
        """The passes whose verdicts a frame can know."""
        if frame not in self._known:
            mask = self._flow.passes.mask
            self._known[frame] = mask(frame.passes) | union(
                self._known_to(child) & ~(mask(child.owned) if child.private else 0)
                for child in frame.call_sites
            )
        return self._known[frame]

    def _in_order(self, frame: Frame, mask: int) -> Passes:
        if (frame, mask) not in self._orders:
            regions = sorted(self._flow.passes.members(mask), key=frame.spans.__getitem__)
            self._orders[frame, mask] = tuple(regions)
        return self._orders[frame, mask]

    def _delegated(
        self, frame: Frame, child: Frame, masks: Mapping[Variable, int]
    ) -> set[Variable] | None:
        """What a called function guards for itself. A step guards all that it writes."""
        if child.owned:
            return None
        node, *again = frame.call_sites[child]
        assert node.call is not None
        if again or node.call.kind == "loop":
            return set()
        known = self._known_to(child)
        return {variable for variable, mask in masks.items() if mask and not mask & ~known}

    def _is_covered(
        self,
        frame: Frame,
        node: Node,
        variable: Variable,
        delegated: Mapping[Frame, set[Variable] | None],
    ) -> bool:
        """Whether a call takes care of its own writes to a variable."""
        if node not in frame.children or (node, variable) in self._flow.frameless:
            return False
        return all(
            variable in (delegated[child] or ()) or self._is_in_steps(child, variable)
            for child in frame.below(node)
        )

    def _is_in_steps(self, frame: Frame, variable: Variable) -> bool:
        """Whether a frame writes a variable only in steps that need no gradient from outside."""
        writes = self._flow.by_frame.get(frame, {})
        if frame.owned and variable in writes:
            arriving = union(one.passes for nodes in writes.values() for one in nodes.values())
            return not arriving & ~self._flow.passes.mask(frame.spans) & ~self._flow.inner
        return all(
            node in frame.children
            and (node, variable) not in self._flow.frameless
            and all(self._is_in_steps(child, variable) for child in frame.below(node))
            for node in writes.get(variable, ())
        )

    def _tied_by_weights(self, frame: Frame, masks: dict[Variable, int]) -> dict[Variable, int]:
        """Makes one step of optimizers that share a weight, as it can only be put back whole."""
        writes = self._flow.by_frame.get(frame, {})
        groups = disjoint(
            mask
            for variable, mask in masks.items()
            if self._decision(variable).reason is Reason.WEIGHT
            and _is_early(frame, next(iter(writes[variable])), self._in_order(frame, mask))
        )
        return {v: mask | union(g for g in groups if g & mask) for v, mask in masks.items()}

    def _zero_instead(self, frame: Frame, masks: dict[Variable, int]) -> set[Variable]:
        """The variables that a skipped step may update from zeroed gradients."""
        always = {v for v in masks if self._decision(v).reason in (Reason.PROTECTED, Reason.STATE)}
        unsafe = 0
        for group in disjoint(mask for v, mask in masks.items() if mask and v not in always):
            passes = self._in_order(frame, group)
            exits = (exit_ for region in passes for exit_ in region.exits.values())
            # The user's own tensor is never zeroed, nor can replicas always zero theirs in time.
            if any(exit_.is_given and exit_.is_result for exit_ in exits):
                unsafe |= group
            elif _independent(frame, passes):
                frame.zeroed_together.append(passes)
            elif self._distributed:
                unsafe |= group
        return {v for v, mask in masks.items() if mask and v not in always and not mask & unsafe}


def _avoid_copies(frame: Frame, passing: Passing) -> None:
    """Has early writes wait for the verdict, or check themselves, where they can."""
    state = [
        node
        for guard in frame.guards.values()
        if guard.mends and guard.early
        for node in guard.writes
    ]
    # One branch filters the writes of all state, so none of those may lead to another.
    before_state = reach((n for node in state for n in node.predecessors()), Node.predecessors)
    for variable, guard in frame.guards.items():
        if not (guard.early and all(passing.is_possible(n, guard.handle) for n in guard.writes)):
            continue
        if guard.mends and variable.server:
            guard.early, guard.passes = False, ()
        # A Session may fetch a write by itself, which should not start a backward pass.
        elif guard.passes and (variable.server or frame.body.graph.building_function):
            early = [node for node in guard.writes if _is_early(frame, node, guard.passes)]
            filterable = variable.spec.shape.is_fully_defined() and all(
                node.type in _WHOLE_WRITES and node not in before_state for node in guard.writes
            )
            waiting = guard.writes if guard.mends else early
            guard.early = not (passing.can_wait(waiting) and (filterable or not guard.mends))


def _is_early(frame: Frame, write: Node, passes: Passes) -> bool:
    """Whether a write comes before the verdict on these passes can be known."""
    return any(write.position <= frame.spans[region][1] for region in passes)


def _independent(frame: Frame, passes: Passes) -> bool:
    """Whether these passes are all in this graph, and none has to wait for another's gradients."""
    if not all(region in frame.passes for region in passes):
        return False
    readers = [
        node
        for region in passes
        for exit_ in region.exits.values()
        for node, _ in exit_.readers
        if node.position > region.end
    ]
    later = reach(readers, Node.successors)
    return not any(value.node in later for region in passes for value in region.exits)
