"""Horovod's optimizers."""

from __future__ import annotations

from typing import Any


def sums_passes(optimizer: Any) -> bool:
    """Whether this is a `hvd.DistributedOptimizer` with `backward_passes_per_step` above 1."""
    return getattr(optimizer, "_agg_helper", None) is not None
