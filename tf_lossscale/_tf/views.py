"""A `tf.Variable` that has no storage of its own, as checkpoints, exports and Keras see it."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.ops import handle_data_util
from tensorflow.python.trackable.base import VARIABLE_VALUE_KEY
from tensorflow.python.training.saving.saveable_object import SaveableObject, SaveSpec
from tensorflow.python.types import core

from tf_lossscale._tf.contexts import in_save_context
from tf_lossscale._tf.plain_variables import plain_variable


class _Itself(tf.types.experimental.TraceType):
    """A `tf.function` that is given a view gets that very view, and can assign to it."""

    def __init__(self, view: View) -> None:
        self._view = view

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other._view is self._view

    def __hash__(self) -> int:
        return id(self._view)

    def is_subtype_of(self, other: object) -> bool:
        return self == other

    def most_specific_common_supertype(self, others: Sequence[object]) -> _Itself | None:
        return self if all(self == other for other in others) else None

    def placeholder_value(self, placeholder_context: Any) -> View:
        return self._view

    def cast(self, value: Any, cast_context: Any) -> Any:
        return value


class _Saveable(SaveableObject):
    """A view as a `tf.compat.v1.train.Saver` takes it, when that is used eagerly."""

    def __init__(self, view: View, name: str) -> None:
        spec = SaveSpec(view.read_value, "", name, dtype=view.dtype, device=view.device)
        super().__init__(view, [spec], name)

    def restore(self, restored_tensors: Sequence[tf.Tensor], restored_shapes: Any) -> Any:
        return self.op.assign(restored_tensors[0], read_value=False)


class View(tf.Variable, core.Tensor):
    """A part of another variable. A subclass reads and assigns it, and gives its `stand_in`.

    Attributes:
        whole: The variable that it is a part of.
    """

    whole: tf.Variable
    trainable = False
    constraint = None
    synchronization = tf.VariableSynchronization.AUTO
    aggregation = tf.VariableAggregation.ONLY_FIRST_REPLICA
    _in_graph_mode = False
    _save_slice_info = None

    def __init__(self, name: str, spec: tf.TensorSpec) -> None:
        self._name, self._spec = name, spec
        self._unique_id = f"{name}_{ops.uid()}"

    def stand_in(self, *, for_good: bool = False) -> tf.Variable:
        """The plain variable that an export has in its place. `for_good` moves the value there."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        return f"{self._name}:0"

    @property
    def dtype(self) -> tf.DType:
        return self._spec.dtype

    @property
    def shape(self) -> tf.TensorShape:
        return self._spec.shape

    @property
    def device(self) -> str:
        return str(self.whole.device)

    @property
    def _distribute_strategy(self) -> tf.distribute.Strategy | None:
        return getattr(self.whole, "_distribute_strategy", None)

    @property
    def graph(self) -> tf.Graph:
        raise AttributeError("graph")

    @property
    def op(self) -> tf.Operation:
        raise AttributeError("op")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} shape={self.shape} dtype={self.dtype.name}>"

    def value(self) -> tf.Tensor:
        return self.read_value()

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.read_value(), dtype)

    def __tf_tracing_type__(self, context: Any) -> _Itself:
        return _Itself(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.read_value())

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        with tf.device(self.device):
            value = self.read_value()
            with tf.device("CPU:0"):
                return {VARIABLE_VALUE_KEY: tf.identity(value)}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> Any:
        return self.assign(restored_tensors[VARIABLE_VALUE_KEY], read_value=False)

    def _gather_saveables_for_checkpoint(self) -> dict[str, Callable[..., _Saveable]]:
        return {VARIABLE_VALUE_KEY: functools.partial(_Saveable, self, name=self._name)}

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        with tf.device("CPU:0"):
            if self not in object_map:
                object_map[self] = plain_variable(tf.zeros(self.shape, self.dtype))
            object_map[self].assign(self.read_value())

    def __getattr__(self, name: str) -> Any:
        """An export takes it for a resource variable, so that every loader can read it."""
        if name == "_should_act_as_resource_variable" and in_save_context():
            return True
        if name == "handle" and in_save_context():
            return self.stand_in().handle
        raise AttributeError(f"A view of a variable has no attribute {name!r}.")

    def _export_to_saved_model_graph(self, object_map: dict[Any, Any], **kwargs: Any) -> list[Any]:
        stand_in = self.stand_in()
        handles = stand_in._export_to_saved_model_graph(object_map=object_map, **kwargs)
        object_map[self] = object_map[stand_in]
        return list(handles)

    def _write_object_proto(self, proto: Any, options: tf.saved_model.SaveOptions) -> None:
        self.stand_in()._write_object_proto(proto, options)

    def __tf_experimental_restore_capture__(self, function: Any, inside: tf.Tensor) -> tf.Tensor:
        """Keras 2 binds an export's functions to the objects that a model's own class makes."""
        handle = self.stand_in(for_good=True).handle
        function.graph.replace_capture(handle, inside)
        handle_data_util.copy_handle_data(handle, inside)
        return handle


class ShowsPartsInExports:
    """A `tf.Module` with variables that an export holds, and no checkpoint."""

    def _parts_for_exports(self) -> dict[str, tf.Variable]:
        raise NotImplementedError

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **kwargs)  # type: ignore[misc]
        return dict(children if save_type == "checkpoint" else children | self._parts_for_exports())

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """An export's parts are read into spare variables: its views have the values that count."""
        part = self._parts_for_exports().get(name)
        if part is None:
            return super()._lookup_dependency(name, *args, **kwargs)  # type: ignore[misc]
        spares = vars(vars(self).setdefault("_spares", types.SimpleNamespace()))
        with tf.init_scope():
            spare = plain_variable(tf.zeros([0], part.dtype), shape=tf.TensorShape([None]))
        return spares.setdefault(name, spare)
