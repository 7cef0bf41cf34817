"""The forward op that each backward op differentiates."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from tf_lossscale._tf.functions import function_definition
from tf_lossscale._tf.gradient_functions import gradient_function_name
from tf_lossscale.graph_rewrite.view.graph import Body, Node
from tf_lossscale.graph_rewrite.view.origins import StackFrame, stack_of

_GRADIENT_SCOPE = re.compile(r"(.+)_grad(_\d+)?")
_CUSTOM_GRADIENT = "tape_grad_fn"
# How many ops before a gradient's source are searched for the op that it passes through next.
_SEARCHED = 64


def forward_ops(body: Body, forward_bodies: Sequence[Body] = ()) -> dict[Node, Node]:
    """For each op that differentiation made, the op that it differentiates.

    If `body` is the backward half of a call, branch or loop, `forward_bodies` are the other half.
    """
    return _Pairing(body, forward_bodies).forward


class _Maker(NamedTuple):
    """The gradient function that made an op, and the lines that it and its callees were at."""

    function: str
    lines: tuple[int, ...]


def _maker_of(frames: list[StackFrame]) -> _Maker | None:
    for at in reversed(range(1, len(frames))):
        if frames[at].name == "inner_recompute_grad":
            return None  # It is a forward op again, with a line of its own.
        if frames[at].name == _CUSTOM_GRADIENT or frames[at - 1].name == "_gradient_function":
            return _Maker(frames[at].name, tuple(frame.lineno for frame in frames[at:]))
    return None


class _Pairing:
    """`tf.gradients` names the forward op. A tape gives only its scope and gradient function.

    Of the forward ops that fit those, it is the one whose input or output the backward op reads,
    or else the one next before the op that the incoming gradient has just passed through.
    """

    def __init__(self, body: Body, forward_bodies: Sequence[Body]) -> None:
        self.forward: dict[Node, Node] = {}
        self._named = {node.name: node for one in (body, *forward_bodies) for node in one.nodes}
        self._makers: dict[Node, _Maker] = {}
        # The forward ops so far, by gradient function and by a scope that they may have had.
        self._candidates: dict[tuple[str | None, str | None], dict[Node, None]] = {}
        for node in body.nodes:
            if found := self._pair(node):
                self.forward[node] = found
            if not node.named:
                function = self._function_of(node)
                for scope in (None, node.name.rpartition("/")[0], node.name):
                    self._candidates.setdefault((function, scope), {})[node] = None
        # An op that takes no gradient, such as a count of elements, belongs with its reader.
        for node in reversed(body.nodes):
            if node.named and node not in self.forward:
                readers = [reader for reader in node.successors() if reader in self.forward]
                if readers:
                    self.forward[node] = self.forward[readers[0]]

    @staticmethod
    def _function_of(node: Node) -> str | None:
        if node.call and node.call.kind == "call":
            return node.call.functions[0]
        return _CUSTOM_GRADIENT if node.type == "IdentityN" else gradient_function_name(node.op)

    def _pair(self, node: Node) -> Node | None:
        if node.named and (named := self._by_name(node.name)):
            return named
        sources = [value.node for value in node.inputs if value.carrier]
        parents = [source for source in sources if source in self.forward]
        starts = any(source.is_seed or not source.named for source in sources)
        if not (node.backward and (parents or starts)):
            return None
        maker = _maker_of(stack_of(node.traced))
        if node.named and node.call and node.call.kind == "call":
            attributes = function_definition(node.op.graph, node.call.functions[0]).attr
            if "forward_function_name" in attributes:
                maker = _Maker(attributes["forward_function_name"].s.decode(), ())
        if maker is not None:
            self._makers[node] = maker
            if found := self._by_maker(node, maker, parents):
                return found
        return self.forward[parents[0]] if parents else None

    def _by_name(self, name: str) -> Node | None:
        parts = name.split("/")
        for end in reversed(range(len(parts))):
            if last := _GRADIENT_SCOPE.fullmatch(parts[end]):
                for start in range(1, end + 1):
                    if found := self._named.get("/".join([*parts[start:end], last[1]])):
                        return found
        return None

    def _by_maker(self, node: Node, maker: _Maker, parents: list[Node]) -> Node | None:
        candidates = self._in_scope(node, maker.function)
        saved = [v for v in node.inputs if v.node not in self.forward and not v.node.named]
        around = [n for v in saved for n in (v.node, *(reader for reader, _ in v.consumers))]
        reading = [other for other in dict.fromkeys(around) if other in candidates]
        if len(reading) == 1:
            return reading[0]
        for parent in parents:
            earlier = self._makers.get(parent)
            if earlier and earlier.function == maker.function and earlier.lines < maker.lines:
                return self.forward[parent]  # One call of the function made both.
        before = [n for n in _upstream([self.forward[p] for p in parents]) if n in candidates]
        before = [other for other in before if other in reading] or before
        shapes = [value.tensor.shape for value in node.outputs]
        alike = [other for other in before if any(v.tensor.shape in shapes for v in other.inputs)]
        return next(itertools.chain(alike, before, reversed(reading), reversed(candidates)), None)

    def _in_scope(self, node: Node, function: str) -> dict[Node, None]:
        _, on_tape, path = node.name.rpartition("gradient_tape/")
        parts = path.split("/")
        scopes = ["/".join(parts[:end]) for end in reversed(range(len(parts))) if on_tape]
        found = (self._candidates.get((function, scope)) for scope in (*scopes, None))
        return next(filter(None, found), {})


def _upstream(start: list[Node]) -> list[Node]:
    """The first few ops that `start` is computed from, nearest first."""
    found = [value.node for node in start for value in node.inputs]
    for node in found:
        if len(found) < _SEARCHED:
            found += [v.node for v in node.inputs if v.carrier and v.node not in found]
    return found
