"""The files of a model that went through `rewrite_model`."""

import contextlib
import copy
import json
import sys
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
    # That was the third clean step in a row, and only Keras 3's files hold the count.
    assert (report.steps, report.scale) == (0, 16 if kit.version == 3 else 8)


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


@pytest.mark.parametrize("name", ["Lion", "AdamW", "MultiOptimizer"])
def test_copy_has_keras_wrapper_at_the_scale_and_the_optimizer_as_it_was(kit, name, recwarn):
    if name != "MultiOptimizer":
        optimizer = getattr(kit.optimizers, name)(name="mine")
    elif kit.version == 3:
        parts = {".*bias": kit.optimizers.Adam()}
        parts = kit.optimizers.OptimizerMap(kit.optimizers.Adam(), parts)
        optimizer = kit.optimizers.MultiOptimizer(parts, name="mine")
    else:
        pytest.skip("Only Keras 3 has it.")
    model = kit.plain(optimizer)
    kit.rewrite_model(model, RULE).assign_scale(4)
    assert "LossScale" in model.get_compile_config()["optimizer"]["class_name"]
    model.train_on_batch(X, Y)
    twin = copy.deepcopy(model)
    assert isinstance(twin.optimizer, kit.keras.mixed_precision.LossScaleOptimizer)
    assert float(getattr(twin.optimizer, "dynamic_scale", twin.optimizer.initial_scale)) == 4
    assert kit.rewrite_model(twin).rule == RULE
    assert (whole_state(twin), twin.optimizer.name) == (whole_state(model), "mine")
    assert not [one for one in recwarn if "Skipping" in str(one.message)]


@needs_keras_3
@pytest.mark.parametrize("scales", [True, False])
def test_custom_step_is_loaded_under_keras_wrapper_only_if_it_scales_its_loss(tmp_path, scales):
    kit, path = Kit(3), str(tmp_path / "a.keras")

    class Custom(kit.keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
                loss = self.optimizer.scale_loss(loss) if scales else loss
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            return {"loss": loss}

    model = Custom([kit.keras.Input((3,)), kit.keras.layers.Dense(1)])
    model.compile("sgd")
    kit.rewrite_model(model, RULE)
    model.train_on_batch(X, Y)
    model.save(path)
    plain, resumed = (kit.keras.models.load_model(path, {"Custom": Custom}) for _ in range(2))
    assert (kit.rewrite_model(resumed).rule, whole_state(resumed)) == (RULE, whole_state(model))
    assert hasattr(plain.optimizer, "inner_optimizer") == scales
    with contextlib.nullcontext() if scales else pytest.warns(match="without loss scaling"):
        plain.train_on_batch(X, Y)
    model.train_on_batch(X, Y)
    assert bits(plain.weights) == bits(model.weights)


def test_optimizer_in_a_compile_config_of_the_models_own_gets_its_wrapper_back(kit, tmp_path):
    saving, path = kit.keras.saving, str(tmp_path / "a.keras")

    class Custom(kit.keras.Sequential):
        def compile(self, own):
            super().compile()
            self.own = own

        def get_compile_config(self):
            return {"own": saving.serialize_keras_object(self.own)}

        def compile_from_config(self, config):
            self.compile(saving.deserialize_keras_object(config["own"]))

    model = Custom([kit.keras.Input((3,)), kit.keras.layers.Dense(1)])
    model.compile(kit.keras.mixed_precision.LossScaleOptimizer(kit.optimizers.Adam()))
    kit.rewrite_model(model, RULE).assign_scale(4)
    model.save(path)
    loaded = kit.keras.models.load_model(path, {"Custom": Custom})
    assert loaded.own.initial_scale == 4
    assert kit.rewrite_model(loaded).rule == RULE


@pytest.mark.parametrize("name", ["a.keras", "a.weights.h5"])
@pytest.mark.parametrize("mixed", [False, True], ids=["bare", "wrapped"])
def test_weights_that_are_loaded_before_rewrite_model_bring_all_state(saved, name, mixed):
    with saved.kit.mixed_float16() if mixed else contextlib.nullcontext():
        model = saved.kit.plain()
    model.load_weights(saved.path(name))
    saved.kit.rewrite_model(model, RULE)
    assert whole_state(model) == saved.then


def test_new_optimizer_after_loading_starts_a_fresh_scaler(saved):
    model = saved.kit.keras.models.load_model(saved.path("a.keras"))
    model.compile("sgd", "mse")
    assert saved.kit.rewrite_model(model).report().steps == 0


def test_checkpoint_from_before_scaling_is_consumed(kit, tmp_path):
    before, model = kit.plain(), rewritten(kit)
    path = tf.train.Checkpoint(model=before).write(str(tmp_path / "a"))
    tf.train.Checkpoint(model=model).read(path).assert_consumed()
    with pytest.raises(AssertionError, match="not bound"):
        tf.train.Checkpoint(model=model, scaler=tfls.LossScaler()).read(path).assert_consumed()


def test_keras_whose_files_cannot_be_reached_is_refused(kit, monkeypatch):
    package = kit.keras.Model.__module__.partition(".")[0]
    monkeypatch.delattr(sys.modules[f"{package}.src.saving.saving_lib"], "_save_state")
    with pytest.raises(RuntimeError, match="cannot put a scaler in the files"):
        rewritten(kit)


def test_export_serves(kit, tmp_path):
    model = rewritten(kit)
    model.train_on_batch(X, Y)
    model.export(str(tmp_path / "export"))
    served = tf.saved_model.load(str(tmp_path / "export"))
    np.testing.assert_array_equal(served.serve(X), model(X))
    names = tf.train.list_variables(str(tmp_path / "export/variables/variables"))
    assert not [name for name, _ in names if "scale" in name]


def test_keras_2_takes_a_saved_model_for_weights(tmp_path):
    model, loaded = rewritten(Kit(2)), rewritten(Kit(2))
    model.train_on_batch(X, Y)
    model.save(str(tmp_path))
    loaded.optimizer.build(loaded.trainable_variables)
    loaded.load_weights(str(tmp_path)).expect_partial()
    assert whole_state(loaded) == whole_state(model)
