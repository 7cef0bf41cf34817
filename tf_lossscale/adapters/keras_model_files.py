"""The files of a rewritten model, which are those that Keras would write, plus the scaler.

No file names a class of ours, so each loads without this library. The scaler's variables are a
group of their own among the weights. `load_model` reads nothing that it has no object for, so the
config holds them too, in a note at the end of the optimizer's name. That is the one free text that
a loaded model keeps, until `rewrite_model` takes it off again.
"""

from __future__ import annotations

import base64
import json
import types
import zlib
from typing import Any, NamedTuple

import numpy as np

from tf_lossscale._tf.keras_wrappers import accept_wrapped_checkpoints, name_attribute, track
from tf_lossscale._tf.optimizers import is_built, is_legacy
from tf_lossscale.adapters import keras_files, keras_slots
from tf_lossscale.adapters.importing import take_over_if_usable
from tf_lossscale.adapters.keras_optimizers import bare, optimizers_of
from tf_lossscale.config.checkpoints import ForeignState
from tf_lossscale.scaler import LossScaler
from tf_lossscale.state import check_format

_SEPARATOR = ".tf_lossscale."
_OPTIONS = ("on_overflow", "on_non_finite_loss", "patience")
_LONGEST_NOTE = 1 << 20


class Note(NamedTuple):
    """A scaler as a config holds it, with the steps that the optimizers had applied."""

    rule: dict[str, Any]
    options: dict[str, Any]
    values: dict[str, Any]
    iterations: int

    def text(self) -> str:
        """The note in characters that a TensorFlow name may have."""
        packed = zlib.compress(json.dumps(self._asdict()).encode())
        return base64.urlsafe_b64encode(packed).decode().rstrip("=")

    @classmethod
    def parse(cls, text: str) -> Note:
        """The inverse of `text`."""
        try:
            packed = base64.urlsafe_b64decode(text + "==")
            fields = json.loads(zlib.decompressobj().decompress(packed, _LONGEST_NOTE))
            check_format(fields["values"]["format_version"])
            return cls(*(fields[name] for name in cls._fields))
        except (zlib.error, json.JSONDecodeError, KeyError) as error:
            raise ValueError(
                "The scaler that was saved with this model is damaged. Compile the model with a "
                "new optimizer, call rewrite_model, and then `load_weights` on the same file."
            ) from error


def _iterations(model: Any) -> int:
    return sum(int(optimizer.iterations.numpy()) for optimizer in optimizers_of(model))


def find_note(keras: Any, model: Any) -> Note | None:
    """The note in a model that was loaded. It has no values if the model has trained since."""
    for optimizer in optimizers_of(model):
        inner = bare(keras, optimizer)
        _, found, text = str(getattr(inner, name_attribute(inner), "")).rpartition(_SEPARATOR)
        if found:
            note = Note.parse(text)
            return note._replace(values={}) if _iterations(model) > note.iterations else note
    return None


