"""A light, read-only view of graphs and of the functions that they call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

import tensorflow as tf

from tf_lossscale._tf.calls import call_of
from tf_lossscale._tf.functions import function_definition, traced_function_graph
from tf_lossscale._tf.handles import is_ref
from tf_lossscale._tf.ops import is_stateful
from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.marks import mark_backward
from tf_lossscale.graph_rewrite.view.stacks import Stack
from tf_lossscale.precision.dtypes import carries_numbers, is_numeric

# How many TensorFlow 1 branches and loop levels an op's outputs are inside, more than its inputs.
_NESTING = {"Enter": 1, "RefEnter": 1, "Switch": 1, "RefSwitch": 1, "Exit": -2, "RefExit": -2}


@functools.cache
def _traits(dtype: tf.DType) -> tuple[bool, bool, bool]:
    return is_numeric(dtype), carries_numbers(dtype), dtype == tf.resource or is_ref(dtype)


class Value:
    """A tensor.

    Attributes:
        numeric: Whether it holds real or complex numbers.
        carrier: Whether it can hold a gradient, as a list of such tensors can too.
        handle: Whether it stands for something mutable.
        enclosed: Whether it exists only inside a TensorFlow 1 branch or loop.
    """

    __slots__ = (
        "carrier",
        "consumers",
        "dtype",
        "enclosed",
        "handle",
        "index",
        "node",
        "numeric",
        "tensor",
    )

    def __init__(self, tensor: tf.Tensor, node: Node, index: int) -> None:
        self.tensor, self.node, self.index = tensor, node, index
        self.dtype = tensor.dtype
        self.numeric, self.carrier, self.handle = _traits(self.dtype)
        self.enclosed = False
        self.consumers: list[Edge] = []

    @property
    def can_be_cut(self) -> bool:
        """Whether an op that multiplies or measures it can be put in its way."""
        return self.numeric and not self.enclosed


class Node:
    """An op.

    Attributes:
        backward: Whether TensorFlow's differentiation made it.
        named: Whether its name says so. A tape's sums and custom gradients bear no such name.
        is_seed: Whether it makes the tensor that a backward pass starts from.
        traced: The op as it was first made, with its stack, if `op` is a copy; else `op`.
    """

    __slots__ = (
        "_stack",
        "backward",
        "call",
        "controls",
        "inputs",
        "is_seed",
        "name",
        "named",
        "op",
        "outputs",
        "position",
        "traced",
        "type",
        "waiters",
    )

    def __init__(self, op: tf.Operation) -> None:
        self.op, self.name, self.type = op, op.name, op.type
        self.traced = op
        self._stack: Stack | None = None
        self.outputs = [Value(tensor, self, index) for index, tensor in enumerate(op.outputs)]
        self.inputs: list[Value] = []
        self.controls: list[Node] = []
        self.waiters: list[Node] = []
        self.call = call_of(op, self.type)
        self.backward = self.named = self.is_seed = False
        self.position = -1

    @property
    def stack(self) -> Stack:
        """The Python stack that made the op."""
        if self._stack is None:
            self._stack = Stack(self.traced)
        return self._stack

    @property
    def arguments(self) -> list[Value]:
        """The inputs that a call hands to its functions."""
        return self.inputs[self.call.first_argument :] if self.call else self.inputs

    def predecessors(self) -> list[Node]:
        """The nodes that this one reads or waits for."""
        return [value.node for value in self.inputs] + self.controls

    def successors(self) -> list[Node]:
        """The nodes that read or wait for this one."""
        return [node for value in self.outputs for node, _ in value.consumers] + self.waiters


Edge = tuple[Node, int]
"""An op, and the position of one of its inputs."""


def reach(start: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """Everything that `step`, such as `Node.predecessors`, leads to from `start`, inclusive."""
    found = set(start)
    pending = list(found)
    while pending:
        for node in step(pending.pop()):
            if node not in found:
                found.add(node)
                pending.append(node)
    return found


def _in_order(nodes: list[Node]) -> Iterator[Node]:
    """Program order, but with every node after its inputs: a loop gains inputs made later."""
    entered: set[Node] = set()
    for first in nodes:
        if first in entered:
            continue
        entered.add(first)
        stack = [(first, iter(first.predecessors()))]
        while stack:
            before = stack[-1][1]
            for other in before:
                if other not in entered and not other.type.endswith("NextIteration"):
                    entered.add(other)
                    stack.append((other, iter(other.predecessors())))
                    break
            else:
                yield stack.pop()[0]


class Body:
    """One graph.

    Attributes:
        back_edges: The tensors that a TensorFlow 1 loop hands on to its next round.
    """

    def __init__(
        self,
        graph: tf.Graph,
        targets: Iterable[tf.Operation] = (),
        outputs: int | None = None,
        traced: Mapping[str, tf.Operation] | None = None,
    ) -> None:
        self.graph = graph
        self._by_name = {node.name: node for node in map(Node, graph.get_operations())}
        for node in self._by_name.values():
            node.inputs = [self.value_of(tensor) for tensor in node.op.inputs]
            node.controls = [self._by_name[op.name] for op in node.op.control_inputs]
            for slot, value in enumerate(node.inputs):
                value.consumers.append((node, slot))
            for control in node.controls:
                control.waiters.append(node)
        self.nodes = list(_in_order(list(self._by_name.values())))
        for position, node in enumerate(self.nodes):
            node.position = position
        self.inputs = [self.value_of(tensor) for tensor in getattr(graph, "inputs", ())]
        self.outputs = [self.value_of(tensor) for tensor in getattr(graph, "outputs", [])[:outputs]]
        self.calls = [node for node in self.nodes if node.call]
        self.back_edges = {n.outputs[0] for n in self.nodes if n.type.endswith("NextIteration")}
        self._targets = [self._by_name[op.name] for op in targets]
        for name, op in (traced or {}).items():
            if name in self._by_name:
                self._by_name[name].traced = op
        mark_backward(self.nodes)
        if any(node.type in _NESTING for node in self.nodes):
            _mark_enclosed(self.nodes)

    def value_of(self, tensor: tf.Tensor) -> Value:
        """The view of one of this graph's tensors."""
        return self._by_name[tensor.op.name].outputs[tensor.value_index]

    @functools.cached_property
    def live(self) -> set[Node]:
        """The nodes that run: for a Session, those that `targets` need."""
        needed = self._targets or [
            *(value.node for value in self.outputs),
            *(node for node in self.nodes if is_stateful(node.op)),
        ]
        return reach(needed, Node.predecessors)


