"""Both Keras wrappers in Keras's own files."""

import copy

import pytest
import tensorflow as tf
from frameworks import needs_keras_3
from keras_models import BROKEN, Kit, X, Y, bits, kit, state  # noqa: F401

import tf_lossscale as tfls

# ruff: noqa: F811 (`kit` is a fixture)

RULE = tfls.Backoff(initial_scale=8, growth_interval=2)

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")


def trained(kit):
    model = kit.compiled(RULE, inner=kit.optimizers.AdamW(0.125), normalized=True)
    for x in (X, BROKEN, X * 2, X * 3):
        model.train_on_batch(x, Y)
    return model


@pytest.mark.parametrize("name", ["a.keras", "a.weights.h5", "checkpoint"])
def test_loaded_model_is_protected_at_once_and_goes_on_bit_identically(kit, tmp_path, name):
    model, path = trained(kit), str(tmp_path / name)
    if name == "a.keras":
        model.save(path)
        loaded = kit.keras.models.load_model(path)
    else:
        # This one has a past of its own, which the load has to replace.
        loaded = kit.compiled(RULE, inner=kit.optimizers.AdamW(0.125), normalized=True)
        loaded.train_on_batch(X * 7, Y)
        if name == "checkpoint":
            tf.train.Checkpoint(loaded).read(tf.train.Checkpoint(model).write(path))
        else:
            model.save_weights(path)
            loaded.load_weights(path)
    loaded.run_eagerly = True
    assert state(loaded) == state(model)
    weights = bits(model.weights)
    loaded.train_on_batch(BROKEN, Y)
    assert bits(loaded.weights) == weights
    model.train_on_batch(BROKEN, Y)
    for one in (model, loaded):
        one.train_on_batch(X, Y)
    assert bits(loaded.weights) == bits(model.weights)
    assert loaded.optimizer.scaler.report().scale == model.optimizer.scaler.report().scale == 32


def test_keras_2_keeps_the_state_in_a_legacy_h5_file(tmp_path):
    kit, path = Kit(2), str(tmp_path / "model.h5")
    model = trained(kit)
    model.save(path)
    assert state(kit.keras.models.load_model(path)) == state(model)


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("method", ["save", "save_weights"])
def test_a_legacy_h5_file_keeps_a_models_own_scaler(kit, tmp_path, method, by_name):
    if (kit.version, method) == (3, "save_weights"):
        pytest.skip("Keras 3 writes this format only for a whole model.")
    keras, path = kit.keras, str(tmp_path / "model.h5")
    layers = [[keras.Input([2]), keras.layers.Dense(1, name="only")] for _ in range(3)]
    model, loaded, bare = map(keras.Sequential, layers)
    model.scaler, loaded.scaler = tfls.LossScaler(RULE), tfls.LossScaler(RULE)
    for value in (1.0, float("inf"), 2.0):
        model.scaler.update(model.scaler.unscale([tf.constant(value)])[1])
    getattr(model, method)(path)
    for one in (loaded, bare):
        one.load_weights(path, by_name=by_name)
    assert loaded.scaler.report().skipped_steps == 1
    assert bits(loaded.scaler.variables) == bits(model.scaler.variables)
    getattr(bare, method)(path)
    loaded.load_weights(path, by_name=by_name)
    assert bits(loaded.scaler.variables) == bits(model.scaler.variables)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_legacy_h5_file_keeps_a_layers_scaler(kit, tmp_path, by_name):
    keras, path = kit.keras, str(tmp_path / "model.h5")
    saved, loaded = (keras.layers.Dense(1, name=name) for name in ("a", "a" if by_name else "b"))
    saved.scaler, loaded.scaler = tfls.LossScaler(RULE), tfls.LossScaler(RULE)
    saved.scaler.update(saved.scaler.unscale([tf.constant(float("inf"))])[1])
    keras.Sequential([keras.Input([2]), saved]).save(path)
    keras.Sequential([keras.Input([2]), loaded]).load_weights(path, by_name=by_name)
    assert loaded.scaler.report().skipped_steps == 1
    assert bits(loaded.scaler.variables) == bits(saved.scaler.variables)


def test_weights_set_behind_the_optimizers_back_are_not_undone_by_a_skip(kit):
    model = trained(kit)
    model.set_weights([value + 100 for value in model.get_weights()])
    weights, one_bad_feature = bits(model.weights), X.copy()
    one_bad_feature[0, 0] = float("inf")
    model.train_on_batch(one_bad_feature, Y)
    assert bits(model.weights) == weights


def test_values_set_by_hand_are_kept_after_refresh_protected(kit):
    model = trained(kit)
    model.set_weights([value + 1 for value in model.get_weights()])
    model.optimizer.refresh_protected()
    weights = bits(model.weights)
    model.train_on_batch(BROKEN, Y)
    assert bits(model.weights) == weights


