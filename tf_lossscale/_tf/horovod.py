"""Horovod's optimizers."""

from __future__ import annotations

from tf_lossscale._types import Optimizer


def sums_passes(optimizer: Optimizer) -> bool:
    """Whether this is a `hvd.DistributedOptimizer` with `backward_passes_per_step` above 1."""
    return getattr(optimizer, "_agg_helper", None) is not None
