"""Telling a key that was meant to set the scale from one that is none of our business."""

import difflib
import re
from collections.abc import Iterable

# Names that different systems give to one setting. Passing over another system's name would
# leave that setting at its default in silence.
_SYNONYMS = (
    (
        "init_scale", "initial_scale", "init_loss_scale", "initial_loss_scale",
        "init_loss_scaling", "initial_scale_power", "fp16_init_scale", "scale_value",
        "loss_scale_value", "loss_scale", "loss_scaling", "scale_loss", "scale",
    ),
    (
        "growth_interval", "scale_window", "loss_scale_window", "fp16_scale_window",
        "dynamic_growth_steps", "incr_every_n_steps", "step_window",
    ),
    ("growth_factor", "incr_ratio", "scale_factor", "step_factor"),
    ("backoff_factor", "decr_ratio"),
    ("hysteresis", "decr_every_n_nan_or_inf", "backoff_interval"),
    ("min_loss_scale", "min_scale", "scale_min"),
    ("max_loss_scale", "max_scale", "scale_max"),
    ("consecutive_hysteresis",),
)  # fmt: skip
#: Those of them that a whole training config may have for its model, its data or its loss.
USED_BY_MODELS = ("scale", "loss_scale", "scale_factor", "min_scale", "max_scale")
_ALIKE = 0.88


def fold(name: object) -> str:
    """Returns what is left of a name without letter case, spaces, dashes and underscores."""
    return re.sub(r"[\s_-]", "", str(name)).lower()


_GROUPS = {fold(name): group for group in _SYNONYMS for name in group}


def is_a_scaling_key(key: object) -> bool:
    """Returns whether some system sets its loss scale by this key."""
    return fold(key) in _GROUPS


def meant(key: object, known: Iterable[str]) -> str | None:
    """Returns the member of `known` that `key` misspells or is another system's name for."""
    written, by_fold = fold(key), {fold(name): name for name in known}
    for synonym in _GROUPS.get(written, ()):
        if fold(synonym) in by_fold:
            return by_fold[fold(synonym)]
    near = difflib.get_close_matches(written, by_fold, 1, _ALIKE)
    near = near or [name for name in by_fold if _is_a_slip(written, name)]
    return by_fold[near[0]] if near else None


def _is_a_slip(written: str, name: str) -> bool:
    """One wrong letter or two swapped ones, which cost a short key more than `_ALIKE` allows."""
    if len(written) != len(name) or len(name) < 5:
        return False
    wrong = sum(a != b for a, b in zip(written, name, strict=True))
    return wrong == 1 or (wrong == 2 and sorted(written) == sorted(name))
