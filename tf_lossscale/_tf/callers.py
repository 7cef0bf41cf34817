"""What Keras and TensorFlow are working on when they call us, and pass in no argument."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

_KERAS = ("keras.", "tf_keras.")


def _locals_named(name: str, modules: tuple[str, ...] = ("",)) -> Iterator[Any]:
    """The values of this name in the calls under way in this thread, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(modules):
            code = frame.f_code
            if name in (*code.co_varnames, *code.co_freevars) and name in frame.f_locals:
                yield frame.f_locals[name]
        frame = frame.f_back


def caller_of_type(kind: type) -> Any:
    """The innermost object of this type whose method is running, or `None`."""
    return next((one for one in _locals_named("self") if issubclass(type(one), kind)), None)


def model_at_work(model_type: type) -> Any:
    """The Keras model that is being saved, loaded or trained, or `None`."""
    # The older file formats are written by functions, and not by methods of the model.
    in_functions = (one for one in _locals_named("model", _KERAS) if isinstance(one, model_type))
    model = caller_of_type(model_type)
    return next(in_functions, None) if model is None else model


def children_being_restored() -> tuple[set[str], bool]:
    """The saved object's children by name, and whether it has slots. For `_lookup_dependency`."""
    position = next(_locals_named("checkpoint_position", ("tensorflow.",)), None)
    if position is None:
        return set(), False
    saved = position.object_proto
    return {child.local_name for child in saved.children}, bool(saved.slot_variables)
