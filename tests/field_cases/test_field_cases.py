"""What goes wrong for people who use loss scaling: each row, through each entry point.

The v1 wrapper runs every row in a Session, and those about Estimators in an Estimator too.
"""

import functools
import inspect
import math
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import field_entries as entries
import field_problems as problems
import field_serving
import numpy as np
import pytest
import tensorflow as tf
from frameworks import DEFAULT_KERAS, KERAS_VERSIONS, adapter_of, needs_estimator, needs_keras_3

import tf_lossscale as tfls
from tf_lossscale.gradients import library

INF, NAN = math.inf, math.nan
CLEAN, OVERFLOW = [0.5, -0.25], [0.5, 60000.0]
ADAMW = {"kind": "adamw", "learning_rate": 0.125}

#: Each under the public name by which a user gets there.
ENTRY_POINTS = {
    "LossScaler": (entries.Minimize, ()),
    "rewrite": (entries.Rewrite, ()),
    "enable_graph_rewrite": (entries.Registered, ()),
    "rewrite_model": (entries.RewriteModel, ()),
    "keras.LossScaleOptimizer": (entries.Keras3, needs_keras_3),
    "tf_keras.LossScaleOptimizer": (entries.Keras2, ()),
    "v1.LossScaleOptimizer": (entries.V1InSession, ()),
    "v1.rewrite_graph": (entries.RewriteGraph, ()),
    "v1.rewrite_model_fn": (entries.RewriteModelFn, needs_estimator),
}
GRAPHS = tuple(name for name in ENTRY_POINTS if name.startswith("v1."))
EAGER = tuple(name for name in ENTRY_POINTS if name not in GRAPHS)
WITHOUT_KERAS_3 = tuple(n for n, (kind, _) in ENTRY_POINTS.items() if kind.keras_version != 3)
WITHOUT_FIT = tuple(
    n for n, (kind, _) in ENTRY_POINTS.items() if not hasattr(kind, "loaded_scaler")
)

#: For a row, the entry points that it does not apply to, and why.
EXEMPTIONS = {
    "test_inner_loss_scale_factor": (WITHOUT_KERAS_3, "only Keras 3 has loss_scale_factor"),
    "test_reduce_lr_on_plateau": (GRAPHS, "Sessions have no Keras callbacks"),
    "test_nan_row_stays_out_of_the_epochs_loss": (WITHOUT_FIT, "the metrics are the user's own"),
    "test_constant_gradient_with_ref_variables": (EAGER, "only Sessions have ref variables"),
    "test_train_evaluate_train_with_a_graph_each": (EAGER, "only Sessions have separate graphs"),
}
ALSO_IN_AN_ESTIMATOR = (
    "test_inf_under_value_clipping_is_skipped",
    "test_export_loads_in_a_process_that_never_imports_us",
    "test_training_that_overflows_for_ever_ends",
    "test_train_evaluate_train_with_a_graph_each",
    "test_checkpoint_from_before_scaling_loads_with_a_fresh_scaler",
)

pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")


def pytest_generate_tests(metafunc):
    if "kind" not in metafunc.fixturenames:
        return
    exempt, reason = EXEMPTIONS.get(metafunc.function.__name__, ((), ""))
    skip = pytest.mark.skip(reason=f"exempt: {reason}")
    columns = [
        pytest.param(kind, id=name, marks=skip if name in exempt else marks)
        for name, (kind, marks) in ENTRY_POINTS.items()
    ]
    if metafunc.function.__name__ in ALSO_IN_AN_ESTIMATOR:
        columns.append(
            pytest.param(entries.V1InEstimator, id="v1_estimator", marks=needs_estimator)
        )
    metafunc.parametrize("kind", columns)


def test_every_exemption_names_a_row_and_entry_points():
    assert {*EXEMPTIONS, *ALSO_IN_AN_ESTIMATOR} <= globals().keys()
    assert all(set(exempt) < set(ENTRY_POINTS) for exempt, _ in EXEMPTIONS.values())


