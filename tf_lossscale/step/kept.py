"""Keeping a variable's value across a skipped step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_lossscale._tf.handles import handle_of, stored_dtype
from tf_lossscale._tf.ops import add_control_inputs, set_input
from tf_lossscale._tf.traces import at_end_of_trace, number_of
from tf_lossscale._tf.writes import written_by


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
        return cls.read(handle_of(variable), stored_dtype(variable))

    @classmethod
    def since(cls, variable: Any, version: int) -> Kept:
        """A plain variable as it was when the function being traced had this `version`."""
        now = cls.of(variable)
        value, graph = tf.identity(now.value), now.value.graph
        handle, made = now.value.op.inputs[0], range(version + 1, graph.version)

        def read_earlier() -> None:
            writes = [op for op in handle.consumers() if number_of(op) in made and written_by(op)]
            if writes:
                first = min(writes, key=number_of)
                with tf.device(now.value.device):
                    earlier = cls.read(handle, value.dtype, first.control_inputs).value
                add_control_inputs(first, [earlier.op])
                set_input(value.op, 0, earlier)

        # Any sooner, TensorFlow would put the new read after the writes, as it was made later.
        at_end_of_trace(graph, read_earlier)
        return cls(now.handle, value)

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
