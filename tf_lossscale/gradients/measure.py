"""Checking and unscaling any nest of gradients."""

import contextlib
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tf_lossscale._tf.contexts import in_xla_context
from tf_lossscale._tf.strategies import is_server
from tf_lossscale.gradients import backend, cast_folding, compiled, fused, late, stock
from tf_lossscale.gradients.grouping import Results, by_key
from tf_lossscale.gradients.stats import GradientStats

_TYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64)


def _values(leaf: Any, position: int) -> tf.Tensor:
    values = leaf.values if isinstance(leaf, tf.IndexedSlices) else leaf
    if isinstance(values, tf.SparseTensor | tf.RaggedTensor):
        raise TypeError(
            f"Gradient {position} is a {type(leaf).__name__}, but must be a tensor, an "
            "IndexedSlices or None. Pass its `values`."
        )
    values = tf.convert_to_tensor(values)
    if values.dtype.base_dtype not in _TYPES:
        raise TypeError(
            f"Gradient {position} has type {values.dtype.name}, but must be float16, bfloat16, "
            "float32 or float64. Leave it out, or cast it."
        )
    return values


def _tensors(leaves: list[Any]) -> list[tf.Tensor]:
    return [_values(leaf, i) for i, leaf in enumerate(leaves) if leaf is not None]


def _like(leaf: Any, values: tf.Tensor) -> Any:
    if isinstance(leaf, tf.IndexedSlices):
        return tf.IndexedSlices(values, leaf.indices, leaf.dense_shape)
    return values


def _per_leaf(leaves: list[Any], amaxes: tf.Tensor) -> tf.Tensor:
    """`amaxes` with a 0 put in for each `None`."""
    present = np.array([leaf is not None for leaf in leaves], bool)
    if present.all():
        return amaxes
    return tf.gather(tf.concat([[0.0], amaxes], 0), np.cumsum(present) * present)


def _checked_scale(scale: Any) -> tf.Tensor:
    scale = tf.cast(tf.convert_to_tensor(scale, dtype_hint=tf.float32), tf.float32)
    if scale.shape.rank not in (0, None):
        raise ValueError(f"scale must be a scalar, but has shape {scale.shape}.")
    return scale


def _on_one_device(tensors: list[tf.Tensor], sparse: set[int], scale: tf.Tensor | None) -> Results:
    # A parameter server may be a plain TensorFlow process, which has no op of ours.
    ops = stock if is_server(tensors[0].device) else backend.implementation()
    if scale is not None and in_xla_context():
        return late.unscale_for_xla(tensors, scale)
    if scale is not None and ops is fused:
        return late.unscale_fused(tensors, scale)
    if ops is stock:  # Given a cast's source, it would only cast again.
        return ([], stock.measure(tensors)) if scale is None else stock.unscale(tensors, scale)
    hints = {"sparse": sparse} if ops is compiled else {}
    if scale is None:
        return [], ops.measure([cast_folding.source(tensor) for tensor in tensors], **hints)
    return cast_folding.unscale(functools.partial(ops.unscale, **hints), tensors, scale)


def _scan(leaves: list[Any], tensors: list[tf.Tensor], scale: tf.Tensor | None) -> Results:
    """Measures each tensor on the device that holds it, and unscales it there if given a scale."""
    sparse = [isinstance(leaf, tf.IndexedSlices) for leaf in leaves if leaf is not None]

    def run(device: str, positions: list[int]) -> Results:
        own_sparse = {index for index, at in enumerate(positions) if sparse[at]}
        with tf.device(device) if device else contextlib.nullcontext():
            return _on_one_device([tensors[at] for at in positions], own_sparse, scale)

    devices = [""] * len(tensors) if in_xla_context() else [tensor.device for tensor in tensors]
    unscaled, amaxes = by_key(devices, run) if tensors else ([], tf.zeros([0]))
    return unscaled, _per_leaf(leaves, amaxes)


@tf.autograph.experimental.do_not_convert
def check_gradients(grads: Any) -> GradientStats:
    """Reads every gradient once.

    Args:
        grads: Any nest of tensors, `IndexedSlices` and `None`, in float16, bfloat16, float32
            or float64.
    """
    leaves = tf.nest.flatten(grads)
    return GradientStats.from_per_tensor_amax(_scan(leaves, _tensors(leaves), None)[1])


def any_nan(tensors: list[tf.Tensor]) -> tf.Tensor:
    """`check_gradients(tensors).has_nan`, without the ops that make the other stats."""
    return tf.reduce_any(tf.math.is_nan(_scan(tensors, _tensors(tensors), None)[1]))


def all_finite(grads: Any) -> tf.Tensor:
    """Whether every gradient is finite, as a scalar bool."""
    return check_gradients(grads).finite


@tf.autograph.experimental.do_not_convert
def unscale_gradients(grads: Any, scale: tf.Tensor | None) -> tuple[Any, GradientStats]:
    """Divides by `scale`, widens half types to float32 and measures, in one pass.

    Differentiable in `grads`; the scale counts as a constant. With a scale of `None` nothing is
    divided. One that is not positive, finite and normal turns every value to NaN.
    """
    leaves = tf.nest.flatten(grads)
    tensors = _tensors(leaves)
    used_scale = _checked_scale(1.0 if scale is None else scale)
    unscaled, amaxes = _scan(leaves, tensors, None if scale is None else used_scale)
    values = map(stock.widen, tensors) if scale is None else iter(unscaled)
    results = [None if leaf is None else _like(leaf, next(values)) for leaf in leaves]
    stats = GradientStats.from_per_tensor_amax(amaxes, scale=used_scale)
    return tf.nest.pack_sequence_as(grads, results), stats
