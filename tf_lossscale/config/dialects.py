"""Other systems' keys and defaults, each turned into one of our rules.

Every key is checked here, before it is converted, so that an error names the key
and the value that the user wrote. What becomes of the keys that a dialect does not ask
for is decided in `mappings.py`, in one way for all.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from tf_lossscale.config.misspellings import USED_BY_MODELS
from tf_lossscale.config.settings import Settings, choose, literal
from tf_lossscale.rules import (
    Backoff,
    Identity,
    LogMax,
    Rule,
    Static,
    StepCounting,
    Tolerance,
    checks,
)
from tf_lossscale.rules.arithmetic import LARGEST_SCALE, SMALLEST_SCALE

_OPENSEQ2SEQ_LOGMAX: dict[str, checks.Check] = {
    "log_max": checks.exponent,
    "beta1": checks.decay,
    "beta2": checks.decay,
    "overflow_std_dev": checks.std_devs,
    "legacy_overflow": checks.flag,
}
_OPENSEQ2SEQ_PARAMS = ("scale_min", "scale_max", "step_factor", "step_window", *_OPENSEQ2SEQ_LOGMAX)
# Any of these shows a mapping to be an OpenSeq2Seq config, whether or not it scales the loss.
_OPENSEQ2SEQ_TOP_LEVEL = ("base_model", "use_horovod", "num_gpus", "gpu_ids", "batch_size_per_gpu")

_FAIRSEQ_KEYS = (
    "init_scale", "scale_factor", "scale_window", "tolerance", "threshold", "min_loss_scale",
    "fp16_init_scale", "fp16_scale_window", "fp16_scale_tolerance", "threshold_loss_scale",
)  # fmt: skip
_DEEPSPEED_KEYS = (
    "enabled", "loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis",
    "consecutive_hysteresis", "min_loss_scale",
)  # fmt: skip

# Any of these shows a mapping to be a whole DeepSpeed config rather than its fp16 block.
_DEEPSPEED_TOP_LEVEL = (
    "fp16",
    "bf16",
    "bfloat16",
    "optimizer",
    "zero_optimization",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)


def _zero_or_scale(name: str, value: Any) -> float | None:
    return None if value == 0 and value is not False else float(checks.scale(name, value))


def _symmetric_backoff(factor: float, **settings: Any) -> Backoff:
    return Backoff(growth_factor=factor, backoff_factor=1 / factor, **settings)


def _warn_of_no_scaling(missing: str) -> None:
    warnings.warn(f"The config has no {missing}, so the loss is not scaled.", stacklevel=5)


def _openseq2seq(config: Settings) -> Rule:
    algorithm = literal(config.raw("loss_scaling"))
    params = config.block("loss_scaling_params", _OPENSEQ2SEQ_PARAMS)
    if algorithm is None and any(key in params for key in _OPENSEQ2SEQ_PARAMS):
        raise ValueError(
            "`loss_scaling_params` has no effect without `loss_scaling`. "
            'Set that to "Backoff" or "LogMax".'
        )
    if any(key in config for key in _OPENSEQ2SEQ_TOP_LEVEL):
        config.ignore(*_OPENSEQ2SEQ_TOP_LEVEL, *USED_BY_MODELS)
        if "loss_scaling" not in config:
            _warn_of_no_scaling("`loss_scaling`")
    if not isinstance(algorithm, str):
        return Static(scale=config.get("loss_scaling", check=checks.scale, default=1.0))

    algorithm = choose(f"`{config.spelling('loss_scaling')}`", algorithm, ("backoff", "logmax"))
    lowest = params.get("scale_min", check=checks.scale, default=1.0)
    highest = params.get("scale_max", check=checks.scale, default=2.0**14)
    checks.ordered((params.spelling("scale_min"), lowest), (params.spelling("scale_max"), highest))
    rule: Rule
    if algorithm == "backoff":
        rule = _symmetric_backoff(
            params.get("step_factor", check=checks.above_one, default=2.0),
            growth_interval=params.get("step_window", check=checks.count, default=2000),
            initial_scale=highest,
            min_scale=lowest,
            max_scale=highest,
        )
    else:
        rule = LogMax(
            initial_scale=min(max(1.0, lowest), highest),
            min_scale=lowest,
            max_scale=highest,
            **{
                key: params.get(key, check=check, default=getattr(LogMax, key))
                for key, check in _OPENSEQ2SEQ_LOGMAX.items()
            },
        )
    params.refuse_typos(f"openseq2seq {algorithm}", unread=_OPENSEQ2SEQ_PARAMS)
    params.refuse_unrelated(f"openseq2seq {algorithm}")
    return rule


_PADDLE_STATIC_GRAPH = StepCounting()
_PADDLE_GRAD_SCALER = StepCounting(
    initial_scale=2.0**16,
    growth_interval=2000,
    backoff_interval=1,
    backoff_factor=0.5,
    min_scale=SMALLEST_SCALE,
)


def _step_counting(config: Settings, like: StepCounting, delay: int = 0) -> Rule:
    """Paddle's keys, with the defaults and the floor of `like`."""
    scale = config.get("init_loss_scaling", check=checks.scale, default=like.initial_scale)
    good = config.get("incr_every_n_steps", check=checks.count, default=like.growth_interval)
    bad = config.get("decr_every_n_nan_or_inf", check=checks.count, default=like.backoff_interval)
    rule = StepCounting(
        initial_scale=scale,
        growth_interval=good + delay,
        backoff_interval=bad + delay,
        growth_factor=config.get("incr_ratio", check=checks.above_one, default=like.growth_factor),
        backoff_factor=config.get(
            "decr_ratio", check=checks.below_one, default=like.backoff_factor
        ),
        min_scale=min(like.bounds[0], scale),
    )
    dynamic = config.get("use_dynamic_loss_scaling", check=checks.flag, default=True)
    return rule if dynamic else Static(scale=scale)


