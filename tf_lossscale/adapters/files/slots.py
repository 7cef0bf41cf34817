"""Holding a Keras file's values for an optimizer that is not built, which Keras would drop."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from tf_lossscale._tf import patches
from tf_lossscale._tf.checkpoint_extras import Extra, add_to_checkpoints
from tf_lossscale._tf.keras_saving import Group, Walk
from tf_lossscale._tf.keras_wrappers import is_wrapper
from tf_lossscale._tf.optimizers import (
    build_method_name,
    create_legacy_scalars,
    is_built,
    is_legacy,
)
from tf_lossscale._types import KerasOptimizer, Store, Variable
from tf_lossscale.graph_rewrite.carrying import is_optimizer
from tf_lossscale.step.replicas import copies_of

_HELD = "_tfls_held"


def _variables_of(optimizer: Any) -> list[Variable]:
    return list(optimizer.weights if is_legacy(optimizer) else optimizer.variables)


def _assign(variable: Variable, value: np.ndarray) -> None:
    for copy in copies_of(variable):
        copy.assign(value)


def _fit(variables: list[Variable], values: list[np.ndarray]) -> bool:
    return [tuple(one.shape) for one in variables] == [one.shape for one in values]


class _Held:
    """The values. Those that have a variable already, such as the rate, are set at once."""

    def __init__(self, optimizer: KerasOptimizer, values: list[np.ndarray]) -> None:
        self.values, self._optimizer = values, optimizer
        self._name = build_method_name(optimizer)
        self._replaced = [variable.numpy() for variable in _variables_of(optimizer)]
        for variable, value in zip(_variables_of(optimizer), values, strict=False):
            _assign(variable, value)
        self._own_build = vars(optimizer).get(self._name)
        vars(optimizer)[_HELD] = self
        patches.UNBUILT_OPTIMIZERS.put(optimizer, self._name, self._build_and_load)

    def release(self) -> None:
        """Leaves the optimizer to its own method again."""
        del vars(self._optimizer)[_HELD]
        patches.UNBUILT_OPTIMIZERS.take_back(self._optimizer, self._name, self._own_build)

    @tf.autograph.experimental.do_not_convert
    def _build_and_load(self, *args: Any, **kwargs: Any) -> None:
        self.release()
        with tf.init_scope():
            getattr(self._optimizer, self._name)(*args, **kwargs)
            variables, early = _variables_of(self._optimizer), len(self._replaced)
            if _fit(variables, self.values):
                for variable, value in zip(variables[early:], self.values[early:], strict=True):
                    _assign(variable, value)
                return
            for variable, value, old in zip(variables, self.values, self._replaced, strict=False):
                if np.array_equal(copies_of(variable)[0].numpy(), value):
                    _assign(variable, old)
        _warn_of_misfit(self._optimizer, self.values)


def _warn_of_misfit(optimizer: KerasOptimizer, values: list[np.ndarray]) -> None:
    warnings.warn(
        f"The {len(values)} values that were loaded for this {type(optimizer).__name__} do not fit "
        f"its {len(_variables_of(optimizer))} variables, so it starts afresh.",
        stacklevel=3,
    )


def hold(optimizer: Any, saved: dict[str, np.ndarray]) -> bool:
    """Keeps numbered values until the optimizer is built. False if they are to be loaded now."""
    if _HELD in vars(optimizer):
        vars(optimizer)[_HELD].release()
    if saved and is_legacy(optimizer):
        create_legacy_scalars(optimizer)
    built = optimizer.get_slot_names() if is_legacy(optimizer) else is_built(optimizer)
    variables, values = _variables_of(optimizer), [saved[str(at)] for at in range(len(saved))]
    if built or len(values) <= len(variables) or not _fit(variables, values[: len(variables)]):
        return False
    _Held(optimizer, values)
    return True


def save_held(optimizer: KerasOptimizer, store: Store) -> None:
    """Adds the values that are still held to those that the optimizer has written."""
    if _HELD in vars(optimizer):
        values = vars(optimizer)[_HELD].values
        for at in range(len(_variables_of(optimizer)), len(values)):
            store[str(at)] = values[at]


def values_of(optimizer: KerasOptimizer) -> dict[str, np.ndarray]:
    """An optimizer's numbered values, with those that are held."""
    values = {str(at): variable.numpy() for at, variable in enumerate(_variables_of(optimizer))}
    save_held(optimizer, values)
    return values


def load(optimizer: Any, saved: dict[str, np.ndarray]) -> None:
    """The inverse of `values_of`."""
    if hold(optimizer, saved):
        return
    if not is_legacy(optimizer):
        type(optimizer).load_own_variables(optimizer, saved)
        return
    values = [saved[str(at)] for at in range(len(saved))]
    if _fit(_variables_of(optimizer), values):
        optimizer.set_weights(values)
    else:
        _warn_of_misfit(optimizer, values)


def save(optimizer: Any, group: Group, walk: Walk) -> None:
    """Has Keras write an object, with the values that are held if it is such an optimizer."""

    def save_own_variables(store: Store) -> None:
        type(optimizer).save_own_variables(optimizer, store)
        save_held(optimizer, store)

    methods = {"save_own_variables": save_own_variables} if _HELD in vars(optimizer) else {}
    with patches.OPTIMIZER_VALUES.lent(optimizer, methods):
        walk(optimizer, group)


def load_in_walk(
    optimizer: KerasOptimizer, saved: dict[str, np.ndarray], group: Group, walk: Walk
) -> None:
    """Has Keras read an optimizer's children from `group`, while it gets these values itself."""
    methods = {"load_own_variables": lambda _: load(optimizer, saved)}
    with patches.OPTIMIZER_VALUES.lent(optimizer, methods):
        walk(optimizer, group)


def _in_checkpoint(optimizer: Any) -> Any:
    """The optimizer that an object stands for. A Keras 2 wrapper has the inner one's place."""
    stands_in = is_wrapper(optimizer) and not hasattr(type(optimizer), "scale_loss")
    return optimizer.inner_optimizer if stands_in else optimizer


def _held_for_checkpoint(owner: Any) -> dict[str, np.ndarray]:
    optimizer = _in_checkpoint(owner)
    return values_of(optimizer) if _HELD in vars(optimizer) else {}


def _restore_held(owner: Any, saved: dict[str, np.ndarray]) -> None:
    optimizer = _in_checkpoint(owner)
    if saved:
        load(optimizer, saved)
    elif _HELD in vars(optimizer):
        vars(optimizer)[_HELD].release()


add_to_checkpoints(Extra("held_values", is_optimizer, _held_for_checkpoint, _restore_held))
