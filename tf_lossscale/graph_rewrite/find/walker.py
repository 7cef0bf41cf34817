"""Carries a fact about each tensor forward through a graph, its calls, its branches and its loops.

    call     y = f(x)                    y has what f makes of x
    branch   y = f(x) if c else g(x)     y joins what f and g make of x, and c steers
    loop     while c(x): x = f(x)        x joins what f makes of x until it settles, and c(x) steers

The checker has a walker of its own, so that a fault in this one cannot hide itself.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from tf_lossscale.graph_rewrite.view.graph import Body, Node, Value

Fact = TypeVar("Fact")


def until_settled(body: Body, nodes: Sequence[Node], state: Callable[[], object]) -> Iterator[Node]:
    """Some of a graph's nodes: once, or if it has TensorFlow 1 loops, until `state()` stays put."""
    while True:
        before = state()
        yield from nodes
        if not body.back_edges or state() == before:
            return


class Walker(abc.ABC, Generic[Fact]):
    """A subclass says what a fact is, and what one op does to it."""

    @abc.abstractmethod
    def join(self, first: Fact, second: Fact) -> Fact:
        """The fact about a tensor that comes from one of two places."""

    @abc.abstractmethod
    def read(self, value: Value, found: Fact | None) -> Fact:
        """The fact about a tensor as it is read, given what the walk has found, if anything."""

    @abc.abstractmethod
    def op(self, node: Node, inputs: list[Fact]) -> list[Fact]:
        """The outputs of an op that calls no function."""

    @abc.abstractmethod
    def function(self, call: Node, at: int, arguments: list[Fact]) -> list[Fact]:
        """The outputs of the function at this position among a call's."""

    @abc.abstractmethod
    def call(self, node: Node, inputs: list[Fact]) -> list[Fact]:
        """The outputs of a call, a branch or a loop. `cross` does the walking."""

    def walk(self, body: Body, arguments: Sequence[Fact]) -> list[Fact]:
        """Visits each op of a graph that runs, and returns the graph's outputs."""
        facts = dict(zip(body.inputs, arguments, strict=True))
        nodes = [node for node in body.nodes if node in body.live and node.type != "Placeholder"]
        for node in until_settled(body, nodes, lambda: [facts.get(v) for v in body.back_edges]):
            outputs = self.visit(node, [self.read(v, facts.get(v)) for v in node.inputs])
            for value, fact in zip(node.outputs, outputs, strict=True):
                comes_round = value in body.back_edges and value in facts
                facts[value] = self.join(facts[value], fact) if comes_round else fact
        return [self.read(value, facts.get(value)) for value in body.outputs]

    def visit(self, node: Node, inputs: list[Fact]) -> list[Fact]:
        """The outputs of any op."""
        if node.call is not None:
            return self.call(node, inputs)
        return inputs if node.type == "IdentityN" else self.op(node, inputs)

    def cross(self, node: Node, inputs: list[Fact]) -> tuple[list[Fact], list[Fact]]:
        """A call's outputs, and what steers it: a branch's choice, or a loop's condition."""
        assert node.call is not None
        steering, arguments = inputs[: node.call.first_argument], inputs[node.call.first_argument :]
        outputs = self.function(node, 0, arguments)
        if node.call.kind == "loop":
            while (following := self._join_each(arguments, outputs)) != arguments:
                arguments = following
                outputs = self.function(node, 0, arguments)
            return arguments, self.function(node, 1, arguments)
        for at in range(1, len(node.call.functions)):
            outputs = self._join_each(outputs, self.function(node, at, arguments))
        return outputs, steering

    def _join_each(self, first: list[Fact], second: list[Fact]) -> list[Fact]:
        return [self.join(*pair) for pair in zip(first, second, strict=True)]
