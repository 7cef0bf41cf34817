"""Runs a real rule over a trace, in one compiled loop."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from tf_lossscale.config import RuleLike, as_rule
from tf_lossscale.replay.trace import FLOAT16_MAX, FLOAT16_OVERFLOW, Trace
from tf_lossscale.rules import Rule, transition
from tf_lossscale.rules.arithmetic import LARGEST_SCALE


@dataclasses.dataclass(frozen=True)
class Replay:
    """The scale that each step of a trace used, and whether it was skipped."""

    trace: Trace
    scale: np.ndarray
    skipped: np.ndarray

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped."""
        return int(self.skipped.sum())

    @property
    def unused_bits(self) -> np.ndarray:
        """How far each step stayed below float16's limit; NaN if skipped, zero or unmeasured."""
        counted = ~self.skipped & self.trace.measured & (self.trace.largest > 0)
        return np.log2(FLOAT16_MAX / np.where(counted, self.scale * self.trace.largest, np.nan))

    @property
    def mean_unused_bits(self) -> float:
        """The mean of `unused_bits` over the steps that have any; NaN if none has."""
        bits = self.unused_bits
        return math.nan if np.isnan(bits).all() else float(np.nanmean(bits))


def replay(rule: RuleLike, trace: Trace) -> Replay:
    """Returns what `rule` would have done. A step overflows when float16 cannot hold it.

    >>> from tf_lossscale.replay import Trace, replay
    >>> result = replay(tfls.Backoff(initial_scale=1024), Trace(amax=[1.0, 100.0, 100.0]))
    >>> result.scale.tolist(), result.skipped.tolist()
    ([1024.0, 1024.0, 512.0], [False, True, False])
    """
    amax, largest = trace.filled_in()
    amax = np.minimum(amax, LARGEST_SCALE).astype(np.float32)
    rule = as_rule(rule)
    try:
        loop = _cached_loop(rule, len(amax))
    except TypeError:  # A user's rule may hold a list, which cannot be a cache's key.
        loop = _loop(rule, len(amax))
    scale = loop(*map(tf.constant, (amax, largest, trace.held))).numpy().astype(np.float64)
    return Replay(trace, scale, trace.held | (scale * largest >= FLOAT16_OVERFLOW))


def _loop(rule: Rule, steps: int) -> Any:
    function = tf.function(functools.partial(_scales, rule), jit_compile=True, autograph=False)
    specs = [tf.TensorSpec([steps], dtype) for dtype in (tf.float32, tf.float64, tf.bool)]
    return function.get_concrete_function(*specs)


_cached_loop = functools.lru_cache(maxsize=32)(_loop)


def _scales(rule: Rule, amax: tf.Tensor, largest: tf.Tensor, held: tf.Tensor) -> tf.Tensor:
    def step(at: tf.Tensor, state: transition.RuleState, scales: tf.TensorArray) -> tuple[Any, ...]:
        overflow = tf.cast(state.scale, tf.float64) * tf.gather(largest, at) >= FLOAT16_OVERFLOW
        clean = transition.after_clean_step(rule, state, tf.gather(amax, at))
        new = transition.choose(
            overflow, transition.after_overflow(rule, state, state.scale), clean
        )
        new = transition.choose(tf.gather(held, at), state, new)
        return at + 1, new, scales.write(at, state.scale)

    steps = amax.shape[0]
    first = tf.nest.map_structure(tf.convert_to_tensor, rule.initial_state())
    first = first._replace(
        scale=transition.bounded(transition.usable_bounds(rule), first.scale, 1.0)
    )
    scales = tf.TensorArray(tf.float32, steps, element_shape=[])
    return tf.while_loop(lambda at, *_: at < steps, step, (0, first, scales))[2].stack()
