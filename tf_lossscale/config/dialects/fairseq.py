"""The keys of fairseq's scaler class, and those of its trainer."""

from tf_lossscale.config.dialects.common import zero_or_scale
from tf_lossscale.config.misspellings import USED_BY_MODELS
from tf_lossscale.config.settings import Settings
from tf_lossscale.rules import Rule, Tolerance, checks

_KEYS = (
    "init_scale", "scale_factor", "scale_window", "tolerance", "threshold", "min_loss_scale",
    "fp16_init_scale", "fp16_scale_window", "fp16_scale_tolerance", "threshold_loss_scale",
)  # fmt: skip


def read(config: Settings) -> Rule:
    """Returns the rule of a whole config, or of its `common` block."""
    if "common" in config:
        config = config.block("common", _KEYS)
    scale_keys = "init_scale", "fp16_init_scale"
    floor_keys = "threshold", "threshold_loss_scale"
    scale = config.get(*scale_keys, check=checks.scale, default=2.0**15)
    floor = config.get(*floor_keys, check=zero_or_scale, default=None)
    abort = config.get("min_loss_scale", check=checks.threshold, default=1e-4)
    factor = config.get("scale_factor", check=checks.above_one, default=2.0)
    window = config.get("scale_window", "fp16_scale_window", check=checks.count, default=2000)
    tolerance = config.get("tolerance", "fp16_scale_tolerance", check=checks.fraction, default=0.0)
    config.ignore("amp_init_scale", "amp_scale_window")
    if "fp16" in config:  # The trainer's whole arguments, which may leave all else to defaults.
        config.ignore("fp16", *USED_BY_MODELS)
    config.refuse_typos("fairseq")
    start = config.spelling(*scale_keys), scale
    checks.ordered((config.spelling(*floor_keys), floor), start)
    checks.ordered((config.spelling("min_loss_scale"), abort), start)
    return Tolerance(
        initial_scale=scale,
        growth_interval=window,
        growth_factor=factor,
        backoff_factor=1 / factor,
        tolerance=tolerance,
        min_scale=floor,
        abort_scale=abort,
    )
