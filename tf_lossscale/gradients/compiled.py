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

_Results = tuple[list[tf.Tensor], tf.Tensor]


def _measure(tensors: Sequence[tf.Tensor]) -> _Results:
    return [], stock.measure(tensors)


@functools.cache
def _as_function(twin: Callable[..., _Results]) -> Any:
    return tf.function(twin, autograph=False, jit_compile=True)


@functools.lru_cache(maxsize=64)
def _for_any_size(twin: Callable[..., _Results], kinds: tuple[tuple[tf.DType, int], ...]) -> Any:
    """One graph for all tensors of these types and ranks, to spare Python a call per op."""
    specs = [[tf.TensorSpec([None] * rank, dtype) for dtype, rank in kinds]]
    scale = [tf.TensorSpec([], tf.float32)] if twin is stock.unscale else []
    return tf.function(twin, autograph=False).get_concrete_function(*specs, *scale)


def _compiled(twin: Callable[..., _Results], *arguments: Any) -> _Results:
    if tf.compat.v1.executing_eagerly_outside_functions():
        return _as_function(twin)(*arguments)
    # Tracing a function starts the eager runtime, which opens every GPU before the Session can.
    with tf.xla.experimental.jit_scope():
        return twin(*arguments)


def _run(
    twin: Callable[..., _Results],
    tensors: Sequence[tf.Tensor],
    sparse: Collection[int],
    *scale: tf.Tensor,
) -> _Results:
    if tf.executing_eagerly():
        kinds = tuple((tensor.dtype, tensor.shape.rank) for tensor in tensors)
        unscaled, amaxes = _for_any_size(twin, kinds)(list(tensors), *scale)
        return unscaled, tf.stop_gradient(amaxes)
    fixed: list[int] = []
    varying: list[int] = []
    for at, tensor in enumerate(tensors):
        (fixed if tensor.shape.is_fully_defined() and at not in sparse else varying).append(at)
    results: dict[int, tf.Tensor] = {}
    groups, found = [], []
    for group, call in ((fixed, functools.partial(_compiled, twin)), (varying, twin)):
        if group:
            unscaled, amaxes = call([tensors[at] for at in group], *scale)
            results.update(zip(group, unscaled, strict=False))  # Measuring gives none.
            groups.append(group)
            found.append(amaxes)
    return [results[at] for at in sorted(results)], tf.stop_gradient(stock.in_order(groups, found))


def measure(tensors: Sequence[tf.Tensor], sparse: Collection[int] = ()) -> tf.Tensor:
    """Each tensor's largest magnitude. `sparse` has the positions of sparse gradients' values."""
    return _run(_measure, tensors, sparse)[1]


def unscale(
    tensors: Sequence[tf.Tensor], scale: tf.Tensor, sparse: Collection[int] = ()
) -> _Results:
    """The tensors divided by `scale`, and the largest magnitude of each result."""
    return _run(stock.unscale, tensors, sparse, tf.stop_gradient(scale))
