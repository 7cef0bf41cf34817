"""Graphs that the pass must not touch, whatever their backward passes look like."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.control_flow import in_v1_loop
from tf_lossscale.graph_rewrite.errors import refusal
from tf_lossscale.graph_rewrite.flow import Flow
from tf_lossscale.graph_rewrite.plan import Frame
from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.graph import Library, Node
from tf_lossscale.scaler import SCALING_SCOPE
from tf_lossscale.step import replicas

#: The name scope of every op that the pass adds.
REWRITE_SCOPE = "tfls_rewritten"

_OTHER_SCALES = re.compile(r"(.*/)?(dynamic_scale|current_loss_scale)(_\d+)?")

UNSCALED_GRADIENT = (
    "a gradient from this op trains a weight, but it cannot be scaled: either no seed was found "
    "for it, or it is also differentiated a second time."
)


def check_not_scaled(root: Frame, nodes: Iterable[Node], flow: Flow, explicit: bool) -> None:
    """Refuses a graph in which a scaler is at work already."""
    for handle, variable in root.variables.items():
        if handle in flow.bit and _OTHER_SCALES.fullmatch(variable.name):
            raise refusal(
                variable.name,
                "the step is already scaled by a Keras or TensorFlow LossScaleOptimizer. Use the "
                "plain optimizer, and in Keras 3 pass `auto_scale_loss=False` to `compile`.",
            )
    for node in nodes:
        if SCALING_SCOPE in node.name or (explicit and REWRITE_SCOPE in node.name):
            raise refusal(
                node.name,
                "the step is already scaled by tf_lossscale, and one scaler must be in force. "
                "Drop either the rewrite, or the other scaler or wrapper (in Keras 3, also pass "
                "`auto_scale_loss=False` to `compile`).",
            )


def check_datasets(library: Library, nodes: Iterable[Node]) -> None:
    """Refuses a backward pass in a dataset's loop, unless that loop's body was rewritten."""
    for node in library.nodes_within(nodes):
        if node.type in ("ScanDataset", "ReduceDataset"):
            body = list(library.nodes_within(library.body(node, node.op.get_attr("f").name).nodes))
            if any(n.backward for n in body) and not any(REWRITE_SCOPE in n.name for n in body):
                raise refusal(
                    node.name,
                    "a backward pass is in a dataset's function, which the pass cannot edit from "
                    "outside. Write the loop as `for batch in iter(dataset):`.",
                )


def check_controlled(node: Node, strategy: Any, across_workers: bool) -> None:
    """Refuses an op that takes a gradient somewhere the verdict does not reach."""
    if not op_kinds.is_collective(node.type):
        raise refusal(
            node.name,
            f"{node.type} stores a gradient-dependent value in a table, or in a variable that is "
            "chosen at run time, so a skipped step could not leave it unchanged.",
        )
    known = strategy is not None and op_kinds.STRATEGY_COLLECTIVES.match(node.type)
    if not known and not across_workers:
        raise refusal(
            node.name,
            f"the collective op {node.type} exchanges gradients with workers that the pass does "
            "not know, so they could disagree on a skip. Give the scaler `sum_across_workers`.",
        )


def check_guards(frame: Frame) -> None:
    """Refuses writes that cannot be held back."""
    for guard in frame.guards.values():
        for node in guard.writes:
            replicas.refuse_unsafe(tf.distribute.get_strategy(), guard.handle.node.op.device)
            if in_v1_loop(node.op):
                raise refusal(
                    node.name,
                    "the update is inside a TensorFlow 1 loop. Build the graph with "
                    "`tf.compat.v1.enable_control_flow_v2()`.",
                )
