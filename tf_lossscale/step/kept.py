"""Keeping a variable's value across a skipped step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_lossscale._tf.handles import handle_of, stored_dtype
from tf_lossscale._tf.ops import add_control_inputs
from tf_lossscale.step.replicas import refuse_unsafe


def _read(handle: tf.Tensor, dtype: tf.DType, after: Iterable[tf.Operation]) -> tf.Tensor:
    if handle.dtype == tf.resource:
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
    else:
        value = tf.raw_ops.DeepCopy(x=handle)  # A ref variable's own read shows later writes.
    if after:
        add_control_inputs(value.op, after)
    return value


def _is_spoilt(current: tf.Tensor, after: Iterable[tf.Operation]) -> tf.Tensor:
    finite = tf.math.is_finite(current)
    if after:
        # Grappler moves this op ahead of a ref variable's copy, and so ahead of its waiting.
        add_control_inputs(finite.op, after)
    return ~finite


class Kept(NamedTuple):
    """A resource or ref variable's handle, and a value that later writes leave alone."""

    handle: tf.Tensor
    value: tf.Tensor

    @classmethod
    def of(cls, variable: Any) -> Kept:
        """A plain variable as it is now."""
        refuse_unsafe(tf.distribute.get_strategy(), variable.device)
        return cls.read(handle_of(variable), stored_dtype(variable))

    @classmethod
    def read(cls, handle: tf.Tensor, dtype: tf.DType, after: Iterable[tf.Operation] = ()) -> Kept:
        """The variable behind a handle, as it is once these ops have run."""
        return cls(handle, _read(handle, dtype, after))

    def spoilt(self, after: Iterable[tf.Operation] = ()) -> tf.Tensor:
        """Which of the variable's elements are inf or NaN once these ops have run."""
        return _is_spoilt(_read(self.handle, self.value.dtype, after), after)

    def put_back(
        self, only_if: Any = None, *, or_spoilt: bool = False, after: Iterable[tf.Operation] = ()
    ) -> tf.Operation | None:
        """Writes the value back, and returns the op that does so if there is a graph.

        Args:
            only_if: A scalar bool, without which the variable stays as it is.
            or_spoilt: Whether elements that are not finite are put back in spite of `only_if`.
            after: The ops to wait for.
        """
        value = self.value
        if only_if is not None:
            current = _read(self.handle, value.dtype, after)
            if or_spoilt and value.dtype.is_floating:
                only_if = only_if | _is_spoilt(current, after)
            value = tf.where(only_if, value, current)
        if self.handle.dtype == tf.resource:
            write = tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)
        else:
            write = tf.raw_ops.Assign(ref=self.handle, value=value).op
        if after:
            add_control_inputs(write, after)
        return write
