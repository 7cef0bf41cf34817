"""Numbers and lists, as the text gives them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence


def power(scale: float) -> str:
    """A scale in words: "1024", or "2^-20" where digits would be hard to read."""
    fraction, exponent = math.frexp(scale)
    return f"2^{exponent - 1}" if fraction == 0.5 and not 1 <= scale < 1e6 else f"{scale:g}"


def percent(share: float) -> str:
    """A relative error in words."""
    if not math.isfinite(share):
        return "not finite"
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def first_few(parts: Sequence[str], most: int) -> str:
    """A list that may end in "and 5 more"."""
    return ", ".join(parts[:most]) + (f" and {len(parts) - most} more" if len(parts) > most else "")


def unnumbered(layer: str) -> str:
    """A layer's name without its numbers, which like layers share."""
    return re.sub(r"_?\d+", "", layer)


def like_layers(layers: Iterable[str]) -> list[str]:
    """The layers, but with one entry for many whose names differ only in their numbers."""
    groups: dict[str, list[str]] = {}
    for layer in layers:
        groups.setdefault(unnumbered(layer), []).append(layer)
    parts = ([f"{len(g)} layers like {min(g)}"] if len(g) > 2 else g for g in groups.values())
    return [one for part in parts for one in part]
