"""The pieces of applying or skipping a step."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.contexts import in_xla_context
from tf_lossscale._tf.control_flow import v1_cond
from tf_lossscale._tf.traces import at_end_of_trace
from tf_lossscale._types import Gradient
from tf_lossscale.gradients.grouping import beside
from tf_lossscale.gradients.late import Postponed
from tf_lossscale.gradients.measure import check_gradients
from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.step import servers
from tf_lossscale.step.kept import Kept
from tf_lossscale.step.replicas import Findings, Replicas, load_of, own_copy
from tf_lossscale.step.turns import take_turns

EARLIER_GRADIENT = "(an earlier gradient)"
_VOUCHER = "_tfls_measured_by"


@dataclasses.dataclass(eq=False)
class ReplicaStep:
    """One replica's part in a step."""

    findings: Findings
    grads: list[Any]
    apply: Callable[[list[Any]], Any]
    on_skip: Callable[[], Any]
    #: Gives the variables that `apply` writes, as far as they are known.
    written: Callable[[], Sequence[Any]] = list


def in_session() -> bool:
    """Whether ops are being built for a Session, which runs only what it is made to wait for."""
    return not tf.compat.v1.executing_eagerly_outside_functions()


def cond(predicate: tf.Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`tf.cond`, of the old kind in a Session's graph.

    The new kind's branches are functions. Making one opens every GPU before the Session has
    chosen its own, and a call draws its arguments to one device and cannot write a ref variable.
    """
    plain = tf.executing_eagerly() or tf.inside_function() or in_xla_context()
    return (tf.cond if plain else v1_cond)(predicate, if_true, if_false)


def values_of(grad: Any) -> Any:
    """The tensor that holds a dense or sparse gradient's numbers."""
    return grad.values if isinstance(grad, tf.IndexedSlices) else grad


def map_values(fn: Callable[[tf.Tensor], tf.Tensor], grad: Any) -> Any:
    """Maps a gradient's numbers, keeping it sparse or `None` if it is."""
    if isinstance(grad, tf.IndexedSlices):
        return tf.IndexedSlices(fn(grad.values), grad.indices, grad.dense_shape)
    return None if grad is None else fn(tf.convert_to_tensor(grad))


def variable_name(variable: Any) -> str:
    """What a report calls a variable."""
    return str(getattr(variable, "path", None) or variable.name).removesuffix(":0")


def is_floating(variable: Any) -> bool:
    """Whether a variable of TensorFlow's or Keras's can hold inf or NaN."""
    return bool(tf.as_dtype(variable.dtype).is_floating)


def unique_names(names: Sequence[str]) -> list[str]:
    """Tells equal names apart by position, as eager variables are all called "Variable"."""
    counts = collections.Counter(names)
    return [f"{name}[{at}]" if counts[name] > 1 else name for at, name in enumerate(names)]


def vouch(grads: Any, stats: GradientStats) -> None:
    """Marks these very tensors as the ones that `stats` measured, to spare a second check."""
    for position, grad in enumerate(tf.nest.flatten(grads)):
        if grad is not None:
            setattr(values_of(grad), _VOUCHER, (stats, position))


def measured_by(grad: Any) -> GradientStats | None:
    """What unscaling found, if this very gradient came out of it."""
    return getattr(values_of(grad), _VOUCHER, (None, None))[0]


def _is_vouched(grad: Any, position: int, stats: GradientStats) -> bool:
    if grad is None or not hasattr(values_of(grad), _VOUCHER):
        return grad is None
    found, at = getattr(values_of(grad), _VOUCHER)
    return at == position and found.per_tensor_amax is stats.per_tensor_amax


def examine(grads: list[Any], stats: GradientStats) -> Findings:
    """The verdict on `grads` as they are now, given that `stats` saw them earlier.

    The result has an entry for each gradient, and one more where `stats` is about other ones.
    """
    dtypes = [None if grad is None else values_of(grad).dtype for grad in grads]
    aligned = stats.per_tensor_amax.shape == [len(grads)]
    if aligned and all(_is_vouched(grad, at, stats) for at, grad in enumerate(grads)):
        return Findings(stats, load_of(stats.per_tensor_amax, dtypes))
    now = check_gradients(grads)
    load = load_of(now.per_tensor_amax, dtypes)
    if aligned:
        # The first look names the culprits: clipping by global norm spreads a NaN to all.
        per_tensor = tf.where(
            stats.finite & ~now.finite, now.per_tensor_amax, stats.per_tensor_amax
        )
    else:
        per_tensor = tf.concat([now.per_tensor_amax, [stats.amax]], 0)
        load = tf.concat([load, [0.0]], 0)
    merged = GradientStats.from_per_tensor_amax(per_tensor, stats.loss_finite, stats.scale)
    return Findings(merged, load)


def _numbers(grads: Sequence[Gradient]) -> list[tf.Tensor]:
    return [values_of(grad) for grad in grads if grad is not None]


def _with_numbers(grads: Sequence[Gradient], tensors: Sequence[tf.Tensor]) -> list[Gradient]:
    remaining = iter(tensors)
    return [map_values(lambda _: next(remaining), grad) for grad in grads]


def replace_unless(
    keep: tf.Tensor, grads: Sequence[Any], replace: Callable[[tf.Tensor], tf.Tensor]
) -> list[Any]:
    """The gradients, or else what `replace` makes of each one's numbers."""

    def in_place(tensor: tf.Tensor) -> tf.Tensor:
        with beside(tensor):
            return replace(tensor)

    tensors = _numbers(grads)
    if in_xla_context():
        chosen = [tf.where(keep, tensor, replace(tensor)) for tensor in tensors]
    else:
        # A branch hands the buffers on, where a select would copy them on every clean step.
        chosen = tf.nest.flatten(cond(keep, lambda: tensors, lambda: [*map(in_place, tensors)]))
    return _with_numbers(grads, chosen)


def zero_unless(keep: tf.Tensor, grads: Sequence[Any]) -> list[Any]:
    """The gradients, or zeros. Zeros are selected, never multiplied in, as inf * 0 is NaN."""
    return replace_unless(keep, grads, lambda tensor: tf.raw_ops.ZerosLike(x=tensor))


def after(results: Any) -> tf.Tensor:
    """A tensor that waits for whatever ops, tensors or assigned variables are in a nest."""
    ops = []
    if not tf.executing_eagerly():
        for result in tf.nest.flatten(results):
            for part in tf.distribute.get_strategy().experimental_local_results(result):
                if isinstance(part, tf.Operation | tf.Tensor):
                    ops.append(part)
                elif isinstance(part, tf.Variable) and in_session():
                    ops.append(tf.convert_to_tensor(part))
    with tf.control_dependencies(ops):
        return tf.identity(tf.constant(True))


def match(grads: list[Any], variables: list[Any]) -> list[Any]:
    """The gradients in their variables' types, so that narrowing comes before the check."""
    if len(grads) != len(variables):
        raise ValueError(
            f"Expected one gradient for each of the {len(variables)} variables, but got "
            f"{len(grads)}. Pass None for a variable without one."
        )
    if all(grad is None for grad in grads):
        raise ValueError(
            "No gradients provided for any variable: "
            f"{[variable_name(variable) for variable in variables]}. Check that the loss is "
            "computed from them, under the tape."
        )

    def narrow(grad: Any, variable: Any) -> Any:
        dtype = tf.as_dtype(variable.dtype).base_dtype
        return map_values(lambda t: t if t.dtype == dtype else tf.cast(t, dtype), grad)

    return list(map(narrow, grads, variables))


def run_or_skip(
    replicas: Replicas,
    finite: tf.Tensor,
    *,
    zero: bool,
    once_on_skip: Callable[[], Any],
) -> tf.Tensor:
    """Takes the same branch on every replica, and gives a tensor that waits for it."""
    postponed = {step: Postponed(_numbers(step.grads)) for step in replicas.local}

    def on_gradients(step: ReplicaStep) -> tf.Tensor:
        tensors, starts = postponed[step].make()
        if starts and not servers.first_server(step.written()):
            at_end_of_trace(starts[0].graph, lambda: take_turns(starts))
        return after(step.apply(_with_numbers(step.grads, tensors)))

    def applied() -> tf.Tensor:
        return after(replicas.run(on_gradients))

    def skipped() -> tf.Tensor:
        return after([replicas.run(lambda step: after(step.on_skip())), once_on_skip()])

    def on_zeros(step: ReplicaStep) -> tf.Tensor:
        """An update that divides by the norm of its gradient makes NaN of zeros."""
        kept = [Kept.of(own_copy(one)) for one in step.written() if is_floating(one)]
        with tf.control_dependencies([one.value for one in kept] if in_session() else []):
            ran = after(step.apply([map_values(tf.zeros_like, grad) for grad in step.grads]))
        with tf.control_dependencies([ran]):
            return after([one.put_back(False, or_spoilt=True) for one in kept])

    def zeroed() -> tf.Tensor:
        with tf.control_dependencies(replicas.run(on_zeros)):
            return skipped()

    return cond(finite, applied, zeroed if zero else skipped)
