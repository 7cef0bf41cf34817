"""Runs a graph op by op, through its calls, branches and loops, and leaves no trace of it."""

from __future__ import annotations

import abc
import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import tensorflow as tf

from tf_lossscale.diagnosis.frames import Frame, Role, Site, Tap
from tf_lossscale.diagnosis.program import Program, cannot_diagnose
from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.graph import Node, Value

Item = TypeVar("Item")

#: These only hand on their inputs. `check_numerics` would end the run at the first symptom.
PASS_ON = {"Identity", "IdentityN", "StopGradient", *op_kinds.NUMERIC_CHECKS}
_WITHOUT_RESULT = {"ControlTrigger", "NoOp", "PrintV2", "DisableCopyOnRead"}
# What a `Switch` sends down the side that is not taken. No op runs on it, up to the next `Merge`.
_DEAD: Any = object()


@dataclasses.dataclass(eq=False)
class Cell:
    """A copy of a variable, which is all that the step's writes reach."""

    item: Any


@dataclasses.dataclass(frozen=True)
class Missing:
    """Stands for what an op that was left out would have given, and for all that follows."""

    site: Site


class Shared:
    """What the runs of one diagnosis have in common.

    Attributes:
        draws: What each random op gave in the first run, in order.
        left_out: The ops that would have changed something outside the graph.
        failed_assertions: Their errors.
        ran_python: Whether a `py_function` ran.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.root = Frame(
            program.body, program, None, program.given, is_compiled=program.is_compiled
        )
        self.draws: dict[Site, list[list[tf.Tensor]]] = collections.defaultdict(list)
        self.left_out: dict[Site, None] = {}
        self.failed_assertions: dict[Site, tf.errors.OpError] = {}
        self.ran_python = False


class Interpreter(abc.ABC, Generic[Item]):
    """One run. A subclass says what stands for a tensor, and how an op is computed."""

    def __init__(self, shared: Shared) -> None:
        self.shared = shared
        self._drawn: collections.Counter[Site] = collections.Counter()

    @abc.abstractmethod
    def given(self, value: Value) -> Item:
        """One of the program's given values."""

    @abc.abstractmethod
    def item(self, tensor: tf.Tensor) -> Item:
        """A value that was computed outside."""

    @abc.abstractmethod
    def tensor(self, item: Item) -> tf.Tensor:
        """The value that the real step would have."""

    @abc.abstractmethod
    def compute(self, site: Site, inputs: list[Item], variables: list[int]) -> list[Item]:
        """An op's results, as `Kernel.run` gives them."""

    @abc.abstractmethod
    def tapped(self, site: Site, tap: Tap, item: Item) -> Item:
        """What a tap's readers get."""

    def used(self, item: Item) -> None:
        """Hears of each value that the step returns, stores or differentiates."""

    def branched(self, site: Site, item: Item) -> None:
        """Hears of each value that the step branches on."""

    def run(self) -> None:
        """Runs the whole step."""
        for result in self._run_frame(self.shared.root, ()):
            if not isinstance(result, Cell | Missing):
                self.used(result)

    def run_as_traced(
        self, site: Site, inputs: list[tf.Tensor], variables: list[int]
    ) -> list[tf.Tensor]:
        """Runs an op in its own types, with the same random draws in every run."""
        kernel = site.kernel
        self.shared.ran_python |= kernel.is_python
        if not (kernel.is_random and kernel.is_stateful) or variables:
            return kernel.run_as_traced(inputs, variables)
        draws, count = self.shared.draws[site], self._drawn[site]
        self._drawn[site] += 1
        if count == len(draws):
            draws.append(kernel.run_as_traced(inputs))
        return draws[count]

    def _run_frame(self, frame: Frame, arguments: Sequence[Any]) -> list[Any]:
        sites = frame.running if frame.body.back_edges else ()
        if loops := [site for site in sites if site.node.type == "Enter"]:
            raise cannot_diagnose(
                f"{loops[0].node.name} is in a TensorFlow 1 loop. Call "
                "`tf.compat.v1.enable_control_flow_v2()` before building it."
            )
        known: dict[Value | Tap, Any] = dict(zip(frame.body.inputs, arguments, strict=False))
        dead: set[Node] = set()
        for site in frame.running:
            node = site.node
            if any(value in self.shared.program.given for value in node.outputs):
                known.update((value, self._given(site, value)) for value in node.outputs)
            elif not (node.outputs and node.outputs[0] in known):
                inputs = [known[source] for source in site.sources]
                if _is_dead(node, inputs, dead):
                    dead.add(node)
                    known.update(dict.fromkeys(node.outputs, _DEAD))
                else:
                    known.update(zip(node.outputs, self._run_site(site, inputs), strict=True))
                del inputs
            for loss in (known[value] for value in node.outputs if value in frame.losses):
                if not (loss is _DEAD or isinstance(loss, Missing)):
                    self.used(loss)
            for tap in site.taps:
                known[tap] = self._tapped(site, tap, known[tap.value])
            for source in site.last_reader_of:
                del known[source]
        return [known[source] for source in frame.results]

    def _given(self, site: Site, value: Value) -> Any:
        given = self.shared.program.given.get(value)
        if given is None:
            return Missing(site)
        # A reference variable is only read, since the ops that write one cannot run here.
        is_resource = given.kind == "variable" and value.dtype == tf.resource
        return Cell(self.given(value)) if is_resource else self.given(value)

    def _tapped(self, site: Site, tap: Tap, item: Any) -> Any:
        if item is _DEAD:
            return item
        if not isinstance(item, Missing):
            return self.tapped(site, tap, item)
        if tap.role in (Role.GRADIENT, Role.ISLAND):
            raise needs_what_was_left_out(item.site)
        return item

    def _run_site(self, site: Site, inputs: list[Any]) -> list[Any]:
        node = site.node
        if node.type in PASS_ON:
            return inputs
        if node.type in _WITHOUT_RESULT:
            return []
        if node.call is not None:
            return self._call(site, inputs)
        if node.type == "Switch":
            data, choice = inputs
            if isinstance(choice, Missing):
                return [choice, choice]
            return [data, _DEAD] if self._branch(site, choice) else [_DEAD, data]
        if node.type == "Merge":
            at = next(at for at, one in enumerate(inputs) if one is not _DEAD)
            return [inputs[at], self.item(tf.constant(at))]
        if node.type == "ReadVariableOp" and isinstance(inputs[0], Cell):
            return [inputs[0].item]
        if node.type == "AssignVariableOp" and isinstance(inputs[0], Cell):
            self._store(site, inputs[0], inputs[1])
            return []
        return self._op(site, inputs)

    def _store(self, site: Site, cell: Cell, item: Any) -> None:
        cell.item = item
        if not (isinstance(item, Missing) or site.is_record):
            self.used(item)

    def _op(self, site: Site, inputs: list[Any]) -> list[Any]:
        node, kernel = site.node, site.kernel
        variables = [at for at, one in enumerate(inputs) if isinstance(one, Cell)]
        written = [inputs[at] for at in variables if kernel.writes]
        items = [one.item if isinstance(one, Cell) else one for one in inputs]
        count = len(node.outputs)
        missing = next((item for item in items if isinstance(item, Missing)), None)
        if node.type.startswith("LookupTableFind") and self._can_look_up(items):
            results: list[Any] = self._look_up(site, items)
        elif missing is not None:
            results = [missing] * (count + len(written))
        elif node.type == "Assert":
            return self._assert(site, items)
        elif node.type == "Placeholder" or (
            kernel.has_effect and not (variables and kernel.is_for_variables)
        ):
            self.shared.left_out[site] = None
            results, written = [Missing(site)] * count, []
        else:
            try:
                results = self.compute(site, items, variables)
            except (tf.errors.NotFoundError, tf.errors.UnimplementedError) as error:
                raise cannot_diagnose(
                    f"{node.name} ({node.type}) does not run by itself here. {error.message}"
                ) from error
            except tf.errors.OpError as error:
                where = f"The step fails in {node.name}, made at {site.origin}. {error.message}"
                raise type(error)(error.node_def, error.op, where) from error
        for cell, item in zip(written, results[count:], strict=True):
            self._store(site, cell, item)
        return results[:count]

    def _can_look_up(self, items: list[Any]) -> bool:
        """Whether all but the table is known, and a Session holds that."""
        missing = [isinstance(item, Missing) for item in items]
        return self.shared.program.run_outside is not None and missing == [True, False, False]

    def _look_up(self, site: Site, items: list[Any]) -> list[Item]:
        run_outside = self.shared.program.run_outside
        assert run_outside is not None
        self.shared.left_out.pop(items[0].site, None)
        found = run_outside(site.node, [None, *map(self.tensor, items[1:])])
        return [self.item(tensor) for tensor in found]

    def _assert(self, site: Site, items: list[Item]) -> list[Item]:
        try:
            site.kernel.run([self.tensor(item) for item in items])
        except tf.errors.InvalidArgumentError as error:
            self.shared.failed_assertions.setdefault(site, error)
        return []

    def _call(self, site: Site, inputs: list[Any]) -> list[Any]:
        call = site.node.call
        assert call is not None
        if call.kind == "call":
            return self._run_frame(site.callees[0], inputs)
        if call.kind == "branch":
            choice, *arguments = inputs
            if isinstance(choice, Missing):
                return self._undecided(site, choice, arguments)
            return self._run_frame(site.callees[self._branch(site, choice)], arguments)
        body, condition = site.callees
        while True:
            (choice,) = self._run_frame(condition, inputs)
            if isinstance(choice, Missing):
                return self._undecided(site, choice, inputs)
            if self._branch(site, choice) == 1:
                return inputs
            inputs = self._run_frame(body, inputs)

    def _branch(self, site: Site, choice: Item) -> int:
        """The position of the chosen function: 0 for true and 1 for false, or a case's index."""
        self.branched(site, choice)
        value = self.tensor(choice).numpy()
        if site.node.type.endswith("Case"):
            return int(value) if 0 <= value < len(site.callees) else -1
        return 0 if (value.size if getattr(value, "ndim", 0) else value) else 1

    def _undecided(self, site: Site, choice: Missing, arguments: list[Any]) -> list[Any]:
        if any(node.backward for node in self.shared.program.library.nodes_within([site.node])):
            raise needs_what_was_left_out(choice.site)
        for cell in arguments:
            if isinstance(cell, Cell):
                cell.item = choice
        return [choice] * len(site.node.outputs)


def _is_dead(node: Node, inputs: list[Any], dead: set[Node]) -> bool:
    if node.type == "Merge":
        return all(one is _DEAD for one in inputs)
    waits_in_vain = node.type != "ControlTrigger" and not dead.isdisjoint(node.controls)
    return waits_in_vain or any(one is _DEAD for one in inputs)


def needs_what_was_left_out(site: Site) -> ValueError:
    """The error for gradients that depend on an op which must not run."""
    return cannot_diagnose(
        f"its gradients depend on {site.node.name} ({site.node.type}, made at {site.origin}), "
        "which draws from a dataset, talks to other workers or changes something else outside "
        "the graph. Do that first, and pass the result to the step as an argument."
    )
