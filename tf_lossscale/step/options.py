"""A scaler's keywords: their checks, and what to write in place of other libraries'."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any

from tf_lossscale.rules import Backoff

_PYTORCH_NAMES = {"init_scale": "initial_scale"}


def _check_choice(name: str, value: Any, *allowed: str) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}, but is {value!r}.")


def _unknown_option(unknown: dict[str, Any]) -> str:
    """What to write in place of keywords that other libraries' scalers take."""
    name = min(unknown)
    settings = {_PYTORCH_NAMES.get(key, key): value for key, value in unknown.items()}
    fields = {field.name for field in dataclasses.fields(Backoff)}
    written = ", ".join(f"{key}={value!r}" for key, value in settings.items() if key in fields)
    if "enabled" in unknown:
        name = "enabled"
        advice = (
            "To turn scaling off, pass tfls.Identity() as the rule, which still skips bad steps. "
            "To have it on, leave the argument out."
        )
    elif written:
        name = min(key for key in unknown if _PYTORCH_NAMES.get(key, key) in fields)
        advice = f"That is a setting of the rule: pass tfls.Backoff({written}) as the rule."
    else:
        advice = (
            "Besides the rule it takes on_overflow, on_non_finite_loss, patience, "
            "sum_across_workers and name."
        )
    return f"A scaler has no argument {name!r}. {advice}"


def check_options(
    on_overflow: Any = "skip",
    on_non_finite_loss: Any = "hold",
    patience: Any = 1,
    sum_across_workers: Any = None,
    name: Any = None,
    **unknown: Any,
) -> None:
    """Raises for keywords that `LossScaler` would refuse, without making a variable."""
    if unknown:
        raise TypeError(_unknown_option(unknown))
    _check_choice("on_overflow", on_overflow, "skip", "zero")
    _check_choice("on_non_finite_loss", on_non_finite_loss, "hold", "backoff")
    if isinstance(patience, bool) or not isinstance(patience, numbers.Integral):
        raise TypeError(f"patience must be a whole number of steps, but is {patience!r}.")
    if patience < 1:
        raise ValueError(f"patience must be at least 1, but is {patience}.")
    if sum_across_workers is not None and not callable(sum_across_workers):
        raise TypeError(f"sum_across_workers must be a function, but is {sum_across_workers!r}.")


def checking_options(init: Callable[..., None]) -> Any:
    """Checks the keywords before Python does, which would only say that one is unexpected."""

    @functools.wraps(init)
    def checked(self: Any, *args: Any, **options: Any) -> None:
        check_options(**{key: value for key, value in options.items() if key != "rule"})
        init(self, *args, **options)

    return checked
