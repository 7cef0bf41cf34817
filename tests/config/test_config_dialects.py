"""Other systems' settings become the right rule, or an error in the user's own words."""

import math
from pathlib import Path

import pytest

from tf_lossscale.config import load_rule, rule_from_config
from tf_lossscale.config.dialects import DIALECTS
from tf_lossscale.rules import Backoff, Identity, LogMax, Static, StepCounting, Tolerance

_PRESETS = {
    "openseq2seq_backoff": Backoff(initial_scale=2**14, max_scale=2**14),
    "openseq2seq_logmax": LogMax(),
    "paddle": StepCounting(),
    "paddle_fluid": StepCounting(growth_interval=1001, backoff_interval=3),
    "paddle_grad_scaler": StepCounting(
        initial_scale=2**16,
        growth_interval=2000,
        backoff_interval=1,
        backoff_factor=0.5,
        min_scale=2**-126,
    ),
    "fairseq": Tolerance(),
    "axon": Backoff(),
    "mindspore": Backoff(initial_scale=2**24),
    "torch": Backoff(initial_scale=2**16, min_scale=2**-126),
    "keras": Backoff(),
    "megatron": Backoff(initial_scale=2**32, growth_interval=1000, hysteresis=2),
    "deepspeed": Backoff(initial_scale=2**16, growth_interval=1000, hysteresis=2),
}
_PADDLE = dict(
    init_loss_scaling=8,
    incr_every_n_steps=7,
    decr_every_n_nan_or_inf=3,
    incr_ratio=4,
    decr_ratio=0.25,
)
_OURS = dict(initial_scale=8, growth_interval=7, growth_factor=4, backoff_factor=0.25)
_LOGMAX = dict(log_max=15, beta1=0.5, beta2=0.75, overflow_std_dev=2, legacy_overflow=True)


def _openseq2seq(algorithm, **params):
    return {"loss_scaling": algorithm, "loss_scaling_params": params}


def test_every_preset_and_dialect_is_listed_here():
    files = (Path(__file__).parents[2] / "configs").glob("*.toml")
    assert {file.stem for file in files} == set(_PRESETS)
    assert set(DIALECTS) - set(_PRESETS) == {"openseq2seq"}


@pytest.mark.parametrize("name", _PRESETS)
def test_a_preset_has_its_dialects_defaults(name):
    assert load_rule(name) == _PRESETS[name]
    if name in DIALECTS:
        assert rule_from_config({}, name) == _PRESETS[name]
    else:
        config = _openseq2seq(name.removeprefix("openseq2seq_"))
        assert rule_from_config(config, "openseq2seq") == _PRESETS[name]


@pytest.mark.parametrize(
    ("dialect", "config", "rule"),
    [
        ("openseq2seq", {"loss_scaling": 10, "loss": object, "loss_params": {}}, Static(scale=10)),
        (
            "openseq2seq",
            _openseq2seq(" BACKOFF ", scale_min=2, scale_max=8, step_factor=4, step_window=7),
            Backoff(**_OURS, min_scale=2, max_scale=8),
        ),
        (
            "openseq2seq",
            _openseq2seq("LogMax", scale_min=2, scale_max=8, **_LOGMAX),
            LogMax(initial_scale=2, min_scale=2, max_scale=8, **_LOGMAX),
        ),
        ("paddle", _PADDLE, StepCounting(**_OURS, backoff_interval=3)),
        ("paddle", {**_PADDLE, "use_dynamic_loss_scaling": False}, Static(scale=8)),
        (
            "paddle_grad_scaler",
            {**_PADDLE, "enable": True},
            StepCounting(**_OURS, backoff_interval=3, min_scale=2**-126),
        ),
        ("paddle_grad_scaler", {"enable": False}, Identity()),
        ("paddle_grad_scaler", {"use_dynamic_loss_scaling": False}, Static(scale=2**16)),
        (
            "Paddle-Fluid",
            _PADDLE,
            StepCounting(**_OURS | {"growth_interval": 8}, backoff_interval=4),
        ),
        (
            "fairseq",
            dict(
                init_scale=8,
                scale_factor=4,
                scale_window=7,
                tolerance=0.1,
                threshold=2,
                min_loss_scale=1,
            ),
            Tolerance(**_OURS, tolerance=0.1, min_scale=2, abort_scale=1),
        ),
        (
            "fairseq",
            {"--fp16-init-scale": 4, "fp16_scale_window": None, "fp16_scale_tolerance": 0.25}
            | {"threshold_loss_scale": 1, "fp16": True, "amp_scale_window": 5, "min_lr": 0},
            Tolerance(initial_scale=4, tolerance=0.25, min_scale=1),
        ),
        ("fairseq", {"common": {"fp16_scale_window": 7}, "task": {}}, Tolerance(growth_interval=7)),
        (
            "axon",
            dict(init_scale=8, period=7, factor=4, min_loss_scale=2),
            Backoff(**_OURS, min_scale=2),
        ),
        ("axon", dict(loss_scale="Static", init_scale=8), Static(scale=8)),
        ("axon", dict(loss_scale="identity"), Identity()),
        ("mindspore", dict(scale_value=8, scale_factor=4, scale_window=7), Backoff(**_OURS)),
        ("mindspore", dict(scale_value=8), Static(scale=8)),
        ("mindspore", dict(init_loss_scale=8), Backoff(initial_scale=8)),
        ("mindspore", dict(loss_scale_value=8, scale_factor=4, scale_window=7), Backoff(**_OURS)),
        ("mindspore", dict(loss_scale=8, drop_overflow_update=False), Static(scale=8)),
        (
            "torch",
            dict(init_scale=8, growth_factor=4, backoff_factor=0.25, growth_interval=7),
            Backoff(**_OURS, min_scale=2**-126),
        ),
        ("torch", dict(enabled=False), Identity()),
        (
            "keras",
            dict(initial_scale=8, dynamic_growth_steps=7),
            Backoff(initial_scale=8, growth_interval=7),
        ),
        (
            "megatron",
            dict(
                initial_loss_scale=8,
                min_loss_scale=2,
                loss_scale_window=7,
                hysteresis=3,
                loss_scale=None,
            ),
            Backoff(initial_scale=8, growth_interval=7, min_scale=2, hysteresis=3),
        ),
        ("keras", dict(dynamic=False, initial_scale=8), Static(scale=8)),
        ("megatron", dict(loss_scale=8), Static(scale=8)),
        (
            "deepspeed",
            dict(initial_scale_power=3, loss_scale_window=7, hysteresis=3, min_loss_scale=2)
            | dict(consecutive_hysteresis=True, auto_cast=False),
            Backoff(
                initial_scale=8,
                growth_interval=7,
                min_scale=2,
                hysteresis=3,
                consecutive_hysteresis=True,
            ),
        ),
        (None, {"fp16": {"enabled": "auto", "hysteresis": "Auto"}, "x": 1}, _PRESETS["deepspeed"]),
        ("deepspeed", {"fp16": {"loss_scale": 8}}, Static(scale=8)),
        ("deepspeed", {"fp16": {"enabled": False}}, Identity()),
        ("deepspeed", {"bf16": {"enabled": True}}, Identity()),
    ],
)
def test_every_key_reaches_its_setting(dialect, config, rule):
    assert rule_from_config(config, dialect) == rule


