"""23 steps, a save, a new process and 27 steps equal 50 steps. One process serves all cases."""

import json
import types
from pathlib import Path

import numpy as np
import pytest
from processes import run_script
from saved_exports import TRAINERS, Trainer, exported_graph, our_ops
from saved_runs import LENGTH, RULES, SAVED_AT, Run, batches, public_rules
from saved_ways import WAYS

import tf_lossscale as tfls

CASES = [(way, container) for way, (kind, _) in WAYS.items() for container in kind.containers]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """How each run ended here, where it never stopped, and in the process that resumed it."""
    directory = tmp_path_factory.mktemp("resuming")
    here, saved = {}, {"runs": {}, "exports": {}}
    for name, (kind, rule) in WAYS.items():
        run = kind(rule)
        run.train(0, SAVED_AT)
        here[f"scale {name}"] = run.scaler.report(run.session).scale
        for container in kind.containers:
            saved["runs"][f"{name} {container}"] = run.save(str(directory / f"{name}-{container}"))
        here[name] = run.train(SAVED_AT, LENGTH)
        assert run.scaler.report(run.session).skipped_steps >= 10
    for name, kind in TRAINERS.items():
        trainer, saved["exports"][name] = kind(name), str(directory / name)
        for at, batch in enumerate(batches()):
            if at == SAVED_AT:
                trainer.export(saved["exports"][name])
            here[f"export {name}"] = trainer.run(*batch)
    np.save(directory / "batches.npy", batches()[SAVED_AT:])
    (directory / "saved.json").write_text(json.dumps(saved))
    run_script(Path(__file__).with_name("resume_child.py"), directory, TF_LOSSSCALE_BACKEND="stock")
    there = json.loads((directory / "results.json").read_text())
    return types.SimpleNamespace(here=here, there=there, exports=saved["exports"])


def test_every_public_rule_is_resumed():
    assert {type(rule) for rule in RULES.values()} == public_rules()


@pytest.mark.parametrize(("way", "container"), CASES)
def test_run_resumed_on_the_stock_backend_is_bit_identical(both, way, container):
    assert both.there["backend"] == "stock"
    assert both.there[f"{way} {container}"] == both.here[way]
    low, high = WAYS[way][1].bounds
    if "scales" in both.here[way]:  # An Estimator shows only how it ended.
        assert len(set(both.here[way]["scales"])) > (0 if low == high else 2)


def test_rewritten_model_is_safe_at_its_scale_in_a_process_without_the_library(both):
    assert not both.there["imported"]
    scale = both.here["scale rewrite_model"]
    assert scale != WAYS["rewrite_model"][1].initial_scale
    assert both.there["without the library"] == {"scale": scale, "skips": True}


def test_checkpoint_of_a_rewritten_loop_is_consumed_in_a_process_without_the_library(both):
    assert both.there["consumed"] in range(10, SAVED_AT)


def test_importing_the_library_is_enough_for_weights_to_bring_their_scaler(both):
    assert both.there["early"] == SAVED_AT


def test_model_that_is_loaded_before_the_library_resumes_from_its_note(both):
    assert both.there["loaded before the import"] == both.here["rewrite_model"]


@pytest.mark.parametrize("name", TRAINERS)
def test_export_trains_on_in_a_process_that_never_imports_the_library(both, name):
    assert not our_ops(exported_graph(both.exports[name]))
    assert not both.there["imported"]
    assert both.there[f"export {name}"] == both.here[f"export {name}"]
    assert both.here[f"export {name}"]["skips"] >= 10


def test_exporting_leaves_the_fused_op_in_the_running_step(tmp_path):
    trainer = Trainer("nested")
    trainer.run(*batches()[0])
    trainer.export(str(tmp_path))
    assert bool(our_ops(trainer.graph())) == (tfls.backend() == "fused")


def test_checkpoint_of_the_stock_backend_resumes_on_the_default(both, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TF_LOSSSCALE_BACKEND", "stock")
        run = Run(RULES["log_max"])
        run.train(0, SAVED_AT)
    resumed = Run(RULES["log_max"], run.save(str(tmp_path / "stock")))
    assert resumed.train(SAVED_AT, LENGTH) == both.here["scaler-log_max"]
