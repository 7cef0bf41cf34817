"""Each layer's magnitudes, drawn against float16's limits."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tf_lossscale._extras import require
from tf_lossscale.diagnosis.findings import Finding
from tf_lossscale.diagnosis.layers import Row, row_name
from tf_lossscale.diagnosis.magnitudes import EXPONENTS, LARGEST, SMALLEST, SMALLEST_NORMAL
from tf_lossscale.diagnosis.words import first_few, power

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RED, _AMBER, _BLUE, _GREY = "#c62828", "#e69500", "#2a6fb0", "#9e9e9e"
# Each zone of exponents: where it ends, its colour and its name.
_ZONES = (
    (math.log2(SMALLEST), _RED, "lost"),
    (math.log2(SMALLEST_NORMAL), _AMBER, "fewer digits"),
    (math.log2(LARGEST), _BLUE, "float16's normal range"),
    (math.inf, _RED, "overflow"),
)
# The height of all rows together, and how many names fit beside that.
_MOST_INCHES, _MOST_LABELS = 6.2, 48
_LONGEST_LABEL = 44


def save(
    path: str | os.PathLike[str],
    rows: Sequence[Row],
    groups: Sequence[Sequence[Finding]],
    scale: float | None,
    title: str,
) -> None:
    """Draws the picture into a file, whose name gives its format.

    The rows are of gradients at `scale`, or of the forward pass if that is `None`.
    """
    make_figure = require("matplotlib.figure", "plot").Figure
    inches_a_row = min(0.55, _MOST_INCHES / (len(rows) + 1))
    figure = make_figure(figsize=(10, 1.8 + inches_a_row * len(rows)), layout="constrained")
    axes = figure.subplots()
    factor = scale or 1.0
    edges = np.append(EXPONENTS, EXPONENTS[-1] + 1) + math.log2(factor)
    _draw_zones(axes, *_limits(rows, edges, factor))
    if len(rows) > _MOST_LABELS:
        _draw_stripes(axes, rows, edges)
    else:
        for at, row in enumerate(rows):
            _draw_row(axes, at, row, edges)
    _draw_peaks(axes, rows, factor)
    elsewhere = _label_rows(axes, rows, groups, min(9.0, max(7.0, 55 * inches_a_row)))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    what = "each value of the forward pass in float32"
    if scale is not None:
        what = f"each gradient in float32, times the scale of {power(scale)}"
    axes.set_xlabel(
        f"log2 of the magnitude of {what}\n"
        "A tick marks a layer's largest. Grey layers are float32 already."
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


def _draw_zones(axes: Axes, low: float, high: float) -> None:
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


def _zones(edges: np.ndarray) -> np.ndarray:
    return np.searchsorted([end for end, _, _ in _ZONES], edges[:-1] + 0.5)


def _draw_row(axes: Axes, at: int, row: Row, edges: np.ndarray) -> None:
    floor = at + 0.45
    axes.axhline(floor, color="0.85", linewidth=0.4, zorder=1)
    if row.counts.any():
        heights, zones = 0.85 * row.counts / row.counts.max(), _zones(edges)
        for zone in np.unique(zones[heights > 0]):
            colour = _ZONES[zone][1] if row.is_half else _GREY
            axes.stairs(
                floor - heights * (zones == zone), edges, baseline=floor, fill=True, color=colour
            )
    if not (row.is_finite and row.peak):
        text = "all zero" if row.is_finite else "not finite in the twin"
        place = axes.get_yaxis_transform()
        axes.text(0.01, at, text, transform=place, va="center", fontsize=6.5, color="0.3")


def _draw_stripes(axes: Axes, rows: Sequence[Row], edges: np.ndarray) -> None:
    """Where rows are too thin for a histogram, darker means more values."""
    to_rgba = require("matplotlib.colors", "plot").to_rgba
    colours = np.array([to_rgba(_ZONES[zone][1]) for zone in _zones(edges)])
    image = np.stack([colours if row.is_half else 0 * colours + to_rgba(_GREY) for row in rows])
    image[..., 3] = [np.sqrt(row.counts / max(row.counts.max(), 1)) for row in rows]
    extent = edges[0], edges[-1], len(rows) - 0.5, -0.5
    axes.imshow(image, extent=extent, aspect="auto", interpolation="nearest", zorder=1)


def _draw_peaks(axes: Axes, rows: Sequence[Row], scale: float) -> None:
    """A few values may be all that overflows, so a line leads out to them."""
    # However thin the rows are, a tick stays in sight.
    half = max(0.35, len(rows) / 300)
    for at, row in ((at, row) for at, row in enumerate(rows) if row.peak):
        peak, limit = math.log2(row.peak * scale), math.log2(LARGEST)
        is_over = row.is_half and peak > limit
        axes.plot([peak] * 2, [at - half, at + half], color=_RED if is_over else "black", lw=1.2)
        if is_over:
            axes.plot([limit, peak], [at] * 2, color=_RED, lw=0.8)


def _label_rows(
    axes: Axes, rows: Sequence[Row], groups: Sequence[Sequence[Finding]], size: float
) -> list[str]:
    """Names the layers and marks their findings. Returns the findings that have no row."""
    place = {row.name: at for at, row in enumerate(rows)}
    margin = axes.get_yaxis_transform()
    gap = len(rows) / _MOST_LABELS
    marks: dict[int, list[str]] = {}
    elsewhere, marked = [], set()
    for number, group in enumerate(groups, 1):
        names = [row_name(one.layer, one.file, one.line) for one in group]
        text = f"{number}. {group[0].kind}" + f" ({len(group)})" * (len(group) > 1)
        found = [place[name] for name in names if name in place]
        marked |= {*found, *(place[n] for one in group for n in one.layers if n in place)}
        if found:
            # Marks that would overlap share a place.
            near = next((at for at in marks if abs(at - found[0]) < gap), found[0])
            marks.setdefault(near, []).append(text)
        else:
            elsewhere.append(f"{text} in {names[0]}")
    for at in marked:
        axes.axhspan(at - 0.5, at + 0.5, 1.005, 1.02, color=_RED, linewidth=0.3, clip_on=False)
    for at, texts in marks.items():
        style = {"color": _RED, "fontweight": "bold", "fontsize": size}
        axes.text(1.03, at, first_few(texts, 2), style, transform=margin, va="center")
    shown = list(marks)
    for at in range(len(rows)):
        if all(abs(at - other) >= gap and at != other for other in shown):
            shown.append(at)
    labels = [_shortened(rows[at].name) for at in shown]
    axes.set_yticks(shown, labels, fontsize=size, parse_math=False)
    for at, label in zip(shown, axes.get_yticklabels(), strict=True):
        if at in marked:
            label.set(color=_RED, fontweight="bold")
    return elsewhere[:3]


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_LABEL else f"…{name[1 - _LONGEST_LABEL :]}"