@pytest.mark.parametrize(
    ("dialect", "config", "error", "match"),
    [
        ("padle", {}, ValueError, "Did you mean 'paddle'"),
        (None, {"rule": "bakoff"}, ValueError, "Did you mean 'backoff'"),
        (None, {"rule": 3}, TypeError, "must be one of"),
        (None, {"init_scale": 3}, ValueError, "`rule`.*`dialect`"),
        (None, [1], TypeError, "mapping"),
        ("torch", {"dialect": "keras"}, ValueError, "'keras', but 'torch'"),
        (None, {"rule": "backoff", "Growth_Interval": 0}, ValueError, "`Growth_Interval`.* 0"),
        (None, {"rule": "backoff", "MIN_SCALE": 1e6}, ValueError, "`MIN_SCALE`.*`initial_scale`"),
        (None, {"rule": "static", "scale": 1, "Scale": 2}, ValueError, "same setting"),
        (None, {"rule": "static", "scael": 1}, ValueError, "Did you mean 'scale'"),
        ("paddle", {"Incr_Ratio": 0.5}, ValueError, "`Incr_Ratio` must be .* above 1.* 0.5"),
        ("paddle_fluid", {"incr_every_n_steps": 0}, ValueError, "`incr_every_n_steps`.* is 0"),
        ("paddle", {"decr_ratio": math.nan}, ValueError, "`decr_ratio`.* nan"),
        ("paddle", {"incr_ration": 2}, ValueError, "Did you mean 'incr_ratio'"),
        ("paddle", {"enable": False}, ValueError, "Use the dialect paddle_grad_scaler"),
        ("fairseq", {"fp16_init_scal": 4}, ValueError, "Did you mean 'fp16_init_scale'"),
        ("fairseq", {"init_scale": 4, "fp16_init_scale": 8}, ValueError, "same setting"),
        ("fairseq", {"fp16_init_scale": 4, "threshold": 8}, ValueError, "`threshold`.*`fp16_init"),
        ("axon", {"loss_scale": "dinamic"}, ValueError, "Did you mean 'dynamic'"),
        ("mindspore", {"scale_value": 0.5}, ValueError, "`scale_value` must be a number from 1"),
        ("keras", {"dynamic_growth_steps": [1]}, TypeError, "`dynamic_growth_steps`"),
        ("megatron", {"loss_scale": False}, TypeError, "`loss_scale`"),
        ("deepspeed", {"initial_scale_power": 65536}, ValueError, "`initial_scale_power`.* 65536"),
        ("deepspeed", {"fp16": {"loss_scale_windw": 5}}, ValueError, "mean 'loss_scale_window'"),
        ("deepspeed", {"optimizer": {}, "hysteresis": 5}, ValueError, "belongs inside `fp16`"),
        ("fairseq", {"common": {}, "fp16_init_scale": 4}, ValueError, "belongs inside `common`"),
        ("fairseq", {"rule": "adaptive"}, ValueError, "our own keys"),
        ("deepspeed", {"fp16": True}, TypeError, "`fp16` must be a mapping"),
        ("openseq2seq", _openseq2seq("logmx"), ValueError, "Did you mean 'logmax'"),
        ("openseq2seq", _openseq2seq("Backoff", beta1=0.9), ValueError, "key 'beta1'"),
        (
            "openseq2seq",
            _openseq2seq("Backoff", scale_min=1e6),
            ValueError,
            "`scale_min`.*`scale_max`",
        ),
        ("openseq2seq", _openseq2seq(None, scale_min=2), ValueError, "no effect"),
        ("openseq2seq", {"loss_scaling": "Backoff", "scale_max": 8}, ValueError, "belongs inside"),
    ],
)
def test_an_error_uses_the_users_words(dialect, config, error, match):
    with pytest.raises(error, match=match):
        rule_from_config(config, dialect)
