"""Widens what runs at true size, once the scaling around it is in place."""

from __future__ import annotations

import tensorflow as tf

from tf_lossscale.graph_rewrite.decide.frames import REWRITE_SCOPE, Frame
from tf_lossscale.graph_rewrite.decide.true_size import at_true_size, can_replace
from tf_lossscale.graph_rewrite.view.graph import Library
from tf_lossscale.precision.widening import has_half, widen


def widen_true_size(frame: Frame, library: Library) -> None:
    """Edits one frame, as the default graph."""
    nodes = at_true_size(frame, library)
    if not nodes:
        return
    ops: dict[tf.Operation, None] = {}

    def add(op: tf.Operation) -> None:
        # An unscaled gradient is rounded, and zeroed on overflow, on its way into an island.
        for tensor in op.inputs:
            is_ours = REWRITE_SCOPE in tensor.op.name and tensor.op not in ops
            if is_ours and tensor.dtype == tf.float16:
                add(tensor.op)
        ops[op] = None

    for node in nodes:
        if can_replace(frame, node):
            add(node.op)
    ours = [op for op in frame.body.graph.get_operations() if REWRITE_SCOPE in op.name]
    # What unscales a gradient may read it ahead of its cast to float32.
    for reader in [reader for op in ops for tensor in op.outputs for reader in tensor.consumers()]:
        if REWRITE_SCOPE in reader.name and not has_half(reader.outputs):
            ops[reader] = None
    widen(list(ops), {*(node.op for node in frame.body.live), *ours})
