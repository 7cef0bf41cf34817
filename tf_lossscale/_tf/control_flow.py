"""TensorFlow 1 branches and loops, which are ops in the graph and not functions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import control_flow_ops, control_flow_util


def in_v1_loop(op: tf.Operation) -> bool:
    """Whether an op is in the body of a TensorFlow 1 `while_loop`."""
    return bool(control_flow_util.IsInWhileLoop(op))


def in_v1_control_flow(op: tf.Operation) -> bool:
    """Whether an op is in a TensorFlow 1 `while_loop` or `cond`."""
    return in_v1_loop(op) or bool(control_flow_util.IsInCond(op))


@contextlib.contextmanager
def beside(op: tf.Operation) -> Iterator[None]:
    """New ops go on this op's device and into its branch or loop, and wait for what it does."""
    graph, outer = op.graph, op.graph._get_control_flow_context()
    with graph.control_dependencies(None), tf.device(None), tf.device(op.device):
        graph._set_control_flow_context(op._get_control_flow_context() or outer)
        with graph.control_dependencies(op.control_inputs):
            yield


def v1_cond(predicate: tf.Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """The old kind of `tf.cond`, which TensorFlow offers only by a switch for the whole process.

    Each branch returns a tensor or a list of them. A result stays on its true branch's device.
    """
    results = []
    with tf.name_scope("cond"):
        # What a branch reads from outside waits for this tensor, and so for what the caller does.
        predicate = tf.identity(predicate)
        sides = tf.raw_ops.Switch(data=predicate, pred=predicate)
        for side, branch in ((1, if_true), (0, if_false)):
            context = control_flow_ops.CondContext(predicate, tf.identity(sides[side]), side)
            context.Enter()
            try:
                structure, tensors = context.BuildCondBranch(branch)
                context.ExitResult(tensors)
            finally:
                context.Exit()
            results.append(tensors)
        merged = []
        for true, false in zip(*results, strict=True):
            with tf.device(true.device):
                # The gradient of a `Merge` counts on this order.
                merged.append(tf.raw_ops.Merge(inputs=[false, true]).output)
    return tf.nest.pack_sequence_as(structure, merged)
