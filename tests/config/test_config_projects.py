"""Whole configs in the shapes that MindCV, MindFormers, PaddleClas, PaddleOCR and DeepSpeed use."""

import dataclasses

import pytest

from tf_lossscale.config import load_rule, rule_from_config
from tf_lossscale.config.dialects import DIALECTS
from tf_lossscale.rules import Backoff, Identity, Static, StepCounting

_IMAGES = "image_resize: 224\nscale: [0.08, 1.0]\nratio: [0.75, 1.333]\namp_level: O2\n"
_RUNNER = """
lr_scale: False
lr_scale_factor: 256
model: {type: LlamaConfig, scale: 2}
runner_wrapper:
  type: MFTrainOneStepCell
  use_clip_grad: True
"""
_CELL = _RUNNER + "  scale_sense:\n    loss_scale_value: 4096\n"
_GRAD_SCALER = dataclasses.replace(load_rule("paddle_grad_scaler"), initial_scale=128)


@pytest.fixture
def load(tmp_path):
    def load(text, dialect=None):
        (tmp_path / "run.yaml").write_text(text)
        return load_rule(tmp_path / "run.yaml", dialect)

    return load


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        (_IMAGES + "loss_scale: 1024", Static(1024)),
        (_IMAGES + "loss_scale: 1024\nloss_scale_type: fixed", Static(1024)),
        (_IMAGES + "loss_scale: 1024\nloss_scale_type: 'dynamic'", Backoff(initial_scale=1024)),
        (_IMAGES + "loss_scale_type: dynamic", Backoff(initial_scale=1)),
        ("scale: 0.875\ntype: resnet\nloss_scale: 8", Static(8)),
        ("type: dynamic\nloss_scale: 8", Backoff(initial_scale=8)),
        (_RUNNER + "  scale_sense: 1.0", Static(1)),
        (_CELL + "    type: FixedLossScaleUpdateCell", Static(4096)),
        (_CELL + "    type: DynamicLossScaleUpdateCell", Backoff(initial_scale=4096)),
        (_CELL + "    type: DynamicLossScaleUpdateCell\n    scale_factor: 1", Static(4096)),
        (_CELL + "    scale_window: 7", Backoff(initial_scale=4096, growth_interval=7)),
    ],
)
def test_mindspore(load, text, rule):
    assert load(text, "mindspore") == rule


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("scale_loss: 128.0\nuse_dynamic_loss_scaling: True\nlevel: O1", _GRAD_SCALER),
        ("Global: {epochs: 9}\nAMP: {scale_loss: 128, use_dynamic_loss_scaling: on}", _GRAD_SCALER),
        ("Global: {use_amp: true, scale_loss: 128, use_dynamic_loss_scaling: true}", _GRAD_SCALER),
        ("Global: {use_amp: true, scale_loss: 128}", Static(128)),
        ("scale_loss: 128", Static(128)),
        ("AMP: {level: O2}", Static(1)),
        ("AMP: {use_amp: False, scale_loss: 128, use_dynamic_loss_scaling: True}", Identity()),
    ],
)
def test_paddles_trainers(load, text, rule):
    assert load(text, "paddle_grad_scaler") == rule


def test_a_static_graph_keeps_its_defaults_under_a_trainer(load):
    text = "AMP: {scale_loss: 128, use_dynamic_loss_scaling: True}"
    assert load(text, "paddle") == StepCounting(initial_scale=128)


@pytest.mark.parametrize(
    ("config", "preset"),
    [
        ({"torch_autocast": {"enabled": True, "dtype": "float16"}}, "torch"),
        ({"fp16": {"enabled": False}, "torch_autocast": {"dtype": "torch.float16"}}, "torch"),
        ({"fp16": {"enabled": True}, "torch_autocast": {"dtype": "float16"}}, "deepspeed"),
        ({"torch_autocast": {"enabled": False, "dtype": "float16"}}, "identity"),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, "identity"),
    ],
)
def test_deepspeeds_autocast_scales_as_pytorch_does(config, preset):
    assert rule_from_config(config) == load_rule(preset)


@pytest.mark.parametrize(
    ("dialect", "text", "rule"),
    [
        ("mindspore", _IMAGES, Static(1)),
        ("mindspore", _RUNNER, Static(1)),
        ("paddle_grad_scaler", "Global: {epochs: 9}", Identity()),
    ],
)
def test_a_trainers_config_that_does_not_scale_says_so(load, dialect, text, rule):
    with pytest.warns(UserWarning, match="the loss is not scaled"):
        assert load(text, dialect) == rule


@pytest.mark.parametrize(
    ("dialect", "text", "match"),
    [
        ("mindspore", "loss_scale: 8\nloss_scale_type: auto", "line 2: Unknown `loss_scale_type`"),
        ("mindspore", "loss_scale: 8\nloss_scale_typ: dynamic", "mean 'loss_scale_type'"),
        ("mindspore", _IMAGES + "los_scale: 8", "mean 'loss_scale'"),
        ("mindspore", _CELL + "    type: AdaptiveLossScaleUpdateCell", "Unknown `type`"),
        ("mindspore", _CELL + "    scale_windw: 7", "mean 'scale_window'"),
        ("mindspore", _RUNNER + "  scale_sens: 8", "mean 'scale_sense'"),
        ("mindspore", _RUNNER + "loss_scale: 8", "belongs inside `runner_wrapper`"),
        ("paddle", "AMP: {scale_los: 8}", "mean 'scale_loss'"),
        ("paddle", "Global: {scale_los: 8}", "mean 'scale_loss'"),
        ("paddle", "AMP: {level: O1}\nGlobal: {scale_loss: 8}", "Keep them in one"),
        ("deepspeed", "torch_autocast: {dtype: flot16}", "mean 'float16'"),
        ("deepspeed", "train_batch_size: 8\namp: {enabled: true}", "Apex"),
    ],
)
def test_what_cannot_be_followed_is_refused(load, dialect, text, match):
    with pytest.raises(ValueError, match=match):
        load(text, dialect)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    "entry", [{"dynamic_loss_scale": True}, {"ms_loss_scaler": "static"}, {"loss_scale_mode": 1}]
)
def test_a_key_that_chooses_the_kind_is_never_passed_over(dialect, entry):
    with pytest.raises(ValueError, match=f"Unknown .* key '{next(iter(entry))}'"):
        rule_from_config(entry, dialect)
