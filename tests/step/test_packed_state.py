"""The state is a few vectors, and each field still serves wherever a variable did."""

import copy
import dataclasses
import math
import pickle
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf
from frameworks import KERAS_VERSIONS, adapter_of, keras_of

import tf_lossscale as tfls


def stats_of(amax):
    return tfls.GradientStats.from_per_tensor_amax([amax], True, 1.0)


def used(rule=None):
    """A scaler after two clean steps, a skip and a clean step."""
    scaler = tfls.LossScaler(rule)
    for amax in 1.0, 2.0, math.inf, 3.0:
        scaler.update(stats_of(amax))
    return scaler


def bits(scaler):
    return {name: (one.dtype, one.tobytes()) for name, one in scaler.state.fetch().items()}


class MixedState(NamedTuple):
    calls: tf.Tensor
    mean: tf.Tensor
    scale: tf.Tensor
    was_clean: tf.Tensor
    largest: tf.Tensor
    latest: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Mixed(tfls.Rule):
    """A user's own rule, with a field of every type and one that is no scalar."""

    def initial_state(self):
        values = np.int64(2**53), np.float64(0.1), 8.0, False, 0.0, [0.0, 0.0]
        return MixedState(*map(tf.constant, values))

    def on_finite(self, state, amax):
        return state._replace(
            calls=state.calls + 1,
            mean=state.mean + tf.cast(amax, tf.float64),
            was_clean=tf.constant(True),
            largest=tf.maximum(state.largest, amax),
            latest=tf.stack([state.latest[1], amax]),
        )

    def on_overflow(self, state):
        return state._replace(scale=state.scale / 2, was_clean=tf.constant(False))


@pytest.mark.parametrize("compiled", [None, False, True])
def test_rule_with_fields_of_every_type_needs_no_change(compiled):
    scaler = tfls.LossScaler(Mixed())

    def step(amax):
        scaler.update(stats_of(amax))

    step = step if compiled is None else tf.function(step, jit_compile=compiled)
    for amax in 4.0, 2.0, math.inf:
        step(tf.constant(amax))
    state = {name: one.numpy().tolist() for name, one in scaler.state.rule_variables.items()}
    assert state == MixedState(2**53 + 2, 0.1 + 4 + 2, 4.0, False, 4.0, [4.0, 2.0])._asdict()


@pytest.mark.parametrize("compiled", [False, True])
def test_step_touches_three_variables(compiled):
    scaler = tfls.LossScaler()
    step = tf.function(lambda amax: scaler.update(stats_of(amax)), jit_compile=compiled)
    assert len(step.get_concrete_function(tf.constant(1.0)).captured_inputs) == 3


def test_module_lists_a_variable_for_each_field_in_the_order_that_keras_files_have():
    own = "format_version fruitless_skips last_amax last_amaxes last_names last_scale"
    own += " last_skip_kinds last_skip_loss_finite last_skip_names last_skip_step scale"
    own += " skipped_steps steps rule_backoff/credits_used rule_backoff/good_steps"
    variables = tfls.LossScaler().variables
    assert [one.name for one in variables] == [f"loss_scaler/{name}:0" for name in own.split()]
    assert not any(one.trainable for one in variables)


@pytest.mark.parametrize("traced", [False, True])
def test_variables_can_be_broadcast_one_by_one(traced):
    def broadcast(targets, sources):
        return [
            target.assign(tf.identity(one)) for target, one in zip(targets, sources, strict=True)
        ]

    source, target = used("adaptive"), tfls.LossScaler("adaptive")
    (tf.function(broadcast) if traced else broadcast)(target.variables, source.variables)
    assert bits(target) == bits(source)


def test_field_is_a_number_and_a_write_to_it_leaves_the_others_alone():
    scaler = used()
    before, steps = bits(scaler), scaler.state.by_name["steps"]
    assert (int(steps), float(steps), int(steps + 1), np.asarray(steps).tolist()) == (4, 4.0, 5, 4)
    assert int(steps.assign_add(3).assign_sub(1)) == 6
    assert [name for name, value in bits(scaler).items() if value != before[name]] == ["steps"]
    with pytest.raises(ValueError, match=r"Shapes .* are incompatible"):
        steps.assign([1, 2])


def test_replicas_add_to_a_field_once():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        state = tfls.LossScaler().state
    strategy.run(lambda: state.steps.assign_add(1, read_value=False))
    assert [one.fetch()["steps"] for one in state.store.copies()] == [1, 1]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_copy_has_vectors_of_its_own(clone):
    original = used()
    before, twin = bits(original), clone(original)
    assert bits(twin) == before
    twin.update(stats_of(1.0))
    assert (bits(original), int(twin.state.by_name["steps"])) == (before, 5)


@pytest.mark.parametrize("version", KERAS_VERSIONS)
def test_wrappers_variables_are_the_fields_and_no_copies(version):
    inner = keras_of(version).optimizers.SGD()
    wrapper = adapter_of(version).LossScaleOptimizer(inner)
    steps = wrapper.variables[-1]
    wrapper.scaler.update(stats_of(1.0))
    steps.assign(steps + 6)
    assert wrapper.scaler.steps == 7


