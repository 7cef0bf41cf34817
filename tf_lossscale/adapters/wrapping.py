"""The part of an optimizer wrapper that is the same in every framework, outside a Session."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale.adapters.handover import Handover
from tf_lossscale.adapters.last_good import LastGood
from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.monitoring.stalls import StallAlarm
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step.replicas import local_replica


class Wrapping:
    """A wrapper's scaler, and what it remembers between calls."""

    def __init__(
        self, scaler: LossScaler, protect: Any, scale_call: str, unscale_call: str
    ) -> None:
        self.scaler = scaler
        self.handover = Handover(scaler, scale_call, unscale_call)
        self.last_good = LastGood(protect)
        self.alarm = StallAlarm(scaler)

    @property
    def children(self) -> dict[str, Any]:
        """What the wrapper adds to its optimizer in a `tf.train.Checkpoint`, by name."""
        return {
            "scaler": self.scaler,
            "handover": self.handover.variable,
            "protected": self.last_good.saved,
        }

    def apply(
        self,
        grads: Sequence[Any],
        variables: Sequence[Any],
        stats: GradientStats,
        apply: Callable[[list[Any]], Any],
        *,
        on_skip: Callable[[], Any] = lambda: None,
        prepare: Callable[[], None] = lambda: None,
    ) -> tf.Tensor:
        """`LossScaler.apply_or_skip`, with the protected variables looked after."""

        def prepare_all() -> None:
            prepare()
            self.last_good.prepare()

        def skip() -> Any:
            self.last_good.restore(witness)
            return on_skip()

        witness = self.last_good.witness(variables)
        applied = self.scaler.apply_or_skip(
            grads,
            variables,
            stats,
            apply,
            on_skip=skip,
            prepare=prepare_all,
        )
        self.last_good.keep(variables)
        if local_replica() == 0:
            self.alarm.after_call()
        return applied


def refuse_cross_replica() -> None:
    """Raises where gradients would be applied without a replica to own them."""
    if tf.distribute.in_cross_replica_context() and tf.distribute.has_strategy():
        raise ValueError(
            "Gradients must be applied in a replica's context, but this is cross-replica "
            "context. Call the training step through `strategy.run`."
        )
