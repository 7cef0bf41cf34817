"""Gets hold of the batch at which `fit` stalls.

Keras's training function draws its own batches, which Python never sees. So for a call that could
end in a stall, they are drawn here, and handed to it in an iterator of their own.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_lossscale._tf import patches
from tf_lossscale._types import Model
from tf_lossscale.diagnosis.api import diagnose_at_stall
from tf_lossscale.diagnosis.program import named_leaves
from tf_lossscale.monitoring.evidence import Scene, Witness
from tf_lossscale.report import Report, StalledError
from tf_lossscale.scaler import LossScaler


class FitWitness(Witness):
    """Stands before a model's training function, from `attend` until `leave`."""

    def __init__(self, model: Model, scaler: LossScaler) -> None:
        super().__init__(None)
        self._model, self._scaler, self._function = model, scaler, model.train_function
        each = model.steps_per_execution
        self._steps_per_call = int(tf.convert_to_tensor(1 if each is None else each))
        self._was_called = False
        self._drawn: list[Any] = []
        self._iterator: weakref.ref[Any] | None = None

    @classmethod
    def attend(cls, model: Model, scaler: LossScaler) -> FitWitness:
        """The witness of the `fit` that is beginning. Its callbacks share one for each scaler."""
        witness = model.train_function
        if isinstance(witness, cls) and witness._was_called:  # An earlier `fit` has raised.
            witness.leave()
        elif isinstance(witness, cls) and witness._scaler is scaler:
            return witness
        witness = cls(model, scaler)
        patches.WITNESSED_FITS.put(model, "train_function", witness)
        return witness

    def leave(self) -> None:
        """Gives the model its own function back."""
        while isinstance(witness := self._model.train_function, FitWitness):
            patches.WITNESSED_FITS.put(self._model, "train_function", witness._function)

    def error(self, scaler: LossScaler, report: Report, *, ends_run: bool) -> StalledError:
        if ends_run:
            self.leave()
        return super().error(scaler, report, ends_run=ends_run)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_function"), name)

    def __call__(self, iterator: Any, *args: Any, **kwargs: Any) -> Any:
        alarm, self._drawn, self._was_called = self._scaler._alarm, [], True
        if not (tf.executing_eagerly() and isinstance(iterator, Iterator)):
            return self._function(iterator, *args, **kwargs)
        self._iterator = weakref.ref(iterator) if hasattr(iterator, "element_spec") else None
        if alarm.may_stall(self._steps_per_call):
            iterator = self._by_way_of_python(iterator)
        return alarm.witnessed_by(self, lambda: self._function(iterator, *args, **kwargs))

    def _by_way_of_python(self, iterator: Any) -> Any:
        """An iterator with the next call's batches, for which Keras need not trace again."""
        is_keras_3 = hasattr(self._model, "stateless_call")
        takes_any = self._iterator is None or (is_keras_3 and self._steps_per_call == 1)
        if not (takes_any or isinstance(iterator, tf.data.Iterator)):
            return iterator  # One that is spread over replicas cannot be made from its batches.
        drawn = self._drawn = list(itertools.islice(iterator, self._steps_per_call))
        if not drawn or takes_any:
            return iter(drawn) if drawn else iterator
        spec = iterator.element_spec
        return iter(tf.data.Dataset.from_generator(lambda: drawn, output_signature=spec))

    def scene(self, *, may_draw: bool) -> Scene | None:
        model, batches = self._model, self._drawn
        if not batches and may_draw and self._iterator is not None:
            batches = list(itertools.islice(self._iterator() or (), 1))
        if not batches:
            return None
        return Scene(
            batches[-1],
            named_leaves("data", batches[-1]),
            lambda: diagnose_at_stall(model.train_step, (batches[-1],), {}),
            lambda path: tf.train.Checkpoint(model).write(path),
            was_skipped=bool(self._drawn),
        )
