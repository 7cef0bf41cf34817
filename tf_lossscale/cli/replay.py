"""`tf-lossscale replay`: rules compared on a trace."""

import math
import sys
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tf_lossscale.cli.table import format_scale, format_table
from tf_lossscale.config import as_rule, preset_names
from tf_lossscale.config.dialects import DIALECTS
from tf_lossscale.config.settings import choose
from tf_lossscale.replay import Replay, Trace, read_trace, replay
from tf_lossscale.replay import plot as plotting
from tf_lossscale.replay import simulate as simulation
from tf_lossscale.replay.picture import figure_for


def run(
    path: str | None = None,
    *,
    rules: Sequence[str],
    dialect: str | None,
    plot: str | None,
    simulate: bool,
    workloads: Sequence[str],
    steps: int,
    seed: int,
) -> None:
    """Prints a table for the trace, or for each simulated workload, and perhaps plots them."""
    if simulate == (path is not None):
        raise ValueError(
            "Give either a trace, as in `replay TRACE.csv`, or --simulate, perhaps with "
            "--workloads=NAMES."
        )
    if not rules or not workloads:
        raise ValueError("--rules and --workloads each need at least one name.")
    if dialect is not None:
        choose("dialect", dialect, DIALECTS)
    figure = None if plot is None else figure_for(plot, "--plot", "plot")
    names = [n for given in rules for n in (preset_names() if given.lower() == "all" else [given])]
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", UserWarning)
        loaded = {name: as_rule(name, dialect) for name in names}
        traces = {} if path is None else {path: read_trace(path)}
    for doubt in doubts:
        print(f"Warning: {doubt.message}", file=sys.stderr)
    if simulate:
        traces = {name: simulation.simulate(name, steps, seed) for name in workloads}

    panels = {}
    for title, trace in traces.items():
        replays = {name: replay(rule, trace) for name, rule in loaded.items()}
        if trace.scale is not None:
            replays["(as recorded)"] = Replay(trace, trace.scale, ~trace.measured)
        panels[title] = replays
        print(f"{title}: {len(trace.amax):,} steps\n{_table(replays)}\n")
        if not simulate:
            for note in _notes(trace):
                print(textwrap.fill(note, 88))
    if figure is not None:
        plotting.draw(figure, panels)
        figure.savefig(plot)
        print(f"Saved {plot}")


def _table(replays: Mapping[str, Replay]) -> str:
    rows = []
    for name, result in replays.items():
        bits = result.mean_unused_bits
        shown = "-" if math.isnan(bits) else f"{bits:.2f}"
        rows.append([name, result.skipped_steps, shown, format_scale(result.scale[-1])])
    return format_table(["rule", "skipped", "unused bits", "last scale"], rows)


def _notes(trace: Trace) -> Iterator[str]:
    """Says what the replay had to assume."""
    if trace.backward_amax is None:
        yield (
            "The trace has no backward_amax, so only the weights' gradients can overflow here. "
            "A real run may skip more, and have fewer bits to spare."
        )
    if trace.step is not None:
        strides = np.diff(trace.step)
        if missing := int((strides[strides > 1] - 1).sum()):
            yield f"Steps missing between rows: {missing:,}. The rules count each row as one step."
        if repeats := int((strides < 1).sum()):
            yield (
                f"Places where the step does not advance, as after a restart: {repeats:,}. "
                "Rows are replayed in the file's order."
            )
    if overflows := int((~trace.measured & ~trace.held).sum()):
        assumption = (
            "Each is replayed like the next measured step, but overflows at its recorded scale "
            "and above."
            if trace.scale is not None and trace.measured.any()
            else "With no scale or no measured step to go by, each overflows under every rule."
        )
        yield f"Steps recorded as overflows, of unknown size: {overflows:,}. {assumption}"
    if held := int(trace.held.sum()):
        yield f"Steps with a non-finite loss: {held:,}. Every rule skips them and keeps its state."
