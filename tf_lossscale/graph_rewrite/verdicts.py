"""What a backward pass measured, as it travels out of functions and loops to its verdict."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_lossscale.gradients.stats import GradientStats, largest
from tf_lossscale.graph_rewrite.backward import BackwardPass
from tf_lossscale.step import replicas


class Measured(NamedTuple):
    """One pass's findings over all the `runs` that it had in this step."""

    per_tensor_amax: tf.Tensor
    loss_finite: tf.Tensor
    scale: tf.Tensor
    runs: tf.Tensor

    @classmethod
    def nothing(cls, found: BackwardPass) -> Measured:
        """The findings of a pass that did not run."""
        return cls(
            tf.zeros([len(found.exits)]),
            tf.constant(True),
            tf.constant(tf.float32.max),
            tf.constant(0.0),
        )

    def then(self, later: Measured) -> Measured:
        """The findings after one more round of a loop."""
        both = GradientStats.combine(self.stats(), later.stats())
        amaxes = largest(tf.stack([self.per_tensor_amax, later.per_tensor_amax]), axis=0)
        return Measured(amaxes, both.loss_finite, both.scale, self.runs + later.runs)

    def stats(self) -> GradientStats:
        """The same as `GradientStats`."""
        return GradientStats.from_per_tensor_amax(
            self.per_tensor_amax, self.loss_finite, self.scale
        )


def findings(passes: Sequence[BackwardPass], measured: Sequence[Measured]) -> replicas.Findings:
    """The verdict on passes whose gradients may be narrowed again and added up.

    No sum exceeds its largest term times the number of terms, so a gradient that large counts
    as an overflow, and the sum itself need not be read.
    """
    stats = GradientStats.combine(*(one.stats() for one in measured))
    dtypes = [value.dtype for found in passes for value in found.exits]
    terms = tf.add_n([one.runs for one in measured])
    load = replicas.load_of(stats.per_tensor_amax, dtypes) * terms
    amaxes = tf.where(replicas.overloaded(load), float("inf"), stats.per_tensor_amax)
    bounded = GradientStats.from_per_tensor_amax(amaxes, stats.loss_finite, stats.scale)
    return replicas.Findings(bounded, load)
