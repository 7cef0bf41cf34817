"""Paddle's two scalers, and the configs of PaddleClas and PaddleOCR, which drive them."""

from tf_lossscale.config.dialects.common import warn_of_no_scaling
from tf_lossscale.config.settings import Settings
from tf_lossscale.rules import Identity, Rule, Static, StepCounting, checks
from tf_lossscale.rules.arithmetic import SMALLEST_SCALE

_STATIC_GRAPH = StepCounting()
_GRAD_SCALER = StepCounting(
    initial_scale=2.0**16,
    growth_interval=2000,
    backoff_interval=1,
    backoff_factor=0.5,
    min_scale=SMALLEST_SCALE,
)
# Any of these shows a mapping to be a trainer's, which has defaults of its own.
_TRAINERS = ("scale_loss", "use_amp")
_TRAINER_KEYS = (*_TRAINERS, "use_dynamic_loss_scaling")


def static_graph(config: Settings, delay: int = 0) -> Rule:
    """Returns the rule of `paddle.static.amp`."""
    if "enable" in config:
        raise ValueError(
            f"`{config.spelling('enable')}` is a key of paddle.amp.GradScaler, whose defaults "
            "differ from those of Paddle's static graphs. Use the dialect paddle_grad_scaler."
        )
    return _read(config, _STATIC_GRAPH, delay)


def fluid(config: Settings) -> Rule:
    """Returns the rule of the older graph code, which fires a step later than it is told to."""
    return static_graph(config, delay=1)


def grad_scaler(config: Settings) -> Rule:
    """Returns the rule of `paddle.amp.GradScaler`."""
    rule = _read(config, _GRAD_SCALER)
    return rule if config.get("enable", check=checks.flag, default=True) else Identity()


def _read(config: Settings, like: StepCounting, delay: int = 0) -> Rule:
    if "AMP" not in config and "Global" not in config:
        return _step_counting(config, like, delay, any(key in config for key in _TRAINERS))
    # PaddleClas has a block for its scaling. PaddleOCR has the same keys among its global ones.
    amp = config.block("AMP", _TRAINER_KEYS)
    general = config.block("Global")
    is_general = any(key in general for key in _TRAINER_KEYS)
    if amp and is_general:
        raise ValueError(
            f"Both `{config.spelling('AMP')}` and `{config.spelling('Global')}` have scaling "
            "keys. Keep them in one of the two."
        )
    block = amp or general
    rule = _step_counting(block, like, delay, is_trainers=True)
    block.refuse_typos("paddle")
    if amp or is_general:
        return rule
    warn_of_no_scaling("`AMP` block and no `use_amp`")
    return Identity()


def _step_counting(config: Settings, like: StepCounting, delay: int, is_trainers: bool) -> Rule:
    """Paddle's keys, with the defaults and the floor of `like`."""
    first = 1.0 if is_trainers else like.initial_scale
    scale = config.get("init_loss_scaling", "scale_loss", check=checks.scale, default=first)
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
    dynamic = config.get("use_dynamic_loss_scaling", check=checks.flag, default=not is_trainers)
    if not config.get("use_amp", check=checks.flag, default=True):
        return Identity()
    return rule if dynamic else Static(scale=scale)
