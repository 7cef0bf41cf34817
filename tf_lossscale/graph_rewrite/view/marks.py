"""Tells the ops that differentiation made from all others."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from tf_lossscale.graph_rewrite.view import op_kinds

_TAPE_SCOPE = re.compile(r"(^|/)gradient_tape/")
_VECTORIZED = "/pfor/"
GRAD_YS = re.compile(r"(.*/)grad_ys_\d+")


def mark_backward(nodes: Sequence[Any]) -> None:
    """Sets `named`, `backward` and `is_seed` on the `Node`s of one graph, given in order.

    The stack decides. Reading it is slow, so names only say where to start looking, and the search
    spreads from there along edges. An op with no stack goes by its name.
    """
    seeds = (GRAD_YS.fullmatch(node.name) for node in nodes if "grad_ys_" in node.name)
    scopes = tuple({seed[1] for seed in seeds if seed})
    pending, after_custom_gradient = [], False
    for node in nodes:
        name = node.name
        node.named = (
            name.startswith(scopes)
            or ("gradient_tape/" in name and _TAPE_SCOPE.search(name) is not None)
            or (node.call is not None and "__backward_" in node.call.functions[0])
        )
        # A custom gradient's ops bear no name, and may be all that a pass has.
        suspect = after_custom_gradient and node.inputs and node.inputs[0].carrier
        if node.named or suspect or "ones" in name or "zeros" in name:
            pending.append(node)
        after_custom_gradient |= node.type == "IdentityN"
    seen, stackless = set(pending), False
    while pending:
        node = pending.pop()
        if node.type == "Placeholder":
            continue
        stackless |= not node.stack.known
        node.backward = node.stack.differentiations > 0 if node.stack.known else node.named
        if node.backward:
            readers = (reader for value in node.outputs for reader, _ in value.consumers)
            new = {*(value.node for value in node.inputs), *readers} - seen
            seen |= new
            pending += new
    if stackless:
        _mark_nameless(nodes)
    _mark_seeds([node for node in nodes if node.backward])


def _mark_nameless(nodes: Sequence[Any]) -> None:
    """With no stack and no telling name: a tape's sums, and a custom gradient once vectorized."""
    by_name = {node.name: node for node in nodes}
    for node in nodes:
        if node.backward:
            continue
        if _VECTORIZED in node.name and not node.stack.known:
            # The copy's name is the scope in force, its original's name, and then "pfor".
            parts = node.name.rpartition(_VECTORIZED)[0].split("/")
            originals = (by_name.get("/".join(parts[at:])) for at in range(len(parts)))
            node.backward = next((one.backward for one in originals if one is not None), False)
        if node.type in op_kinds.TAPE_SUMS and not node.stack.known:
            node.backward |= any(value.carrier and value.node.backward for value in node.inputs)


def _mark_seeds(backward: list[Any]) -> None:
    """A pass that a custom gradient runs for itself is part of that gradient, and has no seed."""
    for node in backward:
        if not node.named or "grad_ys_" in node.name:
            starts = GRAD_YS.fullmatch(node.name) or node.stack.makes_default_seed
            if starts and node.stack.differentiations <= 1 and node.outputs:
                node.is_seed = node.outputs[0].carrier
                for value in node.inputs:
                    value.node.is_seed &= not node.stack.makes_default_seed
