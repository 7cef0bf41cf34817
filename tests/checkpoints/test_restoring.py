"""The names in a checkpoint, and restoring one late, elsewhere or under other settings."""

import copy
import dataclasses
import itertools
import math

import pytest
import tensorflow as tf
from frameworks import KERAS_VERSIONS, keras_of, needs_estimator
from saved_exports import exported_graph, our_ops
from saved_runs import RULES, batches, loss_of, new_weight, scales_after, values_of

import tf_lossscale as tfls

v1 = tf.compat.v1
INF = math.inf
HISTORY = [3, INF, 2, 5, INF, INF, INF, 7, 1]
NAMES = [
    "format_version",
    "fruitless_skips",
    "last_amax",
    "last_amaxes",
    "last_names",
    "last_scale",
    "last_skip_kinds",
    "last_skip_loss_finite",
    "last_skip_names",
    "last_skip_step",
    "rule_backoff/credits_used",
    "rule_backoff/good_steps",
    "scale",
    "skipped_steps",
    "steps",
]


def used(rule, history=HISTORY):
    scaler = tfls.LossScaler(rule)
    scales_after(scaler, history)
    return scaler


def save(directory, **objects):
    return tf.train.Checkpoint(**objects).write(str(directory / "saved"))


def restored(rule, path):
    scaler = tfls.LossScaler(rule)
    tf.train.Checkpoint(scaler=scaler).read(path).expect_partial()
    return scaler


def state_of(scaler):
    return values_of(scaler.state.by_name)


