"""Graphs that the pass must not touch, whatever their backward passes look like."""

from __future__ import annotations

import re
from collections.abc import Iterable

import tensorflow as tf

from tf_lossscale._tf.control_flow import in_v1_loop
from tf_lossscale.graph_rewrite.decide.flow import Flow
from tf_lossscale.graph_rewrite.decide.frames import (
    REWRITE_SCOPE,
    Frame,
    Framing,
    dataset_loop_body,
)
from tf_lossscale.graph_rewrite.decide.lineage import Lineage
from tf_lossscale.graph_rewrite.decide.passing import Passing
from tf_lossscale.graph_rewrite.errors import RewriteError, refusal
from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.graph import Library, Node
from tf_lossscale.graph_rewrite.view.variables import Variable
from tf_lossscale.step.seeds import SCALING_SCOPE

_OTHER_SCALES = re.compile(r"(.*/)?(dynamic_scale|current_loss_scale)(_\d+)?")
_USE_V2 = "Build the graph with `tf.compat.v1.enable_control_flow_v2()`."

IN_A_DATASET = (
    "a backward pass is in a dataset's function, which the pass cannot edit from outside. Write "
    "the loop as `for batch in iter(dataset):`."
)


def check_not_scaled(root: Frame, nodes: list[Node], explicit: bool) -> None:
    """Refuses a graph in which a scaler is at work already. `nodes` are all its ops, nested too."""
    nodes = [node for node in nodes if node.type != "Placeholder"]
    for node in nodes:
        if SCALING_SCOPE in node.name or (explicit and REWRITE_SCOPE in node.name):
            raise refusal(
                node.traced,
                "the step is already scaled by tf_lossscale, and one scaler must be in force. "
                "Drop either the rewrite, or the other scaler or wrapper (in Keras 3, also pass "
                "`auto_scale_loss=False` to `compile`).",
            )
    if (other := _other_scaler(root, nodes)) is not None:
        raise refusal(
            other.traced,
            "the step is already scaled by a Keras or TensorFlow LossScaleOptimizer. Use the "
            "plain optimizer, and in Keras 3 pass `auto_scale_loss=False` to `compile`.",
        )


def _other_scaler(root: Frame, nodes: list[Node]) -> Node | None:
    """An op of another scaler. Its variable's name only says that the stacks are worth reading."""
    readers = [
        reader
        for handle, variable in root.variables.items()
        if _OTHER_SCALES.fullmatch(variable.name) and not variable.trainable
        for reader, _ in handle.consumers
        if reader in root.body.live
    ]
    stackless = (reader for reader in readers if not reader.stack.known)
    by_stack = (node for node in nodes if node.stack.in_other_scaler) if readers else iter(())
    return next(stackless, None) or next(by_stack, None)


def dataset_with_a_pass(library: Library, framing: Framing, nodes: Iterable[Node]) -> Node | None:
    """A dataset's loop that holds a backward pass, unless that loop's body was rewritten."""
    for node in (node for node in nodes if node.type in op_kinds.DATASET_LOOPS):
        has_pass = any(inner.backward for inner in dataset_loop_body(library, node))
        if has_pass and not framing.is_finished_dataset_loop(node):
            return node
    return None


def check_inner_passes(flow: Flow, lineage: Lineage) -> None:
    """Refuses a weight that is trained from a gradient which has to stay at true size."""
    for region in flow.passes.members(flow.inner):
        for variable in lineage.trained_from(flow.gradients.mask(region.results)):
            raise refusal(
                region.first.traced,
                f"the weight {variable.name} is trained from a gradient that is also "
                "differentiated a second time, and so cannot be scaled. Take that gradient again, "
                "outside the outer tape.",
            )


def check_controlled(
    node: Node, strategy: tf.distribute.Strategy | None, across_workers: bool
) -> None:
    """Refuses an op that takes a gradient somewhere the verdict does not reach."""
    if not op_kinds.is_collective(node.type):
        raise refusal(
            node.traced,
            f"{node.type} stores a gradient-dependent value in a table, or in a variable that is "
            "chosen at run time, so a skipped step could not leave it unchanged.",
        )
    known = strategy is not None and op_kinds.STRATEGY_COLLECTIVES.match(node.type)
    if not known and not across_workers:
        raise refusal(
            node.traced,
            f"the collective op {node.type} exchanges gradients with workers that the pass does "
            "not know, so they could disagree on a skip. Give the scaler `sum_across_workers`.",
        )


def check_reachable(frame: Frame) -> None:
    """Refuses gradients that cannot be measured, and writes that cannot be held back."""
    for value in (v for region in frame.passes for v in region.exits if not v.can_be_cut):
        place = f"inside a TensorFlow 1 loop or cond. {_USE_V2}" if value.enclosed else "in a list."
        raise refusal(
            value.node.traced, f"a skip cannot check this gradient, as it leaves its pass {place}"
        )
    for guard in frame.guards.values():
        for node in guard.writes:
            if in_v1_loop(node.op) and not guard.mends:
                raise refusal(node.traced, f"the update is inside a TensorFlow 1 loop. {_USE_V2}")


def check_servers(frame: Frame, library: Library) -> None:
    """Refuses a skip that would have to put back a copy of a variable that workers share."""
    passing, in_session = Passing(frame, library), not frame.body.graph.building_function
    for variable, guard in frame.guards.items():
        for node in guard.writes if variable.server else ():
            if not passing.is_possible(node, guard.handle):
                # The edit may yet pass over a call as a whole. If not, only a trace is lost.
                if in_session or guard.early or not node.call:
                    raise would_undo_others(node, variable)
            elif guard.early or (node in frame.children and guard.passes):
                raise would_undo_others(node, variable, early=True)


def would_undo_others(write: Node, variable: Variable, *, early: bool = False) -> RewriteError:
    """The error for a write to a parameter server that a skip cannot pass over."""
    why = (
        "a backward pass waits for this write. Write the variable after the gradients, or leave "
        "it out of `protect` (model state stays finite without), or list it in `advance`."
        if early
        else "this write is compiled, in a TensorFlow 1 loop, or of a kind that cannot be passed "
        "over. Turn `jit_compile` off for it, or list the variable in `advance`."
    )
    return refusal(
        write.traced,
        f"a skipped step would restore a copy of {variable.name} on a parameter server, and so "
        f"undo what other workers have written to it since: {why}",
    )
