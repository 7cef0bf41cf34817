"""Where backward passes start.

A tape's default seed is an op of its own. `output_gradients` leave no trace, so they are sought by
walking back from the gradients, and at a product taking the likelier input:

    x ---> MatMul(x, dh) ---> gradient       x is read by the forward pass, and dy is not,
    dy --> Cast --> dh                       so the walk takes dh and ends at dy.

A wrong choice scales the other factor, which gives the same product.
"""

from __future__ import annotations

from tf_lossscale.graph_rewrite.find.homogeneity import Homogeneity
from tf_lossscale.graph_rewrite.find.walker import until_settled
from tf_lossscale.graph_rewrite.view.facts import ignores_scale, is_zero, widens
from tf_lossscale.graph_rewrite.view.graph import Body, Edge, Node, Value
from tf_lossscale.graph_rewrite.view.op_table import groups_of

# How likely a tensor is to be a gradient. It falls a little at each op that is not linear.
_FROM_A_SEED = 10.0
_UNREAD_BY_FORWARD_PASS = 4.0
_FROM_A_CALL = 3.0
_READ_BY_FORWARD_PASS = 2.0
_OPERAND_OF_FORWARD_TWIN = 1.0
_CONSTANT = 0.0
_NOT_LINEAR = 0.25


def given_seeds(body: Body, homogeneity: Homogeneity) -> dict[Value, list[Edge]]:
    """The tensors besides default seeds that enter backward ops as gradients, with where."""
    search = _Search(body, homogeneity)
    pending = search.last_ops()
    seen = set(pending)
    found: dict[Value, list[Edge]] = {}
    while pending:
        node = pending.pop()
        for slot in search.likeliest_inputs(node):
            value = node.inputs[slot]
            if value.node.is_seed or value.node in seen:
                continue
            if value.node.backward and search.choices(value.node):
                seen.add(value.node)
                pending.append(value.node)
            else:
                found.setdefault(value, []).append((node, slot))
    return found


class _Search:
    def __init__(self, body: Body, homogeneity: Homogeneity) -> None:
        self._body, self._homogeneity = body, homogeneity
        self._backward = [node for node in body.nodes if node.backward]
        self._choices: dict[Node, list[tuple[int, ...]]] = {}
        self._odds: dict[Node, float] = {}
        for node in until_settled(body, self._backward, self._odds.copy):
            self._odds[node] = self._odds_of_outputs(node)

    def last_ops(self) -> list[Node]:
        """The backward ops whose numbers the rest of the graph uses."""
        live, returned = self._body.live, set(self._body.outputs)

        def is_used(value: Value) -> bool:
            return value in returned or any(
                reader in live and not (reader.backward or ignores_scale(reader))
                for reader, _ in value.consumers
            )

        return [
            node
            for node in self._backward
            if not node.is_seed
            and any(v.numeric and is_used(v) and not is_zero(v) for v in node.outputs)
        ]

    def choices(self, node: Node) -> list[tuple[int, ...]]:
        """The sets of inputs, one of which brings an op its gradient."""
        if node not in self._choices:
            derived = self._homogeneity.gradient_slots(node) if node.call else ()
            any_one: list[tuple[int, ...]] = [
                (slot,) for slot, value in enumerate(node.inputs) if value.carrier
            ]
            groups = [derived] if derived else groups_of(node) or any_one
            self._choices[node] = [] if ignores_scale(node) else groups
        return self._choices[node]

    def likeliest_inputs(self, node: Node) -> list[int]:
        """The inputs to follow. Every term of a tape's sum is a gradient."""
        groups = self.choices(node)
        if not groups:
            return []
        best = max(
            groups,
            key=lambda group: (
                self._odds_of_group(node, group),
                any(node.inputs[slot].node.backward for slot in group),
            ),
        )
        terms = node.type == "AddN" or (node.call is not None and node.named)
        least = _NOT_LINEAR if terms else self._odds_of_group(node, best)
        return [
            slot
            for slot in best
            if (odds := self._odds_of_input(node, slot)) >= least
            and (odds == _FROM_A_SEED or not is_zero(node.inputs[slot]))
        ]

    def _odds_of_group(self, node: Node, group: tuple[int, ...]) -> float:
        return max(self._odds_of_input(node, slot) for slot in group)

    def _odds_of_outputs(self, node: Node) -> float:
        if node.is_seed:
            return _FROM_A_SEED
        if not (node.named or self.choices(node) or ignores_scale(node)):
            # A custom gradient that quantises hands its gradient on through integers.
            before = (self._odds.get(value.node, _CONSTANT) for value in node.inputs)
            return max(max(before, default=_CONSTANT) - _NOT_LINEAR, _CONSTANT)
        odds = max((self._odds_of_group(node, g) for g in self.choices(node)), default=_CONSTANT)
        keeps = odds == _FROM_A_SEED or node.call is not None or groups_of(node) or widens(node)
        return odds if keeps else max(odds - _NOT_LINEAR, _CONSTANT)

    def _odds_of_input(self, node: Node, slot: int) -> float:
        value = node.inputs[slot]
        if value.node.backward:
            return self._odds.get(value.node, _CONSTANT)
        forward = {
            reader.type
            for reader, _ in value.consumers
            if reader.position < node.position and not (reader.backward or ignores_scale(reader))
        }
        if not forward and value.node.type == "Placeholder" and value.node.stack.differentiations:
            return _READ_BY_FORWARD_PASS  # Captured from another graph, which has that pass.
        if not forward:
            return _FROM_A_CALL if value.node.call else _UNREAD_BY_FORWARD_PASS
        return _OPERAND_OF_FORWARD_TWIN if node.type in forward else _READ_BY_FORWARD_PASS
