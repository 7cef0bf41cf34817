"""Sparse gradients that go to the wrong rows, which their values alone do not show."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tf_lossscale.diagnosis.faults import Fault
from tf_lossscale.diagnosis.frames import Site
from tf_lossscale.diagnosis.items import Item
from tf_lossscale.diagnosis.magnitudes import Flow, distance

_LOOKUPS = {"GatherV2", "ResourceGather", "ResourceGatherNd"}
# A sparse gradient's values go through these, and its indices go another way.
_KEEP_ROWS = {"Cast", "ConcatV2", "Identity", "Reshape"}


class Astray(NamedTuple):
    """The error that wrong rows make of a gradient, and the faults that chose them."""

    norm: float
    faults: frozenset[Fault]


class Lookups:
    """Follows each lookup at other ids than the twin's to its gradient."""

    def __init__(self) -> None:
        self._wrong: dict[Site, tuple[np.ndarray, frozenset[Fault]]] = {}
        self._astray: dict[Flow, Astray] = {}

    def note(self, site: Site, inputs: Sequence[Item], results: Sequence[Item]) -> None:
        """Hears of each op."""
        if site.node.type in _LOOKUPS and (ids := inputs[1]).real.shape == ids.twin.shape:
            wrong = np.asarray(ids.real) != np.asarray(ids.twin)
            if site.node.type.endswith("Nd"):
                wrong = wrong.any(-1)
            if wrong.any():
                self._wrong[site] = wrong.reshape(-1), ids.faults
        elif self._wrong and site.node.type in _KEEP_ROWS and (flow := results[0].flow):
            if parts := [self._astray[one] for one in flow.parents if one in self._astray]:
                faults = frozenset().union(*(part.faults for part in parts))
                self._astray[flow] = Astray(math.hypot(*(part.norm for part in parts)), faults)
            elif site.forward in self._wrong:
                self._note_rows(flow, np.asarray(results[0].twin), *self._wrong[site.forward])

    def _note_rows(
        self, flow: Flow, rows: np.ndarray, wrong: np.ndarray, faults: frozenset[Fault]
    ) -> None:
        # Each is missing from its own row, and is in another.
        if rows.shape[:1] == wrong.shape and (norm := math.sqrt(2) * distance(rows[wrong])):
            self._astray[flow] = Astray(norm, faults)

    def astray(self, flow: Flow) -> Astray | None:
        """What of a gradient goes to the wrong rows."""
        return self._astray.get(flow)
