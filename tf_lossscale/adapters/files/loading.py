"""Reading a file into a model that is rewritten, or that was when it was saved.

A model that is not rewritten yet has no scaler, so its values wait here for `rewrite_model`.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import warnings
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from tf_lossscale._tf import patches
from tf_lossscale._tf.keras_saving import Group, Walk
from tf_lossscale._tf.keras_wrappers import name_of
from tf_lossscale._tf.optimizers import is_built, is_legacy
from tf_lossscale._types import KerasOptimizer, Model
from tf_lossscale.adapters.files import entries, slots
from tf_lossscale.adapters.files.note import Note
from tf_lossscale.adapters.files.visits import visiting
from tf_lossscale.adapters.files.writing import CHILD, FILES, NOTE, STATE
from tf_lossscale.adapters.importing import take_over_if_usable
from tf_lossscale.adapters.model.optimizers import (
    SEPARATOR,
    bare,
    in_own_attributes,
    is_ours,
    iterations_of,
    optimizers_of,
    set_scale,
)
from tf_lossscale.config.checkpoints import ForeignState

_UNSCALED = (
    "This model was saved under rewrite_model, and now trains without loss scaling: Keras's own "
    "wrapper does not suit its `train_step`, `compile` or optimizer. Call rewrite_model on it."
)


@dataclasses.dataclass(frozen=True)
class _Waiting:
    """A file's scaler, and the optimizers that the model had then, with their count of steps."""

    values: dict[str, np.ndarray]
    note: str
    optimizers: list[weakref.ref[Any]]
    iterations: int


_waiting: weakref.WeakKeyDictionary[Any, _Waiting] = weakref.WeakKeyDictionary()


def noted_name(optimizer: KerasOptimizer) -> str:
    """The name with a note that an optimizer has, or the one inside it; else an empty string."""
    names = map(name_of, (optimizer, bare(optimizer)))
    return next((name for name in names if SEPARATOR in name), "")


def saved_scaler(model: Model) -> tuple[Note | None, dict[str, Any]]:
    """A loaded model's note, and its scaler's values unless the model has trained since."""
    waiting, names = _waiting.get(model), [*filter(None, map(noted_name, optimizers_of(model)))]
    if waiting is not None and any(one() not in optimizers_of(model) for one in waiting.optimizers):
        waiting = None  # It has been compiled with a new optimizer.
    if waiting is not None and waiting.note:
        names.append(waiting.note)
    note = Note.parse(names[0]) if names else None
    for saved in (waiting, note):
        if saved is not None and iterations_of(model) <= saved.iterations:
            return note, saved.values
    return note, {}


def keep(model: Model, values: dict[str, np.ndarray], note: str = "") -> None:
    """Keeps a scaler's values for `rewrite_model`, with the note that no config holds, if any."""
    optimizers = [weakref.ref(one) for one in optimizers_of(model)]
    _waiting[model] = _Waiting(values, note, optimizers, iterations_of(model))
    if note:
        _warn_of_training(model)


def _warn_of_training(model: Model) -> None:
    make = model.make_train_function

    @functools.wraps(make)
    def make_train_function(*args: Any, **kwargs: Any) -> Any:
        if FILES not in vars(model) and all(bare(one) is one for one in optimizers_of(model)):
            warnings.warn(_UNSCALED, RuntimeWarning, stacklevel=2)
        return make(*args, **kwargs)

    patches.LOADED_MODELS.put(model, "make_train_function", make_train_function)