def test_every_entry_point_is_listed():
    """An entry point is a public name that takes a rule, or a scaler with `protect`."""
    found = set()
    for module in (tfls, tfls.v1, *map(adapter_of, KERAS_VERSIONS)):
        for name in module.__all__:
            one = getattr(module, name)
            takes = inspect.signature(one.__init__ if inspect.isclass(one) else one).parameters
            if "rule" in takes or "protect" in takes:
                found.add(f"{module.__name__}.{name}".removeprefix("tf_lossscale."))
    # `rewrite_model` is one function for both Keras versions, and runs on this TensorFlow's own.
    found = {
        name.removeprefix("tf_").removeprefix("keras.") if "_model" in name else name
        for name in found
    }
    absent = {"keras.LossScaleOptimizer"} if DEFAULT_KERAS == 2 else set()
    assert found - {"register_rule"} == ENTRY_POINTS.keys() - absent


@pytest.fixture
def make(kind, tmp_path):
    def make(problem=problems.Problem, rule=None, *, directory="run", **settings):
        return kind(tmp_path / directory, problem(), rule, **settings)

    return make


def other_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


server = pytest.fixture(other_process, scope="module", name="server")
successor = pytest.fixture(other_process, scope="module", name="successor")


def updates(steps):
    return np.diff([[0.0] * len(steps[0].w)] + [step.w for step in steps], axis=0).tolist()


def bad_gradients(step):
    return {name.split("/")[-1]: kind for name, kind in step.report.last_skip.variables.items()}


# The scale collapses, and nothing says why.


def test_nan_batches_leave_the_scale_alone(make):
    *bad, clean = make(observed=(99, 100, 300, 301)).train([[NAN, 1.0]] * 300 + [CLEAN])
    assert {(step.report.scale, *step.w) for step in bad} == {(2.0**15, 0.0, 0.0)}
    assert [step.report.stalled for step in bad] == [False, True, True]
    assert (bad[-1].report.skipped_steps, bad[-1].report.last_skip.cause) == (
        300,
        "non_finite_loss",
    )
    assert "forward pass is broken" in str(bad[-1].report)
    assert (clean.w, clean.report.stalled) == ([-0.5, 0.25], False)


def test_gradients_that_fit_only_below_1_train_with_a_lower_floor(make):
    rule = tfls.Backoff(initial_scale=1, min_scale=2**-10)
    last = make(problems.Steep, rule).train([CLEAN] * 8)[-1]
    assert (last.report.scale, last.report.skipped_steps, last.w) == (1 / 64, 6, [-1.0, 0.5])


def test_gradients_that_fit_only_below_1_stall_at_a_floor_of_1(make):
    entry = make(problems.Steep, tfls.Backoff(initial_scale=2), options={"patience": 3})
    last = entry.train([CLEAN] * 4)[-1]
    assert (last.report.stalled, last.w) == (True, [0.0, 0.0])
    assert "Lower the floor" in str(last.report)


def test_report_names_the_bad_variables_after_clean_steps(make):
    last = make(problems.SpoiltInBackwardPass).train([[1, INF, 1, NAN, 1], [1] * 5, [1] * 5])[-1]
    assert bad_gradients(last) == {"w1": "inf", "w3": "nan"}
    assert "w1 (inf)" in str(last.report)
    assert "w3 (nan)" in str(last.report)


# Scaling missing, doubled or misordered.


def test_step_that_never_scales_the_loss(make, kind):
    if kind.scales_by_itself:
        # A gradient of 2^-26 is lost in float16, unless the loss is scaled.
        entry = make(problems.Faint, forgetful=True)
        assert entry.train([[1.0, 1.0]])[-1].w == [-(2.0**-26)] * 2
    else:
        with pytest.raises(ValueError, match=f"Call `{kind.scale_call}`"):
            make(forgetful=True).train([CLEAN])


