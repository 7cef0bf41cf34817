"""Bounds how many weights are being updated at once.

An optimizer holds several temporaries of a weight's size, and TensorFlow's executor runs whatever
is ready, so most of a step's peak memory is a matter of order. Here the op that makes a gradient
waits for the writes of an earlier weight:

    smallest gradient --> temporaries --> writes
                                            :
                              a larger gradient --> temporaries --> writes

The largest comes last, when the other gradients have been freed. Only the order changes. It
is not for weights on parameter servers, where each turn would wait for the network.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from tf_lossscale._tf.calls import call_of
from tf_lossscale._tf.control_flow import in_v1_control_flow
from tf_lossscale._tf.ops import add_control_inputs, is_stateful, set_input, waiters
from tf_lossscale.step.graphs import descendants

# The gradients in flight hold one part in so many of all values, unless one alone has more.
_PARTS = 8
# Up to so many values may always be in flight, which leaves small updates to run side by side.
_FEWEST_IN_FLIGHT = 1 << 18

Waitable = Callable[[Iterable[tf.Operation]], list[tf.Operation]]


def take_turns(gradients: Sequence[tf.Tensor], waitable: Waitable = list) -> None:
    """Orders the updates in a function's graph that has all its other edges.

    Args:
        gradients: Tensors that each come from an op of their own.
        waitable: Gives what to wait for in place of writes that a step may pass over.
    """
    _part_ways(gradients)
    sizes = {gradient.op: gradient.shape.num_elements() for gradient in gradients}
    writes = _own_writes(list(sizes))
    limit = max(sum(sizes.values()) / _PARTS, _FEWEST_IN_FLIGHT)
    in_flight: collections.deque[tf.Operation] = collections.deque()
    held = 0
    for start in sorted((op for op in sizes if op in writes), key=sizes.__getitem__):
        awaited = [in_flight[-1]] if in_flight else []
        held += sizes[start]
        while in_flight and held > limit:
            oldest = in_flight.popleft()
            held -= sizes[oldest]
            awaited += waitable(writes[oldest])
        add_control_inputs(start, awaited)
        in_flight.append(start)


def _part_ways(gradients: Sequence[tf.Tensor]) -> None:
    """Leads around each `IdentityN`, by which a sum over one replica joins all gradients."""
    for join in descendants(gradients, stop_at=lambda op: not op.type.startswith("Identity")):
        if join.type == "IdentityN":
            for source, copy in zip(join.inputs, join.outputs, strict=True):
                for reader in copy.consumers():
                    for slot in [at for at, one in enumerate(reader.inputs) if one is copy]:
                        set_input(reader, slot, source)
                    add_control_inputs(reader, join.control_inputs)


def _own_writes(starts: Sequence[tf.Operation]) -> dict[tf.Operation, list[tf.Operation]]:
    """For each start, the writes that follow it and no other start, by any kind of edge.

    Waiting for only these makes no cycle. Clipping by the global norm leaves none.
    """
    owners: dict[tf.Operation, tf.Operation | None] = {}
    waiting: list[tuple[tf.Operation, tf.Operation | None]] = [(op, op) for op in starts]
    while waiting:
        op, owner = waiting.pop()
        if op in owners and owners[op] in (owner, None):
            continue
        owners[op] = None if op in owners or not _is_local(op) else owner
        readers = [reader for tensor in op.outputs for reader in tensor.consumers()]
        waiting += [(follower, owners[op]) for follower in [*readers, *waiters(op)]]
    writes = collections.defaultdict(list)
    for op, owner in owners.items():
        if owner is not None and is_stateful(op) and not op.outputs:
            writes[owner].append(op)
    return writes


def _is_local(op: tf.Operation) -> bool:
    """Whether an op surely ends by itself. Workers that took turns at exchanges could deadlock."""
    if call_of(op, op.type) or in_v1_control_flow(op) or not _is_stock(op.type):
        return False
    return not is_stateful(op) or op.type.startswith("Resource") or op.type.endswith("VariableOp")


def _is_stock(kind: str) -> bool:
    """Horovod's ops do not say that they have an effect."""
    return kind == "TflsUnscale" or hasattr(tf.raw_ops, kind)
