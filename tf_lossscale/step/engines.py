"""Noticing workers that `tf.distribute` knows nothing of, and that share no verdict."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.functions import function_definition, function_names
from tf_lossscale._tf.horovod import sums_passes
from tf_lossscale.rules import Rule

_ALL_REDUCE = re.compile(r"CollectiveReduce|\w*All_?[Rr]educe|Byteps")
_ADVICE = (
    "but the scaler has no `sum_across_workers`. Each worker then decides alone: when one of them "
    "skips, the others may hang or go on with another scale. Pass a function that sums a vector "
    "over the workers; for Horovod, sum_across_workers=lambda v: hvd.allreduce(v, op=hvd.Sum)."
)


def _horovod_workers() -> int:
    hvd = sys.modules.get("horovod.tensorflow")
    return int(hvd.size()) if hvd is not None and hvd.is_initialized() else 1


def warn_under_horovod() -> None:
    """Warns if this is one of several Horovod workers, wherever they sum their gradients.

    Even a sum before the check leaves each worker with its own loss, and so its own cause.
    """
    if (workers := _horovod_workers()) > 1:
        warnings.warn(f"Horovod has {workers} workers, {_ADVICE}", RuntimeWarning, stacklevel=1)


def refuse_scaled_sums(optimizer: Any, rule: Rule) -> None:
    """Raises if an optimizer inside a wrapper adds up backward passes whose scales may differ."""
    low, high = rule.bounds
    if low < high and sums_passes(optimizer):
        raise ValueError(
            "Horovod's `backward_passes_per_step` adds up gradients while they are still scaled, "
            "so their sum is wrong whenever the scale moves between two passes. Drop the wrapper "
            "and use the graph rewrite, or give it a static scale. A v1 wrapper may also go inside "
            "`hvd.DistributedOptimizer`."
        )


def warning_of_an_all_reduce(apply: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`apply`, which warns if the ops that it makes, and a skip passes over, sum over workers."""

    def watched(grads: Any) -> Any:
        graph = tf.compat.v1.get_default_graph()
        start, known = len(graph.get_operations()), set(function_names(graph))
        result = apply(grads)
        kinds = {op.type for op in graph.get_operations()[start:]}
        for name in set(function_names(graph)) - known:
            kinds.update(node.op for node in function_definition(graph, name).node_def)
        if found := min(filter(_ALL_REDUCE.match, kinds), default=None):
            message = f"The optimizer sums gradients over workers with {found}, {_ADVICE}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return result

    return apply if tf.executing_eagerly() or _horovod_workers() > 1 else watched