def load_model(model: Model, group: Group, walk: Walk) -> None:
    """Reads a model's weights, its optimizers and its scaler."""
    files, saved = vars(model).get(FILES), group.child(STATE).read()
    if files is None and not saved:
        _waiting.pop(model, None)
        walk(model, group)
        return
    values = entries.scaler_values(saved)
    if files is not None:
        files.scaler.state.load({**files.fresh, **values})
    loader = _Optimizers(model, values)
    loader.load_with_model(group, walk)
    if files is None:
        keep(model, values, bytes(saved.get(NOTE, b"")).decode(errors="replace"))
    elif not values and loader.from_our_wrapper:
        files.scaler.state.load(loader.from_our_wrapper)
    elif not values and loader.from_keras:
        _, lowest = min(loader.from_keras, key=lambda one: (one[0], one[1].scale))
        take_over_if_usable(files.scaler, lowest)


class _Optimizers:
    """Loads a model's optimizers, whichever of the file and the model has Keras's wrapper on them.

    Attributes:
        from_keras: The states of Keras's wrappers, each after whether it has applied no step.
        from_our_wrapper: The values of the scaler of our wrapper, if that wrote the file.
    """

    def __init__(self, model: Model, scaler_values: dict[str, np.ndarray]) -> None:
        self._model, self._scaler_values = model, scaler_values
        self.from_keras: list[tuple[bool, ForeignState]] = []
        self.from_our_wrapper: dict[str, np.ndarray] = {}

    def load_with_model(self, group: Group, walk: Walk) -> None:
        theirs = [one for one in optimizers_of(self._model) if not is_ours(one)]
        with visiting(theirs, self._load):
            walk(self._model, group)
        for name, optimizer in in_own_attributes(self._model).items():
            # Keras 2 passes these over.
            if is_legacy(optimizer) and (values := self._read(group.child(name))[0]):
                slots.load(bare(optimizer), values)

    def _read(self, group: Group) -> tuple[dict[str, np.ndarray], ForeignState | None, Group]:
        """The bare optimizer's values, the state of Keras 3's wrapper, and the bare one's place."""
        saved = group.read()
        values, foreign = entries.optimizer_values(saved)
        if foreign is not None:
            self.from_keras.append((not values["0"], foreign))
        self.from_our_wrapper = self.from_our_wrapper or entries.scaler_values(saved)
        wrapped = len(values) < sum(key.isdigit() for key in saved)
        return values, foreign, group.child("inner_optimizer") if wrapped else group

    def _load(self, optimizer: KerasOptimizer, group: Group, walk: Walk) -> None:
        model, inner = self._model, bare(optimizer)
        values, foreign, place = self._read(group)
        lacks_slots = not is_built(inner) and len(values) > len(inner.variables)
        if optimizer is model.optimizer and lacks_slots:
            with model.distribute_strategy.scope():
                optimizer.build(model.trainable_variables)
        slots.load_in_walk(inner, values, place, walk)
        if inner is not optimizer and hasattr(optimizer, "scale_loss") and self._scaler_values:
            good_steps = foreign.good_steps if foreign else None
            set_scale(optimizer, float(self._scaler_values["scale"]), good_steps)


def finish_saved_model(model: Model, path: str) -> None:
    """Reads the optimizer and the scaler, if there is one, which Keras 2 leaves in a SavedModel."""
    prefix = os.path.join(
        path, tf.saved_model.VARIABLES_DIRECTORY, tf.saved_model.VARIABLES_FILENAME
    )
    if not hasattr(model, "load_weights") or not tf.executing_eagerly():
        return
    reader = tf.train.load_checkpoint(prefix)
    keys = list(reader.get_variable_to_shape_map())
    # Only a scaler has this field. It is in a key, or else in the file's object graph.
    names = "".join(keys).encode() + reader.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")
    if b"fruitless_skips" not in names:
        return
    if model.optimizer in optimizers_of(model) and not is_legacy(model.optimizer):
        with model.distribute_strategy.scope():
            model.optimizer.build(model.trainable_variables)
    model.load_weights(path).expect_partial()
    own = filter(None, (re.match(rf"{CHILD}/state/(.*)/\.ATTRIBUTES", key) for key in keys))
    if values := {key[1]: np.asarray(reader.get_tensor(key.string)) for key in own}:
        keep(model, values)
