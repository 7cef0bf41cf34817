"""The run that holds the step against its float32 twin, op by op.

Each tensor is computed in up to four ways:

    real      as the step computes it
    twin      with float32 in place of float16, and with gradients at their true size
    marred    like the twin, but out of range wherever the real value is
    nudged    like the twin, from a slightly larger seed

The marred value has none of float16's rounding, so all that sets it apart from the twin is harm
done by float16's range. It is computed only from a fault until it agrees with the twin again,
as it does after a masked softmax. The nudged value shows which gradients are mere rounding noise,
such as that of a bias before a normalization.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_lossscale.diagnosis.faults import BLAMELESS, Blame, Fault, Severity, inherited, severity_of
from tf_lossscale.diagnosis.frames import Pass, Role, Site, Tap
from tf_lossscale.diagnosis.gradients import Gradient, Scaling
from tf_lossscale.diagnosis.interpreter import Interpreter, Shared
from tf_lossscale.diagnosis.kernels import times, widen
from tf_lossscale.diagnosis.magnitudes import MATERIAL, SMALLEST, Flow, distance, peak
from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.facts import HALVES
from tf_lossscale.graph_rewrite.view.graph import Value
from tf_lossscale.step.seeds import LARGEST_FLOAT16_SCALE

#: An overflow is harmless if it changes no result by more than float16's own rounding does.
HARMLESS = 1e-3
# No power of two, so that every product rounds differently.
_NUDGE = 4 / 3
# An activation whose largest value is below this keeps three bits or fewer.
_FAINT = 8 * SMALLEST


@dataclasses.dataclass(eq=False)
class Item:
    """One tensor, in each way that it is computed.

    Attributes:
        undefined: Why the twin is not finite.
        out_of_range: Why there is a marred value.
        flow: Its summary, if it is a gradient under way.
    """

    real: tf.Tensor
    twin: tf.Tensor
    marred: tf.Tensor | None = None
    nudged: tf.Tensor | None = None
    undefined: Blame = BLAMELESS
    out_of_range: Blame = BLAMELESS
    flow: Flow | None = None


@dataclasses.dataclass(frozen=True)
class Harm:
    """A fault reached a result: a gradient, or else something that is returned or stored."""

    fault: Fault
    gradient: Gradient | None
    share: float


class TwinRun(Interpreter[Item]):
    """Runs the step beside its twin.

    Attributes:
        gradients: What leaves the backward passes.
        flows: A summary of each tensor within them, in order.
        faults: Every fault, harmful or not.
        harms: What the faults reached.
        not_widened: The ops whose twin is the real op.
    """

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self.gradients: dict[tuple[Site, Tap], Gradient] = {}
        self.flows: list[Flow] = []
        self.faults: dict[tuple[str, Site | Value], Fault] = {}
        self.harms: list[Harm] = []
        self.not_widened: dict[Site, None] = {}
        self._scales: dict[Pass, Scaling] = {}

    def item(self, tensor: tf.Tensor) -> Item:
        return Item(tensor, widen(tensor))

    def tensor(self, item: Item) -> tf.Tensor:
        return item.real

    def given(self, value: Value) -> Item:
        given = self.shared.program.given[value]
        item = self.item(given.tensor)
        if given.tensor.dtype.is_floating and (severity := severity_of(np.asarray(item.twin))):
            kind = "bad_variable" if given.kind == "variable" else "bad_input"
            fault = Fault(kind, len(self.faults), given=given, has_nan=severity is Severity.NAN)
            item.undefined = Blame(severity, (self.faults.setdefault((kind, value), fault),))
        return item

    def compute(self, site: Site, inputs: list[Item], variables: list[int]) -> list[Item]:
        real = self.run_as_traced(site, [item.real for item in inputs], variables)
        items = self._widened(site, inputs, variables, real)
        if items is None:
            items = self._copied(inputs, real)
        if site.node.type in op_kinds.SHAPE_ONLY:
            return [Item(item.real, item.twin) for item in items]
        self._note_first_reader(site, inputs)
        parents = [item.flow for item in inputs if item.flow]
        for item, value in zip(items, site.node.outputs, strict=False):
            if parents and value.carrier:
                item.flow = self._flow(site, parents, item, in_island=parents[0].in_island)
        for item in items:
            self._blame_undefined(site, inputs, item)
            self._blame_range(site, inputs, item)
        return items

    def _widened(
        self, site: Site, inputs: list[Item], variables: list[int], real: list[tf.Tensor]
    ) -> list[Item] | None:
        """The op's results in every way, unless it can only be run as it is."""
        kernel = site.kernel
        if kernel.is_random:
            return None
        if kernel.is_python or (kernel.has_half and site.node.type == "Bitcast"):
            if kernel.has_half or any(item.real is not item.twin for item in inputs):
                self.not_widened[site] = None
            return None

        def run(tensors: Sequence[tf.Tensor | None]) -> Sequence[tf.Tensor | None]:
            if all(tensor is None for tensor in tensors):
                return [None] * len(real)
            chosen = [i.twin if t is None else t for t, i in zip(tensors, inputs, strict=True)]
            return kernel.run(chosen, variables, wide=True)

        try:
            twin = real
            if kernel.has_half or any(item.real is not item.twin for item in inputs):
                twin = kernel.run([item.twin for item in inputs], variables, wide=True)
            marred, nudged = run([i.marred for i in inputs]), run([i.nudged for i in inputs])
        except tf.errors.OpError:
            self.not_widened[site] = None
            return None
        if any(tensor.dtype in HALVES for tensor in twin):
            self.not_widened[site] = None
        return [
            Item(one, widen(wide), bad, other if one.dtype != tf.bool else None)
            for one, wide, bad, other in zip(real, twin, marred, nudged, strict=True)
        ]

    def _copied(self, inputs: list[Item], real: list[tf.Tensor]) -> list[Item]:
        """Results whose twin is the real value, and so shares its faults."""
        items = [self.item(tensor) for tensor in real]
        blame = inherited(b for item in inputs for b in (item.undefined, item.out_of_range))
        for item in items:
            item.undefined = blame
        return items

    @staticmethod
    def _note_first_reader(site: Site, inputs: list[Item]) -> None:
        for fault in (fault for item in inputs for fault in item.undefined.faults):
            fault.site = fault.site or site

    def _flow(self, site: Site, parents: list[Flow], item: Item, *, in_island: bool) -> Flow:
        self.flows.append(Flow.of(site, parents, item.real.dtype, item.twin))
        self.flows[-1].in_island = in_island
        return self.flows[-1]

    def _fault(self, kind: str, site: Site, severity: Severity, magnitude: float = 0.0) -> Fault:
        fault = self.faults.setdefault((kind, site), Fault(kind, len(self.faults), site))
        fault.magnitude = max(fault.magnitude, magnitude)
        fault.has_nan |= severity is Severity.NAN
        return fault

    def _blame_undefined(self, site: Site, inputs: list[Item], item: Item) -> None:
        blame = inherited([item.undefined, *(one.undefined for one in inputs)])
        if not item.twin.dtype.is_floating:
            item.undefined = blame if item.twin.dtype == tf.variant else BLAMELESS
            return
        severity = severity_of(np.asarray(item.twin))
        if not severity:
            item.undefined = BLAMELESS
            return
        faults = blame.faults
        # An infinite constant is meant, so the op that first makes NaN of it is at fault.
        constants = [f.site for f in faults if f.site and f.site.node.type == "Const"]
        spoils = severity is Severity.NAN > blame.severity and len(constants) == len(faults)
        if spoils or not faults:
            faults = (self._fault("undefined", site, severity),)
            faults[0].constant = any(c.node.outputs[0].dtype == tf.float16 for c in constants)
        item.undefined = Blame(severity, faults)

    def _blame_range(self, site: Site, inputs: list[Item], item: Item) -> None:
        blame = BLAMELESS if item.marred is None else inherited(i.out_of_range for i in inputs)
        if item.real.dtype.is_floating and item.real is not item.twin:
            fault = self._mar(site, item)
            if fault is not None and blame.severity <= Severity.MINUS_INFINITY:
                blame = Blame(
                    Severity.WRONG, (self._fault(fault[0], site, Severity.NONE, fault[1]),)
                )
        if item.marred is None or item.marred.dtype == tf.variant:
            item.out_of_range = blame
            return
        marred, twin = np.asarray(item.marred), np.asarray(item.twin)
        if _agree(marred, twin):
            item.marred = None
            return
        severity = severity_of(marred) if item.marred.dtype.is_floating else Severity.NONE
        item.out_of_range = Blame(severity or Severity.WRONG, blame.faults)

    def _mar(self, site: Site, item: Item) -> tuple[str, float] | None:
        """Takes over what is newly out of range. Gives the fault's kind and true magnitude."""
        real, twin = np.asarray(item.real), np.asarray(item.twin)
        before = twin if item.marred is None else np.asarray(item.marred)
        largest = peak(real)
        if math.isfinite(largest):
            if largest > _FAINT or item.flow or real.dtype != np.float16:
                return None
            if not 0 < peak(before) < _FAINT:
                return None
            item.marred = tf.constant(before.astype(np.float16), tf.float32)
            return "underflow", peak(before)
        if real.shape != before.shape:
            return None
        new = ~np.isfinite(real) & np.isfinite(before)
        if not new.any():
            return None
        item.marred = tf.constant(np.where(new, real, before), item.twin.dtype)
        return "scale_too_high" if item.flow else "overflow", peak(before[new])

    def tapped(self, site: Site, tap: Tap, item: Item) -> Item:
        backward_pass = tap.backward_pass
        if tap.role is Role.SCALE:
            scale = float(item.real)
            self._scales[backward_pass] = Scaling(scale, scale)
            return Item(item.real, tf.ones_like(item.twin))
        if not backward_pass.scales_itself:
            self._scales.setdefault(backward_pass, Scaling(self._scale_for(tap), 1.0))
        return (
            self._enter(site, tap, item) if tap.role is Role.ENTRY else self._leave(site, tap, item)
        )

    def _scale_for(self, seed: Tap) -> float:
        """The scale that the step's scaler would give a pass."""
        scale = self.shared.program.scale
        return min(scale, LARGEST_FLOAT16_SCALE) if seed.value.dtype == tf.float16 else scale

    def _enter(self, site: Site, tap: Tap, item: Item) -> Item:
        item = dataclasses.replace(item)
        if not tap.is_scaled:
            scaling = self._scales[tap.backward_pass]
            item.real = times(item.real, scaling.used / scaling.built_in)
            item.twin = times(item.twin, 1 / scaling.built_in)
            item.marred = None if item.marred is None else times(item.marred, 1 / scaling.built_in)
        item.nudged = times(item.twin, _NUDGE)
        item.flow = self._flow(site, [item.flow] if item.flow else [], item, in_island=False)
        if item.real.dtype.is_floating:
            self._blame_range(site, [item], item)
        return item

    def _leave(self, site: Site, tap: Tap, item: Item) -> Item:
        """Takes note of a gradient, and gives it the size that the rest of the step expects."""
        scaling = self._scales[tap.backward_pass]
        gradient = self.gradients.setdefault((site, tap), Gradient(site, tap, scaling))
        twin = np.asarray(item.twin if tap.is_scaled else times(item.twin, 1 / scaling.built_in))
        noise = 0.0 if item.nudged is None else distance(twin, np.asarray(item.nudged), 1 / _NUDGE)
        flow = item.flow or self._flow(site, [], item, in_island=True)
        gradient.add(item.real, twin, noise, flow)
        self._note_harm(item, gradient)
        real = times(item.real, scaling.built_in / gradient.carried(scaling.used))
        # From here the twin takes the real gradient, or a second pass would see other weights.
        left = self._copied([item], [real])[0]
        if not severity_of(np.asarray(left.twin)):
            left.undefined = BLAMELESS
        if tap.role is Role.ISLAND:
            unrounded = Item(real, times(item.twin, scaling.built_in))
            left.flow = self._flow(site, [flow], unrounded, in_island=True)
        return left

    def used(self, item: Item) -> None:
        if item.undefined.faults or item.out_of_range.faults:
            self._note_harm(item, None)

    def _note_harm(self, item: Item, gradient: Gradient | None) -> None:
        undefined = (fault for fault in item.undefined.faults if not fault.is_signal)
        self.harms += [Harm(fault, gradient, math.inf) for fault in undefined]
        if item.marred is None or item.marred.dtype == tf.variant:
            return
        share = math.inf
        if item.marred.dtype.is_floating and item.marred.shape == item.twin.shape:
            marred, twin = np.asarray(item.marred), np.asarray(item.twin)
            finite = np.isfinite(twin)
            change = distance(marred[finite], twin[finite])
            share = math.inf if math.isnan(change) else change / (distance(twin[finite]) or 1e-300)
        for fault in item.out_of_range.faults:
            if share > (MATERIAL if fault.kind == "underflow" else HARMLESS):
                self.harms.append(Harm(fault, gradient, share))


def _agree(marred: np.ndarray, twin: np.ndarray) -> bool:
    if marred.shape != twin.shape:
        return False
    if marred.dtype.kind != "f":
        return np.array_equal(marred, twin)
    return bool(np.isclose(marred, twin, rtol=1e-5, atol=0, equal_nan=True).all())
