"""DeepSpeed's `fp16` and `torch_autocast` blocks, and the configs that hold them."""

from tf_lossscale.config.dialects import flat
from tf_lossscale.config.dialects.common import warn_of_no_scaling, zero_or_scale
from tf_lossscale.config.misspellings import USED_BY_MODELS
from tf_lossscale.config.settings import Settings, choose
from tf_lossscale.rules import Backoff, Identity, Rule, Static, checks

_KEYS = (
    "enabled", "loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis",
    "consecutive_hysteresis", "min_loss_scale",
)  # fmt: skip

# Any of these shows a mapping to be a whole DeepSpeed config rather than its fp16 block.
_TOP_LEVEL = (
    "fp16",
    "bf16",
    "bfloat16",
    "torch_autocast",
    "optimizer",
    "zero_optimization",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)
_FLOAT16 = ("float16", "torch.float16", "fp16", "half")
_OTHER_TYPES = ("bfloat16", "torch.bfloat16", "bf16", "float32", "torch.float32", "fp32", "float")


def read(config: Settings) -> Rule:
    """Returns the rule of a whole config, or of its `fp16` block."""
    # GPT-NeoX repeats `fp16` as a flag inside the block.
    is_block = isinstance(config.peek("fp16"), bool) and any(key in config for key in _KEYS)
    if is_block or not any(key in config for key in _TOP_LEVEL):
        return _fp16(config)
    block = config.block("fp16", _KEYS)
    config.ignore(*_TOP_LEVEL, *USED_BY_MODELS)
    rule = _fp16(block) if "fp16" in config else Identity()
    if rule != Identity():
        return rule
    if _autocasts_to_float16(config.block("torch_autocast")):
        return flat.torch(Settings({}))
    if config.block("amp").get("enabled", check=checks.flag, default=False):
        raise ValueError(
            f"`{config.spelling('amp')}` leaves the scaling to Apex, whose settings are not "
            "read. Give an `fp16` block instead."
        )
    if not any(key in config for key in ("fp16", "bf16", "bfloat16", "torch_autocast")):
        warn_of_no_scaling("`fp16` block")
    return rule


def _autocasts_to_float16(block: Settings) -> bool:
    enabled = block.get("enabled", check=checks.flag, default=True)
    dtype = block.raw("dtype") or "bfloat16"
    block.refuse_typos("deepspeed torch_autocast")
    known = *_FLOAT16, *_OTHER_TYPES
    return enabled and choose(f"`{block.spelling('dtype')}`", dtype, known) in _FLOAT16


def _fp16(config: Settings) -> Rule:
    enabled = config.get("enabled", check=checks.flag, default=True)
    static = config.get("loss_scale", check=zero_or_scale, default=None)
    scale = 2.0 ** config.get("initial_scale_power", check=checks.exponent, default=16)
    floor = config.get("min_loss_scale", check=zero_or_scale, default=min(1.0, scale))
    checks.ordered(
        (config.spelling("min_loss_scale"), floor),
        (f"2**{config.spelling('initial_scale_power')}", scale),
    )
    consecutive = config.get("consecutive_hysteresis", check=checks.flag, default=False)
    rule = Backoff(
        initial_scale=scale,
        growth_interval=config.get("loss_scale_window", check=checks.count, default=1000),
        hysteresis=config.get("hysteresis", check=checks.count, default=2),
        consecutive_hysteresis=consecutive,
        min_scale=floor,
    )
    config.ignore("auto_cast", "fp16_master_weights_and_grads", "fp16_opt_level", "opt_level")
    config.refuse_typos("deepspeed fp16")
    if not enabled:
        return Identity()
    return rule if static is None else Static(scale=static)
