"""MindSpore's scalers, and the configs of MindCV and MindFormers, which drive them."""

from collections.abc import Mapping

from tf_lossscale.config.dialects.common import symmetric_backoff, warn_of_no_scaling
from tf_lossscale.config.settings import Settings, choose
from tf_lossscale.rules import Rule, Static, checks
from tf_lossscale.rules.arithmetic import LARGEST_SCALE

# Its scalers, its managers and its update cells each have their own name for the scale.
_SCALES = ("scale_value", "init_loss_scale", "loss_scale_value", "loss_scale")
_DYNAMIC_KEYS = ("init_loss_scale", "scale_factor", "scale_window")
_KEYS = (*_SCALES, *_DYNAMIC_KEYS, "loss_scale_type")
_DYNAMIC = ("dynamic", "DynamicLossScaleUpdateCell", "DynamicLossScaleManager", "DynamicLossScaler")
_FIXED = (
    "fixed",
    "static",
    "FixedLossScaleUpdateCell",
    "FixedLossScaleManager",
    "StaticLossScaler",
)
_a_scale = checks.between(1, LARGEST_SCALE)


def read(config: Settings) -> Rule:
    """Returns the rule of a whole config, or of a scaler's arguments."""
    if "runner_wrapper" in config:
        wrapper = config.block("runner_wrapper", ("scale_sense", *_KEYS))
        rule = _scale_sense(wrapper)
        wrapper.refuse_typos("mindspore runner_wrapper")
        if "scale_sense" not in wrapper:
            warn_of_no_scaling("`scale_sense`")
        return rule
    if "scale_sense" in config:
        return _scale_sense(config)
    # MindCV's trainer starts from 1, and stays there unless it is told otherwise.
    rule = _scaler(config, first=1.0 if "loss_scale_type" in config else 2.0**24)
    if "amp_level" in config and not any(key in config for key in _KEYS):
        config.ignore("amp_level")
        config.refuse_typos("mindspore")
        warn_of_no_scaling("`loss_scale`")
        return Static(scale=1.0)
    return rule


def _scale_sense(config: Settings) -> Rule:
    """MindFormers' setting, which is a fixed scale or the block of an update cell."""
    if not isinstance(config.peek("scale_sense"), Mapping):
        return Static(scale=config.get("scale_sense", check=_a_scale, default=1.0))
    block = config.block("scale_sense", _KEYS)
    rule = _scaler(block, first=2.0**24)
    block.refuse_typos("mindspore scale_sense")
    block.refuse_unrelated("mindspore")
    return rule


def _scaler(config: Settings, first: float) -> Rule:
    scale = config.get(*_SCALES, check=_a_scale, default=first)
    factor = config.get("scale_factor", check=_one_or_above, default=2.0)
    window = config.get("scale_window", check=checks.count, default=2000)
    if not _is_dynamic(config) or factor == 1:
        return Static(scale=scale)
    return symmetric_backoff(factor, growth_interval=window, initial_scale=scale)


def _is_dynamic(config: Settings) -> bool:
    # A whole config may have a `type` that is its model's.
    keys = ("loss_scale_type", "type") if config.chooses_the_kind("type") else ("loss_scale_type",)
    kind = config.raw(*keys)
    if kind is not None:
        return choose(f"`{config.spelling(*keys)}`", kind, (*_DYNAMIC, *_FIXED)) in _DYNAMIC
    has_a_scale = any(key in config for key in _SCALES)
    return not has_a_scale or any(key in config for key in _DYNAMIC_KEYS)


def _one_or_above(name: str, value: object) -> float:
    return 1.0 if value == 1 and value is not True else float(checks.above_one(name, value))