@pytest.mark.parametrize(
    ("clipping", "clip"),
    [
        ("clipnorm", lambda g: np.r_[g[:2] / np.linalg.norm(g[:2]), np.sign(g[2])] / 2),
        ("global_clipnorm", lambda g: g / np.linalg.norm(g) / 2),
        ("clipvalue", lambda g: np.clip(g, -0.5, 0.5)),
    ],
    ids=["clipnorm", "global_clipnorm", "clipvalue"],
)
def test_clipping_and_l2_give_the_same_update_at_any_scale(make, clipping, clip):
    rule = tfls.Backoff(initial_scale=1, growth_interval=1, growth_factor=2**15)
    w, x = np.float64([1, -2, 4]), [0.5, 0.25, 0.125]
    steps = make(problems.Regularized, rule, optimizer={clipping: 0.5}).train([x, x])
    assert steps[0].report.scale == 2**15
    for step in steps:
        w -= clip(x + w / 4)
        np.testing.assert_allclose(step.w, w, atol=1e-6)


def test_inf_under_value_clipping_is_skipped(make):
    (step,) = make(optimizer={"clipvalue": 0.5}).train([OVERFLOW])
    assert (step.w, step.report.skipped_steps, bad_gradients(step)) == ([0, 0], 1, {"w": "inf"})


def check_constant_gradient(make, **settings):
    rule = tfls.Backoff(initial_scale=1, growth_interval=1)
    steps = make(rule=rule, **settings).train([CLEAN] * 12)
    assert updates(steps) == [[-0.5, 0.25]] * 12
    assert [step.report.scale for step in steps] == [2.0**n for n in range(1, 13)]


def test_constant_gradient_gives_equal_updates_while_the_scale_grows(make):
    check_constant_gradient(make)


def test_constant_gradient_with_ref_variables(make):
    check_constant_gradient(make, ref_variables=True)


ONE_SCALER = "one scaler|scale[ds] (the loss )?(already|itself)|already scale"


@pytest.mark.parametrize("wrapper", ["wrap", "built_in"])
def test_wrapping_twice_is_refused(make, kind, wrapper):
    wrap = getattr(kind.__new__(kind), wrapper)
    if kind is entries.RewriteModel and wrapper == "built_in":  # It is taken off.
        assert updates(make(inner=wrap).train([CLEAN])) == [[-0.5, 0.25]]
        return
    with pytest.raises((ValueError, tfls.RewriteError), match=ONE_SCALER):
        make(inner=wrap).train([CLEAN])


def test_inner_loss_scale_factor(make, kind):
    settings = {"optimizer": {"loss_scale_factor": 4.0}}
    if kind in (entries.Rewrite, entries.Registered):
        # To a graph the factor is part of the model, and the one scaler backs off to suit it.
        assert updates(make(**settings).train([CLEAN] * 3)) == [[0, 0], [0, 0], [-0.5, 0.25]]
    else:
        with pytest.raises(ValueError, match="loss_scale_factor"):
            make(**settings).train([CLEAN])


def test_rewriting_a_scaled_graph_is_refused(make, kind):
    if kind is entries.Registered:  # It leaves a rewritten function to its own scaler.
        (step,) = make(rewritten=True).train([CLEAN])
        assert (step.w, step.report.steps) == ([-0.5, 0.25], 0)
        return
    with pytest.raises(tfls.RewriteError, match=ONE_SCALER):
        make(rewritten=True).train([CLEAN])


def test_only_the_discriminator_overflows(make, kind):
    last = make(problems.Adversaries).train([CLEAN, OVERFLOW, CLEAN])[-1]
    assert (last.weights["generator"], last.weights["discriminator"]) == ([-1.5], [0.5])
    states = [(report.steps, report.skipped_steps, report.scale) for report in last.reports]
    generator = [(3, 0, 2**15)] if kind.has_a_scaler_for_each_optimizer else []
    assert states == [*generator, (3, 1, 2**14)]