def test_eager_saver_has_a_key_for_each_field(tmp_path):
    original, fresh = used(), tfls.LossScaler()
    path = tf.compat.v1.train.Saver(original.variables).save(None, str(tmp_path / "state"))
    keys = {key for key, _ in tf.train.list_variables(path)}
    assert keys == {f"loss_scaler/{name}" for name in original.state.by_name}
    tf.compat.v1.train.Saver(fresh.variables).restore(None, path)
    assert bits(fresh) == bits(original)


def test_checkpoint_in_a_function_writes_and_reads_every_field(tmp_path):
    original, fresh, path = used(), tfls.LossScaler(), str(tmp_path / "state")
    tf.function(lambda: tf.train.Checkpoint(scaler=original).write(path), autograph=False)()
    tf.train.Checkpoint(scaler=fresh).read(path).assert_consumed()
    assert bits(fresh) == bits(original)


def test_loaded_export_goes_on_counting_in_variables_that_a_scaler_can_be_restored_from(tmp_path):
    module = tf.Module()
    module.scaler = used()
    module.step = tf.function(lambda x: module.scaler.update(stats_of(x)), [tf.TensorSpec([])])
    module.step(1.0)
    tf.saved_model.save(module, str(tmp_path / "export"))
    loaded, fresh = tf.saved_model.load(str(tmp_path / "export")), tfls.LossScaler()
    for one in module, loaded:
        one.step(math.inf)
    assert int(loaded.scaler.state.steps) == 6
    path = tf.train.Checkpoint(scaler=loaded.scaler).write(str(tmp_path / "state"))
    tf.train.Checkpoint(scaler=fresh).read(path).assert_consumed()
    assert bits(fresh) == bits(module.scaler)


@pytest.mark.parametrize("name", ["weights.h5", "export"])
def test_keras_2_layer_keeps_the_scaler_that_is_its_attribute(tmp_path, name):
    keras = keras_of(2)

    class Holder(keras.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.scaler = tfls.LossScaler()

    class Model(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.dense, self.holder = keras.layers.Dense(1), Holder()

        def call(self, x):
            return self.holder(self.dense(x))

        @tf.function(input_signature=[tf.TensorSpec([])])
        def count(self, amax):
            self.holder.scaler.update(stats_of(amax))

    model, path = Model(), str(tmp_path / name)
    model(tf.ones([1, 1]))
    model.count(math.inf)
    if name == "export":
        model.save(path)
        again = keras.models.load_model(path, {"Model": Model, "Holder": Holder})
    else:
        model.save_weights(path)
        again = Model()
        again(tf.ones([1, 1]))
        again.load_weights(path)
    for one in model, again:
        one.count(1.0)
    assert bits(again.holder.scaler) == bits(model.holder.scaler)


@dataclasses.dataclass(frozen=True)
class CountsDouble(tfls.Backoff):
    def on_finite(self, state, amax):
        return super().on_finite(super().on_finite(state, amax), amax)


@pytest.mark.parametrize(
    "rule",
    [
        tfls.Static(8),
        tfls.Backoff(growth_interval=1),
        tfls.Backoff(growth_interval=4, hysteresis=2),
        tfls.Backoff(growth_interval=4, hysteresis=3, consecutive_hysteresis=True),
        tfls.StepCounting(growth_interval=4),
        CountsDouble(growth_interval=7),
    ],
)
def test_steps_that_only_count_leave_what_the_rule_would(rule):
    eager, traced = tfls.LossScaler(rule), tfls.LossScaler(rule)
    weights = [tf.Variable(0.0, name=name) for name in "ab"]
    steps = [tf.function(lambda x, w=w: traced.update(stats_of(x), [w])) for w in weights]
    random = np.random.default_rng(0)
    for amax in random.choice([1.0, math.inf], 80, p=[0.75, 0.25]).tolist():
        at = int(random.random() < 0.1)
        assert steps[at](tf.constant(amax)) == eager.update(stats_of(amax), [weights[at]])
        assert bits(traced) == bits(eager)


def test_asynchronous_checkpoint_has_each_field_as_it_was_at_the_call(tmp_path):
    scaler, fresh = used(), tfls.LossScaler()
    checkpoint = tf.train.Checkpoint(scaler=scaler)
    options = tf.train.CheckpointOptions(enable_async=True)
    for _ in range(2):
        before, path = bits(scaler), checkpoint.save(str(tmp_path / "state"), options)
        scaler.update(stats_of(1.0))
        checkpoint.sync()
        tf.train.Checkpoint(scaler=fresh).restore(path)
        assert bits(fresh) == before


@pytest.mark.parametrize("rewritten", [False, True])
def test_skips_are_counted_though_protect_lists_the_fields(rewritten):
    module, optimizer = tf.Module(), tf.compat.v1.train.GradientDescentOptimizer(1.0)
    weight, module.scaler = tf.Variable(0.0), tfls.LossScaler()

    def plain(x):
        optimizer.minimize(lambda: weight * x, var_list=[weight])

    def scaled(x):
        module.scaler.minimize(optimizer, lambda: weight * x, [weight], protect=module)

    step = tfls.rewrite(plain, module.scaler, protect=module) if rewritten else tf.function(scaled)
    for x in 1.0, 1e38, 1.0:
        step(tf.constant(x))
    report = module.scaler.report()
    assert (report.steps, report.skipped_steps, report.scale, float(weight)) == (3, 1, 2**14, -2)
