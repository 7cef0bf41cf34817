"""A rule from a mapping, in our own keys or in a dialect."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from tf_lossscale.config.dialects import DIALECTS
from tf_lossscale.config.settings import Settings, choose, literal
from tf_lossscale.rules import Rule, checks
from tf_lossscale.rules.base import registered_rules


def rule_from_config(mapping: Mapping[str, Any], dialect: str | None = None) -> Rule:
    """Builds a rule from plain values: the inverse of `rule.to_config()`.

    >>> tfls.rule_from_config({"rule": "static", "scale": 128})
    Static(scale=128.0)
    >>> tfls.rule_from_config({"init_scale": 1024}, dialect="torch").initial_scale
    1024.0

    Args:
        mapping: `rule`, a rule's name, and its settings; or another system's keys.
        dialect: The system whose keys these are. The mapping may name it instead,
            under `dialect`. A whole DeepSpeed config is known by its `fp16` or
            `torch_autocast` block.

    Raises:
        TypeError: A value is of the wrong type.
        ValueError: A name or one of our own keys is unknown, or a value is out of range. In a
            dialect, a scaling key is misspelt, or there are keys but no scaling key.
    """
    config = Settings(mapping)
    if "rule" in config:
        if dialect is not None:
            raise ValueError(
                f"`{config.spelling('rule')}` marks a config in our own keys, but the dialect "
                f"{checks.quoted(dialect)} was asked for. Leave out one of them."
            )
        return _from_own_keys(config)
    names = [name for name in (dialect, config.peek("dialect")) if name is not None]
    dialects = [choose("dialect", name, DIALECTS) for name in names]
    if len(set(dialects)) > 1:
        asked, own = dialects
        raise ValueError(f"The config's dialect is {own!r}, but {asked!r} was asked for.")
    if dialects:
        return _from_dialect(config.without("dialect"), dialects[0])
    if any(isinstance(config.peek(key), Mapping) for key in ("fp16", "torch_autocast")):
        return _from_dialect(config, "deepspeed")
    raise ValueError(
        f"The config does not say whose keys it has. Add `rule` ({', '.join(registered_rules())}) "
        f"or `dialect` ({', '.join(DIALECTS)})."
    )


def _from_dialect(config: Settings, dialect: str) -> Rule:
    """Reads another system's config, which may hold any number of keys that are not ours."""
    rule = DIALECTS[dialect](config)
    config.refuse_typos(dialect)
    config.refuse_unrelated(dialect)
    return rule


def _from_own_keys(config: Settings) -> Rule:
    rules = registered_rules()
    try:
        name = choose("rule", config.raw("rule"), rules)
    except ValueError as error:
        raise ValueError(f"{error} A rule of your own needs register_rule first.") from None
    parameters = list(inspect.signature(rules[name].__init__).parameters.values())[1:]
    settings = {}
    for parameter in parameters:
        value = config.raw(parameter.name)
        if parameter.name in config:
            # A user's rule may have a setting that is meant to be text.
            is_text = re.search(r"\b(str|Literal)\b", str(parameter.annotation))
            settings[parameter.name] = value if is_text else literal(value)
    config.refuse_unknown(name)
    try:
        return rules[name](**settings)
    except (TypeError, ValueError) as error:
        message = re.sub(r"`(\w+)`", lambda key: f"`{config.spelling(key[1])}`", str(error))
        raise reworded(error, message) from None


def reworded(error: Exception, message: str) -> Exception:
    """Returns a `TypeError` for a `TypeError`, else a `ValueError`, with a new message."""
    return TypeError(message) if isinstance(error, TypeError) else ValueError(message)
