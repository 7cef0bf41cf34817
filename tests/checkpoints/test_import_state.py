"""`import_state`, on checkpoints that the real wrappers of Keras and tf.compat.v1 write."""

import math

import pytest
import tensorflow as tf
from frameworks import KERAS_VERSIONS, keras_of, needs_estimator
from saved_runs import scales_after, values_of

import tf_lossscale as tfls

v1 = tf.compat.v1
INF = math.inf
# Two overflows and a growth leave a scale of 512, with three of five clean steps counted.
BEFORE = [1, INF, INF, *[1] * 8]
AFTER = [1, 1, 1, INF, *[1] * 6]
SETTINGS = {"initial_scale": 1024, "growth_interval": 5}


def write_keras(keras, directory, save):
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, use_bias=False)])
    optimizer = keras.mixed_precision.LossScaleOptimizer(
        keras.optimizers.SGD(), initial_scale=1024.0, dynamic_growth_steps=5
    )
    model.compile(optimizer, "mse")

    def step(grad):
        optimizer.apply_gradients([(tf.fill([1, 1], float(grad)), model.trainable_weights[0])])
        scale = getattr(
            optimizer, "dynamic_scale" if hasattr(optimizer, "step_counter") else "loss_scale"
        )
        return float(scale.numpy())

    for grad in BEFORE:
        step(grad)
    return save(model, str(directory / "theirs")), list(map(step, AFTER))


def v1_wrapper():
    scale = v1.mixed_precision.DynamicLossScale(1024, increment_period=5)
    inner = v1.train.GradientDescentOptimizer(0.1)
    return v1.mixed_precision.MixedPrecisionLossScaleOptimizer(inner, scale), scale


def write_v1(directory, save):
    with tf.Graph().as_default(), v1.Session() as session:
        (optimizer, scale), grad = v1_wrapper(), v1.placeholder(tf.float32, [])
        train_op, current = optimizer.minimize(tf.Variable(1.0) * grad), scale()
        session.run(v1.global_variables_initializer())

        def step(value):
            session.run(train_op, {grad: value})
            return float(session.run(current))

        for value in BEFORE:
            step(value)
        return save(optimizer, session, str(directory / "theirs")), list(map(step, AFTER))


def save_optimizer(model, path):
    return tf.train.Checkpoint(optimizer=model.optimizer).save(path)


def save_model(model, path):
    return tf.train.Checkpoint(model=model).save(path)


def export_model(model, path):
    model.save(path)
    return path


WRITERS = {
    "keras_2": lambda to: write_keras(keras_of(2), to, save_optimizer),
    "keras_2_model": lambda to: write_keras(keras_of(2), to, save_model),
    "keras_2_saved_model": lambda to: write_keras(keras_of(2), to, export_model),
    "v1_saver": lambda to: write_v1(to, lambda _, run, path: v1.train.Saver().save(run, path)),
    "v1_checkpoint": lambda to: write_v1(
        to, lambda optimizer, _, path: tf.train.Checkpoint(optimizer=optimizer).save(path)
    ),
}
if 3 in KERAS_VERSIONS:
    WRITERS["keras_3"] = lambda to: write_keras(tf.keras, to, save_optimizer)
    WRITERS["keras_3_model"] = lambda to: write_keras(tf.keras, to, save_model)


@pytest.mark.parametrize("writer", WRITERS)
def test_imported_scaler_goes_on_as_the_writer_would_have(writer, tmp_path):
    path, theirs = WRITERS[writer](tmp_path)
    assert len(set(theirs)) > 1
    for rule in (
        tfls.Backoff(**SETTINGS),
        tfls.Tolerance(**SETTINGS),
        tfls.StepCounting(**SETTINGS, backoff_interval=1, backoff_factor=0.5),
    ):
        scaler = tfls.LossScaler(rule)
        found = tfls.import_state(scaler, path)
        assert (found.scale, found.good_steps) == (512, 3)
        assert scales_after(scaler, AFTER) == theirs


