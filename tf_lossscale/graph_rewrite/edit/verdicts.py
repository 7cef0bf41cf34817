"""What a backward pass measured, as it travels out of functions and loops to its verdict."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_lossscale.gradients.stats import GradientStats, largest
from tf_lossscale.graph_rewrite.find.regions import Region
from tf_lossscale.precision.dtypes import HALVES
from tf_lossscale.step import replicas


class Measured(NamedTuple):
    """One pass's findings over all the `runs` that it had in this step."""

    stats: GradientStats
    runs: tf.Tensor | float = 1.0

    @classmethod
    def nothing(cls, region: Region) -> Measured:
        """The findings of a pass that did not run."""
        amaxes = tf.zeros([len(region.exits)])
        return cls(GradientStats.from_per_tensor_amax(amaxes, True, tf.float32.max), 0.0)

    @classmethod
    def from_tensors(cls, tensors: Sequence[tf.Tensor]) -> Measured:
        """The inverse of `tensors`."""
        *stats, runs = tensors
        return cls(GradientStats.from_per_tensor_amax(*stats), runs)

    def tensors(self) -> list[tf.Tensor]:
        """What a function has to return of it."""
        stats = self.stats
        return [
            stats.per_tensor_amax,
            stats.loss_finite,
            stats.scale,
            tf.cast(self.runs, "float32"),
        ]

    def then(self, later: Measured) -> Measured:
        """The findings after one more run."""
        both = GradientStats.combine(self.stats, later.stats)
        amaxes = tf.stack([self.stats.per_tensor_amax, later.stats.per_tensor_amax])
        stats = both._replace(per_tensor_amax=largest(amaxes, axis=0))
        return Measured(stats, self.runs + later.runs)


def findings(passes: Sequence[Region], measured: Sequence[Measured]) -> replicas.Findings:
    """The verdict on passes whose gradients may be narrowed again and added up.

    No sum exceeds its largest term times the number of terms, so a gradient that large counts
    as an overflow, and the sum itself need not be read.
    """
    stats = GradientStats.combine(*(one.stats for one in measured))
    dtypes = [value.dtype for region in passes for value in region.exits]
    terms = sum(one.runs for one in measured)
    load = replicas.load_of(stats.per_tensor_amax, dtypes) * terms
    if isinstance(terms, float) and terms == 1 and not any(dtype in HALVES for dtype in dtypes):
        return replicas.Findings(stats, load)
    amaxes = tf.where(replicas.overloaded(load), float("inf"), stats.per_tensor_amax)
    bounded = GradientStats.from_per_tensor_amax(amaxes, stats.loss_finite, stats.scale)
    return replicas.Findings(bounded, load)
