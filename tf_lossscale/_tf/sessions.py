"""How a Session was configured."""

from __future__ import annotations

from typing import Any


def rewrites_to_half_precision(session: Any) -> bool:
    """Whether Grappler's `auto_mixed_precision`, or one of its kin, is on in a Session."""
    return asks_for_half_precision(session._config)


def asks_for_half_precision(config: Any) -> bool:
    """The same for a `ConfigProto`, or for `None`."""
    if config is None:
        return False
    options = config.graph_options.rewrite_options
    switched_on = [
        field.name
        for field, value in options.ListFields()
        if value in (options.ON, options.AGGRESSIVE)
    ]
    named = [*switched_on, *options.optimizers, *(one.name for one in options.custom_optimizers)]
    return any(name.startswith("auto_mixed_precision") for name in named)