@needs_estimator
def test_estimator_takes_over_from_an_estimator(tmp_path):
    def estimator(name, wrap, init_fn=None):
        def model_fn(features, mode):
            optimizer = wrap()
            step = optimizer.minimize(tf.Variable(1.0) * features, v1.train.get_global_step())
            scaffold = init_fn and v1.train.Scaffold(
                init_fn=lambda _, session: init_fn(optimizer.scaler, session)
            )
            return tf.estimator.EstimatorSpec(mode, None, tf.zeros([]), step, scaffold=scaffold)

        return tf.estimator.Estimator(model_fn, str(tmp_path / name))

    theirs = estimator("theirs", lambda: v1_wrapper()[0])
    theirs.train(lambda: tf.data.Dataset.from_tensor_slices(BEFORE))
    ours = estimator(
        "ours",
        lambda: tfls.v1.LossScaleOptimizer(v1.train.AdamOptimizer(), tfls.Backoff(**SETTINGS)),
        lambda scaler, session: tfls.import_state(scaler, theirs.model_dir, session=session),
    )
    ours.train(lambda: tf.constant(1.0), steps=1)
    assert ours.get_variable_value("loss_scaler/scale") == 512
    assert ours.get_variable_value("loss_scaler/rule_backoff/good_steps") == 4


def write_named(directory, values):
    """A `Saver`'s checkpoint of these names and values."""
    prefix = str(directory / "model.ckpt")
    tensors = [tf.constant(x, tf.int64 if isinstance(x, int) else None) for x in values.values()]
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(values),
        shape_and_slices=[""] * len(values),
        tensors=tensors,
    )
    return prefix


def write_openseq2seq(directory, *values):
    """Its variables have no names of their own, so they are numbered in this order."""
    with tf.Graph().as_default(), v1.Session() as session:
        with v1.variable_scope("Loss_Optimization"):
            for value in values:
                v1.Variable(value, dtype=tf.int64 if isinstance(value, int) else tf.float32)
        session.run(v1.global_variables_initializer())
        return v1.train.Saver().save(session, str(directory / "model.ckpt"))


def test_openseq2seq_backoff_grows_when_it_would_have(tmp_path):
    # It grows on steps 7 + 5n, and the coming step is 20.
    scaler = tfls.LossScaler(tfls.Backoff(**SETTINGS))
    found = tfls.import_state(scaler, write_openseq2seq(tmp_path, 20, 7, 64.0))
    assert found.writer == "OpenSeq2Seq backoff"
    assert scales_after(scaler, [1] * 8) == [64, 64, *[128] * 5, 256]


def log_max_values(amaxes):
    """What OpenSeq2Seq's variables hold after these steps, and the scaler that got there."""
    scaler = tfls.LossScaler(tfls.LogMax(legacy_overflow=True))
    scales_after(scaler, amaxes)
    fields = ("scale", "fast_mean", "slow_mean", "slow_square", "beta1_power", "beta2_power")
    return [len(amaxes), *(float(scaler.state.rule_variables[f]) for f in fields)], scaler


@pytest.mark.parametrize("amaxes", [[], [8, 30, 12, 90]])
def test_openseq2seq_log_max_keeps_its_averages(amaxes, tmp_path):
    (values, original), scaler = log_max_values(amaxes), tfls.LossScaler(tfls.LogMax())
    tfls.import_state(scaler, write_openseq2seq(tmp_path, *values))
    assert scaler.loss_scale == original.loss_scale
    assert scales_after(scaler, [9, 50]) == pytest.approx(scales_after(original, [9, 50]), rel=1e-3)


@pytest.mark.parametrize(("legacy", "scale"), [(False, 2.0**12), (True, 1)])
def test_averages_that_an_overflow_spoilt_are_kept_only_on_request(legacy, scale, tmp_path):
    values, _ = log_max_values([8, INF, 12, 90])
    scaler = tfls.LossScaler(tfls.LogMax(legacy_overflow=legacy))
    tfls.import_state(scaler, write_openseq2seq(tmp_path, *values))
    assert scales_after(scaler, [16]) == pytest.approx([scale], rel=1e-4)


@pytest.mark.parametrize(
    ("rule", "scale"),
    [
        (tfls.Backoff(initial_scale=2, max_scale=8), 8),
        (tfls.Adaptive(), 512),
        (tfls.LogMax(), 512),
        (tfls.Static(scale=4), 4),
    ],
)
def test_used_scaler_gets_the_scale_within_its_bounds_and_keeps_no_stale_field(
    rule, scale, tmp_path
):
    path = write_named(tmp_path, {"current_loss_scale": 512.0, "good_steps": 3})
    used, fresh = tfls.LossScaler(rule), tfls.LossScaler(rule)
    scales_after(used, [3, INF])
    for scaler in (used, fresh):
        tfls.import_state(scaler, path)
    assert used.loss_scale == scale
    assert values_of(used.state.rule_variables) == values_of(fresh.state.rule_variables)
    assert used.report().steps == 2


