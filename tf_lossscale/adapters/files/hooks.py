"""Puts scalers in Keras's files and state trees, which leave out whatever is not Keras's own.

Importing this module installs the hooks. They change nothing for an object that has no scaler and
a file that holds none.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from tf_lossscale._tf import keras_saving
from tf_lossscale._tf.keras_saving import Attributes, Group, Walk
from tf_lossscale._types import KerasOptimizer, Model
from tf_lossscale.adapters.files import entries, loading, slots
from tf_lossscale.adapters.files.visits import visitor_of
from tf_lossscale.adapters.files.writing import FILES, STATE
from tf_lossscale.adapters.model.optimizers import members_of, optimizers_of
from tf_lossscale.graph_rewrite import carrying
from tf_lossscale.graph_rewrite.function import Rewritten
from tf_lossscale.scaler import LossScaler

_CARRIED = "_tfls_scalers"
_OPTIMIZER_TREE, _OUR_TREE = "optimizer_variables", "tf_lossscale"


@dataclasses.dataclass(frozen=True)
class _Branch:
    """A `Group` in a state tree, whose branch for us has an entry for each group."""

    entries: dict[str, Any]
    name: str = ""

    def child(self, name: str) -> _Branch:
        return _Branch(self.entries, name)

    def read(self) -> dict[str, np.ndarray]:
        return {key: np.asarray(value) for key, value in self.entries.get(self.name, {}).items()}

    def write(self, values: Mapping[str, Any]) -> None:
        arrays = {key: np.asarray(value) for key, value in values.items()}
        # Orbax cannot describe a bool.
        self.entries[self.name] = {
            key: one.astype(np.int32) if one.dtype == bool else one for key, one in arrays.items()
        }


def _scalers_in_attributes(layer: Any) -> dict[str, LossScaler]:
    """A layer's scalers and those of its rewritten steps, also in a list, tuple or dict."""
    getattr(layer, "train_step", None)  # A rewritten method makes its step on first use.
    found = {}
    for name, value in list(vars(layer).items()):
        # A Keras 2 layer lists all its modules again, under a name of TensorFlow's.
        if not name.startswith(("_self_", "_tfls_")):
            ours = [one for one in members_of(value) if isinstance(one, LossScaler | Rewritten)]
            for at, one in enumerate(ours):
                found[f"_tfls_{at}_{name}"] = one.scaler if isinstance(one, Rewritten) else one
    return found


def _save_scalers(saveable: Any, group: Group | Attributes | _Branch) -> None:
    for name, scaler in _scalers_in_attributes(saveable).items():
        group.child(name).write(entries.scaler_entries(scaler))
    if carrying.is_optimizer(saveable) and (values := carrying.values_of(saveable)):
        group.child(_CARRIED).write({key.replace("/", "."): one for key, one in values.items()})


def _load_scalers(saveable: Any, group: Group | Attributes | _Branch) -> None:
    for name, scaler in _scalers_in_attributes(saveable).items():
        scaler.state.load(entries.scaler_values(group.child(name).read()))
    if carrying.is_optimizer(saveable) and (values := group.child(_CARRIED).read()):
        carrying.receive(saveable, {key.replace(".", "/"): one for key, one in values.items()})


def _save(saveable: Any, group: Group, walk: Walk) -> None:
    if visit := visitor_of(saveable):
        visit(saveable, group, walk)
        return
    if FILES in vars(saveable):
        vars(saveable)[FILES].save(group, walk)
    else:
        slots.save(saveable, group, walk)
    _save_scalers(saveable, group)


def _load(saveable: Any, group: Group, walk: Walk) -> None:
    if visit := visitor_of(saveable):
        visit(saveable, group, walk)
    elif hasattr(type(saveable), "make_train_function"):
        loading.load_model(saveable, group, walk)
    else:
        walk(saveable, group)
    # By now Keras has read each attribute, and so made the step of each rewritten method.
    _load_scalers(saveable, group)


def _add_to_tree(model: Model, tree: dict[str, Any]) -> None:
    branch = _Branch({})
    _save_scalers(model, branch)
    if FILES in vars(model):
        branch.child(STATE).write(entries.scaler_entries(vars(model)[FILES].scaler))
    elif model.optimizer is not None:
        _save_scalers(model.optimizer, branch)
    if branch.entries:
        tree[_OPTIMIZER_TREE][_OUR_TREE] = branch.entries


def _take_from_tree(model: Model, tree: dict[str, Any]) -> None:
    branch = _Branch(tree.get(_OPTIMIZER_TREE, {}).get(_OUR_TREE, {}))
    if not branch.entries:
        return
    _load_scalers(model, branch)
    if getattr(model, "optimizer", None) is not None:
        _load_scalers(model.optimizer, branch)
    values = entries.scaler_values(branch.child(STATE).read())
    if FILES in vars(model):
        vars(model)[FILES].scaler.state.load(values)
    elif values:
        loading.keep(model, values)


def _optimizer_config(model: Model) -> dict[str, Any] | None:
    if FILES not in vars(model) or model.optimizer not in optimizers_of(model):
        return None
    wrapper = vars(model)[FILES].wrapper_config(model.optimizer)
    return {key: wrapper[key] for key in ("class_name", "config")}


def _has_note(optimizer: KerasOptimizer) -> bool:
    return bool(loading.noted_name(optimizer))


keras_saving.visit_files(_save, _load)
keras_saving.visit_state_trees(_add_to_tree, _take_from_tree)
keras_saving.visit_h5_optimizers(carrying.values_of, carrying.receive)
keras_saving.visit_h5_weights(_save_scalers, _load_scalers)
keras_saving.visit_older_formats(
    _optimizer_config,
    _has_note,
    loading.finish_saved_model,
)
