"""The text in which a rewritten model's config holds its scaler."""

import base64
import json
import re
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras_models import kit  # noqa: F401

import tf_lossscale as tfls
from tf_lossscale.adapters.files.note import SEPARATOR, Note

# ruff: noqa: F811 (`kit` is a fixture)

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
WORDS = st.sampled_from(["true", "NaN", "0x", "a..b", "a.", "a-b", "-", "", "a\n", SEPARATOR])


def good(*amaxes):
    scaler = tfls.LossScaler()
    fresh = {name: variable.numpy() for name, variable in scaler.state.by_name.items()}
    for amax in amaxes:
        scaler.update(tfls.GradientStats.from_amax(amax))
    return Note.of(scaler, fresh, {}, 3)


def packed(fields):
    text = fields if isinstance(fields, str) else json.dumps({**good()._asdict(), **fields})
    return SEPARATOR + base64.urlsafe_b64encode(zlib.compress(text.encode())).decode().rstrip("=")


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(WORDS | st.text(), WORDS | SCALARS | st.lists(SCALARS), max_size=4))
def test_any_setting_comes_back_from_a_valid_name(rule):
    note = Note(rule, {"patience": 7}, {"format_version": 1, "scale": 1e-7, "rule_a/b": -1}, 5)
    assert re.fullmatch(r"[A-Za-z0-9_.-]+", note.text())
    assert Note.parse("adam" + note.text()) == note


def test_note_is_short_plain_text():
    text = good(float("inf"), 0.1).text()
    assert "..rule-backoff.." in text and "..scale-16384.0.." in text and len(text) < 400


def damaged(path):
    text = good().text()
    return {
        "cut_short": text[:-3],
        "half": text[: len(text) // 2],
        "no_section": SEPARATOR + ".a-1..",
        "bad_number": text.replace("..scale-32768.0", "..scale-3z"),
        "no_scale": text.replace("..scale-32768.0", "..scale-NaN"),
        "wrong_type": text.replace("..model", "..steps-soon..model"),
        "bad_setting": text.replace("growth_interval-2000", "growth_interval--1"),
        "not_base_64": SEPARATOR + "a",
        "not_zlib": SEPARATOR + "abcd",
        "empty": SEPARATOR,
        "list": packed("[]"),
        "deep": packed("[" * 100_000),
        "rule_is_a_path": packed({"rule": path}),
        "rule_names_a_path": packed({"rule": {"rule": path}}),
        "other_option": packed({"options": {"name": "x"}}),
        "bad_option": packed({"options": {"patience": "x"}}),
        "iterations": packed({"iterations": None}),
    }


def test_damage_gives_the_one_error_and_no_file_is_read(kit, tmp_path):
    path = tmp_path / "rule.toml"
    path.write_text('rule = "static"')
    model = kit.plain()
    for text in damaged(str(path)).values():
        model.optimizer.name = "adam" + text
        with pytest.raises(ValueError, match="saved with this model is damaged"):
            kit.rewrite_model(model)
    model.compile("adam", "mse")
    assert kit.rewrite_model(model).rule == tfls.Backoff()


def test_wrappers_config_names_no_file_either(kit, tmp_path):
    path = tmp_path / "rule.toml"
    path.write_text('rule = "static"')
    config = kit.wrap(kit.optimizers.SGD()).get_config()
    with pytest.raises(ValueError, match="saved with this model is damaged"):
        kit.wrap.from_config({**config, "rule": str(path)})
    assert kit.wrap.from_config({**config, "rule": "adaptive"}).scaler.rule == tfls.Adaptive()


def test_later_format_asks_for_an_upgrade():
    with pytest.raises(ValueError, match=r"^The scaler's checkpoint has format version 99"):
        Note.parse(re.sub(r"format_version-\d+", "format_version-99", good().text()))
