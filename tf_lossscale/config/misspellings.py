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
    ("growth_factor", "incr_ratio", "scale_factor", "step_factor", "loss_scale_factor"),
    ("backoff_factor", "decr_ratio"),
    ("hysteresis", "decr_every_n_nan_or_inf", "backoff_interval"),
    ("min_loss_scale", "min_scale", "scale_min"),
    ("max_loss_scale", "max_scale", "scale_max"),
    ("consecutive_hysteresis",),
    ("loss_scale_type", "use_dynamic_loss_scaling", "scale_sense"),
)  # fmt: skip
_EVERYDAY_WORDS = ("scale", "scale_factor", "min_scale", "max_scale")
#: Those of them that a whole training config may have for its model, its data or its loss.
USED_BY_MODELS = (*_EVERYDAY_WORDS, "loss_scale")
_OUR_SUBJECTS = ("loss", "init", "initial", "amp", "fp16")
_KINDS = re.compile("dynamic|static|fixed")
_CHOICES = re.compile(f"(type|kind|mode|manager)s?|({_KINDS.pattern})(ally)?")
# Separators, capitals inside a name, and the words "loss scale" themselves.
_BETWEEN_WORDS = re.compile(r"(?i:loss[\s_-]*scal(?:er?|ing))|[\W\d_]|(?<=[a-z])(?=[A-Z])")
_ALIKE = 0.88


def fold(name: object) -> str:
    """Returns what is left of a name without letter case, spaces, dashes and underscores."""
    return re.sub(r"[\s_-]", "", str(name)).lower()


_GROUPS = {fold(name): group for group in _SYNONYMS for name in group}


def is_a_scaling_key(key: object) -> bool:
    """Returns whether some system sets its loss scale by this key."""
    return fold(key) in _GROUPS


def is_an_everyday_word(key: object) -> bool:
    """Returns whether a key is as likely to be about a model or its data as about the loss."""
    return fold(key) in map(fold, _EVERYDAY_WORDS)


def are_synonyms(one: object, other: object) -> bool:
    """Returns whether two keys name the same setting."""
    return is_a_scaling_key(one) and _GROUPS[fold(one)] is _GROUPS.get(fold(other))


def chooses_the_kind(key: object, value: object) -> bool:
    """Returns whether an entry, under whatever name, picks a fixed or a dynamic loss scale."""
    name = fold(key)
    text = fold(value) if isinstance(value, str) else ""
    if name == "type":
        return "lossscal" in text or bool(_KINDS.fullmatch(text))
    names_a_choice = any(_CHOICES.fullmatch(fold(word)) for word in _BETWEEN_WORDS.split(str(key)))
    return "lossscal" in name and (names_a_choice or bool(_KINDS.fullmatch(text)))


def meant(key: object, known: Iterable[str]) -> str | None:
    """Returns the member of `known` that `key` misspells or is another system's name for."""
    written, by_fold = fold(key), {fold(name): name for name in known}
    for synonym in _GROUPS.get(written, ()):
        if fold(synonym) in by_fold:
            return by_fold[fold(synonym)]
    if _scales_something_else(key):
        return None
    near = difflib.get_close_matches(written, by_fold, 1, _ALIKE)
    near = near or [name for name in by_fold if _is_a_slip(written, name)]
    return by_fold[near[0]] if near else None


def _scales_something_else(key: object) -> bool:
    """An everyday word after another that says what it scales, as in `lr_scale_factor`."""
    subject, _, rest = str(key).lower().replace("-", "_").partition("_")
    is_ours = difflib.get_close_matches(subject, _OUR_SUBJECTS, 1, 0.7)
    return len(subject) > 1 and is_an_everyday_word(rest) and not is_ours


def _is_a_slip(written: str, name: str) -> bool:
    """One wrong letter or two swapped ones, which cost a short key more than `_ALIKE` allows."""
    if len(written) != len(name) or len(name) < 5:
        return False
    wrong = sum(a != b for a, b in zip(written, name, strict=True))
    return wrong == 1 or (wrong == 2 and sorted(written) == sorted(name))