class ModelFiles:
    """Makes a model save and load its scaler. Call `attach` after each `compile`."""

    def __init__(self, keras: Any, model: Any, scaler: LossScaler) -> None:
        self._keras, self._model, self._scaler = keras, model, scaler
        self._fresh = self._values()
        self._wrapper: Any = None
        # What the optimizers' groups held while a file is loaded: Keras's scalers, each with
        # whether it has applied no step, or our wrapper's.
        self._foreign: list[tuple[bool, ForeignState]] = []
        self._from_wrapper: dict[str, Any] = {}
        self._get_compile_config = model.get_compile_config
        self._save_own_variables = model.save_own_variables
        vars(model).update(
            get_compile_config=self._compile_config,
            save_own_variables=self._begin_saving,
            # Both Keras versions come to this name after "optimizer".
            _tfls_state=self._group(self._save_scaler, self._load_scaler),
        )
        track(model, scaler, "loss_scaler")

    def attach(self, wrapper: Any) -> None:
        """Readies the bare optimizers. `wrapper` is the one that Keras had put on, if any."""
        if wrapper is not None or bare(self._keras, self._wrapper) is not self._model.optimizer:
            self._wrapper = wrapper
        for optimizer in optimizers_of(self._model):
            name = name_attribute(optimizer)
            vars(optimizer)[name] = getattr(optimizer, name).partition(_SEPARATOR)[0]
            if not is_legacy(optimizer):
                load = types.MethodType(self._load_optimizer, optimizer)
                vars(optimizer)["load_own_variables"] = load
                vars(optimizer)["save_own_variables"] = types.MethodType(_save_bare, optimizer)
            if hasattr(optimizer, "scale_loss"):
                accept_wrapped_checkpoints(optimizer)

    def resume(self, note: Note) -> None:
        """Sets the scaler's variables from a note."""
        self._scaler.state.load({name: np.array(value) for name, value in note.values.items()})

    def _values(self) -> dict[str, Any]:
        return {name: variable.numpy() for name, variable in self._scaler.state.by_name.items()}

    def _group(self, save: Any, load: Any = None) -> Any:
        """An object for which a Keras file has a group."""
        group = self._keras.layers.Layer(name="tf_lossscale")
        vars(group).update(save_own_variables=save, load_own_variables=load)
        return group

    def _compile_config(self) -> Any:
        config, optimizer = self._get_compile_config(), self._model.optimizer
        if not isinstance(config, dict):
            return config
        serialize, config = self._keras.saving.serialize_keras_object, dict(config)
        if "optimizer" in config and hasattr(optimizer, "get_config"):
            # With Keras's wrapper, a loaded model that trains on without rewrite_model is still
            # scaled, as it would have been.
            config["optimizer"] = serialize(optimizer if self._wrapper is None else self._wrapper)
            if hasattr(optimizer, "scale_loss") and "jit_compile" in config:
                config["auto_scale_loss"] = False
        note = Note(
            self._scaler.rule.to_config(),
            {name: getattr(self._scaler, name) for name in _OPTIONS},
            {name: value.tolist() for name, value in self._values().items()},
            _iterations(self._model),
        )
        for entry in config.values():
            settings = _optimizer_settings(entry)
            if "name" in settings:
                settings["name"] += _SEPARATOR + note.text()
        return config

    def _begin_saving(self, store: Any) -> None:
        self._save_own_variables(store)
        optimizer = self._model.optimizer
        if self._wrapper is not None and not is_legacy(optimizer):
            # For this one file: another model may share the optimizer.
            vars(optimizer)["save_own_variables"] = self._save_as_wrapped

    def _save_as_wrapped(self, store: Any) -> None:
        """Writes what Keras's wrapper would: its own group, and one for the optimizer inside."""
        optimizer = self._model.optimizer
        vars(optimizer)["save_own_variables"] = types.MethodType(_save_bare, optimizer)

        def save_inner(inner_store: Any) -> None:
            del vars(optimizer)["inner_optimizer"]
            optimizer.save_own_variables(inner_store)

        if hasattr(optimizer, "scale_loss"):
            keras_files.save_as_built_in(self._scaler, self._wrapper, store)
        else:
            optimizer.save_own_variables(store)
        vars(optimizer)["inner_optimizer"] = self._group(save_inner)

    def _load_optimizer(self, optimizer: Any, store: Any) -> None:
        saved, model = keras_files.read(store), self._model
        values, foreign = keras_files.optimizer_values(saved)
        if foreign is not None:
            self._foreign.append((not values["0"], foreign))
        self._from_wrapper = self._from_wrapper or keras_files.scaler_values(saved)
        lacks_slots = not is_built(optimizer) and len(values) > len(optimizer.variables)
        if optimizer is model.optimizer and lacks_slots:
            with model.distribute_strategy.scope():
                optimizer.build(model.trainable_variables)
        if not keras_slots.hold(optimizer, values):
            type(optimizer).load_own_variables(optimizer, values)

    def _save_scaler(self, store: Any) -> None:
        keras_files.save_scaler(self._scaler, store)

    def _load_scaler(self, store: Any) -> None:
        foreign, from_wrapper = self._foreign, self._from_wrapper
        self._foreign, self._from_wrapper = [], {}
        values = keras_files.scaler_values(keras_files.read(store)) or from_wrapper
        self._scaler.state.load({**self._fresh, **values})
        if foreign and not values:
            _, lowest = min(foreign, key=lambda one: (one[0], one[1].scale))
            take_over_if_usable(self._scaler, lowest)


def _save_bare(optimizer: Any, store: Any) -> None:
    type(optimizer).save_own_variables(optimizer, store)
    keras_slots.save_held(optimizer, store)


def _optimizer_settings(entry: Any) -> dict[str, Any]:
    """The settings of the bare optimizer in an entry of a config; empty for any other entry."""
    settings = entry.get("config") if isinstance(entry, dict) else None
    if not isinstance(settings, dict):
        return {}
    if "inner_optimizer" in settings:
        return _optimizer_settings(settings["inner_optimizer"])
    return settings if "learning_rate" in settings else {}
