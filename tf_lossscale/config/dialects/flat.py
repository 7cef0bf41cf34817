"""Systems whose settings are one flat list of arguments."""

from typing import Any

from tf_lossscale.config.dialects.common import symmetric_backoff, zero_or_scale
from tf_lossscale.config.settings import Settings, choose
from tf_lossscale.rules import Backoff, Identity, Rule, Static, checks
from tf_lossscale.rules.arithmetic import SMALLEST_SCALE


def _scale_and_floor(config: Settings, key: str, default: float) -> dict[str, float]:
    scale = config.get(key, check=checks.scale, default=default)
    floor = config.get("min_loss_scale", check=zero_or_scale, default=min(1.0, scale))
    checks.ordered((config.spelling("min_loss_scale"), floor), (config.spelling(key), scale))
    return {"initial_scale": scale, "min_scale": floor}


def axon(config: Settings) -> Rule:
    """Returns the rule for the arguments of `Axon.LossScale`."""
    kind = config.raw("loss_scale", default="dynamic")
    dynamic = symmetric_backoff(
        config.get("factor", check=checks.above_one, default=2.0),
        growth_interval=config.get("period", check=checks.count, default=2000),
        **_scale_and_floor(config, "init_scale", 2.0**15),
    )
    rules: dict[str, Rule] = {
        "identity": Identity(),
        "static": Static(scale=dynamic.initial_scale),
        "dynamic": dynamic,
    }
    return rules[choose(f"`{config.spelling('loss_scale')}`", kind, rules)]


def torch(config: Settings) -> Rule:
    """Returns the rule for the arguments of `torch.amp.GradScaler`."""
    rule = Backoff(
        initial_scale=config.get("init_scale", check=checks.scale, default=2.0**16),
        growth_factor=config.get("growth_factor", check=checks.above_one, default=2.0),
        backoff_factor=config.get("backoff_factor", check=checks.below_one, default=0.5),
        growth_interval=config.get("growth_interval", check=checks.count, default=2000),
        min_scale=SMALLEST_SCALE,
    )
    enabled = config.get("enabled", check=checks.flag, default=True)
    return rule if enabled else Identity()


def keras(config: Settings) -> Rule:
    """Returns the rule for the arguments of `LossScaleOptimizer`, in Keras 2 or 3."""
    scale = config.get("initial_scale", check=checks.scale, default=2.0**15)
    interval = config.get("dynamic_growth_steps", check=checks.count, default=2000)
    dynamic = config.get("dynamic", check=checks.flag, default=True)
    config.ignore("inner_optimizer")
    if not dynamic:
        return Static(scale=scale)
    return Backoff(initial_scale=scale, growth_interval=interval, min_scale=min(1.0, scale))


def megatron(config: Settings) -> Rule:
    """Returns the rule for the arguments of Megatron-LM's trainer."""
    static = config.get("loss_scale", check=zero_or_scale, default=None)
    scales: dict[str, Any] = _scale_and_floor(config, "initial_loss_scale", 2.0**32)
    rule = Backoff(
        growth_interval=config.get("loss_scale_window", check=checks.count, default=1000),
        hysteresis=config.get("hysteresis", check=checks.count, default=2),
        **scales,
    )
    return rule if static is None else Static(scale=static)
