"""Lets ops run on one verdict only, without moving them into a branch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import tensorflow as tf

from tf_lossscale._tf.ops import (
    add_control_inputs,
    make_op,
    replace_control,
    replace_tensor,
    set_attributes,
    waiters,
)
from tf_lossscale.gradients import retarget
from tf_lossscale.step.kept import Kept

_NAME = "tfls_gate"
_WRITES = "_tfls_writes"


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
        merge = make_op("Merge", self._pivots)
        add_control_inputs(merge, ops)
        return merge


def note_writes(call: tf.Operation, dtypes: Mapping[int, tf.DType]) -> None:
    """Notes on a gated call which inputs it writes, and their types, in case XLA compiles it."""
    pairs = [number for slot, dtype in dtypes.items() for number in (slot, dtype.as_datatype_enum)]
    set_attributes(call, {_WRITES: tf.compat.v1.AttrValue(list={"i": pairs})})


def _written(op: tf.Operation) -> list[tuple[tf.Tensor, tf.DType]]:
    """The handles that a gated op writes, with their variables' types."""
    attributes = op.node_def.attr
    if _WRITES in attributes:
        pairs = attributes[_WRITES].list.i
        return [
            (op.inputs[pairs[at]], tf.as_dtype(pairs[at + 1])) for at in range(0, len(pairs), 2)
        ]
    if op.outputs:
        return []
    dtype = op.get_attr("dtype" if "dtype" in attributes else "T")
    return [(tensor, dtype) for tensor in op.inputs if tensor.dtype == tf.resource]


def _open(switch: tf.Operation) -> list[tf.Operation]:
    """Removes a gate, which XLA cannot compile: each write runs, and is undone if need be."""
    ok = switch.inputs[1]
    pivots = [side.consumers()[0] for side in switch.outputs]
    merges = pivots[0].outputs[0].consumers()
    for pivot, runs in zip(pivots, (~ok, ok), strict=True):
        for op in waiters(pivot):
            if _written(op):
                _keep_only_if(runs, op)
    for side in switch.outputs:
        replace_tensor(side, ok)
    for merge in merges:
        replace_control(merge, tf.group(merge.control_inputs))
    return [switch, *merges]


def _keep_only_if(runs: tf.Tensor, write: tf.Operation) -> None:
    done = tf.no_op()
    replace_control(write, done)
    kept = [Kept.read(handle, dtype, write.control_inputs) for handle, dtype in _written(write)]
    add_control_inputs(write, [one.value.op for one in kept])
    add_control_inputs(done, [one.put_back(~runs, after=[write]) for one in kept])


_FOR_XLA = retarget.Swap(lambda node: node.op == "Switch" and _NAME in node.name, _open)
