"""Hooks into the saving and loading of both Keras versions.

Keras visits only its own objects, and a file may be loaded before any model is rewritten. So its
functions are wrapped, as soon as the program imports them. Nothing here imports Keras.
"""

from __future__ import annotations

import dataclasses
import inspect
import posixpath
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from tf_lossscale._tf import patches
from tf_lossscale._tf.callers import model_being_loaded
from tf_lossscale._tf.checkpoint_extras import also_in_exports
from tf_lossscale._types import Layer, Model

_H5_PREFIX, _H5_MODEL_PREFIX = "tf_lossscale/", "tf_lossscale_model/"


@dataclasses.dataclass(frozen=True)
class Group:
    """An object's place in a `.keras` or `.weights.h5` file.

    Attributes:
        with_config: Whether the file is being written with the model's config.
    """

    store: Any
    path: str
    with_config: bool

    def child(self, name: str) -> Group:
        """The place of an attribute."""
        return dataclasses.replace(self, path=posixpath.join(self.path, name))

    def read(self) -> dict[str, np.ndarray]:
        """The values here. There are none if the file lacks the group."""
        group = self.store.get(self.path)
        return {key: np.asarray(group[key]) for key in list(group.keys())}

    def write(self, values: Mapping[str, Any]) -> None:
        """Makes the group."""
        group = self.store.make(self.path)
        for key, value in values.items():
            group[key] = np.asarray(value)


@dataclasses.dataclass(frozen=True)
class Attributes:
    """A place among the attributes of a group in an `.h5` file, which Keras passes over."""

    group: Any
    prefix: str

    def child(self, name: str) -> Attributes:
        """A place below this one."""
        return Attributes(self.group, f"{self.prefix}{name}/")

    def read(self) -> dict[str, np.ndarray]:
        """The values here, if there are any."""
        ours = (key for key in self.group.attrs if key.startswith(self.prefix))
        return {key.removeprefix(self.prefix): np.asarray(self.group.attrs[key]) for key in ours}

    def write(self, values: Mapping[str, Any]) -> None:
        """Adds values."""
        for key, value in values.items():
            self.group.attrs[self.prefix + key] = np.asarray(value)


#: Saves or loads an object with its children, as Keras does.
Walk = Callable[[Any, Group], None]
#: Takes the place of a `Walk`, which it is given.
Visitor = Callable[[Any, Group, Walk], None]