def test_every_replica_gets_the_state(tmp_path):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        scaler = tfls.LossScaler()
    tfls.import_state(scaler, write_named(tmp_path, {"dynamic_scale": 64.0, "step_counter": 3}))
    copies = [copy.fetch() for copy in scaler.state.store.copies()]
    assert [(one["scale"], one["rule_backoff/good_steps"]) for one in copies] == [(64, 3)] * 2


def test_finalized_graph_needs_only_its_session(tmp_path):
    path = write_named(tmp_path, {"current_loss_scale": 512.0, "good_steps": 3})
    with tf.Graph().as_default() as graph, v1.Session() as session:
        scaler = tfls.LossScaler()
        session.run(v1.global_variables_initializer())
        graph.finalize()
        with pytest.raises(ValueError, match="session="):
            tfls.import_state(scaler, path)
        tfls.import_state(scaler, path, session=session)
        assert scaler.report(session).scale == 512


def assert_refused(path, message, **options):
    scaler = tfls.LossScaler()
    scales_after(scaler, [INF, 1])
    before = values_of(scaler.state.by_name)
    with pytest.raises(ValueError, match=message):
        tfls.import_state(scaler, path, **options)
    assert values_of(scaler.state.by_name) == before


def test_several_scalers_are_listed_and_a_key_picks_one(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        for scale in (64, 256):
            v1.mixed_precision.DynamicLossScale(scale)
        session.run(v1.global_variables_initializer())
        path = v1.train.Saver().save(session, str(tmp_path / "gan"))
    listed = r"current_loss_scale \(.*scale 64\); current_loss_scale_1 \(.*scale 256\)"
    assert_refused(path, f"found 2.*{listed}")
    assert_refused(path, f"'critic'.*found 0.*{listed}", key="critic")
    for key, scale in (("current_loss_scale", 64), ("_1", 256)):
        assert tfls.import_state(tfls.LossScaler(), path, key=key).scale == scale


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"kernel": 1.0, "bias": 2.0}, "no other .* bias, kernel"),
        ({f"w{at:02}": 1.0 for at in range(20)}, "w11 and 8 more"),
        ({"dynamic_scale": [1.0, 2.0], "step_counter": 3}, "no other .* dynamic_scale"),
        ({"a/dynamic_scale": 2.0, "b/step_counter": 3}, "no other"),
        ({"Variable": 5, "Variable_1": 2, "Variable_2": 8.0}, "no other"),
        *(({"dynamic_scale": x, "step_counter": 3}, "collapsed") for x in (0.0, INF, math.nan)),
    ],
)
def test_checkpoint_without_a_usable_scaler_changes_nothing(values, message, tmp_path):
    assert_refused(write_named(tmp_path, values), message)


def test_our_own_checkpoint_is_pointed_to_restore(tmp_path):
    assert_refused(tf.train.Checkpoint(s=tfls.LossScaler()).save(tmp_path / "ours"), "own")


def test_any_of_a_checkpoints_files_names_it(tmp_path):
    write_named(tmp_path, {"dynamic_scale": 64.0, "step_counter": 3})
    found = [tfls.import_state(tfls.LossScaler(), file).scale for file in tmp_path.iterdir()]
    assert found == [64, 64]


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
@pytest.mark.parametrize("damage", ["cut", "zeroed", "removed"])
def test_damaged_checkpoint_changes_nothing(suffix, damage, tmp_path):
    path = write_named(tmp_path, {"dynamic_scale": 64.0, "step_counter": 3})
    file = tmp_path / f"model.ckpt.{suffix}"
    file.write_bytes(file.read_bytes()[:5] if damage == "cut" else bytes(file.stat().st_size))
    if damage == "removed":
        file.unlink()
    assert_refused(path, "Cannot read|damaged")


def test_wrong_arguments_say_what_to_pass(tmp_path):
    assert_refused(tmp_path, "Cannot read")
    assert_refused(tmp_path / "model.keras", "Keras file")
    with pytest.raises(TypeError, match=r"\.scaler"):
        tfls.import_state(tfls.rewrite(lambda: None), tmp_path)
