"""The files of a model that went through `rewrite_model`."""

import contextlib
import json
import zipfile

import numpy as np
import pytest
import tensorflow as tf
from frameworks import KERAS_VERSIONS, needs_keras_3
from keras_models import BROKEN, Kit, X, Y, bits, fit, kit, state  # noqa: F401

import tf_lossscale as tfls

# ruff: noqa: F811 (`kit` is a fixture)

RULE = tfls.Backoff(initial_scale=8, growth_interval=3)


def whole_state(model):
    return state(model) + bits(model._tfls_scaler.state.by_name.values())


def rewritten(kit):
    model = kit.plain()
    kit.rewrite_model(model, RULE, patience=7)
    return model


class Saved:
    """A float16 run's files after three steps, and its state then and after two more."""

    def __init__(self, kit, folder):
        self.kit, self.path = kit, lambda name: str(folder / name)
        model = rewritten(kit)
        keep = kit.keras.callbacks.ModelCheckpoint(self.path("callback.keras"))
        fit(model, [X, BROKEN, X * 2], keep)
        model.save_weights(self.path("a.weights.h5"))
        kit.keras.saving.save_model(model, self.path("a.keras"))
        tf.train.Checkpoint(model=model).write(self.path("checkpoint"))
        self.then, self.prediction = whole_state(model), model(X).numpy()
        fit(model, [X * 3, X])
        self.later = whole_state(model)
        assert model._tfls_scaler.report().scale == 16


@pytest.fixture(scope="module", params=KERAS_VERSIONS, ids=lambda version: f"keras{version}")
def saved(request, tmp_path_factory):
    kit = Kit(request.param)
    with kit.mixed_float16():
        return Saved(kit, tmp_path_factory.mktemp("saved"))


@pytest.mark.parametrize("name", ["a.weights.h5", "checkpoint", "callback.keras"])
def test_run_resumes_bit_identically(saved, name, recwarn, caplog):
    kit = saved.kit
    with kit.mixed_float16():
        if name == "callback.keras":
            model = kit.keras.models.load_model(saved.path(name))
            scaler = kit.rewrite_model(model)
            assert (scaler.rule, scaler.patience) == (RULE, 7)
            assert (
                model.optimizer.name.lower().startswith("adam") and "." not in model.optimizer.name
            )
        else:
            model = rewritten(kit)
            if name == "checkpoint":
                tf.train.Checkpoint(model=model).read(saved.path(name))
            else:
                model.load_weights(saved.path(name))
    fit(model, [X * 3, X])
    # The last of the scaler's variables but these two are hashes of the model's names.
    names = [at for at, key in enumerate(model._tfls_scaler.state.by_name) if "names" in key]
    skipped = {len(state(model)) + at for at in names}
    same = [a == b for a, b in zip(whole_state(model), saved.later, strict=True)]
    assert {at for at, equal in enumerate(same) if not equal} <= skipped
    assert "Skipping" not in caplog.text + "".join(str(one.message) for one in recwarn)


def test_load_weights_takes_a_keras_file(saved):
    with saved.kit.mixed_float16():
        model = rewritten(saved.kit)
    model.load_weights(saved.path("a.keras"))
    assert whole_state(model) == saved.then


def test_file_names_only_keras_and_loads_as_a_model_that_keras_scales(saved):
    kit = saved.kit
    config = zipfile.ZipFile(saved.path("a.keras")).read("config.json")
    modules = []
    json.loads(config, object_hook=lambda entry: modules.append(entry.get("module")))
    assert {module.split(".")[0] for module in modules if module} <= {"keras", "tf_keras"}
    with kit.mixed_float16():
        model = kit.keras.models.load_model(saved.path("a.keras"))
    np.testing.assert_array_equal(model(X), saved.prediction)
    assert isinstance(model.optimizer, kit.keras.mixed_precision.LossScaleOptimizer)
    assert model.optimizer.iterations.numpy() == 2

    # Once it has trained on, the saved scaler is out of date, and the wrapper's scale is taken.
    model.run_eagerly = True
    model.train_on_batch(X / 64, Y / 64)
    model.run_eagerly = False
    report = kit.rewrite_model(model).report()
    assert (report.steps, report.scale) == (0, 8 if kit.version == 3 else 2**15)


@pytest.mark.parametrize("legacy", [False, True], ids=["new", "legacy"])
def test_wrapper_that_the_user_chose_comes_back_under_any_policy(kit, tmp_path, legacy):
    if legacy and kit.version == 3:
        pytest.skip("Only Keras 2 has legacy optimizers.")
    wrap, path = kit.keras.mixed_precision.LossScaleOptimizer, str(tmp_path / "a.keras")
    inner = (kit.optimizers.legacy if legacy else kit.optimizers).SGD(0.125)
    with kit.mixed_float16():
        model = kit.plain(wrap(inner, initial_scale=512.0))
    kit.rewrite_model(model)
    model.train_on_batch(X, Y)
    model.save(path)
    loaded = kit.keras.models.load_model(path)
    assert isinstance(loaded.optimizer, wrap) and loaded.optimizer.initial_scale == 512
    assert kit.rewrite_model(loaded).report().steps == 1


