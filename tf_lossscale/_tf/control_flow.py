"""TensorFlow 1 branches and loops, which are ops in the graph and not functions."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf
from tensorflow.python.ops import control_flow_ops, control_flow_util


def in_v1_loop(op: tf.Operation) -> bool:
    """Whether an op is in the body of a TensorFlow 1 `while_loop`."""
    return bool(control_flow_util.IsInWhileLoop(op))


def in_v1_control_flow(op: tf.Operation) -> bool:
    """Whether an op is in a TensorFlow 1 `while_loop` or `cond`."""
    return in_v1_loop(op) or bool(control_flow_util.IsInCond(op))


def v1_cond(
    predicate: tf.Tensor, if_true: Callable[[], tf.Tensor], if_false: Callable[[], tf.Tensor]
) -> tf.Tensor:
    """The old kind of `tf.cond`, which TensorFlow offers only by a switch for the whole process."""
    results = []
    with tf.name_scope("cond"):
        sides = tf.raw_ops.Switch(data=predicate, pred=predicate)
        for side, branch in ((1, if_true), (0, if_false)):
            context = control_flow_ops.CondContext(predicate, tf.identity(sides[side]), side)
            context.Enter()
            try:
                results += tf.nest.flatten(context.BuildCondBranch(branch)[1])
                context.ExitResult(results[-1:])
            finally:
                context.Exit()
        return tf.raw_ops.Merge(inputs=results).output