def test_gradient_penalty_matches_float32(make):
    x, (w,) = np.float64([0.75, 1.5]), [value for _, value in problems.Penalty.initial]
    slope = 1 - np.tanh(w * x) ** 2
    expected = 2 * w * slope**2 * (1 - 2 * w * x * np.tanh(w * x))
    entry = make(problems.Penalty, optimizer={"learning_rate": 1 / problems.Penalty.weight})
    np.testing.assert_allclose(w - entry.train([x])[-1].w, expected, rtol=1e-2)


# The compiled op will not load, serve or compile.


def test_unusable_library_warns_once_and_changes_no_number(make, tmp_path, monkeypatch):
    broken = tmp_path / library.PATH.name
    broken.write_bytes(library.PATH.read_bytes()[:4096])
    monkeypatch.delenv("TF_LOSSSCALE_BACKEND", raising=False)
    monkeypatch.setattr(library, "PATH", broken)
    monkeypatch.setattr(library, "attempt", functools.cache(library.attempt.__wrapped__))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        entry = make()
        steps = entry.train([CLEAN, OVERFLOW, CLEAN])
    assert sum(str(broken) in str(warning.message) for warning in caught) == 1
    assert not any(name.startswith("Tfls") for name in op_types(entry))
    assert updates(steps) == [[-0.5, 0.25], [0, 0], [-0.5, 0.25]]
    assert (steps[-1].report.scale, steps[-1].amax) == (2**14, 0.5)


def op_types(entry):
    """The ops that run. A serialized graph has stock ops in place of ours, but shows branches."""
    functions = [one for graph in entry.graphs for one in graph.as_graph_def().library.function]
    live = {op.type for graph in entry.graphs for op in graph.get_operations()}
    return live | {node.op for function in functions for node in function.node_def}


def test_export_loads_in_a_process_that_never_imports_us(make, server):
    entry = make()
    entry.train([CLEAN, OVERFLOW])
    assert tfls.backend() == "stock" or "TflsUnscale" in op_types(entry)
    path = entry.export()
    assert b"Tfls" not in (Path(path) / "saved_model.pb").read_bytes()
    assert server.submit(field_serving.serve, path, [4.0, 2.0]).result(120) == -1.5


def test_traced_function_is_called_from_a_compiled_one(make, kind):
    if not issubclass(kind, entries.EagerEntry):
        assert make(problems.Checking).train([CLEAN])[-1].w == [-0.5, 0.25]
        return
    entry = make()
    with entry.session():
        entry.function(tf.constant(CLEAN))
    compiled = tf.function(lambda x: entry.function(x), jit_compile=True, autograph=False)
    for x in (OVERFLOW, CLEAN):
        compiled(tf.constant(x))
    last = entry.observe()
    assert (last.w, last.report.skipped_steps) == ([-1.0, 0.5], 1)


# The wrapper breaks its optimizer.


def check_as_the_bare_optimizer(make, optimizer, fit=lambda entry: {}):
    batches = np.random.default_rng(0).integers(1, 9, (4, 2)) / 8
    runs = []
    for scaled in (True, False):
        entry = make(optimizer=optimizer, scaled=scaled, directory=str(scaled))
        runs.append([step.bits for step in entry.train(batches, **fit(entry))])
    assert runs[0] == runs[1]
    assert len(set(map(tuple, runs[0]))) == len(runs[0])


def test_reduce_lr_on_plateau(make):
    entry = make()
    callbacks = entry.keras.callbacks
    plateau = callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(loss=1.0))
    reduce = callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1)
    steps = entry.train([CLEAN], callbacks=[plateau, reduce], epochs=4)
    assert [update[0] for update in updates(steps)] == [-0.5, -0.5, -0.25, -0.125]


def test_schedule_ema_and_iterations_are_as_on_the_bare_optimizer(make):
    def fit(entry):
        if entry.keras_version != 3:
            return {}
        return {"callbacks": [entry.keras.callbacks.SwapEMAWeights(True)], "epochs": 2}

    check_as_the_bare_optimizer(make, {"schedule": True, "use_ema": True}, fit)


