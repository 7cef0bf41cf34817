"""OpenSeq2Seq's `loss_scaling` and `loss_scaling_params`."""

from tf_lossscale.config.dialects.common import symmetric_backoff, warn_of_no_scaling
from tf_lossscale.config.misspellings import USED_BY_MODELS
from tf_lossscale.config.settings import Settings, choose, literal
from tf_lossscale.rules import LogMax, Rule, Static, checks

_LOGMAX: dict[str, checks.Check] = {
    "log_max": checks.exponent,
    "beta1": checks.decay,
    "beta2": checks.decay,
    "overflow_std_dev": checks.std_devs,
    "legacy_overflow": checks.flag,
}
_PARAMS = ("scale_min", "scale_max", "step_factor", "step_window", *_LOGMAX)
# Any of these shows a mapping to be an OpenSeq2Seq config, whether or not it scales the loss.
_TOP_LEVEL = ("base_model", "use_horovod", "num_gpus", "gpu_ids", "batch_size_per_gpu")


def read(config: Settings) -> Rule:
    """Returns the rule of a whole config, or of its two scaling keys."""
    algorithm = literal(config.raw("loss_scaling"))
    params = config.block("loss_scaling_params", _PARAMS)
    if algorithm is None and any(key in params for key in _PARAMS):
        raise ValueError(
            "`loss_scaling_params` has no effect without `loss_scaling`. "
            'Set that to "Backoff" or "LogMax".'
        )
    if any(key in config for key in _TOP_LEVEL):
        config.ignore(*_TOP_LEVEL, *USED_BY_MODELS)
        if "loss_scaling" not in config:
            warn_of_no_scaling("`loss_scaling`")
    if not isinstance(algorithm, str):
        return Static(scale=config.get("loss_scaling", check=checks.scale, default=1.0))

    algorithm = choose(f"`{config.spelling('loss_scaling')}`", algorithm, ("backoff", "logmax"))
    lowest = params.get("scale_min", check=checks.scale, default=1.0)
    highest = params.get("scale_max", check=checks.scale, default=2.0**14)
    checks.ordered((params.spelling("scale_min"), lowest), (params.spelling("scale_max"), highest))
    rule: Rule
    if algorithm == "backoff":
        rule = symmetric_backoff(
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
                for key, check in _LOGMAX.items()
            },
        )
    params.refuse_typos(f"openseq2seq {algorithm}", unread=_PARAMS)
    params.refuse_unrelated(f"openseq2seq {algorithm}")
    return rule
