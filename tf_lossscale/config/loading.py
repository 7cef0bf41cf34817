"""A rule from whatever a user passes for one."""

import numbers
import os
import pathlib
from collections.abc import Mapping
from typing import Any, TypeAlias

from tf_lossscale.config import files
from tf_lossscale.config.mappings import reworded, rule_from_config
from tf_lossscale.config.settings import Settings, find, literal
from tf_lossscale.rules import Backoff, Rule, Static, checks
from tf_lossscale.rules.base import registered_rules

RuleLike: TypeAlias = Rule | str | os.PathLike[str] | float | Mapping[str, Any] | None


def _presets() -> dict[str, pathlib.Path]:
    # A wheel has the folder inside the package; a checkout has it beside the package.
    package = pathlib.Path(__file__).resolve().parents[1]
    paths = sorted(package.glob("configs/*.toml")) or sorted(package.parent.glob("configs/*.toml"))
    return {path.stem: path for path in paths}


def preset_names() -> list[str]:
    """Returns every name that `load_rule` takes: the registered rules, then the presets."""
    return [*registered_rules(), *_presets()]


def load_rule(name_or_path: str | os.PathLike[str], dialect: str | None = None) -> Rule:
    """Returns a preset, a registered rule with its defaults, or the rule in a file.

    >>> tfls.load_rule("backoff") == tfls.Backoff()
    True
    >>> import pathlib
    >>> _ = pathlib.Path("ds.json").write_text('{"fp16": {"enabled": true, "loss_scale": 64}}')
    >>> tfls.load_rule("ds.json")
    Static(scale=64.0)

    Args:
        name_or_path: A name, in any letter case, or the path of a TOML, JSON or YAML file.
            A name wins over a file that is called the same.
        dialect: The system whose keys the file has, if the file does not say.

    Raises:
        OSError: The file cannot be read.
        TypeError: A value in the file is of the wrong type.
        ValueError: The name is unknown, or the file is broken or has a bad setting.
    """
    if not isinstance(name_or_path, str | os.PathLike):
        shown = checks.quoted(name_or_path)
        raise TypeError(f"load_rule takes a preset's name or a path, but got {shown}.")
    path = pathlib.Path(name_or_path).expanduser()
    if isinstance(name_or_path, str):
        presets = _presets()
        if name := find(name_or_path, registered_rules()):
            return registered_rules()[name]()
        if name := find(name_or_path, presets):
            path = presets[name]
        elif not (path.suffix or len(path.parts) > 1 or os.path.isfile(path)):
            raise checks.unknown("rule or preset", name_or_path, preset_names())
    text = ""
    try:
        text = files.read_text(path)
        mapping = files.parse(text, path.suffix)
        if mapping == {}:
            raise ValueError("The file has no settings, so it does not say how to scale the loss.")
        says_whose = any(key in Settings(mapping) for key in ("rule", "dialect"))
        return rule_from_config(mapping, None if says_whose else dialect)
    except (TypeError, ValueError) as error:
        raise reworded(error, f"{path}{files.locate(str(error), text)}: {error}") from None


def as_rule(rule: RuleLike, dialect: str | None = None) -> Rule:
    """Returns the rule for a rule, a name, a path, a config, a static scale or `None`."""
    if rule is None:
        return Backoff()
    if isinstance(rule, Rule):
        return rule
    if isinstance(rule, Mapping):
        return rule_from_config(rule, dialect)
    if isinstance(number := literal(rule), numbers.Real) and not isinstance(number, bool):
        return Static(scale=checks.scale("scale", number))
    if isinstance(rule, str | os.PathLike):
        return load_rule(rule, dialect)
    hint = f" Did you mean {rule.__name__}()?" if isinstance(rule, type) else ""
    shown = checks.quoted(rule)
    raise TypeError(
        f"A rule must be a Rule, a preset's name, a path or a number, but is {shown}.{hint}"
    )
