"""Lets ops run on one verdict only, without moving them into a branch."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from tf_lossscale._tf.ops import add_control_inputs, replace_control, replace_tensor, waiters
from tf_lossscale.gradients import retarget
from tf_lossscale.step.kept import Kept

_NAME = "tfls_gate"


class Gate:
    """Works the way a lowered `tf.cond` does.

    An op that waits for the pivot which is not taken is dead: the executor passes over it, and
    over all that wait for it, up to a `Merge`.
    """

    def __init__(self, ok: tf.Tensor) -> None:
        retarget.watch(_FOR_XLA)
        sides = tf.raw_ops.Switch(data=ok, pred=ok, name=_NAME)
        self._pivots = [tf.identity(side) for side in sides]
        self.on_skip, self.on_apply = (pivot.op for pivot in self._pivots)

    def join(self, ops: Iterable[tf.Operation]) -> tf.Operation:
        """An op that runs once these have run or been passed over."""
        merge = tf.raw_ops.Merge(inputs=self._pivots).output.op
        add_control_inputs(merge, ops)
        return merge


def _open(switch: tf.Operation) -> list[tf.Operation]:
    """Removes a gate, which XLA cannot compile: each write runs, and is undone if need be."""
    ok = switch.inputs[1]
    pivots = [side.consumers()[0] for side in switch.outputs]
    merges = pivots[0].outputs[0].consumers()
    for pivot, runs in zip(pivots, (~ok, ok), strict=True):
        for op in waiters(pivot):
            if not op.outputs:
                _keep_only_if(runs, op)
    for side in switch.outputs:
        replace_tensor(side, ok)
    for merge in merges:
        replace_control(merge, tf.group(merge.control_inputs))
    return [switch, *merges]


def _keep_only_if(runs: tf.Tensor, write: tf.Operation) -> None:
    dtype = write.get_attr("dtype" if "dtype" in write.node_def.attr else "T")
    handles = [tensor for tensor in write.inputs if tensor.dtype == tf.resource]
    done = tf.no_op()
    replace_control(write, done)
    kept = [Kept.read(handle, dtype, write.control_inputs) for handle in handles]
    add_control_inputs(write, [one.value.op for one in kept])
    add_control_inputs(done, [one.put_back(~runs, after=[write]) for one in kept])


_FOR_XLA = retarget.Swap(lambda node: node.op == "Switch" and _NAME in node.name, _open)
