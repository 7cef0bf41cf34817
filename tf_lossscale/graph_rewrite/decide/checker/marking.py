"""The checker's own walker. Each tensor bears a set of marks, and hands them on to its readers.

x {a} --> Mul --> {a} --+
                        +--> either branch, or any round of a loop --> {a, b}
y {b} --> Neg --> {b} --+
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Generic, TypeVar

from tf_lossscale.graph_rewrite.view.graph import Body, Node, Value

Mark = TypeVar("Mark")


class Marking(abc.ABC, Generic[Mark]):
    """One walk through one graph. A subclass says which marks an op leaves."""

    #: What a tensor bears that no op has marked.
    unmarked: frozenset[Mark] = frozenset()

    def __init__(self) -> None:
        self._marks: dict[Value, frozenset[Mark]] = {}

    @abc.abstractmethod
    def visit(self, node: Node) -> list[frozenset[Mark]]:
        """The marks on an op's outputs."""

    @abc.abstractmethod
    def enter(self, call: Node, at: int, arguments: list[frozenset[Mark]]) -> list[frozenset[Mark]]:
        """The marks on the outputs of the function at this position among a call's."""

    def marks_on(self, value: Value) -> frozenset[Mark]:
        """What a tensor bears so far."""
        return self._marks.get(value, self.unmarked)

    def run(self, body: Body, arguments: Sequence[frozenset[Mark]]) -> list[frozenset[Mark]]:
        """Visits the ops that run, and returns the marks on the graph's outputs."""
        self._marks.update(zip(body.inputs, arguments, strict=True))
        carried = dict.fromkeys(body.back_edges, self.unmarked)
        while True:
            for node in body.nodes:
                if node in body.live and node.type != "Placeholder":
                    self._marks.update(zip(node.outputs, self.visit(node), strict=True))
            # A TensorFlow 1 loop takes marks back to ops that have been visited.
            if all(self.marks_on(value) <= marks for value, marks in carried.items()):
                return [self.marks_on(value) for value in body.outputs]
            carried = {value: marks | self.marks_on(value) for value, marks in carried.items()}
            self._marks.update(carried)

    def through(
        self, node: Node, inputs: list[frozenset[Mark]]
    ) -> tuple[list[frozenset[Mark]], frozenset[Mark]]:
        """The marks on a call's outputs, and those on what chooses its branch or ends its loop."""
        call = node.call
        assert call is not None
        is_loop, nothing = call.kind == "loop", frozenset[Mark]()
        arguments = inputs[call.first_argument :]
        while True:
            results = [self.enter(node, at, arguments) for at in range(len(call.functions))]
            deciding = results.pop() if is_loop else inputs[: call.first_argument]
            if is_loop:
                results.append(arguments)  # It may not run at all.
            outputs = [nothing.union(*marks) for marks in zip(*results, strict=True)]
            if not is_loop or outputs == arguments:
                return outputs, nothing.union(*deciding)
            arguments = outputs
