"""The stock twin for a GPU that has no fused kernel, compiled by XLA where shapes are fixed.

Uncompiled, it launches several kernels per gradient. But XLA compiles again for each new shape,
which takes seconds and is kept for good. So a tensor whose shape may change stays uncompiled:
a sparse gradient, one with an unknown dimension, and any in eager execution.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale.gradients import stock
from tf_lossscale.gradients.grouping import Results, by_key


def _measure(tensors: Sequence[tf.Tensor]) -> Results:
    return [], stock.measure(tensors)


@functools.cache
def _as_function(twin: Callable[..., Results]) -> Any:
    return tf.function(twin, autograph=False, jit_compile=True)


@functools.lru_cache(maxsize=64)
def _for_any_size(twin: Callable[..., Results], kinds: tuple[tuple[tf.DType, int], ...]) -> Any:
    """One graph for all tensors of these types and ranks, to spare Python a call per op."""
    specs = [[tf.TensorSpec([None] * rank, dtype) for dtype, rank in kinds]]
    scale = [tf.TensorSpec([], tf.float32)] if twin is stock.unscale else []
    return tf.function(twin, autograph=False).get_concrete_function(*specs, *scale)


def _compiled(twin: Callable[..., Results], *arguments: Any) -> Results:
    if tf.compat.v1.executing_eagerly_outside_functions():
        return _as_function(twin)(*arguments)
    # Tracing a function starts the eager runtime, which opens every GPU before the Session can.
    with tf.xla.experimental.jit_scope():
        return twin(*arguments)


def _run(
    twin: Callable[..., Results],
    tensors: Sequence[tf.Tensor],
    sparse: Collection[int],
    *scale: tf.Tensor,
) -> Results:
    def run(fixed: bool, positions: list[int]) -> Results:
        part = [tensors[at] for at in positions]
        return _compiled(twin, part, *scale) if fixed else twin(part, *scale)

    if tf.executing_eagerly():
        kinds = tuple((tensor.dtype, tensor.shape.rank) for tensor in tensors)
        unscaled, amaxes = _for_any_size(twin, kinds)(list(tensors), *scale)
    else:
        fixed = [t.shape.is_fully_defined() and at not in sparse for at, t in enumerate(tensors)]
        unscaled, amaxes = by_key(fixed, run)
    return unscaled, tf.stop_gradient(amaxes)


def measure(tensors: Sequence[tf.Tensor], sparse: Collection[int] = ()) -> tf.Tensor:
    """Each tensor's largest magnitude. `sparse` has the positions of sparse gradients' values."""
    return _run(_measure, tensors, sparse)[1]


def unscale(
    tensors: Sequence[tf.Tensor], scale: tf.Tensor, sparse: Collection[int] = ()
) -> Results:
    """The tensors divided by `scale`, and the largest magnitude of each result."""
    return _run(stock.unscale, tensors, sparse, tf.stop_gradient(scale))
