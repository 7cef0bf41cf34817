"""What a wrapper knows of a step at run time, when its calls lie in separate functions.

Tensors cannot cross from one function to another, so these scalars go through a variable.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import tensorflow as tf

from tf_lossscale.gradients.stats import GradientStats, largest
from tf_lossscale.step.flight import Stage

#: The length of the variable, which checkpoints hold.
SIZE = 5
#: How many sets of variables are told apart when they are updated.
SPENDERS = 63
_STAGES, _MOST_CREDIT = 4, 2**15
_SCALE_AT_FAULT, _LOSS_AT_FAULT = -1.0, 1.0
_IDLE, _SCALED, _UNSCALED = (float(one.value) for one in (Stage.IDLE, Stage.SCALED, Stage.UNSCALED))


class Notes(NamedTuple):
    """Float32 scalars.

    Attributes:
        scale: What the losses got. It is inf if they got different ones, which skips the step.
        loss: 0, or NaN if a loss that waits for unscaling was not finite.
        amax: The largest of the unscaled gradients.
        fault: Whose fault the bad gradients are, and 0 until there is one.
        stage: A `Stage`'s value.
        spender: The number of the first set of variables that was updated since the last loss.
        credit: How many more updates of those the scaled losses pay for.
    """

    scale: tf.Tensor
    loss: tf.Tensor
    amax: tf.Tensor
    fault: tf.Tensor
    stage: tf.Tensor
    spender: tf.Tensor
    credit: tf.Tensor

    @classmethod
    def unpack(cls, vector: tf.Tensor) -> Notes:
        """The inverse of `pack`."""
        scale, loss, amax, fault, counts = tf.unstack(vector, SIZE)
        spending = counts // _STAGES
        spender, credit = spending % (SPENDERS + 1), spending // (SPENDERS + 1)
        return cls(scale, loss, amax, fault, counts % _STAGES, spender, credit)

    def pack(self) -> tf.Tensor:
        """The variable's value. The three counts share a number, which float32 holds exactly."""
        credit = tf.clip_by_value(self.credit, 0, _MOST_CREDIT)
        counts = (credit * (SPENDERS + 1) + self.spender) * _STAGES + self.stage
        return tf.stack([self.scale, self.loss, self.amax, self.fault, counts])

    def _has_a_loss_waiting(self) -> tf.Tensor:
        """`Stage.SCALED in stage`: that flag is the lowest bit."""
        return tf.equal(self.stage % 2, _SCALED)

    def scaled(self, scale: tf.Tensor, loss_finite: tf.Tensor, nan_may_go: tf.Tensor) -> Notes:
        """After a loss was scaled.

        The user may have dropped an earlier bad batch. If not, its NaN shows again in the
        gradients that are applied, unless `nan_may_go`.
        """
        under_way, waiting = self.stage > _IDLE, self._has_a_loss_waiting()
        counts = under_way & (tf.math.is_finite(self.amax) | nan_may_go)
        return Notes(
            scale=tf.where(waiting & tf.not_equal(scale, self.scale), math.inf, scale),
            loss=tf.where(loss_finite, tf.where(waiting, self.loss, 0.0), math.nan),
            amax=tf.where(counts, self.amax, 0.0),
            fault=tf.where(under_way, self.fault, 0.0),
            stage=tf.where(waiting, self.stage, self.stage + _SCALED),
            spender=tf.zeros([]),
            credit=tf.where(under_way, self.credit, 0.0) + 1,
        )

    def unscaled(self, stats: GradientStats) -> Notes:
        """After gradients were unscaled."""
        # An overflow comes first, as it may be what spoilt a later loss.
        fault = tf.where(stats.loss_finite | (self.fault < 0), _SCALE_AT_FAULT, _LOSS_AT_FAULT)
        return self._replace(
            amax=largest(tf.stack([self.amax, stats.amax])),
            fault=tf.where(stats.finite, self.fault, fault),
            stage=tf.constant(_UNSCALED),
        )

    def pays(self, spender: int) -> tf.Tensor:
        """Whether a scaled loss is left for an update of this set of variables."""
        return (self.credit > 0) | ((self.spender > 0) & tf.not_equal(self.spender, spender))

    def is_unscaled(self) -> tf.Tensor:
        """False if there were losses, and no gradients were unscaled since."""
        return tf.not_equal(self.stage, _SCALED)

    def applied(self, spender: int) -> Notes:
        """After this set of variables was updated."""
        first = tf.where(self.spender > 0, self.spender, float(spender))
        credit = tf.where(tf.equal(first, spender), self.credit - 1, self.credit)
        return self._replace(stage=tf.constant(_IDLE), spender=first, credit=credit)

    def stats(self, nan_may_go: bool) -> GradientStats:
        """The verdict on all the step's passes."""
        amax = self.amax
        if nan_may_go:
            amax = tf.where(tf.equal(self.fault, 0), amax, math.nan)
        return GradientStats.from_per_tensor_amax([amax], self.fault < _LOSS_AT_FAULT, self.scale)
