"""What each fault does to the float32 twin, by itself.

A *track* is the twin's computation with one fault put into it. It has none of float16's rounding,
so all that sets it apart from the twin is that fault's harm. It ends where it agrees with the twin
again, as a mask's -inf does after the softmax.

Every track costs a run of each op that it reaches. So where many have come a long way, and are
thus unlikely to end, they go on as one, the *pool*.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_lossscale.diagnosis.faults import Fault

# A track that has passed through more ops than this, one after another, is old.
_YOUNG = 24
_MOST_YOUNG = 6
_MOST_OLD = 2
_SAMPLED = 256


@dataclasses.dataclass(frozen=True, eq=False)
class Track:
    """A tensor as some faults leave it: one, or those of the pool, whose `age` is infinite."""

    faults: frozenset[Fault]
    value: tf.Tensor
    age: float = 0


class Bundle(NamedTuple):
    """A track as it enters an op. An input that it has not reached is `None`."""

    faults: frozenset[Fault]
    inputs: list[tf.Tensor | None]
    age: float


def bundles(tracks: Sequence[Sequence[Track]], twins: Sequence[tf.Tensor]) -> Iterator[Bundle]:
    """The tracks that go through an op, given those on each of its inputs."""
    ages: dict[frozenset[Fault], float] = {}
    for track in (track for own in tracks for track in own):
        ages[track.faults] = max(ages.get(track.faults, 0), track.age + 1)
    in_pool = frozenset().union(*(faults for faults, age in ages.items() if age == math.inf))
    by_age = sorted((faults for faults in ages if not faults <= in_pool), key=ages.__getitem__)
    alone = [faults for faults in by_age if ages[faults] <= _YOUNG][:_MOST_YOUNG]
    if not in_pool and len(by_age) - len(alone) <= _MOST_OLD:
        alone = by_age
    groups = [([faults], ages[faults]) for faults in alone]
    if pooled := [faults for faults in ages if faults not in alone]:
        groups.append((pooled, math.inf))
    for group, age in groups:
        values = [[track.value for track in own if track.faults in group] for own in tracks]
        inputs = [_furthest(own, twin) for own, twin in zip(values, twins, strict=True)]
        yield Bundle(frozenset().union(*group), inputs, age)


def _furthest(values: list[tf.Tensor], twin: tf.Tensor) -> tf.Tensor | None:
    """For each element, the value that is most wrong."""
    if len(values) < 2 or not twin.dtype.is_floating or any(v.shape != twin.shape for v in values):
        return next(iter(values), None)

    def worse(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.math.is_nan(b) | (tf.abs(b - twin) > tf.abs(a - twin)), b, a)

    return functools.reduce(worse, values)


def differs(value: tf.Tensor, twin: tf.Tensor) -> bool:
    """Whether a track goes on. A list of tensors cannot be looked into."""
    if twin.dtype == tf.variant or value.shape != twin.shape:
        return True
    a, b = np.asarray(value).reshape(-1), np.asarray(twin).reshape(-1)
    if a.dtype.kind != "f":
        return not np.array_equal(a, b)
    # A sample settles most cases.
    parts = (slice(None, None, a.size // _SAMPLED + 1), slice(None))
    return not all(np.allclose(a[at], b[at], rtol=1e-5, atol=0, equal_nan=True) for at in parts)