@pytest.mark.parametrize("built_in", [False, True], ids=["bare", "built_in"])
def test_file_from_before_the_move_gives_its_optimizer_state(kit, tmp_path, built_in):
    before, inner, path = kit.model(), kit.optimizers.Adam(0.125), str(tmp_path / "a.weights.h5")
    wrap = kit.keras.mixed_precision.LossScaleOptimizer
    before.compile(wrap(inner, initial_scale=64.0) if built_in else inner, "mse", run_eagerly=True)
    before.train_on_batch(X, Y)
    before.save_weights(path)
    after = kit.compiled()
    after.optimizer.build(after.trainable_variables)
    after.load_weights(path)
    assert bits(after.optimizer.inner_optimizer.variables) == bits(inner.variables)
    # Keras 2's wrapper does not write its scale.
    assert float(after.optimizer.loss_scale) == (64 if built_in and kit.version == 3 else 2**15)


def test_built_in_wrappers_checkpoint_gives_its_slots_and_leaves_the_learning_rate(kit, tmp_path):
    before, after = kit.model(), kit.compiled()
    built_in = kit.keras.mixed_precision.LossScaleOptimizer(kit.optimizers.Adam(0.125))
    before.compile(built_in, "mse", run_eagerly=True)
    before.train_on_batch(X, Y)
    path = tf.train.Checkpoint(before).write(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(after).read(path).expect_partial()
    for model in (before, after):
        model.train_on_batch(X * 2, Y)
    assert bits(after.optimizer.inner_optimizer.variables) == bits(
        built_in.inner_optimizer.variables
    )
    assert bits(after.weights) == bits(before.weights)


def twice(vector):
    return vector * 2


def test_config_keeps_every_argument(kit):
    options = {"on_overflow": "zero", "on_non_finite_loss": "backoff", "patience": 7}
    wrapper = kit.wrap(
        kit.optimizers.SGD(0.5), RULE, name="mine-1", sum_across_workers=twice, **options
    )
    config = kit.optimizers.serialize(wrapper)
    again = kit.optimizers.deserialize(config, custom_objects={"twice": twice})
    assert {name: getattr(again.scaler, name) for name in options} == options
    assert (again.scaler.rule, again.scaler.sum_across_workers, again.name) == (
        RULE,
        twice,
        "mine-1",
    )
    assert again.learning_rate.numpy() == 0.5


def test_protected_variable_that_no_config_can_name_is_warned_of(kit):
    wrapper = kit.wrap(kit.optimizers.SGD(), protect=[tf.Variable(0.0, name="stray")])
    with pytest.warns(UserWarning, match="stray"):
        assert wrapper.get_config()["protect"] == []


@pytest.mark.parametrize("name", ["a.keras", "a.h5"])
def test_each_of_two_models_on_one_optimizer_saves_its_own_protect(kit, tmp_path, name):
    if (kit.version, name) == (3, "a.h5"):
        pytest.skip("Keras 3 writes no optimizer to this format")
    layers, path = kit.keras.layers, str(tmp_path / name)
    norm = layers.BatchNormalization()
    # The same statistics are the model's variables 2 and 3 in one, and 4 and 5 in the other.
    short = kit.keras.Sequential([kit.keras.Input((3,)), norm])
    long = kit.keras.Sequential([kit.keras.Input((3,)), layers.Dense(3), norm])
    wrapper = kit.wrap(kit.optimizers.SGD(), protect=norm)
    for model in (short, long):
        model.compile(wrapper, "mse")
    for model, positions in ((short, [2, 3]), (long, [4, 5])):
        model.save(path)
        loaded = kit.keras.models.load_model(path)
        loaded.run_eagerly = True
        before = bits(loaded.weights)
        loaded.train_on_batch(BROKEN, X)
        assert bits(loaded.weights) == before
        assert loaded.optimizer.get_config()["protect"] == positions


def test_config_made_by_hand_protects_the_model_that_it_is_compiled_for(kit):
    config, model = trained(kit).optimizer.get_config(), kit.model(normalized=True)
    model.compile(kit.wrap.from_config(config), "mse")
    before = bits(model.weights)
    model.train_on_batch(BROKEN, Y)
    assert bits(model.weights) == before


def test_checkpoint_that_lacks_a_legacy_optimizers_slots_opens_with_a_warning(tmp_path, recwarn):
    kit, weight = Kit(2), tf.Variable(1.0)

    def restore(path, inner):
        wrapper = kit.wrap(inner)
        tf.train.Checkpoint(weight=weight, optimizer=wrapper).read(path).expect_partial()
        return int(wrapper.iterations), wrapper.scaler.report().steps

    wrapper = kit.wrap(kit.optimizers.legacy.Adam())
    wrapper.minimize(lambda: weight * 2, [weight])
    # This is how version 0.1.0 laid a wrapper out.
    children = {"iter": wrapper.iterations, "handover": tf.Variable(tf.zeros(5))}
    old = tf.train.Checkpoint(scaler=wrapper.scaler, **children)
    old = tf.train.Checkpoint(weight=weight, optimizer=old).write(str(tmp_path / "old"))
    new = tf.train.Checkpoint(weight=weight, optimizer=wrapper).write(str(tmp_path / "new"))
    assert restore(new, kit.optimizers.legacy.Adam()) == (1, 1)
    assert restore(old, kit.optimizers.legacy.SGD()) == (1, 1)
    assert not [one for one in recwarn if "slots" in str(one.message)]
    with pytest.warns(UserWarning, match="none of the slots of the Adam"):
        assert restore(old, kit.optimizers.legacy.Adam()) == (1, 1)


def test_copy_of_a_model_has_a_scaler_of_its_own(kit):
    model = trained(kit)
    twin = copy.deepcopy(model)
    assert state(twin) == state(model)
    twin.optimizer.scaler.assign_scale(2)
    assert float(model.optimizer.loss_scale) == 16


def test_set_weights_takes_what_variables_lists(kit):
    source, target = trained(kit).optimizer, kit.compiled(RULE, normalized=True)
    target.optimizer.build(target.trainable_variables)
    values = [variable.numpy() for variable in source.variables]
    with pytest.raises(ValueError, match="with or without the scaler's"):
        target.optimizer.set_weights(values[:-1])
    target.optimizer.set_weights(values)
    assert bits(target.optimizer.variables) == bits(source.variables)


@needs_keras_3
def test_optimizer_made_of_several_is_saved_whole(tmp_path):
    kit, path = Kit(3), str(tmp_path / "a.weights.h5")

    def compiled():
        parts = kit.optimizers.OptimizerMap(
            kit.optimizers.Adam(), {".*bias": kit.optimizers.Adam()}
        )
        return kit.compiled(inner=kit.optimizers.MultiOptimizer(parts))

    model, loaded = compiled(), compiled()
    model.train_on_batch(X, Y)
    model.save_weights(path)
    loaded.optimizer.build(loaded.trainable_variables)
    loaded.load_weights(path)
    assert state(loaded) == state(model)


@pytest.mark.parametrize("eager", [True, False], ids=["eager", "function"])
@pytest.mark.parametrize("legacy", [False, True], ids=["new", "legacy"])
def test_weights_file_resumes_a_wrapper_that_is_not_built(kit, tmp_path, legacy, eager):
    if legacy and kit.version == 3:
        pytest.skip("Only Keras 2 has legacy optimizers.")
    adam = (kit.optimizers.legacy if legacy else kit.optimizers).Adam
    model, between, loaded = (kit.compiled(RULE, inner=adam(0.125), eager=eager) for _ in range(3))
    path = str(tmp_path / "a.weights.h5")
    model.train_on_batch(X, Y)
    model.save_weights(path)
    between.load_weights(path)
    if eager:
        between.save_weights(path)
        loaded.load_weights(path)
    else:
        tf.train.Checkpoint(loaded).read(tf.train.Checkpoint(between).write(str(tmp_path / "c")))
    for one in (model, loaded):
        # A rate that is set after the load, as by a callback, stands.
        one.optimizer.learning_rate = 0.5
        for x in (BROKEN, X * 2):
            one.train_on_batch(x, Y)
    ours, theirs = (
        bits([*one.weights, *one.optimizer.variables[: -len(one.optimizer.scaler.state.by_name)]])
        for one in (loaded, model)
    )
    assert ours == theirs


def test_later_checkpoint_replaces_values_that_wait_for_the_first_step(kit, tmp_path):
    model, loaded, path = kit.compiled(), kit.compiled(), str(tmp_path / "a.weights.h5")
    model.train_on_batch(X, Y)
    model.save_weights(path)
    model.train_on_batch(X * 2, Y)
    loaded.load_weights(path)
    tf.train.Checkpoint(loaded).read(tf.train.Checkpoint(model).write(str(tmp_path / "c")))
    loaded.optimizer.build(loaded.trainable_variables)
    assert state(loaded) == state(model)


def test_values_that_turn_out_not_to_fit_are_dropped_with_a_warning(kit, tmp_path):
    path = str(tmp_path / "a.weights.h5")
    model, loaded = kit.compiled(), kit.compiled(inner=kit.optimizers.SGD(0.5, momentum=0.5))
    model.train_on_batch(X, Y)
    model.save_weights(path)
    loaded.load_weights(path)
    with pytest.warns(UserWarning, match="starts afresh"):
        loaded.train_on_batch(X, Y)
    assert (loaded.optimizer.iterations.numpy(), loaded.optimizer.learning_rate.numpy()) == (1, 0.5)
