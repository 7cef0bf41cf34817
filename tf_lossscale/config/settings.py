"""Keys and values as people write them."""

import math
import numbers
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tf_lossscale.config.misspellings import (
    are_synonyms,
    chooses_the_kind,
    fold,
    is_a_scaling_key,
    is_an_everyday_word,
    meant,
)
from tf_lossscale.rules import checks

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_POWER = re.compile(r"(\d+(?:\.\d*)?)\s*(?:\*\*|\^)\s*(?:([-+]?\d+)|\(\s*([-+]?\d+)\s*\))")


def find(name: object, known: Iterable[str]) -> str | None:
    """Returns the member of `known` that `name` spells, if any."""
    spellings = [candidate for candidate in known if fold(candidate) == fold(name)]
    return str(name) if name in spellings else next(iter(spellings), None)


def choose(kind: str, name: object, known: Collection[str]) -> str:
    """Returns the member of `known` that `name` spells, or raises with the nearest."""
    if not isinstance(name, str):
        listed = ", ".join(sorted(known))
        raise TypeError(f"The {kind} must be one of {listed}, but is {checks.quoted(name)}.")
    found = find(name, known)
    if found is None:
        raise checks.unknown(kind, name, known)
    return found


def literal(value: Any) -> Any:
    """Reads text such as "1e-4", "2**15", "true" or "none". Anything else is left as it is."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if text in _WORDS:
        return _WORDS[text]
    try:
        if power := _POWER.fullmatch(text):
            return math.pow(float(power[1]), float(power[2] or power[3]))
        return int(text) if text.isdecimal() else float(text)
    except (OverflowError, ValueError):
        return value


def unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Refuses two values for one key, of which a parser would silently keep the last."""
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if mapping.setdefault(key, value) is not value and mapping[key] != value:
            shown = checks.shortened(str(key))
            raise ValueError(f"`{shown}` is given twice. Keep only one of them.")
    return mapping


class Settings:
    """A user's mapping, looked up in any spelling, whose errors use the user's own."""

    def __init__(self, mapping: object, what: str = "A rule's config") -> None:
        """Takes a mapping; `what` names it if it is something else."""
        if not isinstance(mapping, Mapping):
            shown = checks.quoted(mapping)
            raise TypeError(f"{what} must be a mapping of keys to values, but is {shown}.")
        self._entries = dict(mapping)
        self._spellings: dict[str, list[Any]] = {}
        for key in self._entries:
            self._spellings.setdefault(fold(key), []).append(key)
        self._asked: list[str] = []
        self._ignored: list[str] = []

    def __contains__(self, key: str) -> bool:
        """Returns whether the user gave `key`."""
        return fold(key) in self._spellings

    def __len__(self) -> int:
        """Returns how many keys the user gave."""
        return len(self._entries)

    def _written(self, keys: tuple[str, ...]) -> Any:
        written = [one for key in keys for one in self._spellings.get(fold(key), ())]
        if len(written) > 1:
            first, second = (checks.shortened(str(key)) for key in written[:2])
            raise ValueError(
                f"`{first}` and `{second}` are the same setting. Keep only one of them."
            )
        return written[0] if written else keys[0]

    def spelling(self, *keys: str) -> str:
        """Returns the user's spelling, for a message, of a setting that goes by any of `keys`."""
        return checks.shortened(str(self._written(keys)))

    def raw(self, *keys: str, default: Any = None) -> Any:
        """Returns a setting as it was written, and notes its keys as known."""
        self._asked += keys
        return self._entries.get(self._written(keys), default)

    def peek(self, key: str) -> Any:
        """Returns a setting as it was written, without noting its key as known."""
        return self._entries.get(self._written((key,)))

    def chooses_the_kind(self, key: str) -> bool:
        """Returns whether `key` is there, and says whether the scale is fixed or dynamic."""
        return key in self and chooses_the_kind(key, self.peek(key))

    def without(self, key: str) -> "Settings":
        """Returns the other settings."""
        return Settings({k: v for k, v in self._entries.items() if fold(k) != fold(key)})

    def get(self, *keys: str, check: checks.Check, default: Any) -> Any:
        """Returns a checked setting. Null and "auto" ask for the default."""
        value = literal(self.raw(*keys))
        if value is None or (isinstance(value, str) and fold(value) == "auto"):
            return default
        return check(self.spelling(*keys), value)

    def block(self, key: str, members: Iterable[str] = ()) -> "Settings":
        """Returns a nested mapping, empty if it is absent. Refuses `members` left outside it."""
        for member in members:
            if member in self:
                raise ValueError(
                    f"`{self.spelling(member)}` belongs inside `{self.spelling(key)}`."
                )
        nested = self.raw(key)
        return Settings({} if nested is None else nested, f"`{self.spelling(key)}`")

    def ignore(self, *keys: str) -> None:
        """Notes keys as the system's own that have no bearing on the scale."""
        self._ignored += keys

    def refuse_unknown(self, kind: str) -> None:
        """Raises for any key that was never asked for."""
        for key in self._unknown():
            raise checks.unknown(f"{kind} key", key, set(self._asked))

    def refuse_typos(self, kind: str, unread: Iterable[str] = ()) -> None:
        """Raises only for a key that was meant to set the scale, such as one of `unread`."""
        folded = {fold(key) for key in unread}
        for key in self._unknown():
            right = meant(key, self._asked)
            if fold(key) in folded or self._sets_the_scale(key, right):
                raise checks.unknown(f"{kind} key", key, set(self._asked), right)

    def _sets_the_scale(self, key: Any, right: str | None) -> bool:
        value = literal(self._entries[key])
        if is_an_everyday_word(key):
            # It is the model's or the data's, unless it could stand in for a missing setting.
            is_given = any(name in self for name in self._asked if are_synonyms(name, key))
            return isinstance(value, numbers.Real) and not is_given
        return bool(right) or is_a_scaling_key(key) or chooses_the_kind(key, value)

    def refuse_unrelated(self, kind: str) -> None:
        """Raises if there are settings, but all of them would be passed over."""
        unknown = self._unknown()
        if not unknown or any(key in self for key in [*self._asked, *self._ignored]):
            return
        block = _block_with_scaling_keys(self._entries)
        advice = (
            f"`{checks.shortened(block)}` has such keys: give that block alone."
            if block
            else "Is it the right file, and the right dialect?"
        )
        raise ValueError(
            f"The config has none of {kind}'s scaling keys ({', '.join(sorted(set(self._asked)))})"
            f". {advice}"
        )

    def _unknown(self) -> list[Any]:
        known = {fold(key) for key in [*self._asked, *self._ignored]}
        return [key for key in self._entries if fold(key) not in known]


def _block_with_scaling_keys(mapping: Mapping[Any, Any], depth: int = 3) -> str | None:
    """Returns the dotted name of the first nested mapping that holds a scaling key."""
    for name, value in mapping.items():
        if depth and isinstance(value, Mapping):
            if any(map(is_a_scaling_key, value)):
                return str(name)
            if inner := _block_with_scaling_keys(value, depth - 1):
                return f"{name}.{inner}"
    return None
