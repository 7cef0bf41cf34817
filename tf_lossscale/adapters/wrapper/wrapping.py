"""The part of an optimizer wrapper that is the same in every framework."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.discarding import Discarded
from tf_lossscale._types import Gradient, Listing, Optimizer, Variable
from tf_lossscale.adapters.wrapper.handover import Handover
from tf_lossscale.adapters.wrapper.session_handover import SessionHandover
from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step import optimizers, servers
from tf_lossscale.step.protection import is_layer, named_by, protected_variables, state_in
from tf_lossscale.step.skipping import in_session


class Wrapping:
    """A wrapper's scaler, and what joins its calls.

    Attributes:
        children: What the wrapper adds to its optimizer in a `tf.train.Checkpoint`, by name.
    """

    def __init__(
        self, scaler: LossScaler, protect: Listing, scale_call: str, unscale_call: str
    ) -> None:
        self.scaler, self._protect = scaler, protect
        self.children: dict[str, Any] = {"scaler": scaler}
        self.handover: Any = SessionHandover(scaler)
        if in_session():
            return
        if isinstance(protect, list) and not protect:
            warnings.warn(
                "protect is an empty list, so it names nothing. A model has no variables until "
                "it is built: pass the model itself, as in `protect=model`.",
                stacklevel=3,
            )
        if not callable(protect) or is_layer(protect):
            protected_variables(protect)  # Raises for what is no variable.
        if callable(protect) or tf.nest.flatten(protect):
            scaler._protection.watch(self.protected)
        self.handover = Handover(scaler, scale_call, unscale_call)
        # A checkpoint may hold copies of the protected variables, which equal the model's own.
        self.children.update(handover=self.handover.courier.variable, protected=Discarded())

    def protected(self) -> list[Variable]:
        """The variables that `protect` names by now."""
        return state_in(self._protect)

    def apply(
        self,
        optimizer: Optimizer | None,
        grads: Sequence[Gradient],
        variables: Sequence[Variable],
        stats: GradientStats,
        apply: Callable[[list[Gradient]], object],
        **steps: Callable[[], Any],
    ) -> tf.Tensor:
        """`LossScaler.apply_or_skip` for the inner optimizer, with its `on_skip` and `prepare`."""
        if not in_session():
            # A function may need the model that is running this step, so its answer is kept.
            self._protect = named_by(self._protect) or self._protect
        slots = functools.partial(optimizers.variables_of, optimizer)
        return self.scaler.apply_or_skip(
            grads, variables, stats, apply, protect=self._protect, slots=slots, **steps
        )


def refuse_context() -> None:
    """Raises where gradients would be applied without a replica to own them and their notes."""
    if not in_session():
        servers.refuse_wrapper()
    if tf.distribute.in_cross_replica_context() and tf.distribute.has_strategy():
        raise ValueError(
            "Gradients must be applied in a replica's context, but this is cross-replica "
            "context. Call the training step through `strategy.run`."
        )