def _visiting(visitor: Visitor) -> Callable[..., Any]:
    def wrapper(function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        # The two versions name the object, and the set of those that are done, differently.
        first = next(iter(given))
        done = next((value for name, value in given.items() if name.startswith("visited_")), None)
        if not given.get("weights_store") or id(given[first]) in (done or ()):
            return function(*args, **kwargs)

        def walk(saveable: Any, group: Group) -> None:
            function(**{**given, first: saveable, "inner_path": group.path})

        group = Group(given["weights_store"], given["inner_path"], bool(given["assets_store"]))
        return visitor(given[first], group, walk)

    return wrapper


def visit_files(save: Visitor, load: Visitor) -> None:
    """Has each object that goes to or comes from a Keras file pass through these."""
    patches.KERAS_FILES.wrap("_save_state", _visiting(save))
    patches.KERAS_FILES.wrap("_load_state", _visiting(load))


def check_files_are_visited(keras: ModuleType) -> None:
    """Raises for a Keras that walks its files in another way, and so would leave a scaler out."""
    module = sys.modules.get(f"{keras.Model.__module__.partition('.')[0]}.src.saving.saving_lib")
    if not all(hasattr(module, name) for name in ("_save_state", "_load_state")):
        raise RuntimeError(
            f"tf_lossscale cannot put a scaler in the files of {keras.__name__}, which writes "
            "them in a way that it does not know. Upgrade tf_lossscale, or use its "
            "LossScaleOptimizer."
        )


def visit_state_trees(
    got: Callable[[Any, dict[str, Any]], None], given: Callable[[Any, dict[str, Any]], None]
) -> None:
    """Has these called with a Keras 3 model and its tree, after its own methods for that."""

    def get(method: Any, model: Model, args: Any, kwargs: Any) -> Any:
        tree = method(*args, **kwargs)
        got(model, tree)
        return tree

    def set_(method: Any, model: Model, args: Any, kwargs: Any) -> None:
        method(*args, **kwargs)
        given(model, _first_argument(args, kwargs, "state_tree"))

    patches.STATE_TREES.wrap("Model.get_state_tree", get)
    patches.STATE_TREES.wrap("Model.set_state_tree", set_)


def visit_older_formats(
    optimizer_config: Callable[[Any], dict[str, Any] | None],
    is_ours: Callable[[Any], bool],
    loaded: Callable[[Any, str], None],
) -> None:
    """Hooks for Keras 2's `.h5` files and SavedModels.

    Args:
        optimizer_config: What to write for a model's optimizer, or `None` for Keras's own config.
        is_ours: Whether one of Keras's wrappers was made from such a config.
        loaded: Gets what `load_model` has made of a SavedModel, and the path.
    """

    def metadata(function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        model = _first_argument(args, kwargs, "model")
        if "training_config" in result and (config := optimizer_config(model)):
            result["training_config"]["optimizer_config"] = config
        return result

    def load(function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        model = function(*args, **kwargs)
        loaded(model, _first_argument(args, kwargs, "path"))
        return model

    def save(function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        with also_in_exports():
            return function(*args, **kwargs)

    def set_weights(method: Any, wrapper: Any, args: Any, kwargs: Any) -> Any:
        # The wrapper takes itself for unbuilt, so an `.h5` file's slots would be dropped.
        return (wrapper.inner_optimizer.set_weights if is_ours(wrapper) else method)(
            *args, **kwargs
        )

    patches.OLDER_FORMATS.wrap("LossScaleOptimizerV3.set_weights", set_weights)
    patches.OLDER_FORMATS.wrap("model_metadata", metadata)
    patches.OLDER_FORMATS.wrap("save", save)
    patches.OLDER_FORMATS.wrap("load", load)


def visit_h5_optimizers(
    values_of: Callable[[Any], Mapping[str, Any]], receive: Callable[[Any, dict[str, Any]], None]
) -> None:
    """Has Keras 2's `.h5` files hold more values with an optimizer, as attributes of the file."""

    def save(function: Any, _: Any, args: Any, kwargs: Any) -> None:
        function(*args, **kwargs)
        file, optimizer = inspect.signature(function).bind(*args, **kwargs).args
        Attributes(file, _H5_PREFIX).write(values_of(optimizer))

    def load(function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if values := Attributes(_first_argument(args, kwargs, "hdf5_group"), _H5_PREFIX).read():
            receive(model_being_loaded().optimizer, values)
        return function(*args, **kwargs)

    patches.OLDER_FORMATS.wrap("save_optimizer_weights_to_hdf5_group", save)
    patches.OLDER_FORMATS.wrap("load_optimizer_weights_from_hdf5_group", load)


def visit_h5_weights(
    saved: Callable[[Layer, Attributes], None], loaded: Callable[[Layer, Attributes], None]
) -> None:
    """Has these called once Keras has saved or loaded a model's weights in an `.h5` file.

    They get the model, and each of Keras 3's layers, whose weights leave out a `tf.Module`'s. A
    layer has a place for each of the two ways to load: by position and by name.
    """

    def then(visit: Callable[[Layer, Attributes], None], *ways: str) -> Callable[..., None]:
        def wrapper(function: Any, _: Any, args: Any, kwargs: Any) -> None:
            function(*args, **kwargs)
            group, model, *_ = inspect.signature(function).bind(*args, **kwargs).args
            place = Attributes(group, _H5_MODEL_PREFIX)
            visit(model, place)
            is_keras_3 = hasattr(model, "stateless_call")
            layers = model._flatten_layers(include_self=False) if is_keras_3 else []
            # A model may be built with an input layer one time, and without the next.
            layers = [one for one in layers if type(one).__name__ != "InputLayer"]
            for position, layer in enumerate(layers):
                keys = {"position": str(position), "name": layer.name}
                for way in ways:
                    visit(layer, place.child(way).child(keys[way]))

        return wrapper

    for wrap in (patches.H5_WEIGHTS_2.wrap, patches.H5_WEIGHTS_3.wrap):
        wrap("save_weights_to_hdf5_group", then(saved, "position", "name"))
        wrap("load_weights_from_hdf5_group", then(loaded, "position"))
        wrap("load_weights_from_hdf5_group_by_name", then(loaded, "name"))


def _first_argument(args: Any, kwargs: Any, name: str) -> Any:
    return args[0] if args else kwargs[name]
