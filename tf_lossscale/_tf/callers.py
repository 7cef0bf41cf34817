"""What Keras and TensorFlow are working on when they call us, and pass in no argument."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

KERAS_MODULES = ("keras.", "tf_keras.")
_ANY = ("",)


def _locals(**modules_by_name: tuple[str, ...]) -> Iterator[Any]:
    """The values of these names in this thread's calls from those modules, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        for name, modules in modules_by_name.items():
            known = name in (*code.co_varnames, *code.co_freevars) and module.startswith(modules)
            if known and name in frame.f_locals:
                yield frame.f_locals[name]
        frame = frame.f_back


def _first(kind: type, values: Iterator[Any]) -> Any:
    return next((one for one in values if issubclass(type(one), kind)), None)


def caller_of_type(kind: type) -> Any:
    """The innermost object of this type whose method is running, or `None`."""
    return _first(kind, _locals(self=_ANY))


def model_at_work(model_type: type) -> Any:
    """The Keras model that is being saved, loaded or trained, or `None`."""
    # The older file formats are written by functions, and not by methods of the model.
    return _first(model_type, _locals(self=_ANY, model=KERAS_MODULES))


def model_being_loaded() -> Any:
    """The model that Keras 2 is reading from an `.h5` file."""
    return next(_locals(model=KERAS_MODULES))


def is_making_estimator() -> bool:
    """Whether `model_to_estimator` is running."""
    return any(True for _ in _locals(keras_model=("tensorflow_estimator.",)))


def children_being_restored() -> tuple[set[str], bool]:
    """The saved object's children by name, and whether it has slots. For `_lookup_dependency`."""
    position = next(_locals(checkpoint_position=("tensorflow.",)), None)
    if position is None:
        return set(), False
    saved = position.object_proto
    return {child.local_name for child in saved.children}, bool(saved.slot_variables)
