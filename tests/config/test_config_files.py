"""Files as people save them, and whatever else may stand for a rule."""

import re

import numpy as np
import pytest

from tf_lossscale.config import as_rule, load_rule, rule_from_config
from tf_lossscale.rules import Adaptive, Backoff, LogMax, Static

_FILES = {
    "a.toml": '# café\nRule = "BackOff"\nINITIAL_SCALE = "2**10"\ngrowth_interval = 1000.0\n',
    "a.json": '{"rule": "backoff",\n "initial_scale": "1.024e3", "Growth-Interval": "1000"}',
    "a.yml": "# café\n---\nrule: backoff\ninitial_scale: 2**10\ngrowth_interval: 1e3\n",
    "a.json.txt": '\n{"dialect": "Keras", "initial_scale": 1024, "dynamic_growth_steps": 1e3}',
}
_ALIASES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)
)


@pytest.mark.parametrize("name", _FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_read_the_same(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(_FILES[name], encoding=encoding, newline=newline)
    assert load_rule(tmp_path / name) == Backoff(initial_scale=1024, growth_interval=1000)


@pytest.mark.parametrize(
    ("text", "value"),
    [("2**15", 2**15), (" 2 ^ -3 ", 0.125), ("2.**(14)", 2**14), ("1e-4", 1e-4), ("1_024", 1024)],
)
def test_numbers_may_be_text(text, value):
    assert rule_from_config({"rule": "static", "scale": text}) == Static(scale=value)


@pytest.mark.parametrize("text", ["1+1", "9**9**9", "2**99999", "float(8)", "1,024", ""])
def test_nothing_is_evaluated(text):
    with pytest.raises(TypeError, match=re.escape(repr(text))):
        rule_from_config({"rule": "static", "scale": text})


@pytest.mark.parametrize(
    ("name", "text", "match"),
    [
        ("a.toml", 'rule = "static"\n\nscale = 2**15\n', "line 3.*needs quotes"),
        ("a.toml", 'rule = "static"\nscale = "8', "line 2"),
        ("a.json", '{\n"rule": "static"\n"scale": 8}', "line 3"),
        ("a.json", '/* one\ntwo */ {"rule": "static",,}', "line 2"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.toml", "", "does not say"),
        ("a.py", "scale = 8", "TOML, JSON or YAML"),
        ("a.yaml", "rule: static\n\tscale: 8", "Not valid YAML.*line 2"),
        ("a.yaml", "rule: static\nscale: \x00", "Not valid YAML.*line 2"),
        ("a.yaml", "rule: static\n---\nscale: 8", "single document.*line 2"),
        ("a.yaml", "[" * 100_000, "nested too deeply"),
        ("a.yaml", "a: &a [*a]", "nested too deeply"),
        ("a.yaml", _ALIASES, "over a million values"),
        ("a.yaml", "#" * 1_000_001, "over 1 MB"),
        ("a.toml", "\n" + "a." * 32 + "a = 1", "at most 32 parts, but one at line 2"),
        ("a.toml", "[" + """ "a\\"." . 'b' .""" * 20_000 + "c]", "at most 32 parts"),
        ("a.toml", "x = {" + "a." * 20_000 + "a = 1}", "at most 32 parts"),
        ("a.toml", "#" * 1_000_001, "over 1 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_file_is_named(tmp_path, name, text, match):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{re.escape(name)}: .*{match}"):
        load_rule(str(tmp_path / name))


@pytest.mark.parametrize(
    ("text", "match"),
    [
        ('# scale = 4\nrule = "static"\nScale = -1', "line 3: `Scale` must be"),
        ('rule = "backoff"\nmin_scale = 1\nscale = 8', "line 3: Unknown backoff key 'scale'"),
        ('rule = "backoff"\n\nmax_scale = 8', "line 3: `initial_scale` .* `max_scale`"),
        ('{"fp16": {\n"hysteresis": 0}}', "line 2: `hysteresis` must be"),
        ('{"rule": "static",\n"scale": 8,\n"scale": 9}', "line 2 or 3: `scale` is given twice"),
    ],
)
def test_a_bad_setting_is_given_with_its_line(tmp_path, text, match):
    (tmp_path / "mine.cfg").write_text(text)
    with pytest.raises(ValueError, match=f"mine.cfg, {match}"):
        load_rule(tmp_path / "mine.cfg")


@pytest.mark.parametrize(
    "text",
    [
        '// Mine\n{"path": "s3://a/*#,}", "fp16": {"loss_scale": 8, /* 4,\n */}, # "end\n}',
        '{"note": "\\"//", "betas": [0.9, 0.99,], "fp16": {"loss_scale": 8}}',
        'rule\xa0=\xa0"static"\nscale = 8',
    ],
)
def test_comments_trailing_commas_and_pasted_spaces_are_passed_over(tmp_path, text):
    (tmp_path / "config").write_text(text, encoding="utf-8")
    assert load_rule(tmp_path / "config") == Static(scale=8)


@pytest.mark.parametrize(
    "text", ['rule = "static"\nscale = 8', 'dialect = "megatron"\nloss_scale = 8']
)
def test_a_file_that_says_whose_keys_it_has_is_believed(tmp_path, text):
    (tmp_path / "a.toml").write_text(text)
    assert load_rule(tmp_path / "a.toml", "fairseq") == Static(scale=8)


def test_yaml_may_merge_blocks_and_have_tags_of_its_own(tmp_path):
    text = f"""
    base: &base {{loss_scale: 4, enabled: yes}}
    run: 2026-13-45
    schedule: !PiecewiseDecay {{gamma: 0.1}}
    made: !!python/object/apply:os.mkdir ['{tmp_path / "made"}']
    fp16:
      <<: *base
      loss_scale: 8
    """
    (tmp_path / "a.yaml").write_text(text)
    assert load_rule(tmp_path / "a.yaml") == Static(scale=8)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("text", "match"),
    [
        ("rule: static\nscale: 8\nscale: 9", "line 2 or 3: `scale` is given twice"),
        ("rule: static\nscale: !ref <other>", "line 2: `scale` must be .* '!ref'"),
        ("dialect: paddle\nAMP: !include amp.yaml", "line 2: `AMP` must be a mapping"),
    ],
)
def test_a_bad_setting_in_yaml_is_given_with_its_line(tmp_path, text, match):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises((TypeError, ValueError), match=match):
        load_rule(tmp_path / "a.yaml")


def test_a_key_at_the_limit_and_a_long_list_of_numbers_are_read(tmp_path):
    text = f"{'a.' * 31}a = 1\nrates = {[0.5] * 100}\nscale_value = 8"
    (tmp_path / "a.toml").write_text(text)
    assert load_rule(tmp_path / "a.toml", "mindspore") == Static(scale=8)


@pytest.mark.parametrize(
    "text",
    [
        'rule = "static"\nLONG = 1',
        'rule = "LONG"',
        'rule = ["LONG"]',
        'dialect = "LONG"',
        'rule = "static"\nscale = "LONG"',
        'rule = "static"\nscale = "DIGITSx"',
        'rule = "static"\nscaleDASHES = -1',
        'rule = "static"\nscale = 1\nscaleDASHES = 2',
        'dialect = "torch"\n[LONG]\ninit_scale = 1',
        "[LONG]\n[LONG]",
        '{"LONG": 1, "LONG": 2}',
    ],
)
def test_an_error_quotes_little(tmp_path, text):
    for word, letter in {"LONG": "k", "DIGITS": "1", "DASHES": "-"}.items():
        text = text.replace(word, letter * 400_000)
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises((TypeError, ValueError), match=r"\.\.\.") as error:
        load_rule(tmp_path / "a.toml")
    assert len(str(error.value)) < 400 + len(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "text"), [("a.toml", "# x"), ("a.yaml", "# x"), ("a.json", ""), ("a.json", "{}")]
)
def test_an_empty_file_does_not_pass_for_a_dialects_defaults(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match="has no settings"):
        load_rule(tmp_path / name, "torch")


def test_the_caller_may_give_a_files_dialect(tmp_path):
    (tmp_path / "a.json").write_text('{"scale_value": 8}')
    assert load_rule(tmp_path / "a.json", "mindspore") == Static(scale=8)


@pytest.mark.parametrize(
    ("given", "rule"),
    [
        (None, Backoff()),
        (Static(scale=2), Static(scale=2)),
        (128, Static(scale=128)),
        (np.float32(128), Static(scale=128)),
        ("2**7", Static(scale=128)),
        (" Adaptive ", Adaptive()),
        ("LogMax", LogMax()),
        ("OpenSeq2Seq-LogMax", LogMax()),
        ({"rule": "static"}, Static()),
    ],
)
def test_what_stands_for_a_rule(given, rule):
    assert as_rule(given) == rule


@pytest.mark.parametrize(
    ("given", "error", "match"),
    [
        ("megatorn", ValueError, "Did you mean 'megatron'"),
        ("", ValueError, "Unknown rule or preset"),
        pytest.param("k" * 5000, ValueError, r"preset 'k{1,80}\.\.\.k{1,80}'", id="long"),
        ("missing.toml", FileNotFoundError, "missing.toml"),
        (Backoff, TypeError, r"Did you mean Backoff\(\)"),
        (True, TypeError, "must be a Rule"),
        (0, ValueError, "positive"),
    ],
)
def test_what_does_not(given, error, match):
    with pytest.raises(error, match=match):
        as_rule(given)
