"""Advancing `global_step` on a skipped step, if the optimizer does so on an applied one.

Some optimizers, such as BERT's, take `global_step` and leave it to their caller.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.handles import handle_of
from tf_lossscale._tf.strategies import local_replica
from tf_lossscale._tf.writes import written_by
from tf_lossscale.step.replicas import copies_of, own_copy


class StepCounter:
    """Learns from an optimizer's update whether it advances `global_step`, and does the same."""

    def __init__(self, optimizer: tf.compat.v1.train.Optimizer) -> None:
        stock = type(optimizer).apply_gradients is tf.compat.v1.train.Optimizer.apply_gradients
        self._stock = stock
        self._advances: bool | None = True if stock else None

    def watching(self, update: Callable[[], Any], global_step: tf.Variable | None) -> Any:
        """Calls `update`, and notes whether it writes `global_step`."""
        if self._stock or global_step is None:
            return update()
        variable = own_copy(global_step)
        if tf.executing_eagerly():
            before, result = variable.read_value(), update()
            self._advances = bool(variable.read_value() != before)
            return result
        graph = tf.compat.v1.get_default_graph()
        start, result = len(graph.get_operations()), update()
        handle = handle_of(variable)
        handle = graph.capture(handle) if graph.building_function else handle
        made = graph.get_operations()[start:]
        self._advances = any(written is handle for op in made for written in written_by(op))
        return result

    def after_skip(self, update: Callable[[], Any], global_step: tf.Variable | None) -> Any:
        """Stands in for `update`, which did not run. Returns the op, if there is one."""
        if global_step is None:
            return None
        if self._advances is None:
            self._find_out(update, global_step)
        # Replicas that share one variable must count one step between them.
        if self._advances and local_replica() < len(copies_of(global_step)):
            return own_copy(global_step).assign_add(1)
        return None

    def _find_out(self, update: Callable[[], Any], global_step: tf.Variable | None) -> None:
        """An eager run may skip its first step. A trace tells what the update would have done."""

        def trace() -> None:
            self.watching(update, global_step)

        try:
            tf.function(trace, autograph=False).get_concrete_function()
        except Exception:
            # It runs only eagerly. Until it has run, count the step, as nearly all optimizers do.
            self._advances = True
