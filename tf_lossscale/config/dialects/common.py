"""What several systems do alike."""

import warnings
from typing import Any

from tf_lossscale.rules import Backoff, checks


def zero_or_scale(name: str, value: Any) -> float | None:
    """Checks a scale for which 0 means none."""
    return None if value == 0 and value is not False else float(checks.scale(name, value))


def symmetric_backoff(factor: float, **settings: Any) -> Backoff:
    """Returns a rule that grows and shrinks by one factor."""
    return Backoff(growth_factor=factor, backoff_factor=1 / factor, **settings)


def warn_of_no_scaling(missing: str) -> None:
    """For a whole config that turns scaling off by leaving its keys out."""
    warnings.warn(f"The config has no {missing}, so the loss is not scaled.", stacklevel=5)
