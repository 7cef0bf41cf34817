"""Writing a rewritten model: as Keras would under its own wrapper, plus the scaler.

No file names a class of ours, so each loads without this library, and trains on at the saved scale.
The scaler's variables are a group of their own among the weights. A config has them too, in a note.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from tf_lossscale._tf import patches
from tf_lossscale._tf.checkpoint_extras import track_optionally
from tf_lossscale._tf.keras_saving import Group, Walk
from tf_lossscale._tf.keras_wrappers import inner_config, is_known_to_keras_2, wrapper_class
from tf_lossscale._tf.optimizers import is_legacy
from tf_lossscale._types import Config, KerasOptimizer, Model
from tf_lossscale.adapters.files import entries, slots
from tf_lossscale.adapters.files.note import Note
from tf_lossscale.adapters.files.visits import visiting
from tf_lossscale.adapters.model import optimizers
from tf_lossscale.adapters.model.step import plain_step
from tf_lossscale.scaler import LossScaler

#: The attribute of a rewritten model that holds its `ModelFiles`.
FILES = "_tfls_files"
#: The model's group for its scaler, and the key in it for a note that the config has no place for.
STATE, NOTE = "_tfls_state", "note"
#: The scaler's name among the model's children, in TensorFlow's formats.
CHILD = "loss_scaler"

_GROWTH_STEPS, _NEVER = 2000, 2**31 - 1


class ModelFiles:
    """The files of one rewritten model.

    Attributes:
        scaler: The model's scaler.
        fresh: The values that its variables had at first.
    """

    def __init__(
        self, keras: ModuleType, model: Model, scaler: LossScaler, flags: dict[str, bool]
    ) -> None:
        self._keras, self._model, self._flags = keras, model, flags
        self.scaler = scaler
        self.fresh = {name: one.numpy() for name, one in scaler.state.by_name.items()}
        self._get_compile_config = model.get_compile_config

    def install(self) -> None:
        """Changes the model."""
        vars(self._model)[FILES] = self
        patches.REWRITTEN_MODELS.put(self._model, "get_compile_config", self._compile_config)
        track_optionally(self._model, self.scaler, CHILD)

    def _note(self) -> Note:
        iterations = optimizers.iterations_of(self._model)
        return Note.of(self.scaler, self.fresh, self._flags, iterations)

    def _growth_steps(self) -> int:
        low, high = self.scaler.rule.bounds
        steps = getattr(self.scaler.rule, "growth_interval", _GROWTH_STEPS)
        return min(steps, _NEVER) if low < high else _NEVER

    def _can_wrap(self, optimizer: KerasOptimizer) -> bool:
        """Whether the model would load, and train with true gradients, under Keras's wrapper."""
        if optimizers.suits_a_wrapper(optimizer):
            return True
        if not hasattr(optimizer, "scale_loss"):
            return is_known_to_keras_2(self._keras, optimizer)
        # Keras 3's wrapper unscales the gradients even if the step has not scaled the loss.
        step = getattr(plain_step(self._model), "__func__", None)
        return optimizer is self._model.optimizer and step is self._keras.Model.train_step

    def wrapper_config(self, optimizer: KerasOptimizer) -> Config:
        """Keras's wrapper around an optimizer, at the scaler's scale and with the note."""
        inner = inner_config(self._keras, optimizer)
        settings = {
            "inner_optimizer": inner,
            "initial_scale": float(self.scaler.loss_scale),
            "dynamic_growth_steps": self._growth_steps(),
        }
        if hasattr(optimizer, "scale_loss"):
            settings["name"] = "loss_scale_optimizer" + self._note().text()
        elif "name" in inner["config"]:
            # Keras 2's wrapper has no name, and its variables have no paths that a name changes.
            named = {**inner["config"], "name": inner["config"]["name"] + self._note().text()}
            settings["inner_optimizer"] = {**inner, "config": named}
        return {**wrapper_class(self._keras, optimizer), "config": settings}

    def _to_wrap(self, config: Any) -> dict[str, Any]:
        """The optimizers that get Keras's wrapper, by their keys in a compile config."""
        if not isinstance(config, dict):
            return {}
        own = optimizers.optimizers_of(self._model)
        serialize = self._keras.saving.serialize_keras_object
        found: dict[str, KerasOptimizer | None] = {}
        for key, entry in config.items():
            if key == "optimizer" and self._model.optimizer in own:
                # Keras has the argument of `compile` here, which may be a mere name.
                found[key] = self._model.optimizer
            elif isinstance(entry, dict):
                same = (one for one in own if _is_entry_for(entry, serialize(one)))
                found[key] = next(same, None)
        return {key: one for key, one in found.items() if one is not None and self._can_wrap(one)}

    def _compile_config(self) -> Any:
        config = self._get_compile_config()
        wrappers = {key: self.wrapper_config(one) for key, one in self._to_wrap(config).items()}
        if config and wrappers:
            return {**config, **wrappers}
        if isinstance(config, dict) and "jit_compile" in config and hasattr(self._keras, "ops"):
            # Under a float16 policy, `compile` would put on the wrapper that does not suit.
            return {**config, "auto_scale_loss": False}
        return config

    def save(self, group: Group, walk: Walk) -> None:
        """Writes the weights. Beside a config they suit it, and alone the model as compiled."""
        in_config = self._to_wrap(self._get_compile_config()) if group.with_config else {}
        wrapped = []
        for name, optimizer in optimizers.in_own_attributes(self._model).items():
            if is_legacy(optimizer):  # Keras 2 passes these over.
                group.child(name).write(slots.values_of(optimizer))
            elif optimizer in in_config.values() or optimizers.was_wrapped(optimizer):
                wrapped.append(optimizer)
        with visiting(wrapped, self._save_as_wrapped):
            walk(self._model, group)
        values = entries.scaler_entries(self.scaler)
        if group.with_config and not in_config:
            values[NOTE] = np.frombuffer(self._note().text().encode(), np.uint8)
        group.child(STATE).write(values)

    def _save_as_wrapped(self, optimizer: KerasOptimizer, group: Group, walk: Walk) -> None:
        """Writes what Keras's wrapper would: its own group, and one for the optimizer inside."""
        values = slots.values_of(optimizer)
        if hasattr(optimizer, "scale_loss"):
            values = entries.as_built_in(self.scaler, self._growth_steps(), values)
        group.write(values)
        slots.save(optimizer, group.child("inner_optimizer"), walk)


def _is_entry_for(entry: Config, serialized: Config) -> bool:
    return all(entry.get(key) == serialized[key] for key in ("class_name", "config"))
