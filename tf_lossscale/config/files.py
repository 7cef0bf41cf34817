"""TOML, JSON and YAML files, read as data."""

import json
import pathlib
import re
import sys
from typing import Any

from tf_lossscale.config.settings import unique
from tf_lossscale.config.text import decode
from tf_lossscale.rules import checks

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_BYTES = 1_000_000
# Each pattern takes a whole string first, so that nothing inside one is touched.
_STRING = r'("(?:\\.|[^"\\\n])*"?)'
_COMMENT = re.compile(_STRING + r"|(?://|#).*|/\*[\s\S]*?(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[\]}])")

# The TOML parser's time and memory grow with the square of a key's parts.
_MAX_KEY_PARTS = 32
_KEY_PART = r"""[ \t]*(?:[\w-]+|"(?:\\.|[^"\\\n])*"|'[^'\n]*')[ \t]*"""
_DEEP_KEY = re.compile(rf"(?:\.{_KEY_PART}){{{_MAX_KEY_PARTS}}}")


def read_text(path: pathlib.Path) -> str:
    """Returns a config file's text. Errors here leave the path to the caller."""
    if path.suffix.lower() == ".py":
        raise ValueError(
            "A config file must be TOML, JSON or YAML. Load this one yourself, and give the "
            "mapping to rule_from_config."
        )
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError("The file is over 1 MB, too large for a config. Is it the right one?")
    # Settings copied from a web page come with these.
    return decode(data).replace("\N{NO-BREAK SPACE}", " ")


def parse(text: str, suffix: str) -> Any:
    """Returns the values in a file's text. Errors give the line."""
    try:
        if suffix.lower() in (".yaml", ".yml"):
            from tf_lossscale.config import yaml_files  # Few programs need the parser.

            return yaml_files.parse(text)
        return _parse_toml_or_json(text, suffix)
    except RecursionError:
        raise ValueError("The file is nested too deeply to be a config.") from None


def _parse_toml_or_json(text: str, suffix: str) -> Any:
    # DeepSpeed allows comments and trailing commas, so its users' files have them.
    strict = _TRAILING_COMMA.sub(_blank, _COMMENT.sub(_blank, text))
    # No TOML document starts with a brace, so a wrong or missing suffix does no harm.
    is_json = strict.lstrip().startswith("{") or (suffix.lower() == ".json" and strict.strip())
    if not is_json and (deep := _DEEP_KEY.search(text)):
        line = text.count("\n", 0, deep.start()) + 1
        raise ValueError(
            f"A dotted key may have at most {_MAX_KEY_PARTS} parts, but one at line {line} has "
            "more. Is it the right file?"
        )
    try:
        return json.loads(strict, object_pairs_hook=unique) if is_json else tomllib.loads(text)
    except json.JSONDecodeError as error:
        where = f"at line {error.lineno}, column {error.colno}"
        raise ValueError(f"Not valid JSON: {error.msg} ({where}).") from None
    except tomllib.TOMLDecodeError as error:
        last_line = f"at line {len(text.splitlines())}, the end of the file"
        reason = checks.shortened(str(error).replace("at end of document", last_line), 200)
        hint = ' A power needs quotes: "2**15".' if re.search(r"= *[\d.]+ *(\*\*|\^)", text) else ""
        raise ValueError(f"Not valid TOML: {reason}.{hint}") from None


def locate(message: str, text: str) -> str:
    """Returns ", line N" for the first key that `message` quotes and `text` sets, else ""."""
    text = _COMMENT.sub(_blank, text)
    for quoted in re.findall(r"[`']([\w -]+)[`']", message):
        setting = rf"""(?<![\w-]){re.escape(quoted)}["']?[ \t]*[:=]"""
        lines = [n for n, line in enumerate(text.split("\n"), 1) if re.search(setting, line)]
        if lines:
            return f", line {' or '.join(map(str, lines[:3]))}"
    return ""


def _blank(match: re.Match[str]) -> str:
    """Keeps a string, and turns anything else into spaces, so that positions stay the same."""
    return match[1] or re.sub(".", " ", match[0])
