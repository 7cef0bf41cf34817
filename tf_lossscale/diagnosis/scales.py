"""Which scales work, found by running the step at them. The twin's summaries say where to look."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from tf_lossscale.diagnosis.frames import Role, Site, Tap
from tf_lossscale.diagnosis.gradients import Gradient, accumulated, true_size
from tf_lossscale.diagnosis.interpreter import Interpreter
from tf_lossscale.diagnosis.kernels import cast, times
from tf_lossscale.diagnosis.magnitudes import MATERIAL, Loss, estimate_losses, peak
from tf_lossscale.diagnosis.twin import TwinRun
from tf_lossscale.graph_rewrite.view.graph import Value

#: The powers of two that are normal float32 numbers, as every scale is.
LOWEST, HIGHEST = -126, 127

# Two runs that only round differently are closer than this many times one's own error.
_ROUNDING_MARGIN = 4
# A gradient with fewer values may be close to float32's by luck.
_FEWEST_VALUES = 16

Values = Mapping[Gradient, np.ndarray]


class _Ended(Exception):
    """A trial has seen all that it needs to."""


class _Trial(Interpreter[tf.Tensor]):
    """The real step alone, at another scale, up to its last gradient or its first bad one."""

    def __init__(self, first: TwinRun, scale: float) -> None:
        super().__init__(first.shared)
        self._gradients, self._scale = first.gradients, scale
        self._awaited = sum(gradient.rounds for gradient in first.gradients.values())
        self._built_in = {g.tap.backward_pass: g.scaling.built_in for g in first.gradients.values()}
        self.values: dict[Gradient, np.ndarray] = {}
        self.fits = True

    def given(self, value: Value) -> tf.Tensor:
        return self.shared.program.given[value].tensor

    def item(self, tensor: tf.Tensor) -> tf.Tensor:
        return tensor

    def tensor(self, item: tf.Tensor) -> tf.Tensor:
        return item

    def compute(self, site: Site, inputs: list[tf.Tensor], variables: list[int]) -> list[tf.Tensor]:
        return self.run_as_traced(site, inputs, variables)

    def tapped(self, site: Site, tap: Tap, item: tf.Tensor) -> tf.Tensor:
        if tap.role is Role.SCALE:
            return cast(tf.constant(self._scale), item.dtype)
        built_in = self._built_in.get(tap.backward_pass, 1.0)
        if tap.role is Role.ENTRY:
            return item if tap.is_scaled else times(item, self._scale / built_in)
        self.fits = math.isfinite(peak(np.asarray(item)))
        gradient = self._gradients.get((site, tap))
        if gradient is None or not self.fits:  # An earlier update may have led to another branch.
            raise _Ended
        carried = gradient.carried(self._scale)
        self.values[gradient] = accumulated(self.values.get(gradient), true_size(item, carried))
        self._awaited -= 1
        if not self._awaited:
            raise _Ended
        return times(item, built_in / carried)


def last_true(holds: Callable[[int], bool], guess: int, low: int, high: int) -> int | None:
    """The last number from `low` to `high` of which something holds that then stops holding.

    It takes two questions if the guess is right or one too high, and few more if it is near.
    """
    good, bad, stride = low - 1, high + 1, 1
    at = min(max(guess, low), high)
    while bad - good > 1:
        good, bad = (at, bad) if holds(at) else (good, at)
        if good < low:
            at = max(bad - stride, low)
        elif bad > high:
            at = min(good + stride, high)
        else:
            at = (good + bad) // 2
        stride *= 2
    return good if good >= low else None


@dataclasses.dataclass(frozen=True)
class Scales:
    """What the search found.

    Attributes:
        highest: The highest scale without overflow, if there is one.
        lowest: The lowest without material underflow, if one is at most `highest`.
        lost: The share that each gradient loses at `lost_at`, where that is material.
        lost_at: The step's own scale, or `highest` if that overflows.
        loss: Where the worst of those goes.
    """

    highest: float | None = None
    lowest: float | None = None
    lost: Mapping[Gradient, float] = dataclasses.field(default_factory=dict)
    lost_at: float = 1.0
    loss: Loss = dataclasses.field(default_factory=Loss)


class Search:
    """The search for the range of scales of a step whose forward pass is sound."""

    def __init__(self, first: TwinRun) -> None:
        self._first = first
        gradients = list(first.gradients.values())
        self._judged = [one for one in gradients if one.is_result and one.is_measurable]
        self._own: Values = {gradient: gradient.real for gradient in gradients}
        self._own_fits = all(math.isfinite(peak(gradient.real)) for gradient in gradients)
        self._own_scales = {gradient.scale for gradient in gradients}
        self._best: Values = {}
        self._allowances: dict[Gradient, float] = {}
        self._estimates = functools.cache(self._estimate)

    def run(self) -> Scales:
        """Runs the step about five times."""
        top = last_true(self._fits, self._guess_highest(), LOWEST, HIGHEST)
        if top is None:
            return Scales()
        highest = 2.0**top
        self._allowances = {gradient: self._allowance(gradient) for gradient in self._judged}
        # Only underflow sets two scales apart, so the highest is the measure of the others. If
        # that loses much itself, float32 has to be.
        beyond_help = {
            gradient: error
            for gradient, error in self._material(self._best, {g: g.twin for g in self._judged})
            if self._estimates(highest)[gradient].share > MATERIAL / 2
        }
        reference = {**self._best, **{gradient: gradient.twin for gradient in beyond_help}}
        lowest = None if beyond_help else 2.0 ** self._bottom(top)
        at, lost = highest, beyond_help
        if self._own_fits:
            lost = dict(self._material(self._own, reference))
            at = min((gradient.scale for gradient in lost), default=1.0)
        losses = [self._estimates(at)[gradient] for gradient in lost]
        return Scales(highest, lowest, lost, at, max(losses, key=lambda x: x.share, default=Loss()))

    def _at(self, exponent: int) -> Values | None:
        """The gradients at a power of two, unless they overflow."""
        if self._own_scales == {2.0**exponent}:
            return self._own if self._own_fits else None
        trial = _Trial(self._first, 2.0**exponent)
        with contextlib.suppress(_Ended):
            trial.run()
        return trial.values if trial.fits else None

    def _fits(self, exponent: int) -> bool:
        values = self._at(exponent)
        if values is not None:  # The search goes only upwards from a scale that fits.
            self._best = values
        return values is not None

    def _guess_highest(self) -> int:
        flows = (flow for flow in self._first.flows if not flow.in_island)
        room = [float(flow.dtype.max) / flow.peak for flow in flows if 0 < flow.peak < math.inf]
        return math.floor(math.log2(min([*room, 2.0**HIGHEST])))

    def _allowance(self, gradient: Gradient) -> float:
        """The twin's noise overstates float16's rounding, which the highest scale shows."""
        if gradient not in self._best or gradient.twin.size < _FEWEST_VALUES:
            return gradient.allowance
        rounding = gradient.error(self._best[gradient], gradient.twin)
        return min(gradient.allowance, max(MATERIAL, _ROUNDING_MARGIN * rounding))

    def _material(self, values: Values, reference: Values) -> list[tuple[Gradient, float]]:
        compared = [g for g in self._judged if g in values and g in reference]
        errors = [(g, g.error(values[g], reference[g])) for g in compared]
        return [(g, error) for g, error in errors if error > self._allowances[g]]

    def _estimate(self, scale: float) -> dict[Gradient, Loss]:
        losses = estimate_losses(self._first.flows, scale)
        return {
            gradient: losses[max(gradient.flows, key=lambda flow: flow.energy)]
            for gradient in self._judged
        }

    def _bottom(self, top: int) -> int:
        def seems_safe(exponent: int) -> bool:
            estimates = self._estimates(2.0**exponent)
            return all(loss.share <= self._allowances[g] for g, loss in estimates.items())

        def loses(exponent: int) -> bool:
            values = self._at(exponent)
            return values is None or bool(self._material(values, self._best))

        guess = LOWEST + bisect.bisect_left(range(LOWEST, top), True, key=seems_safe)
        last_losing = last_true(loses, guess, LOWEST, top - 1)
        return LOWEST if last_losing is None else last_losing + 1