def test_accumulation_is_as_on_the_bare_optimizer(make):
    check_as_the_bare_optimizer(make, {"accumulate": True})


def test_clipnorm_on_the_wrapper_is_forwarded_or_refused(make, kind):
    with pytest.raises(TypeError, match="clipnorm"):
        make(options={"clipnorm": 0.25}).train([CLEAN])
    if issubclass(kind, entries.KerasWrapper):
        entry = make()
        entry.model.optimizer.clipnorm = 0.25
        assert entry.train([[1.0, 0.0]])[-1].w == [-0.25, 0.0]


# The check is wrong.


@pytest.mark.parametrize("jit", [False, True], ids=["plain", "xla"])
def test_one_nan_is_found_at_sizes_around_each_vector_width(make, jit):
    sizes, batches, culprits = problems.AroundVectorWidths.sizes, [], []
    for at, size in enumerate(sizes):
        for position in (0, size // 2, size - 1):
            batches.append(np.ones(sum(sizes)))
            batches[-1][sum(sizes[:at]) + position] = NAN
            culprits.append({f"w{at}": "nan"})
    steps = make(problems.AroundVectorWidths, jit=jit).train(batches)
    assert [bad_gradients(step) for step in steps] == culprits
    assert (steps[-1].report.skipped_steps, set(steps[-1].w)) == (len(batches), {0.0})


def test_a_million_large_float16_values_are_finite(make):
    (step,) = make(problems.Million, 1).train([[60000.0]])
    assert (step.report.skipped_steps, step.amax) == (0, 60000.0)
    assert (step.weights["w"] == -60000.0).all()


def test_assorted_gradients_keep_their_order_and_sparsity(make):
    entry = make(problems.Assorted, tfls.Backoff(initial_scale=2**20))
    (step,) = entry.train([[0.5, 0.25, 0.125]])
    assert {name: value.ravel().tolist() for name, value in step.weights.items()} == {
        "unused": [1.0],
        "empty": [],
        "table": [0.0, 0.0, -0.5, 0.0],
        "wide": [-0.25],
        "w": [-0.125],
    }
    assert any(name.startswith("ResourceScatter") for name in op_types(entry))
    assert "UnsortedSegmentSum" not in op_types(entry) or entry.keras_version == 2


def test_no_gradient_at_all_is_a_clear_error(make):
    with pytest.raises(ValueError, match="No gradients provided"):
        make(problems.Disconnected).train([CLEAN])


# Skips are invisible.


def test_skips_are_counted_with_several_steps_per_execution(make):
    batches = [CLEAN, OVERFLOW, CLEAN, CLEAN, OVERFLOW, CLEAN, CLEAN]
    last = make().train(batches, steps_per_execution=3)[-1]
    assert (last.report.steps, last.report.skipped_steps, last.w) == (7, 2, [-2.5, 1.25])


def test_49_skips_in_50_are_a_stall(make):
    batches = ([CLEAN] + [[NAN, 1.0]] * 49) * 4
    steps = make(options={"patience": 50}, observed=(50, 100, 200)).train(batches)
    assert [step.report.stalled for step in steps] == [False, False, True]


def test_training_that_overflows_for_ever_ends(make):
    steps = make().train([OVERFLOW] * 10)
    assert (len(steps), steps[-1].report.skipped_steps, steps[-1].w) == (10, 10, [0.0, 0.0])


# The rule misbehaves.


def test_500_zero_gradients_leave_a_finite_scale(make):
    steps = make(problems.Wide, tfls.Backoff(growth_interval=1), observed=(500, 501)).train(
        [[0, 0]] * 500 + [CLEAN]
    )
    assert all(0 < step.report.scale < INF for step in steps)
    assert (steps[-1].report.skipped_steps, steps[-1].w) == (0, [-0.5, 0.25])


# A skip still does damage.


def test_overflow_leaves_adamw_bit_identical(make):
    steps = make(optimizer=ADAMW).train([CLEAN] * 3 + [OVERFLOW, CLEAN])
    assert len(steps[2].slots) >= 3, "Two moments, and what the bias correction reads."
    assert steps[1].bits != steps[2].bits == steps[3].bits != steps[4].bits


@pytest.mark.parametrize("protect", [False, True], ids=["by_default", "protected"])
def test_inf_stays_out_of_batch_normalization(make, protect):
    steps = make(problems.Normalized, protect=protect).train([CLEAN, [INF, 1.0], CLEAN])
    first, skipped, last = (np.concatenate(step.statistics).tolist() for step in steps)
    assert first == skipped != last
    assert (np.isfinite(last).all(), steps[-1].report.skipped_steps) == (True, 1)


def test_nan_row_stays_out_of_the_epochs_loss(make):
    entry = make(problems.Regression, optimizer={"learning_rate": 0.0})
    history = entry.keras.callbacks.History()
    entry.train([[2.0, 0.0], [NAN, 1.0], [0.0, 0.0]], callbacks=[history], epochs=2)
    assert history.history["loss"] == [1.5, 1.5]


def test_overflow_in_micro_batch_2_of_4_leaves_the_accumulator_clean(make):
    steps = make(optimizer={"accumulate": True}).train([CLEAN, OVERFLOW] + [CLEAN] * 7)
    assert steps[0].bits == steps[1].bits
    moved = {at: update for at, update in enumerate(updates(steps)) if any(update)}
    assert moved == {4: [-0.5, 0.25], 8: [-0.5, 0.25]}


# State is lost.

RESTLESS = {"rule": tfls.Backoff(initial_scale=2**12, growth_interval=3), "optimizer": ADAMW}
FIFTY = np.random.default_rng(1).normal(size=(50, 2))


def test_23_steps_and_27_in_a_new_process_equal_50(make, kind, successor):
    whole = make(problems.Regression, directory="whole", **RESTLESS).train(FIFTY)
    assert 0 < whole[22].report.skipped_steps < whole[-1].report.skipped_steps
    first = make(problems.Regression, **RESTLESS)
    first.train(FIFTY[:23])
    first.save(whole_model=True)
    settings = {"directory": first.directory, "problem": first.problem, **RESTLESS}
    rest = successor.submit(entries.resume, kind, settings, FIFTY[23:]).result(240)
    assert [step.bits for step in rest] == [step.bits for step in whole[23:]]
    assert [step.report.scale for step in rest] == [step.report.scale for step in whole[23:]]
    assert rest[-1].report == whole[-1].report


def test_restore_before_the_optimizer_is_built_gives_the_right_update(make):
    first = make()
    assert first.train([OVERFLOW] * 8)[-1].report.scale == 2**7
    first.save()
    second = make()
    second.load()
    (step,) = second.train([CLEAN])
    assert (step.w, step.report.scale, step.report.steps) == ([-0.5, 0.25], 2**7, 9)


def test_train_evaluate_train_with_a_graph_each(make):
    entry = make()
    entry.train([CLEAN, OVERFLOW])
    assert entry.evaluate([4.0, 2.0]) == -1.5
    (step,) = entry.train([CLEAN])
    assert (step.w, step.report.scale, step.report.steps) == ([-1.0, 0.5], 2**14, 3)
    assert len(set(entry.graphs)) == 3


def test_checkpoint_from_before_scaling_loads_with_a_fresh_scaler(make):
    before = make(optimizer=ADAMW, scaled=False)
    saved = before.train([CLEAN] * 2)[-1]
    before.save()
    after = make(optimizer=ADAMW)
    after.load()
    skipped, applied = after.train([OVERFLOW, CLEAN])
    assert skipped.bits == saved.bits != applied.bits
    assert (applied.report.steps, applied.report.scale) == (2, 2**14)
