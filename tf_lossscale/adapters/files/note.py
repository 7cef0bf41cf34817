"""A rewritten model's scaler as a line of text, which its config holds at the end of a name.

A name is the only free text that `load_model` keeps where this library is absent. Keras makes name
scopes of it, so the text has only letters, digits, `_`, `.` and `-`:

    .tf_lossscale..rule..rule-static..scale-8.0..options..patience-7..values..steps-3..

Entries end in `..`. Each is a key and a value with `-` between them, or else starts a section.
"""

from __future__ import annotations

import base64
import contextlib
import inspect
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tf_lossscale.adapters.model.optimizers import SEPARATOR
from tf_lossscale.config import rule_from_config
from tf_lossscale.rules import Rule
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step.options import check_options
from tf_lossscale.step.state import check_format

_SCALER_OPTIONS = ("on_overflow", "on_non_finite_loss", "patience")
#: The arguments of `rewrite_model` that a note remembers beside the scaler's. All are flags.
FLAGS = ("autocast",)
_ALWAYS = ("format_version", "scale")
# These only serve the summaries and the report's details, and the weights' file has them.
_LEFT_OUT = (
    "last_scale",
    "last_amax",
    "last_amaxes",
    "last_skip_kinds",
    "last_names",
    "last_skip_names",
)
_LONGEST = 1 << 20
_WORD = re.compile(r"(?!(?:true|false|null|NaN|Infinity)$)[A-Za-z_]\w*(\.\w+)*", re.ASCII)
_NUMBER = re.compile(r"-?[\w.]+(-\d+)?")


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Gives the one error for whatever goes wrong with a note's contents."""
    try:
        yield
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError, zlib.error) as why:
        raise ValueError(
            f"The scaler that was saved with this model is damaged, or cannot be made here "
            f"({str(why)[:300]}). Compile the model with a new optimizer, call rewrite_model, and "
            "then `load_weights` on the same file."
        ) from why


class Note(NamedTuple):
    """A scaler as a config holds it.

    Attributes:
        rule: The rule's config.
        options: Other arguments of `rewrite_model`.
        values: The scaler's state, by the variables' names.
        iterations: How many steps the model's optimizers had applied.
    """

    rule: dict[str, Any]
    options: dict[str, Any]
    values: dict[str, Any]
    iterations: int

    @classmethod
    def of(
        cls, scaler: LossScaler, fresh: dict[str, Any], flags: dict[str, bool], iterations: int
    ) -> Note:
        """The note for a scaler as it is now. It leaves out defaults, and values still `fresh`."""
        defaults = inspect.signature(LossScaler).parameters
        options = {name: getattr(scaler, name) for name in _SCALER_OPTIONS}
        options = {name: one for name, one in options.items() if one != defaults[name].default}
        options |= {name: True for name, value in flags.items() if value}
        values = {
            name: _plain(variable.numpy())
            for name, variable in scaler.state.by_name.items()
            if name in _ALWAYS
            or (name not in _LEFT_OUT and np.any(variable.numpy() != fresh[name]))
        }
        return cls(scaler.rule.to_config(), options, values, iterations)

    def text(self) -> str:
        """What to add to a name."""
        values = {name.replace("/", "."): value for name, value in self.values.items()}
        entries = []
        for name, section in (("rule", self.rule), ("options", self.options), ("values", values)):
            entries += [name, *(f"{_spell(key)}-{_spell(one)}" for key, one in section.items())]
        return SEPARATOR + "." + "..".join([*entries, "model", f"iterations-{self.iterations}", ""])

    @classmethod
    def parse(cls, name: str) -> Note:
        """The note at the end of a name. It is data: nothing in it is taken for a path."""
        text = name.partition(SEPARATOR)[2]
        with reading():
            fields = _from_entries(text[1:]) if text.startswith(".") else _from_base_64(text)
            version = int(fields["values"]["format_version"])
        check_format(version)
        with reading():
            note = cls(*(fields[field] for field in cls._fields))
            note._check()
        return note

    def _check(self) -> None:
        for field, kind in zip(self._fields, (dict, dict, dict, int), strict=True):
            if not isinstance(getattr(self, field), kind):
                raise TypeError(f"its {field} must be a {kind.__name__}")
        flags = {name for name in FLAGS if isinstance(self.options.get(name), bool)}
        if unknown := self.options.keys() - flags - set(_SCALER_OPTIONS):
            raise ValueError(f"it has the options {sorted(unknown)}")
        check_options(**{name: self.options[name] for name in self.options.keys() - flags})
        if not self.values["scale"] > 0:
            raise ValueError(f"its scale is {self.values['scale']}")

    def make_rule(self) -> Rule:
        """The rule that was saved."""
        with reading():
            return rule_from_config(self.rule)


def _plain(value: Any) -> Any:
    """As Python values. A float32 gets only the digits that it needs."""
    value = np.asarray(value)
    return float(str(value)) if value.dtype == np.float32 and not value.shape else value.tolist()


def _spell(value: Any) -> str:
    """A word as it is, a number or a constant as in JSON, and anything else as JSON in hex."""
    if isinstance(value, str) and _WORD.fullmatch(value):
        return value
    text = json.dumps(value)
    number = text.replace("e+", "e")
    return number if _NUMBER.fullmatch(number) else "0x" + text.encode().hex()


def _unspell(text: str) -> Any:
    if _WORD.fullmatch(text):
        return text
    return json.loads(bytes.fromhex(text[2:]) if text.startswith("0x") else text)


def _from_entries(text: str) -> dict[str, Any]:
    *entries, rest = text.split("..")
    if rest:
        raise ValueError("it is cut short")
    sections: dict[str, dict[str, Any]] = {}
    for entry in entries:
        key, dash, value = entry.partition("-")
        if dash:
            list(sections.values())[-1][_unspell(key)] = _unspell(value)
        else:
            sections[key] = {}
    values = {str(name).replace(".", "/"): value for name, value in sections["values"].items()}
    return {**sections, "values": values, "iterations": sections["model"]["iterations"]}


def _from_base_64(text: str) -> Any:
    """The first form of a note: JSON, compressed by zlib, in URL-safe Base64."""
    packed = base64.urlsafe_b64decode(text + "==")
    return json.loads(zlib.decompressobj().decompress(packed, _LONGEST))