def _mark_enclosed(nodes: list[Node]) -> None:
    """Goes by the edges, as the ops of a branch's gradient belong to no control flow context."""
    depths: dict[Node, int] = {}
    for node in nodes:
        before = [value.node for value in node.inputs] or node.controls
        depth = max((depths.get(other, 0) for other in before), default=0)
        is_merge = node.type in ("Merge", "RefMerge")
        ends_branch = is_merge and not any(n.type.endswith("NextIteration") for n in before)
        depths[node] = max(depth + _NESTING.get(node.type, -ends_branch), 0)
        for value in node.outputs:
            value.enclosed = depths[node] > 0


class Library:
    """The bodies of called functions, each read once."""

    def __init__(self) -> None:
        self._bodies: dict[str, Body] = {}
        self._roots: dict[Body, dict[Value, Value]] = {}

    def body(self, caller: Node, name: str) -> Body:
        """A function that `caller` calls, for reading only."""
        if name not in self._bodies:
            graph = caller.op.graph
            outputs = len(function_definition(graph, name).signature.output_arg)
            self._bodies[name] = Body(traced_function_graph(graph, name), (), outputs)
        return self._bodies[name]

    def callee(self, caller: Node, at: int) -> Body:
        """The function at this position among a call's."""
        assert caller.call is not None
        return self.body(caller, caller.call.functions[at])

    def original(self, value: Value) -> Value:
        """A tensor of a function's copy, which bears the function's name, as it is read here."""
        body = self._bodies.get(getattr(value.tensor.graph, "name", ""))
        return body.value_of(value.tensor) if body else value

    def nodes_within(self, nodes: Iterable[Node]) -> Iterator[Node]:
        """These nodes, and those of every function that they call, however deeply."""
        seen: set[str] = set()
        pending = [nodes]
        while pending:
            for node in pending.pop():
                yield node
                for name in node.call.functions if node.call else ():
                    if name not in seen:
                        seen.add(name)
                        pending.append(self.body(node, name).nodes)

    def resources(self, body: Body) -> dict[Value, Value]:
        """For each tensor that stands for a variable or other resource, where it first appears."""
        if body not in self._roots:
            roots: dict[Value, Value] = {}
            for node in body.nodes:
                # A ref variable's `read` is an alias too: it shows later writes.
                reads_ref = node.type == "Identity" and node.inputs[0].handle
                for value in node.outputs:
                    if value.handle or reads_ref:
                        source = self._source(node, value)
                        roots[value] = value if source is None else roots.get(source, source)
            self._roots[body] = roots
        return self._roots[body]

    def _source(self, node: Node, value: Value) -> Value | None:
        if node.type == "IdentityN" or (node.call and node.call.kind == "loop"):
            return node.inputs[value.index]
        if node.call is None:
            aliases = node.type in op_kinds.ALIASES or value.dtype != tf.resource
            return node.inputs[0] if aliases and node.inputs and node.inputs[0].handle else None
        sources = set()
        for name in node.call.functions:
            callee = self.body(node, name)
            root = self.resources(callee).get(callee.outputs[value.index])
            sources.add(
                node.arguments[callee.inputs.index(root)] if root in callee.inputs else None
            )
        return sources.pop() if len(sources) == 1 else None
