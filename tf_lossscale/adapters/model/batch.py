"""Keeps a batch whose loss is not finite out of a Keras model's metrics and state."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_lossscale._tf import patches
from tf_lossscale._tf.contexts import in_xla_context
from tf_lossscale._tf.keras_models import epoch_logs_method
from tf_lossscale._tf.strategies import regrouped
from tf_lossscale._types import Model, Variable
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step import skipping
from tf_lossscale.step.kept import Kept
from tf_lossscale.step.protection import state_in
from tf_lossscale.step.replicas import Replicas, across_replicas, copies_of

_plain = tf.autograph.experimental.do_not_convert
_PLAIN_METHOD = "_tfls_plain_method"


def _of_metrics(model: Model) -> list[Variable]:
    variables = (variable for metric in model.metrics for variable in metric.variables)
    return list({id(variable): variable for variable in variables}.values())


def state_of(model: Model, variables: Sequence[Variable]) -> list[Variable]:
    """Those of a model's variables that a skip holds back: neither counters nor metrics."""
    of_metrics = set(map(id, _of_metrics(model)))
    return [one for one in variables if skipping.is_floating(one) and id(one) not in of_metrics]


def _plain_variables(variables: Sequence[Variable]) -> list[tf.Variable]:
    return [copy for variable in variables for copy in copies_of(variable)]


def _all_finite(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    checks = (tf.math.is_finite(one) for one in tensors)
    scalars = (one if one.shape.rank == 0 else tf.reduce_all(one) for one in checks)
    return functools.reduce(tf.logical_and, scalars)


def _had_bad_loss(scaler: LossScaler) -> tf.Tensor:
    return ~scaler.last_applied & ~scaler.state.last_skip_loss_finite.read_value()


class Batch:
    """One run of a model's `train_step`: `with batch.running():` around it, then `batch.logs`."""

    @_plain
    def __init__(self, model: Model, scalers: Sequence[LossScaler]) -> None:
        self._model, self._scalers = model, scalers
        self._start = tf.compat.v1.get_default_graph().version
        self._kept: dict[int, Kept] = {}

    @_plain
    def running(self) -> contextlib.AbstractContextManager[None]:
        """A graph keeps its state finite by itself. An eager step's is mended afterwards."""
        return self._eagerly() if tf.executing_eagerly() else contextlib.nullcontext()

    @contextlib.contextmanager
    def _eagerly(self) -> Iterator[None]:
        def keep(variables: Sequence[Variable]) -> None:
            self._kept.update((id(one), Kept.of(one)) for one in _plain_variables(variables))

        def create(next_creator: Callable[..., Any], **options: Any) -> Any:
            variable = next_creator(**options)
            if tf.executing_eagerly() and not variable.trainable:
                keep([variable])
            return variable

        model, flights = self._model, [scaler._flights.here for scaler in self._scalers]
        keep([*_of_metrics(model), *state_in(model)])
        with contextlib.ExitStack() as stack:
            stack.enter_context(tf.variable_creator_scope(create))
            for flight in flights:
                flight.is_modelled = True
                stack.callback(setattr, flight, "is_modelled", False)
            yield
        for variable in _plain_variables(state_of(model, state_in(model))):
            if id(variable) in self._kept:
                self._kept[id(variable)].put_back(False, or_spoilt=True)

    def _earlier(self, variable: tf.Variable) -> Kept:
        """A metric's variable before the step. One that the model did not list yet was empty."""
        if tf.executing_eagerly():
            return self._kept.get(id(variable)) or Kept(variable.handle, tf.zeros_like(variable))
        return Kept.since(variable, self._start)

    @_plain
    def logs(self, logs: Any) -> Any:
        """The step's logs. If its loss was not finite, the metrics are as they were before it."""
        if not isinstance(logs, dict) or not _of_metrics(self._model):
            return logs
        return across_replicas(self._for_all, _Logs(logs))

    def _for_all(self, replicas: Replicas) -> Any:
        local = replicas.strategy.experimental_local_results
        by_replica = [part for one in replicas.local for part in local(one.values)]
        shown = [{k: v for k, v in logs.items() if _is_number(v)} for logs in by_replica]
        # The logs hold running means, which were finite before this batch.
        losses = [value for logs in shown for key, value in logs.items() if "loss" in str(key)]
        if losses:
            bad = ~_all_finite(losses)
        else:
            bad = tf.reduce_any([*map(_had_bad_loss, self._scalers)])
        earlier = [*map(self._earlier, _plain_variables(_of_metrics(self._model)))]

        def undo(only_if: tf.Tensor | None) -> list[dict[str, tf.Tensor]]:
            spoilt = self._model.get_metrics_result()
            for kept in earlier:
                kept.put_back(only_if)
            mended = self._model.get_metrics_result()
            return [
                {key: _mend(value, spoilt.get(key), mended.get(key)) for key, value in logs.items()}
                for logs in shown
            ]

        # A branch would make a compiled step wait for the host.
        new = undo(bad) if in_xla_context() else tf.cond(bad, lambda: undo(None), lambda: shown)
        return regrouped([{**old, **one} for old, one in zip(by_replica, new, strict=True)])


@dataclasses.dataclass(eq=False)
class _Logs:
    """A replica's logs, as one value and not as a nest."""

    values: dict[str, Any]


def _is_number(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating


def _mend(logged: tf.Tensor, spoilt: Any, mended: Any) -> tf.Tensor:
    """A value that the step logs under the name of a metric which it never updates is its own."""
    if not (_is_number(mended) and logged.shape == mended.shape):
        return logged
    return tf.where(tf.equal(spoilt, mended), logged, tf.cast(mended, logged.dtype))


def log_nan_for_no_batch(model: Model, scalers: Callable[[], Sequence[LossScaler]]) -> None:
    """Has an epoch, or `train_on_batch`, give NaN and not 0 if no batch is in the metrics."""

    def is_empty() -> bool:
        variables = _of_metrics(model)
        # A step of the user's own may leave the metrics empty by never updating them.
        stock = type(model).train_step.__module__.startswith(("keras.", "tf_keras."))
        left_out = any(stock or _had_bad_loss(scaler) for scaler in scalers())
        return bool(variables) and left_out and not any(one.numpy().any() for one in variables)

    def with_nan(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def logs(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            values = tf.nest.flatten(result)
            zero = [isinstance(v, float | np.ndarray | tf.Tensor) and not np.any(v) for v in values]
            if not (any(zero) and is_empty()):
                return result
            values = [
                one * np.nan if is_zero else one for one, is_zero in zip(values, zero, strict=True)
            ]
            return tf.nest.pack_sequence_as(result, values)

        setattr(logs, _PLAIN_METHOD, method)
        return logs

    for name in ("train_on_batch", epoch_logs_method(model)):
        method = getattr(model, name)
        patches.MODEL_STEPS.put(model, name, with_nan(getattr(method, _PLAIN_METHOD, method)))