def _paddle(config: Settings, delay: int = 0) -> Rule:
    if "enable" in config:
        raise ValueError(
            f"`{config.spelling('enable')}` is a key of paddle.amp.GradScaler, whose defaults "
            "differ from those of Paddle's static graphs. Use the dialect paddle_grad_scaler."
        )
    return _step_counting(config, _PADDLE_STATIC_GRAPH, delay)


def _paddle_fluid(config: Settings) -> Rule:
    # The graph code compares its counts with "greater than", so it fires a step late.
    return _paddle(config, delay=1)


def _paddle_grad_scaler(config: Settings) -> Rule:
    rule = _step_counting(config, _PADDLE_GRAD_SCALER)
    return rule if config.get("enable", check=checks.flag, default=True) else Identity()


def _fairseq(config: Settings) -> Rule:
    if "common" in config:
        config = config.block("common", _FAIRSEQ_KEYS)
    scale_keys = "init_scale", "fp16_init_scale"
    floor_keys = "threshold", "threshold_loss_scale"
    scale = config.get(*scale_keys, check=checks.scale, default=2.0**15)
    floor = config.get(*floor_keys, check=_zero_or_scale, default=None)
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


def _scale_and_floor(config: Settings, key: str, default: float) -> dict[str, float]:
    scale = config.get(key, check=checks.scale, default=default)
    floor = config.get("min_loss_scale", check=_zero_or_scale, default=min(1.0, scale))
    checks.ordered((config.spelling("min_loss_scale"), floor), (config.spelling(key), scale))
    return {"initial_scale": scale, "min_scale": floor}


def _axon(config: Settings) -> Rule:
    kind = config.raw("loss_scale", default="dynamic")
    dynamic = _symmetric_backoff(
        config.get("factor", check=checks.above_one, default=2.0),
        growth_interval=config.get("period", check=checks.count, default=2000),
        **_scale_and_floor(config, "init_scale", 2.0**15),
    )
    rules = {
        "identity": Identity(),
        "static": Static(scale=dynamic.initial_scale),
        "dynamic": dynamic,
    }
    return rules[choose(f"`{config.spelling('loss_scale')}`", kind, rules)]


