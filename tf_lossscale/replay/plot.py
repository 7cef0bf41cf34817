"""A picture of each rule's scale against the overflow limit."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tf_lossscale.replay.engine import Replay
from tf_lossscale.replay.trace import FLOAT16_OVERFLOW
from tf_lossscale.rules import checks

_MOST_POINTS = 4000
# A longer name would leave the axes no room.
_LONGEST_NAME = 50
# Matplotlib reads what stands between two dollar signs as mathematics.
_AS_TEXT = {"parse_math": False, "usetex": False}


def draw(figure: Any, panels: Mapping[str, Mapping[str, Replay]]) -> None:
    """Fills a Matplotlib figure with a panel for each trace, showing its replays by name."""
    figure.set_size_inches(11, 1 + 3.2 * len(panels))
    all_axes = figure.subplots(len(panels), squeeze=False)[:, 0]
    for axes, (title, replays) in zip(all_axes, panels.items(), strict=True):
        trace = next(iter(replays.values())).trace
        # A resumed run repeats steps, and its line would double back.
        in_order = trace.step is None or (np.diff(trace.step) > 0).all()
        steps = trace.step if in_order and trace.step is not None else np.arange(len(trace.amax))
        largest = np.where(trace.measured & (trace.largest > 0), trace.largest, np.nan)
        # A long trace is drawn in bins, each at its lowest limit, since that is what overflows.
        bins = np.arange(0, len(steps), -(-len(steps) // _MOST_POINTS))
        limit = np.fmin.reduceat(np.log2(FLOAT16_OVERFLOW / largest), bins)
        lines = axes.plot(steps[bins], limit, color="0.75", linewidth=0.5)
        labels = ["overflow limit"]
        for name, result in replays.items():
            bits = np.log2(result.scale)
            (line,) = axes.step(steps[bins], bits[bins], where="post")
            axes.plot(steps[result.skipped], bits[result.skipped], "x", color=line.get_color())
            lines.append(line)
            labels.append(
                f"{checks.shortened(name, _LONGEST_NAME)} ({result.skipped_steps} skipped)"
            )
        axes.set_title(checks.shortened(title), **_AS_TEXT)
        axes.set(xlabel="step" if in_order else "row", ylabel="log2 of the scale")
        # A legend drops a label that starts with an underscore, so they are filled in afterwards.
        blanks = [""] * len(lines)
        legend = axes.legend(lines, blanks, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=label, **_AS_TEXT)
