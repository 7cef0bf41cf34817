"""The types of the public API, and of what passes between folders.

The core imports no Keras, and the two Keras versions share no class. So their objects are described
by protocols, which list what this package asks of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, Union

import numpy as np
import tensorflow as tf

T = TypeVar("T")

#: One value, or lists, tuples and dicts of them to any depth, as `tf.nest` reads them.
Nest: TypeAlias = Union[T, Sequence["Nest[T]"], Mapping[Any, "Nest[T]"]]  # noqa: UP007 (recursive)


class Variable(Protocol):
    """A `tf.Variable`, distributed or not, or Keras 3's variable, which is not one."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tf.TensorShape: ...
    @property
    def dtype(self) -> tf.DType | str: ...
    @property
    def trainable(self) -> bool: ...
    def assign(self, value: TensorLike) -> object: ...
    def numpy(self) -> np.ndarray: ...


#: What `tf.convert_to_tensor` takes.
TensorLike: TypeAlias = tf.Tensor | Variable | np.ndarray | np.generic | float
#: One variable's gradient, as a tape gives it: dense, sparse, or `None` if it is unconnected.
Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None
#: What `apply_gradients` takes a list of.
GradientAndVariable: TypeAlias = tuple[Gradient, Variable]
#: A loss, or a function that computes it, as `minimize` takes it.
Loss: TypeAlias = tf.Tensor | Callable[[], tf.Tensor]
#: Values by name, as a file holds them.
Arrays: TypeAlias = dict[str, np.ndarray]
#: What `get_config` gives, and a config file holds.
Config: TypeAlias = dict[str, Any]
#: What Keras hands to a callback: the loss and the metrics, by name.
Logs: TypeAlias = dict[str, TensorLike]


class Session(Protocol):
    """A `tf.compat.v1.Session`, or a monitored one, which is not one."""

    @property
    def graph(self) -> tf.Graph: ...
    def run(self, fetches: Any, feed_dict: Any = None) -> Any: ...


class Optimizer(Protocol):
    """An optimizer of Keras 3, of Keras 2 or of `tf.compat.v1.train`."""

    apply_gradients: Callable[..., Any]


class Layer(Protocol):
    """A layer or a model of either Keras."""

    @property
    def built(self) -> bool: ...
    @property
    def compute_dtype(self) -> str: ...
    @property
    def variables(self) -> Sequence[Variable]: ...
    @property
    def trainable_variables(self) -> Sequence[Variable]: ...
    @property
    def non_trainable_weights(self) -> Sequence[Variable]: ...


#: Variables, or the layers and modules that stand for their non-trainable weights.
Stateful: TypeAlias = Nest[Variable | Layer | tf.Module]
#: What `protect` and `advance` take: those, or a function that returns them once they exist.
Listing: TypeAlias = Stateful | Callable[[], Stateful]


class Store(Protocol):
    """An object's own values in a Keras file."""

    def keys(self) -> Iterable[str]: ...
    def __getitem__(self, key: str, /) -> np.ndarray: ...
    def __setitem__(self, key: str, value: np.ndarray, /) -> None: ...


class KerasOptimizer(Optimizer, Protocol):
    """An optimizer of either Keras."""

    @property
    def iterations(self) -> Variable: ...
    @property
    def learning_rate(self) -> TensorLike: ...
    @property
    def variables(self) -> Sequence[Variable]: ...
    def build(self, variables: Sequence[Variable], /) -> None: ...
    def get_config(self) -> Config: ...
    def set_weights(self, weights: Sequence[np.ndarray]) -> None: ...


class BuiltInWrapper(KerasOptimizer, Protocol):
    """Keras's own `LossScaleOptimizer`. Each version has more, under names of its own."""

    inner_optimizer: KerasOptimizer
    initial_scale: float
    dynamic_growth_steps: int | None


class Model(Layer, Protocol):
    """A compiled model of either Keras."""

    optimizer: KerasOptimizer
    distribute_strategy: tf.distribute.Strategy
    jit_compile: bool
    run_eagerly: bool
    steps_per_execution: int | None
    metrics: Sequence[Layer]
    compile: Callable[..., None]
    fit: Callable[..., Any]
    train_step: Callable[..., Any]
    train_function: Any
    make_train_function: Callable[..., Any]

    def get_compile_config(self) -> Config | None: ...
    def get_metrics_result(self) -> dict[str, tf.Tensor]: ...