def _mindspore(config: Settings) -> Rule:
    # Its scalers, its managers and its update cells each have their own name for the scale.
    keys = "scale_value", "init_loss_scale", "loss_scale_value", "loss_scale"
    scale = config.get(*keys, check=checks.between(1, LARGEST_SCALE), default=2.0**24)
    rule = _symmetric_backoff(
        config.get("scale_factor", check=checks.above_one, default=2.0),
        growth_interval=config.get("scale_window", check=checks.count, default=2000),
        initial_scale=scale,
    )
    dynamic = any(key in config for key in ("init_loss_scale", "scale_factor", "scale_window"))
    return rule if dynamic or not any(key in config for key in keys) else Static(scale=scale)


def _torch(config: Settings) -> Rule:
    rule = Backoff(
        initial_scale=config.get("init_scale", check=checks.scale, default=2.0**16),
        growth_factor=config.get("growth_factor", check=checks.above_one, default=2.0),
        backoff_factor=config.get("backoff_factor", check=checks.below_one, default=0.5),
        growth_interval=config.get("growth_interval", check=checks.count, default=2000),
        min_scale=SMALLEST_SCALE,
    )
    enabled = config.get("enabled", check=checks.flag, default=True)
    return rule if enabled else Identity()


def _keras(config: Settings) -> Rule:
    scale = config.get("initial_scale", check=checks.scale, default=2.0**15)
    interval = config.get("dynamic_growth_steps", check=checks.count, default=2000)
    dynamic = config.get("dynamic", check=checks.flag, default=True)
    config.ignore("inner_optimizer")
    if not dynamic:
        return Static(scale=scale)
    return Backoff(initial_scale=scale, growth_interval=interval, min_scale=min(1.0, scale))


def _megatron(config: Settings) -> Rule:
    static = config.get("loss_scale", check=_zero_or_scale, default=None)
    scales: dict[str, Any] = _scale_and_floor(config, "initial_loss_scale", 2.0**32)
    rule = Backoff(
        growth_interval=config.get("loss_scale_window", check=checks.count, default=1000),
        hysteresis=config.get("hysteresis", check=checks.count, default=2),
        **scales,
    )
    return rule if static is None else Static(scale=static)


def _deepspeed(config: Settings) -> Rule:
    # GPT-NeoX repeats `fp16` as a flag inside the block.
    is_block = isinstance(config.peek("fp16"), bool) and any(k in config for k in _DEEPSPEED_KEYS)
    if is_block or not any(key in config for key in _DEEPSPEED_TOP_LEVEL):
        return _deepspeed_block(config)
    block = config.block("fp16", _DEEPSPEED_KEYS)
    config.ignore(*_DEEPSPEED_TOP_LEVEL, *USED_BY_MODELS)
    if "fp16" in config:
        return _deepspeed_block(block)
    if "bf16" not in config and "bfloat16" not in config:
        _warn_of_no_scaling("`fp16` block")
    return Identity()


def _deepspeed_block(config: Settings) -> Rule:
    enabled = config.get("enabled", check=checks.flag, default=True)
    static = config.get("loss_scale", check=_zero_or_scale, default=None)
    scale = 2.0 ** config.get("initial_scale_power", check=checks.exponent, default=16)
    floor = config.get("min_loss_scale", check=_zero_or_scale, default=min(1.0, scale))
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


DIALECTS: Mapping[str, Callable[[Settings], Rule]] = {
    "axon": _axon,
    "deepspeed": _deepspeed,
    "fairseq": _fairseq,
    "keras": _keras,
    "megatron": _megatron,
    "mindspore": _mindspore,
    "openseq2seq": _openseq2seq,
    "paddle": _paddle,
    "paddle_fluid": _paddle_fluid,
    "paddle_grad_scaler": _paddle_grad_scaler,
    "torch": _torch,
}
