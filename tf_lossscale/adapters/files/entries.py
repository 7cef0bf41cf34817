"""A wrapper's state and its `protect` list in `.keras` and `.weights.h5` files."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from tf_lossscale._types import Config, KerasOptimizer, Model, Store, Variable
from tf_lossscale.adapters.files import slots
from tf_lossscale.adapters.importing import take_over_if_usable
from tf_lossscale.adapters.wrapper.wrapping import Wrapping
from tf_lossscale.config.checkpoints import ForeignState
from tf_lossscale.config.loading import preset_names
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step.replicas import copies_of
from tf_lossscale.step.skipping import variable_name
from tf_lossscale.step.state import check_format

_SCALER = "scaler."
# Keras 3's wrapper writes two dummies, its counter and its scale before the optimizer's values.
# Until it is built, it has only the dummies.
_BUILT_IN_COUNTER, _BUILT_IN_SCALE, _BUILT_IN_OWN, _BUILT_IN_DUMMIES = "2", "3", 4, 2


def read(store: Store) -> dict[str, np.ndarray]:
    """All the values in a group of a Keras file."""
    return {key: np.asarray(store[key]) for key in list(store.keys())}


def scaler_entries(scaler: LossScaler) -> dict[str, np.ndarray]:
    """A scaler's values, under their keys in a group."""
    variables = scaler.state.by_name
    return {_SCALER + name.replace("/", "."): one.numpy() for name, one in variables.items()}


def scaler_values(values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The inverse of `scaler_entries`, for `state.load`."""
    ours = {
        key.removeprefix(_SCALER).replace(".", "/"): value
        for key, value in values.items()
        if key.startswith(_SCALER)
    }
    check_format(ours.get("format_version", 0))
    return ours


def optimizer_values(values: dict[str, np.ndarray]) -> tuple[dict[str, Any], ForeignState | None]:
    """The values of the bare optimizer, and the state of Keras 3's wrapper if that wrote them."""
    numbered = {key: value for key, value in values.items() if key.isdigit()}
    own = 0 if scaler_values(values) else _count_of_built_in(numbered)
    bare = {str(at): numbered[str(at + own)] for at in range(len(numbered) - own)}
    if own < _BUILT_IN_OWN:
        return bare, None
    scale, good_steps = float(numbered[_BUILT_IN_SCALE]), int(numbered[_BUILT_IN_COUNTER])
    return bare, ForeignState("Keras 3", "", scale, good_steps)


def save(wrapping: Wrapping, inner: KerasOptimizer, standard: Any, store: Store) -> None:
    """Writes the optimizer's values as it would itself, and ours beside them by name."""
    standard.save_own_variables(store)
    slots.save_held(inner, store)
    for key, value in scaler_entries(wrapping.scaler).items():
        store[key] = value


def as_built_in(scaler: LossScaler, growth_steps: int, inner: dict[str, Any]) -> dict[str, Any]:
    """The group of Keras 3's own wrapper, with this scaler's scale and an optimizer's values."""
    counter = scaler.state.rule_variables.get("good_steps")
    good_steps = 0 if counter is None else int(counter.numpy()) % growth_steps
    own = [np.int32(0), np.float32(0), np.int32(good_steps), scaler.loss_scale.numpy()]
    return {str(at): value for at, value in enumerate([*own, *inner.values()])}


def load(wrapping: Wrapping, inner: KerasOptimizer, standard: Any, store: Store) -> None:
    """Reads what `save` wrote, or a bare optimizer, or Keras 3's own wrapper."""
    values = read(store)
    bare, foreign = optimizer_values(values)
    take_over_if_usable(wrapping.scaler, foreign)
    if not slots.hold(inner, bare):
        standard.load_own_variables(bare)
    wrapping.scaler.state.load(scaler_values(values))


def _count_of_built_in(numbered: dict[str, np.ndarray]) -> int:
    """How many values are Keras 3's wrapper's, going by their types and its rate of 0."""
    first = [numbered.get(str(at)) for at in range(_BUILT_IN_OWN + 1)]
    kinds = "".join("?" if one is None or one.shape else one.dtype.kind for one in first)
    if not kinds.startswith("ifi") or numbered["1"] != 0:
        return 0
    return _BUILT_IN_OWN if kinds == "ififi" else _BUILT_IN_DUMMIES


def refuse_path_as_rule(config: Config) -> None:
    """Raises for a wrapper's config that names a file. A model's file is data, from anywhere."""
    rule = config.get("rule")
    if isinstance(rule, str) and rule.lower() not in preset_names():
        raise ValueError(
            f"The scaler that was saved with this model is damaged: its rule is {rule[:100]!r}, "
            "and not a rule's config or a preset's name. Load the model with compile=False."
        )


def positions_of(protected: list[Variable], model: Model | None) -> list[int]:
    """Where the protected variables are among the model's, which a config can hold."""
    variables = [] if model is None else model.variables
    known = {id(copies_of(variable)[0]): at for at, variable in enumerate(variables)}
    found = [known.get(id(copies_of(variable)[0])) for variable in protected]
    lost = [variable_name(one) for one, at in zip(protected, found, strict=True) if at is None]
    if lost:
        warnings.warn(
            f"The config leaves {lost} out of `protect`, since they do not belong to the "
            "model that is being saved. Pass `protect` again after loading.",
            stacklevel=3,
        )
    return [at for at in found if at is not None]


def variables_at(positions: list[int], model: Model | None) -> list[Variable]:
    """The inverse of `positions_of`, for a model that has been loaded."""
    if model is None or max(positions) >= len(model.variables):
        raise ValueError(
            "This optimizer's config protects variables of the model that it was saved with, but "
            "no such model is compiled with it. Make a new LossScaleOptimizer with `protect`."
        )
    return [model.variables[at] for at in positions]
