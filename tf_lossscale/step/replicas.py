"""One verdict for all replicas and workers, from a few scalars each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_lossscale._tf.strategies import centrally_stored, is_server, local_replica
from tf_lossscale._tf.views import View
from tf_lossscale.gradients.stats import GradientStats, largest

SumFn = Callable[[tf.Tensor], tf.Tensor]

# A sum whose bound is this close to its type's limit may round past it.
_FULL_LOAD = 1 - 2.0**-6
# The end of a type's range, and the share of that which one addition can gain by rounding.
_RANGES = {tf.float16: (2.0**16, 2.0**-12), tf.bfloat16: (2.0**128, 2.0**-9)}
_FLOAT32_RANGE = (2.0**128, 2.0**-25)
# (shift, width) of the digits of a float32's 31 magnitude bits, most significant first.
_DIGITS = ((20, 11), (10, 10), (0, 10))


class Findings(NamedTuple):
    """What one replica knows about a step.

    Attributes:
        stats: The verdict on its own gradients.
        load: For each entry of `stats.per_tensor_amax`, the share of its type's range that the
            gradient fills. The sum of the loads bounds the summed gradient.
    """

    stats: GradientStats
    load: tf.Tensor


def load_of(per_tensor_amax: tf.Tensor, dtypes: Sequence[tf.DType | None] = ()) -> tf.Tensor:
    """The most that each gradient adds to a sum, over its type's range: float32's if not given."""
    ranges = [_RANGES.get(dtype, _FLOAT32_RANGE) for dtype in dtypes] or [_FLOAT32_RANGE]
    limits, roundings = map(list, zip(*ranges, strict=True))
    load = tf.cast(tf.cast(per_tensor_amax, tf.float64) / limits, tf.float32)
    # A term far below the sum's last digit is rounded away, so it can at most count double.
    return load + tf.minimum(load, roundings)


def overloaded(total_load: tf.Tensor) -> tf.Tensor:
    """Whether gradients whose loads add up to this may overflow when they are summed."""
    return total_load >= _FULL_LOAD


def as_one_of(terms: int, findings: Findings) -> Findings:
    """The findings, in which a gradient is infinite if so many of its size may overflow a sum."""
    stats, load = findings
    too_large = overloaded(load * terms) & tf.math.is_finite(stats.per_tensor_amax)
    amaxes = tf.where(too_large, float("inf"), stats.per_tensor_amax)
    return Findings(
        GradientStats.from_per_tensor_amax(amaxes, stats.loss_finite, stats.scale), load
    )


def refuse_unsafe(strategy: tf.distribute.Strategy, *devices: str | None) -> None:
    """Raises on TPUs, and if a skip would restore copies of variables on a parameter server.

    `devices` are those of the variables that a skipped step puts back.
    """
    if any(kind.__name__.startswith("TPUStrategy") for kind in type(strategy).__mro__):
        raise NotImplementedError(
            "Loss scaling does not support TPUStrategy. TPUs compute in bfloat16, which has "
            "float32's range and needs no loss scale."
        )
    if server := next(filter(is_server, devices), None):
        raise NotImplementedError(
            f"A skipped step would restore a copy of a variable on a parameter server ({server}), "
            "and so undo what other workers have written to it since. Leave that variable out of "
            "`protect`. The graph rewrite keeps model state safe there by passing over its writes."
        )


def agree(
    strategy: tf.distribute.Strategy, local: Sequence[Findings], sum_across_workers: SumFn | None
) -> GradientStats:
    """The stats that every replica acts on. Call it in cross-replica context.

    `local` has an entry for each replica of this worker, or one that speaks for them all. An
    entry of the result's `per_tensor_amax` is an upper bound; `amax` is exact.
    """
    refuse_unsafe(strategy)
    if strategy.num_replicas_in_sync == 1 and sum_across_workers is None:
        return local[0].stats
    messages = [
        tf.concat([stats.per_tensor_amax, load, [tf.cast(~stats.loss_finite, tf.float32)]], 0)
        for stats, load in local
    ]
    total, amax = messages[0], local[0].stats.amax
    if strategy.num_replicas_in_sync > 1:
        total, amax = _over_replicas(strategy, messages, [one.stats.amax for one in local])
    if sum_across_workers is not None:
        total, amax = _over_workers(sum_across_workers, total, amax)
    sums, loads = tf.split(total[:-1], 2)
    per_tensor = tf.where(sums > amax, amax, sums)
    per_tensor = tf.where(overloaded(loads) & ~tf.math.is_nan(sums), float("inf"), per_tensor)
    per_tensor = tf.where(tf.math.is_finite(sums), per_tensor, sums)
    return GradientStats.from_per_tensor_amax(per_tensor, total[-1] <= 0, local[0].stats.scale)


def _over_replicas(
    strategy: tf.distribute.Strategy, messages: list[tf.Tensor], amaxes: list[tf.Tensor]
) -> tuple[tf.Tensor, tf.Tensor]:
    """The sum of the messages and the largest amax, for which each replica has its own slot."""
    count = strategy.num_replicas_in_sync
    devices = strategy.extended.worker_devices

    def contribution(context: Any) -> tf.Tensor:
        replica = context.replica_id_in_sync_group
        index = replica % len(devices)
        with tf.device(devices[index]):
            if index >= len(messages):
                return tf.concat([tf.zeros_like(messages[0]), tf.zeros([count])], 0)
            slots = tf.where([slot == replica for slot in range(count)], amaxes[index], 0.0)
            return tf.concat([messages[index], slots], 0)

    # Called through the class, since a tf.compat.v1 strategy lacks only the method's name.
    values = tf.distribute.Strategy.experimental_distribute_values_from_function(
        strategy, contribution
    )
    total = strategy.reduce(tf.distribute.ReduceOp.SUM, values, axis=None)
    return total[:-count], largest(total[-count:])


def _over_workers(add: SumFn, message: tf.Tensor, amax: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The same through sums alone, by workers who know neither their rank nor their number.

    The maximum is found digit by digit: the workers still in the lead vote for their next one.
    """

    def summed(vector: tf.Tensor) -> tf.Tensor:
        total = add(vector)
        dtype, shape = getattr(total, "dtype", None), getattr(total, "shape", None)
        if tf.float32 != dtype or not vector.shape.is_compatible_with(shape):
            raise TypeError(
                "sum_across_workers must return the elementwise sum of its float32 vector over "
                f"all workers, but returned {total!r}."
            )
        return tf.ensure_shape(total, vector.shape)

    bits = tf.bitcast(amax, tf.int32)
    best = tf.constant(0)
    leading = tf.constant(1.0)
    for shift, width in _DIGITS:
        digit = tf.bitwise.right_shift(bits, shift) % (1 << width)
        votes = tf.one_hot(digit, 1 << width) * leading
        if shift == _DIGITS[0][0]:
            total = summed(tf.concat([message, votes], 0))
            message, votes = total[: -(1 << width)], total[-(1 << width) :]
        else:
            votes = summed(votes)
        winner = tf.reduce_max(tf.where(votes > 0, tf.range(1 << width), 0))
        best += winner * (1 << shift)
        leading *= tf.cast(tf.equal(digit, winner), tf.float32)
    return message, tf.bitcast(best, tf.float32)


