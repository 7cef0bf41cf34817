"""One policy for the keys in another system's config that are not ours."""

import pytest

from tf_lossscale.config import load_rule, rule_from_config
from tf_lossscale.config.dialects import DIALECTS
from tf_lossscale.rules import Backoff, Identity, Static, Tolerance

# A key of each dialect, with a value that is not its default.
_SETTINGS = {
    "axon": ("period", 7),
    "deepspeed": ("hysteresis", 7),
    "fairseq": ("scale_window", 7),
    "keras": ("dynamic", False),
    "megatron": ("loss_scale_window", 7),
    "mindspore": ("init_loss_scale", 8),
    "openseq2seq": ("loss_scaling", 8),
    "paddle": ("decr_ratio", 0.25),
    "paddle_fluid": ("incr_ratio", 4),
    "paddle_grad_scaler": ("enable", False),
    "torch": ("enabled", False),
}
_UNRELATED = {
    "device": "cuda",
    "lr": 0.1,
    "min_lr": 0,
    "scale": [0.08, 1.0],
    "lr_scale_factor": 256,
    "type": "resnet",
    "eval_interval": 5,
    "local_window": 5,
    "log_loss_scale_to_tensorboard": True,
    "model_loss_scale": 0.5,
    "prototypeLossScale": 0.5,
    "logging": {"enabled": True, "period": 1},
    3: None,
}
each_dialect = pytest.mark.parametrize("dialect", DIALECTS)


@each_dialect
def test_unrelated_keys_are_passed_over(dialect):
    setting = dict([_SETTINGS[dialect]])
    rule = rule_from_config(setting | _UNRELATED, dialect)
    assert rule == rule_from_config(setting, dialect) != rule_from_config({}, dialect)


@pytest.mark.parametrize(
    "key",
    [
        "loss_scale_mode",
        "amp.lossScaleKind",
        "LOSS-SCALER-MANAGER",
        "lossscalemodes",
        "use_fixed_loss_scale",
    ],
)
def test_a_key_that_chooses_the_kind_is_an_error_however_its_words_are_joined(key):
    with pytest.raises(ValueError, match=f"Unknown torch key '{key}'"):
        rule_from_config({"growth_interval": 7, key: 1}, "torch")


@each_dialect
def test_each_slip_of_one_letter_is_an_error_that_names_the_key(dialect):
    key, value = _SETTINGS[dialect]
    for at in (at for at in range(len(key) - 1) if "_" not in key[at : at + 2]):
        start, (a, b), end = key[:at], key[at : at + 2], key[at + 2 :]
        for middle in {b, a + a + b, b + a, "q" + b} - {a + b}:
            with pytest.raises(ValueError, match=f"Did you mean '{key}'"):
                rule_from_config({key: value, start + middle + end: value} | _UNRELATED, dialect)


@each_dialect
def test_a_config_with_no_scaling_key_is_an_error(dialect, tmp_path):
    with pytest.raises(ValueError, match=f"none of {dialect}'s scaling keys .*the right file"):
        rule_from_config(_UNRELATED, dialect)
    (tmp_path / "a.toml").write_text(f'dialect = "{dialect}"\n[run.amp]\nscale_window = 7')
    with pytest.raises(ValueError, match=r"`run\.amp` has such keys"):
        load_rule(tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("dialect", "config", "match"),
    [
        ("torch", {"growth_interval": 7, "initial_scale": 8}, "Did you mean 'init_scale'"),
        ("torch", {"growth_interval": 7, "scale": 8}, "Did you mean 'init_scale'"),
        ("torch", {"growth_interval": 7, "hysteresis": 2}, "Unknown torch key 'hysteresis'"),
        ("megatron", {"hysteresis": 7, "growth_interval": 8}, "Did you mean 'loss_scale_window'"),
        ("megatron", {"hysteresis": 7, "min_scale": 8}, "Did you mean 'min_loss_scale'"),
        ("paddle", {"incr_ratio": 4, "loss_scale": 8}, "Did you mean 'init_loss_scaling'"),
        (None, {"fp16": {"enabled": True, "init_scale": 8}}, "Did you mean 'initial_scale_power'"),
        ("fairseq", {"common": {"fp16": True, "fp16_scale_windo": 7}}, "'fp16_scale_window'"),
    ],
)
def test_another_systems_name_for_a_setting_is_not_passed_over(dialect, config, match):
    with pytest.raises(ValueError, match=match):
        rule_from_config(config, dialect)


def test_our_own_keys_stay_strict():
    with pytest.raises(ValueError, match="Unknown backoff key 'device'"):
        rule_from_config({"rule": "backoff", "device": "cuda"})


def test_gpt_neox_may_repeat_fp16_in_its_block():
    block = {"fp16": True, "type": "bfloat16", "enabled": True, "initial_scale_power": 12}
    rule = Backoff(initial_scale=2**12, growth_interval=1000, hysteresis=2)
    assert rule_from_config({"num-layers": 44, "scale": 2, "fp16": block}) == rule
    assert rule_from_config(block, "deepspeed") == rule


def test_fairseqs_whole_arguments_may_leave_scaling_to_the_defaults():
    assert rule_from_config({"fp16": True, "loss_scale": 0.5}, "fairseq") == Tolerance()


@pytest.mark.parametrize(
    ("dialect", "config", "rule"),
    [
        ("openseq2seq", {"num_gpus": 8}, Static(scale=1)),
        ("deepspeed", {"train_batch_size": 8}, Identity()),
    ],
)
def test_a_whole_config_that_does_not_scale_says_so(dialect, config, rule):
    with pytest.warns(UserWarning, match="the loss is not scaled"):
        assert rule_from_config(config, dialect) == rule
