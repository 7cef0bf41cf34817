"""The first half of a step: the loss is scaled, and its gradients are unscaled and measured."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import tensorflow as tf

from tf_lossscale._types import Gradient, Nest, TensorLike, Variable
from tf_lossscale.gradients.measure import unscale_gradients
from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.rules import Identity, Rule
from tf_lossscale.step import model_state, scaled_twice, seeds, servers, skipping
from tf_lossscale.step.flight import Flights, unknown_scale
from tf_lossscale.step.seeds import SCALED_SCOPE, SCALING_SCOPE, UNSCALED_SCOPE
from tf_lossscale.step.state import ScalerState

Unscaled = tuple[Nest[Gradient], GradientStats]


def _is_finite(loss: Nest[TensorLike]) -> tf.Tensor:
    with tf.name_scope(SCALING_SCOPE):
        return seeds.is_finite(loss)


class Scaling:
    """What `LossScaler`'s methods of the same names do.

    Attributes:
        seed_types: The half-precision types of the losses so far. They limit the scale in use,
            which is the one to report.
    """

    def __init__(self, rule: Rule, state: ScalerState, flights: Flights) -> None:
        self._rule, self._state, self._flights = rule, state, flights
        self.seed_types: frozenset[tf.DType] = frozenset()

    def note_seeds(self, dtypes: Iterable[tf.DType]) -> None:
        """Notes the types of some losses."""
        self.seed_types |= {tf.float16, tf.bfloat16}.intersection(dtypes)

    def read(self, seed_dtypes: Iterable[tf.DType]) -> tf.Tensor:
        """The scale in force, as seeds of these types can carry it."""
        return seeds.mark_read(seeds.representable(self._state.read_scale(), [*seed_dtypes]))

    def scale_for(self, seed_dtypes: Sequence[tf.DType]) -> tf.Tensor | None:
        self._state.check_restored_format()
        if isinstance(self._rule, Identity):
            return None
        self.note_seeds(seed_dtypes)
        return self.read(seed_dtypes)

    def assign_scale(self, value: TensorLike) -> tf.Tensor:
        value = tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float32), tf.float32)
        if not value.shape.is_compatible_with([]):
            raise ValueError(f"The scale must be one number, but has shape {value.shape}.")
        known = tf.get_static_value(value)
        low, high = self._state.bounds
        if known is not None and not low * (1 - 1e-6) <= float(known) <= high * (1 + 1e-6):
            raise ValueError(
                f"The scale must be between {low:g} and {high:g} under {self._rule}, "
                f"but is {known}."
            )
        value = self._state.bounded(value, self._state.read_scale())
        return self._flights.on_updating(lambda: tf.identity(self._state.scale.assign(value)))

    def scale(self, values: Nest[Gradient], scale: tf.Tensor | None) -> Nest[Gradient]:
        scaled_twice.refuse_scaled(values)
        self._flights.on_scaling()
        flight, watch = self._flights.here, scaled_twice.watcher()

        def widen(value: tf.Tensor) -> tf.Tensor:
            return value if value.dtype == tf.float64 else tf.cast(value, tf.float32)

        def multiply(value: tf.Tensor) -> tf.Tensor:
            factor = tf.cast(scale, value.dtype)
            with tf.name_scope(SCALED_SCOPE):
                return watch(value * factor)

        with tf.name_scope(SCALING_SCOPE):
            values = tf.nest.map_structure(functools.partial(skipping.map_values, widen), values)
            numbers = [
                skipping.values_of(one) for one in tf.nest.flatten(values) if one is not None
            ]
            if scale is None:
                shared = flight.scale_to_share()
                scale = self.scale_for(()) if shared is None else shared
            flight.scaled(scale, seeds.is_finite(numbers))
            if scale is None:
                return values
            return tf.nest.map_structure(functools.partial(skipping.map_values, multiply), values)

    def unscale(
        self, grads: Nest[Gradient], loss: Nest[TensorLike] | None, scale: TensorLike | None
    ) -> Unscaled:
        scaled_twice.undo()
        flight = self._flights.here
        if scale is None and flight.has_scale:
            scale = flight.scale
        elif scale is None:
            self._refuse_second_read()
        known = flight.loss_finite if flight.has_scale and not skipping.in_session() else None
        return self.unscale_by(grads, known if loss is None else _is_finite(loss), scale)

    def _refuse_second_read(self) -> None:
        low, high = self._state.bounds
        if low < high and servers.server_of(self._state.scale):
            raise unknown_scale("Workers on parameter servers move")
        if low < high:
            self._flights.on_second_read()

    def unscale_by(
        self, grads: Nest[Gradient], loss_finite: tf.Tensor | None, scale: TensorLike | None
    ) -> Unscaled:
        """Unscales by `scale`, or else by the one in force, with no questions asked."""
        model_state.watch()
        with tf.name_scope(SCALING_SCOPE), tf.name_scope(UNSCALED_SCOPE):
            scale = self.scale_for(()) if scale is None else tf.cast(scale, tf.float32)
            grads, stats = unscale_gradients(grads, scale)
            if loss_finite is not None:
                stats = stats._replace(loss_finite=loss_finite)
            stats = self._flights.here.unscaled(stats)
        skipping.vouch(grads, stats)
        return grads, stats

    def gradient(
        self, tape: tf.GradientTape, loss: Nest[tf.Tensor], sources: Nest[Variable | tf.Tensor]
    ) -> Unscaled:
        losses = tf.nest.flatten(loss)
        if not losses or not all(tf.is_tensor(one) and one.dtype.is_floating for one in losses):
            raise TypeError(
                f"loss must be a floating-point tensor or a nest of them: got {loss!r}."
            )
        scaled_twice.refuse_scaled(losses)
        with tf.name_scope(SCALING_SCOPE):
            scale = self.scale_for([one.dtype for one in losses])
            # Seeding with the scale needs no op on the tape, which may be closed by now.
            seeded = None
            if scale is not None:
                seeded = [tf.fill(tf.shape(one), tf.cast(scale, one.dtype)) for one in losses]
        with scaled_twice.refusing():
            grads = tape.gradient(losses, sources, output_gradients=seeded)
        return self.unscale_by(grads, _is_finite(loss), scale)