def copies_of(variable: Any) -> Sequence[Any]:
    """The plain variables, one for each replica of this worker, that a variable stands for."""
    if not isinstance(variable, tf.Variable):
        variable = getattr(variable, "value", variable)  # Keras 3 wraps TensorFlow's.
    if isinstance(variable, View):
        variable = variable.whole
    if isinstance(variable, tf.distribute.DistributedValues):
        return variable.values
    return [centrally_stored(variable)]


def own_copy(variable: Any) -> Any:
    """The running replica's copy, a write to which is not aggregated over the replicas."""
    copies = copies_of(variable)
    return copies[local_replica() % len(copies)]


def idle_strategy(variable: tf.Variable) -> tf.distribute.Strategy | None:
    """The strategy whose replicas share `variable`, if the caller is outside its `run`."""
    if tf.distribute.has_strategy():
        strategy = tf.distribute.get_strategy()
        idle = tf.distribute.in_cross_replica_context()
    else:
        strategy, idle = getattr(variable, "distribute_strategy", None), True
    return strategy if idle and strategy and strategy.num_replicas_in_sync > 1 else None


class Replicas:
    """The replicas of this worker, seen from cross-replica context, each with its own value."""

    def __init__(self, strategy: tf.distribute.Strategy, values: Any, *, merged: bool) -> None:
        self.strategy = strategy
        self.local = strategy.experimental_local_results(values) if merged else (values,)
        self._values = values
        self._merged = merged

    def run(self, fn: Callable[[Any], Any]) -> list[Any]:
        """Calls `fn` on each replica's value in that replica's context; gives the results."""
        if not self._merged:
            return [fn(self._values)]
        results = self.strategy.extended.call_for_each_replica(fn, args=(self._values,))
        return list(self.strategy.experimental_local_results(results))


# An Estimator's replicas run under AutoGraph, which would spend seconds on all that `fn` calls.
@tf.autograph.experimental.do_not_convert
def across_replicas(fn: Callable[[Replicas], Any], value: Any) -> Any:
    """Calls `fn` once for all replicas. `value` is this replica's, and must not be a nest."""
    context = tf.distribute.get_replica_context()
    if context is None or not tf.distribute.has_strategy():
        return fn(Replicas(tf.distribute.get_strategy(), value, merged=False))
    return context.merge_call(
        lambda strategy, values: fn(Replicas(strategy, values, merged=True)), args=(value,)
    )
