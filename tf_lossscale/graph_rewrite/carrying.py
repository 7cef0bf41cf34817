"""What saves an optimizer saves the scalers of the rewritten steps that use it.

The rewrite sees variables, and never an optimizer. So it marks the handles that a step writes to
with the step's scaler, and an optimizer that is being saved looks for marks on its own. One that
is restored before its step is traced keeps the values until then.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import re
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_lossscale._tf.checkpoint_extras import Extra, add_to_checkpoints
from tf_lossscale._tf.contexts import in_save_context
from tf_lossscale._tf.handles import handle_of
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step.replicas import copies_of
from tf_lossscale.step.state import check_format

_MARK = "_tfls_scalers"


@dataclasses.dataclass
class _Restored:
    """What an optimizer was last restored with.

    Attributes:
        saved: The values of each step's scaler, by the step's name.
        traced: The names of the steps that have been traced, and so wait for nothing.
        resumed: The scalers that another optimizer has set to these same values.
    """

    saved: dict[str, dict[str, np.ndarray]]
    traced: set[str] = dataclasses.field(default_factory=set)
    resumed: weakref.WeakSet[LossScaler] = dataclasses.field(default_factory=weakref.WeakSet)

    def take(self, name: str) -> dict[str, np.ndarray]:
        """The values for a step, once. Those of the only saved step serve under any name."""
        if name in self.traced:
            return {}
        renamed = len(self.saved) == 1 and self.traced.isdisjoint(self.saved)
        self.traced.add(name)
        return next(iter(self.saved.values())) if renamed else self.saved.get(name, {})


_restored: weakref.WeakKeyDictionary[Any, _Restored] = weakref.WeakKeyDictionary()


def is_optimizer(value: Any) -> bool:
    """Whether this is an optimizer of Keras, `tf.compat.v1` or Sonnet, or one made like them."""
    kind = type(value)
    named = any(base.__name__ == "Optimizer" for base in kind.__mro__)
    return (named or hasattr(kind, "apply_gradients")) and kind.__hash__ is not None


def _variables_of(optimizer: Any) -> list[Any]:
    # A tf.Module cannot list its variables if it holds a nest that cannot be flattened.
    with tf.init_scope(), contextlib.suppress(ValueError):
        variables = getattr(optimizer, "variables", ())
        return list(variables() if callable(variables) else variables)
    return []


def _graphs_of(optimizer: Any) -> Iterator[Any]:
    """The functions that it was last used in. Plain gradient descent has no variable to mark."""
    for value in list(vars(optimizer).values()):
        graph = value.graph if tf.is_symbolic_tensor(value) else None
        while graph is not None and graph.building_function:
            yield graph
            graph = graph.outer_graph


def _scalers_of(optimizer: Any) -> dict[str, LossScaler]:
    """The scalers of the steps that use an optimizer, by the steps' names."""
    firsts = (copies_of(variable)[0] for variable in _variables_of(optimizer))
    marked = [handle_of(one) for one in firsts if isinstance(one, tf.Variable)]
    marks = (getattr(one, _MARK, {}) for one in marked or _graphs_of(optimizer))
    return {name: scaler for mark in marks for name, scaler in mark.items()}


def carry(graph: Any, written: Collection[int], scaler: LossScaler) -> None:
    """Notes a rewritten function, and resumes its scaler if one of its optimizers was restored.

    `written` has the `id` of the handle of each variable that the function writes.
    """
    if not tf.compat.v1.executing_eagerly_outside_functions() or in_save_context():
        return
    name = re.sub(r"\W", "_", graph.name)
    for marked in [graph, *(one for one in graph.external_captures if id(one) in written)]:
        setattr(marked, _MARK, {**getattr(marked, _MARK, {}), name: scaler})
    with tf.init_scope():
        for optimizer, restored in list(_restored.items()):
            if name in restored.traced or _scalers_of(optimizer).get(name) is not scaler:
                continue
            _level_replicas(optimizer)
            values = restored.take(name)
            if values and scaler not in restored.resumed:
                # If the file held the scaler itself too, its scale may have been set since.
                has_them = 0 < values["steps"] == scaler.report().steps
                _resume(scaler, values, load=not has_them)


def _resume(scaler: LossScaler, values: dict[str, np.ndarray], *, load: bool = True) -> None:
    """Sets a scaler. A step that shares it, and is traced later, must not set it back again."""
    if load:
        scaler.state.load(values)
    for restored in list(_restored.values()):
        if _bits(values) in map(_bits, restored.saved.values()):
            restored.resumed.add(scaler)


def _bits(values: dict[str, np.ndarray]) -> dict[str, bytes]:
    return {name: value.tobytes() for name, value in values.items()}


def _level_replicas(optimizer: Any) -> None:
    """Keras 3 makes its slots in the first replica, and a waiting checkpoint sets only that one."""
    for variable in _variables_of(optimizer):
        first, *others = copies_of(variable)
        if others and first.synchronization != tf.VariableSynchronization.ON_READ:
            for other in others:
                other.assign(first)


def values_of(optimizer: Any) -> dict[str, Any]:
    """What to save with an optimizer: each scaler's values, under "step's name/variable's name"."""
    by_step: dict[str, Any] = dict(_restored[optimizer].saved) if optimizer in _restored else {}
    for name, scaler in _scalers_of(optimizer).items():
        by_step[name] = scaler.state.by_name
    return {f"{name}/{key}": one for name, own in by_step.items() for key, one in own.items()}


def receive(optimizer: Any, values: dict[str, np.ndarray]) -> None:
    """The inverse of `values_of`."""
    by_step: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for key, value in values.items():
        name, _, variable = key.partition("/")
        by_step[name][variable] = value
    for own in by_step.values():
        check_format(own["format_version"])
    restored = _restored[optimizer] = _Restored(dict(by_step))
    scalers = _scalers_of(optimizer)
    for name in sorted(scalers, key=lambda name: name not in by_step):
        if own := restored.take(name):
            _resume(scalers[name], own)


add_to_checkpoints(Extra("loss_scalers", is_optimizer, values_of, receive))
