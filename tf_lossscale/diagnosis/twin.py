"""The run that holds the step against its float32 twin, op by op."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_lossscale.diagnosis.faults import Blame, Fault, Severity, inherited, severity_of
from tf_lossscale.diagnosis.frames import Pass, Role, Site, Tap
from tf_lossscale.diagnosis.gradients import Gradient, Scaling
from tf_lossscale.diagnosis.interpreter import Interpreter, Shared
from tf_lossscale.diagnosis.items import Item
from tf_lossscale.diagnosis.judge import Judge
from tf_lossscale.diagnosis.kernels import cast, times, widen
from tf_lossscale.diagnosis.lookups import Lookups
from tf_lossscale.diagnosis.magnitudes import Flow, distance, peak
from tf_lossscale.diagnosis.symptoms import may_be_rounded
from tf_lossscale.diagnosis.tracks import Track, bundles, differs
from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.graph import Value
from tf_lossscale.precision.dtypes import HALVES
from tf_lossscale.step.seeds import LARGEST_FLOAT16_SCALE

# No power of two, so that every product rounds differently.
_NUDGE = 4 / 3


@dataclasses.dataclass(frozen=True)
class Harm:
    """A fault reached a result: a gradient, or else a loss or what is returned or stored."""

    fault: Fault
    gradient: Gradient | None
    share: float


class TwinRun(Interpreter[Item]):
    """Runs the step beside its twin.

    Attributes:
        gradients: What leaves the backward passes.
        flows: A summary of each tensor within them, in order.
        activations: One of each other floating tensor.
        faults: Every fault, harmful or not.
        harms: What the faults reached.
        not_widened: The ops whose twin is the real op.
        unknown: The constants that may be damaged, and whose true value is not known.
        has_half: Whether any op has computed in a half type.
    """

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self._judge, self._lookups = Judge(), Lookups()
        self.gradients: dict[tuple[Site, Tap], Gradient] = {}
        self.flows: list[Flow] = []
        self.activations: list[Flow] = []
        self.faults = self._judge.faults
        self.harms: list[Harm] = []
        self.not_widened: dict[Site, None] = {}
        self.unknown: dict[Site, None] = {}
        self.has_half = False
        self._scales: dict[Pass, Scaling] = {}
        self._other_branch: str | None = None
        # The faults that were still doing harm where the twin's gradient became NaN itself.
        self._swallowed: set[Fault] = set()

    def item(self, tensor: tf.Tensor) -> Item:
        return Item(tensor, widen(tensor))

    def tensor(self, item: Item) -> tf.Tensor:
        return item.real

    def given(self, value: Value) -> Item:
        given = self.shared.program.given[value]
        item = self.item(given.tensor)
        if given.kind == "other" and may_be_rounded(given.tensor):
            item.doubt = "a float16 tensor that the step captures"
        self._judge.given(value, given, item)
        return item

    def compute(self, site: Site, inputs: list[Item], variables: list[int]) -> list[Item]:
        self.has_half |= site.kernel.has_half
        real = self._real(site, inputs, variables)
        items = self._widened(site, inputs, variables, real) or self._copied(site, inputs, real)
        if site.node.type in op_kinds.SHAPE_ONLY:
            return [Item(item.real, item.twin, is_constant=True) for item in items]
        for fault in (fault for item in inputs for fault in item.undefined.faults):
            fault.site = fault.site or site
        parents = [item.flow for item in inputs if item.flow]
        for item, value in zip(items, site.node.outputs, strict=False):
            if parents and value.carrier:
                self._flow(site, parents, item, parents[0].scale, in_island=parents[0].in_island)
            elif value.dtype.is_floating and self._is_in_model(site):
                self.activations.append(Flow.of(site, (), value.dtype, item.twin))
        self._lookups.note(site, inputs, items)
        self._mend(site, inputs, variables, items)
        doubt = next((item.doubt for item in inputs if item.doubt), self._other_branch)
        is_constant = not site.kernel.is_stateful and all(item.is_constant for item in inputs)
        for item in items:
            # A comparison, as in dropout, is as good on rounded values.
            item.doubt = item.doubt or (doubt if item.twin.dtype != tf.bool else None)
            item.is_constant = is_constant and item.flow is None
            self._judge.twin(site, inputs, item)
            self._judge.result(site, inputs, item)
            if item.flow and item.undefined.faults:
                self._swallowed.update(*(one.faults for one in inputs if one.flow))
        return items

    def _is_in_model(self, site: Site) -> bool:
        """The float32 ops of a backward pass and of an optimizer would only fill the picture."""
        return site.kernel.has_half or not self.flows

    def _real(self, site: Site, inputs: list[Item], variables: list[int]) -> list[tf.Tensor]:
        try:
            return self.run_as_traced(site, [item.real for item in inputs], variables)
        except tf.errors.InvalidArgumentError:
            if not any(item.tracks for item in inputs):
                raise
        # A fault has made the op fail, as an id does that is rounded to beyond its table.
        real = self.run_as_traced(site, [item.sound for item in inputs], variables)
        self.harms += [Harm(fault, None, math.inf) for item in inputs for fault in item.faults]
        return real

    def _widened(
        self, site: Site, inputs: list[Item], variables: list[int], real: list[tf.Tensor]
    ) -> list[Item] | None:
        """The op's results in every float32 way, unless it can only be run as it is."""
        kernel, twins = site.kernel, [item.twin for item in inputs]
        has_twin = kernel.has_half or kernel.is_narrowed
        has_twin = has_twin or any(item.real is not item.twin for item in inputs)
        if kernel.is_random:
            return None
        if kernel.is_python or (kernel.has_half and site.node.type == "Bitcast"):
            if has_twin:
                self.not_widened[site] = None
            return None

        def run(tensors: Sequence[tf.Tensor | None]) -> list[tf.Tensor]:
            chosen = [twin if t is None else t for t, twin in zip(tensors, twins, strict=True)]
            return kernel.run(chosen, variables, wide=True)

        try:
            twin = run(twins) if has_twin else real
        except tf.errors.OpError:
            self.not_widened[site] = None
            return None
        if any(tensor.dtype in HALVES for tensor in twin):
            self.not_widened[site] = None
        items = [Item(one, widen(wide)) for one, wide in zip(real, twin, strict=True)]
        if kernel.is_unknown and may_be_rounded(real[0]):
            self.unknown[site] = None
            items[0].doubt = f"the constant {site.node.name}"
        for bundle in bundles([item.tracks for item in inputs], twins):
            try:
                values = run(bundle.inputs)
            except tf.errors.InvalidArgumentError:
                self.harms += [Harm(fault, None, math.inf) for fault in bundle.faults]
                continue
            for item, value in zip(items, values, strict=True):
                if differs(value, item.twin):
                    item.tracks += (Track(bundle.faults, value, bundle.age),)
        if any(item.nudged is not None for item in inputs):
            with contextlib.suppress(tf.errors.InvalidArgumentError):
                for item, value in zip(items, run([one.nudged for one in inputs]), strict=True):
                    item.nudged = value if value.dtype != tf.bool else None
        return items

    def _copied(self, site: Site, inputs: list[Item], real: list[tf.Tensor]) -> list[Item]:
        """Results whose twin is the real value, and so shares its faults."""
        items = [self.item(tensor) for tensor in real]
        for item in items:
            item.undefined = _blame_on(inputs)
            if site in self.not_widened or may_be_rounded(item.real):
                item.doubt = f"the result of {site.node.name}"
        return items

    def _mend(
        self, site: Site, inputs: list[Item], variables: list[int], items: list[Item]
    ) -> None:
        """Runs the op as it would have run without the faults before it."""
        reached = [at for at, item in enumerate(items) if item.tracks]
        if not reached:
            return
        try:
            results = site.kernel.run_as_traced([item.sound for item in inputs], variables)
        except tf.errors.InvalidArgumentError:
            results = [cast(item.twin, item.real.dtype) for item in items]
        for at in reached:
            items[at].mended = results[at]

    def _flow(
        self, site: Site, parents: list[Flow], item: Item, scale: float, *, in_island: bool
    ) -> Flow:
        item.flow = Flow.of(site, parents, item.real.dtype, item.twin)
        item.flow.scale, item.flow.in_island = scale, in_island
        self.flows.append(item.flow)
        return item.flow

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

    def _enter(self, site: Site, tap: Tap, before: Item) -> Item:
        item = dataclasses.replace(before, is_constant=False)
        scaling = self._scales[tap.backward_pass]
        if not tap.is_scaled:
            factor = scaling.used / scaling.built_in
            item.real = times(item.real, factor)
            item.mended = None if item.mended is None else times(item.mended, factor)
            item.twin = times(item.twin, 1 / scaling.built_in)
            item.tracks = tuple(
                dataclasses.replace(track, value=times(track.value, 1 / scaling.built_in))
                for track in item.tracks
            )
        item.nudged = times(item.twin, _NUDGE)
        self._flow(site, [item.flow] if item.flow else [], item, scaling.used, in_island=False)
        self._judge.result(site, [before], item)
        return item

    def _leave(self, site: Site, tap: Tap, item: Item) -> Item:
        """Takes note of a gradient, and gives it the size that the rest of the step expects."""
        scaling = self._scales[tap.backward_pass]
        gradient = self.gradients.setdefault((site, tap), Gradient(site, tap, scaling))
        twin = np.asarray(item.twin if tap.is_scaled else times(item.twin, 1 / scaling.built_in))
        noise = 0.0 if item.nudged is None else distance(twin, np.asarray(item.nudged), 1 / _NUDGE)
        flow = item.flow or self._flow(site, [], dataclasses.replace(item), 1.0, in_island=True)
        gradient.add(item.real, twin, noise, flow)
        gradient.doubt = gradient.doubt or item.doubt
        harms = self._harms(item, gradient)
        if astray := self._lookups.astray(flow):
            gradient.astray = math.hypot(gradient.astray, astray.norm)
            harms += [Harm(f, gradient, astray.norm / distance(twin)) for f in astray.faults]
        if item.undefined.faults:
            harms += [Harm(fault, gradient, math.inf) for fault in self._swallowed]
        self.harms += harms
        # From here the twin takes the real gradient, or a second pass would see other weights.
        # If no scale could save that, both take the twin's, so that the pass is judged at all.
        is_beyond_help = any(harm.fault.kind != "scale_too_high" for harm in harms)
        if is_beyond_help and item.tracks:
            real = cast(times(tf.constant(twin), scaling.built_in), item.real.dtype)
        else:
            real = times(item.real, scaling.built_in / gradient.carried(scaling.used))
        left = self.item(real)
        left.doubt = "a gradient that was computed in float16" if self.has_half else None
        if severity_of(np.asarray(left.twin)):
            left.undefined = _blame_on([item])
        if tap.role is Role.ISLAND:
            unrounded = Item(real, times(item.twin, scaling.built_in))
            left.flow = self._flow(site, [flow], unrounded, 1.0, in_island=True)
        return left

    def branched(self, site: Site, item: Item) -> None:
        self.used(item)
        if differs(item.real, item.twin):
            self._other_branch = f"the branch that {site.node.name} took"

    def used(self, item: Item) -> None:
        self.harms += self._harms(item, None)

    @staticmethod
    def _harms(item: Item, gradient: Gradient | None) -> list[Harm]:
        harms = [Harm(f, gradient, math.inf) for f in item.undefined.faults if not f.is_signal]
        for track in item.tracks if item.twin.dtype != tf.variant else ():
            share = _share(track.value, item.twin)
            harms += [Harm(f, gradient, share) for f in track.faults if share > f.tolerance]
        return harms


def _share(value: tf.Tensor, true: tf.Tensor) -> float:
    """The relative error of a track, where the twin is finite."""
    if not true.dtype.is_floating or value.shape != true.shape:
        return math.inf
    marred, twin = np.asarray(value), np.asarray(true)
    if severity_of(twin):
        marred, twin = marred[np.isfinite(twin)], twin[np.isfinite(twin)]
    if not math.isfinite(peak(marred)):
        return math.inf
    return distance(marred, twin) / (distance(twin) or 1e-300)


def _blame_on(items: Sequence[Item]) -> Blame:
    """The faults that the real values are not finite by."""
    blames = [item.undefined for item in items]
    for track in (track for item in items for track in item.tracks):
        severity = severity_of(np.asarray(track.value)) if track.value.dtype.is_floating else None
        blames.append(Blame(severity or Severity.WRONG, tuple(track.faults)))
    return inherited(blames)
