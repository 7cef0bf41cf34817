"""The magnitudes of values or of gradients, layer by layer."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from tf_lossscale.diagnosis.frames import Site
from tf_lossscale.diagnosis.magnitudes import EXPONENTS, Flow


@dataclasses.dataclass(eq=False)
class Row:
    """One layer's values or gradients, its weights' included, at their true size in float32.

    Attributes:
        counts: How many values have each of `EXPONENTS`.
        peak: The largest finite magnitude.
        is_half: The step holds them in float16. Those in float32 count only if there are no others.
        is_finite: All are finite.
    """

    name: str
    counts: np.ndarray
    peak: float
    is_half: bool
    is_finite: bool


def row_name(layer: str, file: str | None, line: int | None) -> str:
    """Code outside any layer has a row for each line."""
    return layer or (f"{os.path.basename(file)}:{line}" if file else "(no layer)")


def row_of(site: Site) -> str:
    """The row of a forward op."""
    return site.layer or row_name("", *(site.origin or (None, None)))


def rows_of(flows: Iterable[Flow]) -> list[Row]:
    """A row for each layer, from the input to the loss."""
    by_site: dict[Site, list[Flow]] = {}
    for flow in flows:
        if flow.counts is not None:
            by_site.setdefault(flow.site.forward, []).append(flow)
    by_name: dict[str, list[Flow]] = {}
    for site in sorted(by_site, key=lambda site: site.position):
        if "tfls_" not in site.node.name:
            by_name.setdefault(row_of(site), []).extend(by_site[site])
    rows = [_row(name, own) for name, own in by_name.items()]
    # A lone float32 number, such as the gradient of the scaled loss, shows nothing.
    return [row for row in rows if row.is_half or row.counts.sum() != 1]


def _row(name: str, flows: list[Flow]) -> Row:
    halves = [flow for flow in flows if flow.dtype == tf.float16]
    counts, peak = np.zeros(len(EXPONENTS)), 0.0
    for flow in halves or flows:
        assert flow.counts is not None
        counts += flow.weight * flow.counts
        peak = max(peak, flow.finite_peak)
    return Row(name, counts, peak, bool(halves), all(np.isfinite(flow.peak) for flow in flows))
