"""Sets, as the bits of an integer."""

import functools
import operator
from collections.abc import Hashable, Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


def bits_of(mask: int) -> Iterator[int]:
    """The single bits that are set in a mask."""
    while mask:
        bit = mask & -mask
        yield bit
        mask ^= bit


def union(masks: Iterable[int]) -> int:
    """The bits that are set in any mask."""
    return functools.reduce(operator.or_, masks, 0)


def disjoint(masks: Iterable[int]) -> list[int]:
    """The masks, with all that overlap joined."""
    groups: list[int] = []
    for mask in set(masks):
        joined = mask | union(group for group in groups if group & mask)
        groups = [group for group in groups if not group & mask] + [joined]
    return sorted(groups)


class Bits(Generic[T]):
    """A bit for each of some things, in their order."""

    def __init__(self, things: Iterable[T]) -> None:
        self._things = list(dict.fromkeys(things))
        self.bit = {thing: 1 << at for at, thing in enumerate(self._things)}

    def mask(self, things: Iterable[T]) -> int:
        """The set of these things."""
        return union(self.bit[thing] for thing in things)

    def members(self, mask: int) -> list[T]:
        """The things in a set."""
        return [self._things[bit.bit_length() - 1] for bit in bits_of(mask)]
