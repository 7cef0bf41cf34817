"""Each layer's gradient magnitudes, drawn against float16's limits."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_lossscale._extras import require
from tf_lossscale.diagnosis.findings import Finding, power
from tf_lossscale.diagnosis.layers import Row, row_name
from tf_lossscale.diagnosis.magnitudes import EXPONENTS, LARGEST, SMALLEST, SMALLEST_NORMAL

_RED, _AMBER, _BLUE, _GREY = "#c62828", "#e69500", "#2a6fb0", "#9e9e9e"
# Each zone of exponents: where it ends, its colour and its name.
_ZONES = (
    (math.log2(SMALLEST), _RED, "lost"),
    (math.log2(SMALLEST_NORMAL), _AMBER, "fewer digits"),
    (math.log2(LARGEST), _BLUE, "float16's normal range"),
    (math.inf, _RED, "overflow"),
)
_MOST_LABELS = 300
_LONGEST_LABEL = 44


def save(
    path: str | os.PathLike[str],
    rows: Sequence[Row],
    findings: Sequence[Finding],
    scale: float,
    title: str,
) -> None:
    """Draws the picture into a file, whose name gives its format."""
    make_figure = require("matplotlib.figure", "plot").Figure
    inches_a_row = min(max(5 / (len(rows) + 1), 0.13), 0.55, 40 / (len(rows) + 1))
    figure = make_figure(figsize=(9, 1.6 + inches_a_row * len(rows)), layout="constrained")
    axes = figure.subplots()
    edges = np.append(EXPONENTS, EXPONENTS[-1] + 1) + math.log2(scale)
    _draw_zones(axes, *_limits(rows, edges, scale))
    for at, row in enumerate(rows):
        _draw_row(axes, at, row, edges, scale)
    size = min(9.0, max(6.5, 55 * inches_a_row))
    elsewhere = _label_rows(axes, rows, findings, size)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlabel(
        f"log2 of the gradient's magnitude in float32, times the scale of {power(scale)}\n"
        "A tick marks a layer's largest value. Grey layers keep their gradients in float32."
    )
    figure.suptitle("\n".join([title, *elsewhere]), fontsize=11, parse_math=False)
    figure.savefig(path, dpi=110)


def _limits(rows: Sequence[Row], edges: np.ndarray, scale: float) -> tuple[float, float]:
    """All of float16's range, every layer's peak, and all but its faintest twentieth."""
    low, high = -30.0, 21.0
    for row in rows:
        if row.peak and row.counts.any():
            start = np.searchsorted(np.cumsum(row.counts), row.counts.sum() / 20)
            low, high = min(low, edges[start] - 1), max(high, math.log2(row.peak * scale) + 2)
    return low, high


def _draw_zones(axes: Any, low: float, high: float) -> None:
    start, middles = low, []
    for end, colour, _ in _ZONES:
        end = min(end, high)
        axes.axvspan(start, end, color=colour, alpha=0.07, linewidth=0)
        axes.axvline(end, color="0.4", linewidth=0.6)
        middles.append((start + end) / 2)
        start = end
    axes.set_xlim(low, high)
    names = axes.secondary_xaxis("top")
    names.set_xticks(middles, [name for _, _, name in _ZONES])
    names.tick_params(length=0)


def _draw_row(axes: Any, at: int, row: Row, edges: np.ndarray, scale: float) -> None:
    floor = at + 0.45
    axes.axhline(floor, color="0.85", linewidth=0.4, zorder=1)
    if row.counts.any():
        heights = 0.85 * row.counts / row.counts.max()
        zones = np.searchsorted([end for end, _, _ in _ZONES], edges[:-1] + 0.5)
        for zone in np.unique(zones[heights > 0]):
            colour = _ZONES[zone][1] if row.is_half else _GREY
            axes.stairs(
                floor - heights * (zones == zone), edges, baseline=floor, fill=True, color=colour
            )
    if row.peak:
        axes.vlines(math.log2(row.peak * scale), floor - 0.6, floor, color="black", linewidth=1)
    if not (row.is_finite and row.peak):
        text = "all zero" if row.is_finite else "not finite in float32"
        place = axes.get_yaxis_transform()
        axes.text(0.01, at, text, transform=place, va="center", fontsize=6.5, color="0.3")


def _label_rows(
    axes: Any, rows: Sequence[Row], findings: Sequence[Finding], size: float
) -> list[str]:
    """Names the layers and marks their findings. Returns the findings that have no row."""
    place = {row.name: at for at, row in enumerate(rows)}
    marks: dict[int, list[str]] = {}
    elsewhere = []
    for number, finding in enumerate(findings, 1):
        name = row_name(finding.layer, finding.file, finding.line)
        if name in place:
            marks.setdefault(place[name], []).append(f"{number}. {finding.kind}")
        else:
            elsewhere.append(f"{number}. {finding.kind} in {name}")
    every = len(rows) // _MOST_LABELS + 1
    shown = [at for at in range(len(rows)) if at % every == 0 or at in marks]
    labels = [_shortened(rows[at].name) for at in shown]
    axes.set_yticks(shown, labels, fontsize=size, parse_math=False)
    for at, label in zip(shown, axes.get_yticklabels(), strict=True):
        if at in marks:
            label.set(color=_RED, fontweight="bold")
            axes.axhspan(at - 0.5, at + 0.5, fill=False, edgecolor=_RED, linewidth=1, zorder=3)
            axes.text(
                1.01,
                at,
                ", ".join(marks[at]),
                transform=axes.get_yaxis_transform(),
                va="center",
                color=_RED,
                fontweight="bold",
            )
    return elsewhere[:3]


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_LABEL else f"…{name[1 - _LONGEST_LABEL :]}"
