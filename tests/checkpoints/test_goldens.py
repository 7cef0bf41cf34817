"""What earlier releases wrote still loads, and still means the same."""

import dataclasses
import json

import pytest
import tensorflow as tf
from golden_files import GOLDENS, next_scales, record_of
from saved_runs import public_rules

import tf_lossscale as tfls
from tf_lossscale.step.state import FORMAT_VERSION

FOLDERS = sorted(GOLDENS.iterdir())
each_golden = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def facts_of(folder):
    return json.loads((folder / "facts.json").read_text())


def rule_of(folder):
    return tfls.load_rule(folder / "config.json")


@pytest.mark.parametrize("kind", sorted(public_rules(), key=str))
def test_every_public_rule_has_a_golden_of_its_present_format(kind):
    variables = tfls.LossScaler(kind()).state.by_name
    scalars = {name for name, variable in variables.items() if not variable.shape.rank}
    saved = [facts_of(folder)["values"] for folder in FOLDERS if type(rule_of(folder)) is kind]
    assert (scalars, FORMAT_VERSION) in [(set(one), one["format_version"]) for one in saved], (
        "Add one with tests/checkpoints/golden_files.py, and keep those that are there."
    )


@each_golden
def test_golden_values_are_distinct_and_none_is_a_default(folder):
    rule, values = rule_of(folder), facts_of(folder)["values"]
    settings = dataclasses.asdict(rule)
    for group in (settings, values):
        numbers = [value for value in group.values() if not isinstance(value, bool)]
        assert len(set(numbers) - {0}) == len(numbers)
    assert not settings.items() & dataclasses.asdict(type(rule)()).items()
    fresh = tfls.LossScaler(type(rule)()).state.by_name
    same = [name for name in fresh.keys() & values.keys() if fresh[name].numpy() == values[name]]
    assert set(same) <= {"format_version"}


@each_golden
def test_golden_loads_and_goes_on_as_it_did(folder):
    rule, facts = rule_of(folder), facts_of(folder)
    assert json.loads((folder / "config.json").read_text()).items() <= rule.to_config().items()
    scaler = tfls.LossScaler(rule)
    status = tf.train.Checkpoint(scaler=scaler).read(str(folder / "state"))
    for name, variable in scaler.state.by_name.items():
        if variable.shape.rank:
            assert variable.numpy().tolist() == record_of(variable), name
        elif name in facts["values"]:
            assert variable.numpy() == facts["values"][name], name
    report = scaler.report()
    assert (report.steps, report.skipped_steps, report.last_skip.step) == (1009, 37, 997)
    # Adaptive alone may change its fields and its scales between releases.
    if isinstance(rule, tfls.Adaptive):
        status.expect_partial()
    else:
        status.assert_consumed()
        assert next_scales(rule, folder) == pytest.approx(facts["next_scales"], rel=1e-6)
