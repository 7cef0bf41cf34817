"""The examples in the public names' docstrings give what they show."""

import doctest
import importlib
import inspect

import pytest
import tensorflow as tf
from api_list import public_things
from frameworks import HAS_ESTIMATOR, keras_of

import tf_lossscale as tfls
from tf_lossscale.rules import base

THINGS = dict(public_things())
# The last part of a name, so that one entry stands for each integration's.
MAIN_NAMES = {
    *("LossScaleOptimizer", "LossScaleMonitor", "rewrite_model", "rewrite_graph"),
    *("rewrite_model_fn", "load_rule", "rule_from_config", "register_rule", "import_state"),
    *("TraceWriter", "replay", "LossScaler", "rewrite", "autocast"),
}


def examples_of(name):
    """Those of a function, or of a class and its members."""
    finder = doctest.DocTestFinder()
    return [one for one in finder.find(THINGS[name], name, globs={}) if one.examples]


def names_for(name):
    """What an example may use without importing it. In an integration, that is its names too."""
    names = {"tf": tf, "tfls": tfls, "__name__": "__main__"}
    integration = name.partition(".")[0]
    if integration in ("keras", "tf_keras"):
        module = importlib.import_module(f"tf_lossscale.{integration}")
        names |= {public: getattr(module, public) for public in module.__all__}
        names["keras"] = keras_of(3 if integration == "keras" else 2)
    return names


def test_the_main_names_and_every_rule_have_an_example():
    rules = [
        name
        for name, thing in THINGS.items()
        if inspect.isclass(thing) and tfls.Rule in thing.__mro__[1:]
    ]
    main = [name for name in THINGS if name.rpartition(".")[2] in MAIN_NAMES]
    assert "Backoff" in rules and {name.rpartition(".")[2] for name in main} == MAIN_NAMES
    assert [name for name in [*rules, *main, "diagnose"] if not examples_of(name)] == []


@pytest.mark.parametrize("name", [*filter(examples_of, THINGS)])
def test_an_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(base, "_RULES", dict(base._RULES))
    for test in examples_of(name):
        if not HAS_ESTIMATOR and "tf.estimator" in test.docstring:
            pytest.skip("Estimators ended with 2.15")
        test.globs, failures = names_for(name), []
        doctest.DocTestRunner(verbose=False).run(test, out=failures.append)
        assert not failures, "".join(failures)
