"""Joins the calls on an optimizer wrapper into steps, by the edges of a Session's graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.traces import kept_on
from tf_lossscale._types import Gradient, Nest, Variable
from tf_lossscale.adapters.wrapper.passes import (
    combined,
    missing_call,
    scale_for_a_wrapper,
    tensors_in,
    with_verdict,
)
from tf_lossscale.gradients.measure import check_gradients
from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step.graphs import ancestors
from tf_lossscale.step.skipping import measured_by


class SessionHandover:
    """`Handover` for a Session's graph, whose backward passes may feed any number of train ops."""

    def __init__(self, scaler: LossScaler) -> None:
        self._scaler = scaler

    def scale(self, loss: Nest[tf.Tensor]) -> Nest[tf.Tensor]:
        """The loss times the scale."""
        return scale_for_a_wrapper(self._scaler, loss)

    def unscale(self, grads: Nest[Gradient]) -> tuple[Any, GradientStats]:
        """Unscales the gradients of the loss that was scaled last."""
        flight = self._scaler._flights.here
        grads, stats = self._scaler._scaling.unscale_by(grads, flight.loss_finite, flight.scale)
        self._unscaled(tf.compat.v1.get_default_graph()).append(stats)
        return with_verdict(grads, stats), stats

    def _unscaled(self, graph: tf.Graph) -> list[GradientStats]:
        while graph.building_function:
            graph = graph.outer_graph
        return kept_on(graph, self, list)

    def finish(self, grads: Sequence[Gradient], variables: Sequence[Variable]) -> GradientStats:
        """What unscaling found in the backward passes that these gradients are made of."""
        every_pass = self._unscaled(tf.compat.v1.get_default_graph())
        if not every_pass:
            raise missing_call("compute_gradients")

        def ends(op: tf.Operation) -> bool:
            # Tensors inside an old-style loop or branch cannot be used outside it.
            return op.type in ("Exit", "Merge") or any(map(measured_by, op.outputs))

        sources = ancestors([one.op for one in tensors_in(grads)], control=False, stop_at=ends)
        found = {id(measured_by(tensor)) for op in sources for tensor in op.outputs}
        passes = [stats for stats in every_pass if id(stats) in found]
        # Gradients that were summed in variables or in a loop have only their values to show.
        return combined(passes) if passes else check_gradients(grads)