def names_in(path):
    names = [name for name, _ in tf.train.list_variables(path) if not name.startswith("_")]
    return sorted(name.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE") for name in names)


def test_object_checkpoint_has_the_documented_names_and_nothing_left_over(tmp_path):
    path = save(tmp_path, scaler=tfls.LossScaler(name="any"))
    assert names_in(path) == [f"scaler/state/{name}" for name in NAMES]
    tf.train.Checkpoint(scaler=tfls.LossScaler()).read(path).assert_consumed()


def test_saver_names_do_not_depend_on_the_scope_that_the_scaler_was_made_in(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        with v1.variable_scope("tower"), tf.name_scope("train"):
            tfls.LossScaler(), tfls.LossScaler(name="critic"), tfls.LossScaler()
        session.run(v1.global_variables_initializer())
        path = v1.train.Saver().save(session, str(tmp_path / "saved"))
    prefixes = ("critic", "loss_scaler", "loss_scaler_1")
    assert names_in(path) == [f"{prefix}/{name}" for prefix in prefixes for name in NAMES]


def test_scaler_attached_after_the_restore_gets_its_state(tmp_path):
    original, checkpoint = used(RULES["tolerance"]), tf.train.Checkpoint()
    status = checkpoint.read(save(tmp_path, scaler=original))
    checkpoint.scaler = tfls.LossScaler(RULES["tolerance"])
    status.assert_consumed()
    assert state_of(checkpoint.scaler) == state_of(original)


def test_rewritten_method_restored_before_its_first_call_goes_on_exactly(tmp_path):
    class Trainer(tf.Module):
        def __init__(self):
            self.weight, self.optimizer = new_weight(), v1.train.MomentumOptimizer(0.01, 0.5)

        @tfls.rewrite(scaler=RULES["backoff"])
        def step(self, x, y):
            self.optimizer.minimize(lambda: loss_of(self.weight, x, y), var_list=[self.weight])

    first, second = Trainer(), Trainer()
    for batch in batches()[:8]:
        first.step(*batch)
    status = tf.train.Checkpoint(trainer=second).read(save(tmp_path, trainer=first))
    for trainer in (first, second):
        trainer.step(*batches()[8])
    status.assert_consumed()
    assert second.step.scaler.report().steps == 9
    assert state_of(second.step.scaler) == state_of(first.step.scaler)
    assert values_of(second.weight) == values_of(first.weight)


def test_checkpoint_from_before_scaling_leaves_the_scaler_fresh(tmp_path):
    weight, scaler = tf.Variable(0.0), tfls.LossScaler()
    tf.train.Checkpoint(weight=weight, scaler=scaler).read(save(tmp_path, weight=tf.Variable(3.0)))
    assert weight.numpy() == 3
    assert state_of(scaler) == state_of(tfls.LossScaler())


def test_state_moves_between_one_replica_and_two(tmp_path):
    original = used(RULES["log_max"])
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        mirrored = restored(original.rule, save(tmp_path, scaler=original))
    first, second = mirrored.state.store.copies()
    for store in first, second:
        assert values_of(store.read(store.slots)) == state_of(original)
    assert state_of(restored(original.rule, save(tmp_path, scaler=mirrored))) == state_of(original)


@pytest.mark.parametrize("kind", [tfls.Backoff, tfls.StepCounting, tfls.Tolerance])
def test_count_beyond_a_shorter_interval_still_grows(kind, tmp_path):
    path = save(tmp_path, scaler=used(kind(initial_scale=8, growth_interval=100), [1] * 10))
    scales = scales_after(restored(kind(initial_scale=8, growth_interval=3), path), [1] * 6)
    assert (scales[2], scales[5]) == (16, 32)


@pytest.mark.parametrize(
    ("rule", "changes"),
    [
        (tfls.Backoff(hysteresis=9), {"hysteresis": 2}),
        (tfls.StepCounting(backoff_interval=9, backoff_factor=0.5), {"backoff_interval": 2}),
    ],
)
def test_count_beyond_a_shorter_patience_still_shrinks(rule, changes, tmp_path):
    path = save(tmp_path, scaler=used(rule, [INF] * 5))
    assert scales_after(restored(dataclasses.replace(rule, **changes), path), [INF]) == [2**14]


@pytest.mark.parametrize(("low", "high", "scale"), [(1, 4, 4), (2**20, 2**22, 2**20)])
@pytest.mark.parametrize("name", [name for name in RULES if name not in ("identity", "static")])
def test_new_bounds_apply_from_the_first_step(name, low, high, scale, tmp_path):
    original = tfls.LossScaler(RULES[name])
    original.assign_scale(512)
    rule = dataclasses.replace(RULES[name], initial_scale=low, min_scale=low, max_scale=high)
    scaler = restored(rule, save(tmp_path, scaler=original))
    assert scaler.scale(tf.constant(1.0)) == scaler.report().scale == scale
    assert all(low <= one <= high for one in scales_after(scaler, [1, INF, 1]))


def test_changed_decay_rates_keep_the_mean_of_log_max(tmp_path):
    rule = RULES["log_max"]
    path = save(tmp_path, scaler=used(rule, [4] * 5))
    scaler = restored(dataclasses.replace(rule, beta1=0.3, beta2=0.999), path)
    assert scales_after(scaler, [4]) == pytest.approx([2**11], rel=1e-5)


@pytest.mark.parametrize("writer", RULES)
def test_another_rule_keeps_the_scale_and_the_counts_and_misreads_no_field(writer, tmp_path):
    original = used(RULES[writer])
    path = save(tmp_path, scaler=original)
    for rule in (rule for name, rule in RULES.items() if name != writer):
        scaler, (low, high) = restored(rule, path), rule.bounds
        report = scaler.report()
        assert report.scale == min(max(original.report().scale, low), high)
        assert (report.steps, report.skipped_steps) == (9, 4)
        fields = dict(scaler.state.rule_variables, scale=tf.constant(0))
        assert values_of(fields) == values_of(
            rule.initial_state()._asdict() | {"scale": fields["scale"]}
        )


def test_saver_names_what_another_rule_lacks_unless_allowed_a_fresh_start(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        update = tfls.LossScaler().update(tfls.GradientStats.from_amax(INF))
        session.run(v1.global_variables_initializer())
        session.run(update)
        path = v1.train.Saver().save(session, str(tmp_path / "saved"))
    with tf.Graph().as_default(), v1.Session() as session:
        scaler, saver = tfls.LossScaler(tfls.Tolerance()), v1.train.Saver()
        with pytest.raises(tf.errors.NotFoundError, match="loss_scaler/rule_tolerance/"):
            saver.restore(session, path)
        tfls.v1.allow_fresh_scaler(saver).restore(session, path)
        report = scaler.report(session)
        assert (report.scale, report.skipped_steps) == (2**14, 1)
        assert session.run(scaler.state.rule_variables["last_overflow"]) == -1


def test_later_format_is_refused_before_a_step_uses_it(tmp_path):
    later = tfls.LossScaler()
    later.state.format_version.assign_add(1)
    scaler, weight = restored(None, save(tmp_path, scaler=later)), tf.Variable(1.0)

    def step():
        scaler.minimize(v1.train.GradientDescentOptimizer(1.0), lambda: weight * 2, [weight])

    for use in (step, tf.function(step, autograph=False), scaler.report):
        with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
            use()
    assert weight.numpy() == 1


@pytest.mark.parametrize("bad", [{"steps": 2.5}, {"steps": [1, 2]}, {"last_amax": "1"}])
def test_values_of_the_wrong_kind_are_refused_and_none_is_loaded(bad):
    scaler = tfls.LossScaler()
    with pytest.raises(ValueError, match=f"The scaler's {next(iter(bad))} is"):
        scaler.state.load({"fruitless_skips": 3, "scale": 4.0, **bad})
    assert state_of(scaler) == state_of(tfls.LossScaler())


def test_deep_copy_has_the_state_and_goes_its_own_way():
    original = used(RULES["backoff"])
    twin = copy.deepcopy(original)
    assert state_of(twin) == state_of(original)
    scales_after(twin, [INF])
    assert (original.report().steps, twin.report().steps) == (9, 10)


KERASES = ["tf_keras", *([] if 3 not in KERAS_VERSIONS else ["keras"])]


def compiled(wrappers, rule):
    keras = keras_of(2) if wrappers == "tf_keras" else tf.keras
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(2, dtype="mixed_float16")])
    model.compile(getattr(tfls, wrappers).LossScaleOptimizer(keras.optimizers.SGD(), rule), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


@pytest.mark.parametrize(("wrappers", "form"), list(itertools.product(KERASES, ["file", "object"])))
def test_keras_model_under_another_rule_keeps_the_scale_and_misreads_no_field(
    wrappers, form, tmp_path
):
    # These two have equally many fields, so a restore by position would go through.
    first, second = compiled(wrappers, RULES["tolerance"]), compiled(wrappers, RULES["adaptive"])
    scales_after(first.optimizer.scaler, HISTORY)
    if form == "file":
        first.save_weights(path := str(tmp_path / "saved.weights.h5"))
        second.load_weights(path)
    else:
        tf.train.Checkpoint(model=second).read(save(tmp_path, model=first)).expect_partial()
    scaler = second.optimizer.scaler
    assert scaler.report() == first.optimizer.scaler.report()
    fresh = RULES["adaptive"].initial_state()._replace(scale=scaler.loss_scale)
    assert values_of(scaler.state.rule_variables) == values_of(fresh._asdict())


@pytest.mark.parametrize("wrappers", KERASES)
def test_export_of_a_trained_keras_model_holds_no_op_of_ours(wrappers, tmp_path):
    model, (x, y) = compiled(wrappers, 8), batches()[0]
    model.train_on_batch(x, y)
    if wrappers == "keras":
        model.export(str(tmp_path), verbose=False)
    else:
        model.save(str(tmp_path))
    assert not our_ops(exported_graph(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    (served,) = loaded.signatures["serving_default"](tf.constant(x)).values()
    assert values_of(served) == values_of(model(x))
    if wrappers == "tf_keras":
        # From a SavedModel, `load_model` alone gives any optimizer a fresh state.
        revived = keras_of(2).models.load_model(str(tmp_path))
        revived.load_weights(str(tmp_path))
        assert state_of(revived.optimizer.scaler) == state_of(model.optimizer.scaler)


@needs_estimator
def test_estimator_exports_hold_no_op_of_ours_in_any_mode(tmp_path):
    def model_fn(features, labels, mode):
        weight = new_weight()
        loss = loss_of(weight, features["x"], 0.0)
        train_op = v1.train.AdamOptimizer().minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, {"y": features["x"] @ weight}, loss, train_op)

    estimator = tf.estimator.Estimator(tfls.v1.rewrite_model_fn(model_fn), str(tmp_path))
    estimator.train(lambda: {"x": tf.ones([4, 2])}, steps=1)

    def inputs():
        return {"x": v1.placeholder(tf.float32, [4, 2])}

    export = tf.estimator.export
    receivers = {
        "infer": lambda: export.ServingInputReceiver(x := inputs(), x),
        "train": lambda: tf.estimator.experimental.build_raw_supervised_input_receiver_fn(
            inputs(), v1.placeholder(tf.float32, [4])
        )(),
    }
    for mode, receiver in receivers.items():
        path = estimator.export_saved_model(str(tmp_path / mode), receiver, experimental_mode=mode)
        assert not our_ops(exported_graph(path.decode()))


def test_exported_concrete_function_is_still_differentiable(tmp_path):
    module = tf.Module()
    module.scaler = tfls.LossScaler(4)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.float16)], autograph=False)
    def unscale(x):
        grad = tf.cast(x, tf.float32)
        measured = tf.cond(tf.size(x) > 0, lambda: tfls.check_gradients(x).amax, lambda: 0.0)
        return module.scaler.unscale(grad)[0], measured

    module.unscale = unscale.get_concrete_function()
    tf.saved_model.save(module, str(tmp_path))
    assert not our_ops(exported_graph(tmp_path))
    loaded, x = tf.saved_model.load(str(tmp_path)), tf.constant([8, -12], tf.float16)
    with tf.GradientTape() as tape:
        tape.watch(x)
        unscaled, amax = loaded.unscale(x)
    assert (unscaled.numpy().tolist(), amax.numpy()) == ([2, -3], 12)
    assert tape.gradient(unscaled, x).numpy().tolist() == [0.25, 0.25]
