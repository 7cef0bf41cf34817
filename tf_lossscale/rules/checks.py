"""Checks of settings. Each takes a name and a value, and returns the value in a plain type."""

import dataclasses
import difflib
import itertools
import math
import numbers
import reprlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tf_lossscale.rules.arithmetic import LARGEST_SCALE, SMALLEST_SCALE

Check = Callable[[str, Any], Any]


_LONGEST_QUOTE = 80


def shortened(text: str, limit: int = _LONGEST_QUOTE) -> str:
    """Returns `text` for a message, without its middle if it is longer than `limit`."""
    half = (limit - len("...")) // 2
    return text if len(text) <= limit else f"{text[:half]}...{text[-half:]}"


def quoted(value: object) -> str:
    """Returns a `repr` that is short enough for a message, however large the value."""
    return shortened(repr(value) if isinstance(value, str) else reprlib.repr(value))


def _complaint(name: str, value: object, allowed: str) -> str:
    return f"`{name}` must be {allowed}, but is {quoted(value)}."


@dataclasses.dataclass(frozen=True)
class Number:
    """A check that a setting is a number for which `accepts` holds."""

    allowed: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any] = float

    def __call__(self, name: str, value: Any) -> Any:
        """Returns the converted value, or raises `TypeError` or `ValueError`."""
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(_complaint(name, value, self.allowed))
        # NumPy would narrow the limits to the value's own type before comparing.
        plain = value.item() if isinstance(value, np.generic) else value
        if not self.accepts(plain):
            raise ValueError(_complaint(name, plain, self.allowed))
        return self.convert(plain)


def between(lowest: float, highest: float) -> Number:
    """Returns a check for a number in a closed range."""
    return Number(f"a number from {lowest:g} to {highest:g}", lambda x: lowest <= x <= highest)


scale = Number(
    "a positive number that float32 can hold (2**-126 up to 3.4e38)",
    lambda x: SMALLEST_SCALE <= x <= LARGEST_SCALE,
)
power_of_two = Number(
    "a power of two from 2**-126 to 2**127", lambda x: scale.accepts(x) and math.frexp(x)[0] == 0.5
)
count = Number(
    "a whole number from 1 to 2**62", lambda x: 1 <= x <= 2**62 and x == math.floor(x), int
)
above_one = Number("a number above 1 that float32 can hold", lambda x: 1 < x <= LARGEST_SCALE)
below_one = Number("a number above 0 and below 1", lambda x: 0 < x < 1)
fraction = between(0, 1)
decay = Number("a number from 0 up to, but not including, 1", lambda x: 0 <= x < 1)
exponent = between(-126, 127)
std_devs = between(-40, 40)
threshold = between(0, LARGEST_SCALE)


def flag(name: str, value: Any) -> bool:
    """Checks for true or false."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(_complaint(name, value, "true or false"))
    return bool(value)


def optional(check: Check) -> Check:
    """Returns a check that also lets `None` through."""
    return lambda name, value: None if value is None else check(name, value)


def ordered(*settings: tuple[str, float | None]) -> None:
    """Checks that the named values never decrease, ignoring those that are `None`."""
    present = [(name, value) for name, value in settings if value is not None]
    for (low_name, low), (high_name, high) in itertools.pairwise(present):
        if low > high:
            raise ValueError(
                f"`{low_name}` ({low!r}) must not exceed `{high_name}` ({high!r}). "
                "Lower the first or raise the second."
            )


def unknown(kind: str, name: object, known: Iterable[str], meant: str | None = None) -> ValueError:
    """Returns the error for a name that is not among `known`, suggesting `meant` or the nearest."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1, cutoff=0.5)
    hint = f" Did you mean {meant or nearest[0]!r}?" if meant or nearest else ""
    listed = ", ".join(choices) or "none"
    return ValueError(f"Unknown {kind} {quoted(name)}.{hint} Known: {listed}.")