@pytest.mark.parametrize("mixed", [False, True], ids=["bare", "wrapped"])
@pytest.mark.parametrize("name", ["a.weights.h5", "checkpoint"])
def test_file_from_before_scaling_gives_the_optimizer_and_no_counts(kit, tmp_path, name, mixed):
    inner, path = kit.optimizers.Adam(0.125), str(tmp_path / name)
    wrap = kit.keras.mixed_precision.LossScaleOptimizer
    before = kit.plain(wrap(inner, initial_scale=8.0) if mixed else inner, run_eagerly=True)
    before.train_on_batch(X, Y)
    model = rewritten(kit)
    if name == "checkpoint":
        path = tf.train.Checkpoint(model=before, optimizer=before.optimizer).write(path)
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(path).expect_partial()
        model.optimizer.build(model.trainable_variables)
    else:
        before.save_weights(path)
        model._tfls_scaler.update(tfls.GradientStats.from_amax(np.inf))
        model.load_weights(path)
    assert state(model) == bits([*before.weights, *inner.variables])
    report = model._tfls_scaler.report()
    assert (report.steps, report.scale) == (0, 8)


@needs_keras_3
@pytest.mark.parametrize("route", ["rewritten", "wrapper"])
def test_file_of_a_wrapper_that_was_never_built_gives_its_optimizers_rate(tmp_path, route):
    kit, path = Kit(3), str(tmp_path / "a.weights.h5")
    with kit.mixed_float16():
        kit.plain(kit.optimizers.RMSprop(0.25)).save_weights(path)
    inner = kit.optimizers.RMSprop(0.5)
    model = kit.plain(inner if route == "rewritten" else kit.wrap(inner, RULE))
    scaler = kit.rewrite_model(model, RULE) if route == "rewritten" else model.optimizer.scaler
    model.load_weights(path)
    assert (inner.learning_rate.numpy(), inner.built, scaler.report().scale) == (0.25, False, 8)


@needs_keras_3
@pytest.mark.parametrize("unused_is_built", [False, True])
def test_scale_of_a_wrapper_in_an_attribute_is_taken_from_a_file(tmp_path, unused_is_built):
    kit, path = Kit(3), str(tmp_path / "a.weights.h5")
    wrapper = kit.keras.optimizers.LossScaleOptimizer(kit.optimizers.Adam(), initial_scale=2.0**16)
    with kit.mixed_float16():
        before, model = map(kit.with_own_optimizer, (wrapper, kit.optimizers.Adam()))
    if unused_is_built:
        before.optimizer.build(before.trainable_variables)
    before.train_on_batch(X / 64, Y / 64)
    before.save_weights(path)
    scaler = kit.rewrite_model(model)
    model.load_weights(path)
    model.own.build(model.trainable_variables)
    assert scaler.report().scale == 2**16
    assert bits(model.own.variables) == bits(wrapper.inner_optimizer.variables)


def test_backup_and_restore_resumes_bit_identically(kit, tmp_path):
    class Interrupt(kit.keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise KeyboardInterrupt

    def run(*callbacks):
        model = rewritten(kit)
        fit(model, [X, BROKEN, X * 2], *callbacks, epochs=2)
        report = model._tfls_scaler.report()
        return state(model), report.steps, report.skipped_steps, report.scale

    backup = lambda: kit.keras.callbacks.BackupAndRestore(str(tmp_path))  # noqa: E731
    with pytest.raises(KeyboardInterrupt):
        run(backup(), Interrupt())
    assert run(backup()) == run()


@pytest.mark.parametrize("route", ["weights", "saved_again", "backup", "replicas"])
def test_optimizer_in_an_attribute_resumes_though_it_is_not_built(kit, tmp_path, route):
    replicas = route == "replicas"
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]) if replicas else None

    def new():
        with strategy.scope() if replicas else contextlib.nullcontext():
            model = kit.with_own_optimizer(kit.optimizers.Adam(0.125))
        kit.rewrite_model(model, RULE)
        return model

    model, resumed, path = new(), new(), str(tmp_path / "a.weights.h5")
    if route == "backup":

        def interrupt(epoch, logs):
            if epoch:
                raise KeyboardInterrupt

        backup = lambda: kit.keras.callbacks.BackupAndRestore(str(tmp_path))  # noqa: E731
        stop = kit.keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)
        with pytest.raises(KeyboardInterrupt):
            fit(new(), [X, X * 2], backup(), stop, epochs=2)
        fit(model, [X, X * 2], epochs=2)
        fit(resumed, [X, X * 2], backup(), epochs=2)
    else:
        fit(model, [X, X * 2])
        model.save_weights(path)
        resumed.load_weights(path)
        if route == "saved_again":
            resumed.save_weights(path)
            resumed = new()
            resumed.load_weights(path)
        for one in (model, resumed):
            fit(one, [X * 3, X])
    assert bits([*resumed.net.weights, *resumed.own.variables]) == bits(
        [*model.net.weights, *model.own.variables]
    )


def test_keras_2_resumes_from_a_saved_model(tmp_path):
    kit = Kit(2)
    model = rewritten(kit)
    fit(model, [X, BROKEN, X * 2])
    model.save(str(tmp_path))
    loaded = kit.keras.models.load_model(str(tmp_path))
    scaler = kit.rewrite_model(loaded, RULE)
    loaded.load_weights(str(tmp_path))
    for one in (model, loaded):
        fit(one, [X * 3, X])
    assert state(loaded) == state(model)
    assert (scaler.report().steps, scaler.report().scale) == (5, 16)


def test_export_serves(kit, tmp_path):
    model = rewritten(kit)
    model.train_on_batch(X, Y)
    model.export(str(tmp_path / "export"))
    served = tf.saved_model.load(str(tmp_path / "export"))
    np.testing.assert_array_equal(served.serve(X), model(X))
    if kit.version == 2:
        model.save(str(tmp_path / "whole"))
        loaded = kit.keras.models.load_model(str(tmp_path / "whole"))
        scaler = kit.rewrite_model(loaded, RULE)
        loaded.load_weights(str(tmp_path / "whole")).expect_partial()
        assert scaler.report().steps == 1
