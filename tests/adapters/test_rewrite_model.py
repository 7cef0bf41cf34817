"""`rewrite_model`, in both Keras versions: training, logs and refusals."""

import collections

import numpy as np
import pytest
import tensorflow as tf
from keras_models import BROKEN, X, Y, bits, fit, kit, state  # noqa: F401

import tf_lossscale as tfls

# ruff: noqa: F811 (`kit` is a fixture)


def tiny_loss(_, prediction):
    """Its gradient is 0 in float16, unless it is scaled."""
    return tf.cast(prediction, tf.float32) * 2.0**-26


@pytest.mark.parametrize("options", [{}, {"jit_compile": True, "steps_per_execution": 2}], ids=str)
def test_unbuilt_float16_model_learns_what_it_would_lose_and_skips_bad_batches(kit, options):
    with kit.mixed_float16():
        norm, dense = kit.keras.layers.BatchNormalization(), kit.keras.layers.Dense(1)
        model, optimizer = kit.keras.Sequential([norm, dense]), kit.optimizers.SGD(2.0**26)
        model.compile(optimizer, tiny_loss, **options)
        assert model.optimizer is not optimizer
        scaler = kit.rewrite_model(model)
        assert model.optimizer is optimizer
        fit(model, [BROKEN, BROKEN])
        assert [one.numpy().tolist() for one in norm.weights[2:]] == [[0] * 3, [1] * 3]
        history = fit(model, [X, BROKEN]).history
    assert (dense.bias.numpy(), optimizer.iterations.numpy()) == ([-1], 1)
    assert (history["loss_scale"], history["skipped_steps"]) == ([2**15], [3])
    assert scaler.report().last_skip.cause == "non_finite_loss"


def test_training_equals_the_plain_models_and_a_skip_changes_nothing(kit, capsys):
    plain, model = kit.plain(normalized=True), kit.plain(normalized=True)
    scaler = kit.rewrite_model(model, tfls.Backoff(initial_scale=2**20))
    assert model.train_on_batch(X, Y) == plain.train_on_batch(X, Y)
    before = state(model)
    # The inputs are finite, so the statistics would be too. An infinite loss holds the scale.
    model.train_on_batch(X * 1e4, Y * np.inf)
    assert state(model) == before == state(plain)
    model.train_on_batch(X, Y * 1e17)
    assert float(scaler.loss_scale) == 2**20 and scaler.report().skipped_steps == 1
    scaler.assign_scale(2.0**100)
    model.fit(np.r_[X, X], np.r_[Y, Y] * 1e17, 4, verbose=1)
    last_bar = capsys.readouterr().out.strip().splitlines()[-1]
    assert "loss_scale: 3" in last_bar and "skipped_steps: 3.0000" in last_bar
    assert float(scaler.loss_scale) == 2.0**98


@pytest.mark.parametrize("way", ["called", "traced", "in_a_loop", "train_tf_function", "replaced"])
def test_every_way_of_running_the_step_is_scaled_and_checked(kit, way):
    if way == "train_tf_function" and kit.version == 3:
        pytest.skip("Only Keras 2 has it.")
    model = kit.plain()
    scaler, step = kit.rewrite_model(model), model.train_step
    if way == "replaced":
        model.train_step = lambda data: step(data)
    model.make_train_function()
    run = {
        "called": step,
        "traced": tf.function(step),
        "in_a_loop": tf.function(lambda data: tf.map_fn(lambda _: step(data)["loss"], tf.ones(1))),
        "train_tf_function": lambda data: model.train_tf_function(
            iter(tf.data.Dataset.from_tensors(data))
        ),
        "replaced": lambda data: model.train_on_batch(*data),
    }[way]
    run((tf.constant(X), tf.constant(Y)))
    before = state(model)
    run((tf.constant(BROKEN), tf.constant(Y)))
    assert state(model) == before
    assert (model.optimizer.iterations.numpy(), scaler.report().steps) == (1, 2)


def test_custom_step_that_clips_and_calls_the_wrappers_methods_needs_no_change(kit):
    class Clipping(kit.keras.Model):
        def __init__(self):
            super().__init__()
            self.w = self.add_weight(name="w", shape=(), initializer="zeros")

        def call(self, x):
            return x

        def train_step(self, data):
            optimizer = self.optimizer
            scale = optimizer.scale_loss if kit.version == 3 else optimizer.get_scaled_loss
            with tf.GradientTape() as tape:
                loss = scale(self.w * tf.reduce_max(data))
            grads = tape.gradient(loss, [self.w])
            if kit.version == 2:
                grads = optimizer.get_unscaled_gradients(grads)
            optimizer.apply_gradients([(tf.clip_by_value(grads[0], -2, 2), self.w)])
            return {"loss": loss}

    with kit.mixed_float16():
        model = Clipping()
        model.compile(kit.optimizers.SGD(1.0))
    scaler = kit.rewrite_model(model)
    model.fit(np.float32([0.5, 2.0**120, 8]), batch_size=1, shuffle=False, verbose=0)
    assert (model.w.numpy(), scaler.report().skipped_steps) == (-2.5, 1)


def test_step_with_several_optimizers_needs_no_change(kit):
    class Pair(kit.keras.Model):
        def __init__(self):
            super().__init__()
            self.a, self.b = (self.add_weight(name=n, shape=(), initializer="ones") for n in "ab")

        def call(self, x):
            return x

        def compile(self, first, second):
            super().compile()
            self.first, self.second = first, second

        def train_step(self, data):
            for optimizer, weight in ((self.first, self.a), (self.second, self.b)):
                with tf.GradientTape() as tape:
                    loss = self.a * self.b * tf.reduce_max(data)
                optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
            return {"loss": loss}

    model, second = Pair(), kit.optimizers.SGD(0.5)
    model.compile(kit.optimizers.SGD(0.5), kit.keras.mixed_precision.LossScaleOptimizer(second))
    scaler = kit.rewrite_model(model)
    model.fit(np.float32([np.nan, 1]), batch_size=1, shuffle=False, verbose=0)
    assert model.second is second
    assert (model.a.numpy(), model.b.numpy()) == (0.5, 0.75)
    assert scaler.report().skipped_steps >= 1


@pytest.mark.parametrize("form", ["namedtuple", "tuple", "mixed_dict", "mixed_list"])
def test_wrapper_is_taken_off_in_a_container_which_keeps_its_kind(kit, tmp_path, form):
    model, inner = kit.plain(), kit.optimizers.SGD()
    wrapper = kit.keras.mixed_precision.LossScaleOptimizer(inner)
    model.held = {
        "namedtuple": collections.namedtuple("Pair", "first second")(wrapper, 2),
        "tuple": (wrapper, 2),
        "mixed_dict": {"0": wrapper, "1": 2},
        "mixed_list": [wrapper, 2],
    }[form]
    kind = model.held.__class__
    kit.rewrite_model(model)
    first, second = model.held.values() if form == "mixed_dict" else model.held
    assert (first, second, model.held.__class__) == (inner, 2, kind)
    tf.train.Checkpoint(model).write(str(tmp_path / "checkpoint"))


def test_step_that_uses_the_wrapper_of_a_compiled_sub_model_is_refused(kit):
    with kit.mixed_float16():
        model = kit.with_own_optimizer(None)
        model.net.compile("sgd")
    kit.rewrite_model(model)

    def train_step(data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.cast(model(data[0]), tf.float32))
            scaled = model.net.optimizer.scale_loss(loss) if kit.version == 3 else loss
        weights = model.net.trainable_weights
        if kit.version == 2:
            model.net.optimizer.minimize(loss, weights, tape=tape)
        else:
            model.net.optimizer.apply(tape.gradient(scaled, weights), weights)
        return {"loss": loss}

    model.train_step = train_step
    with pytest.raises(tfls.RewriteError, match="LossScaleOptimizer"):
        model.train_on_batch(X, Y)


def test_replicas_skip_together(kit):
    def trained(batches, rewrite):
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            model = kit.plain(kit.optimizers.SGD(0.125, momentum=0.5))
        scaler = kit.rewrite_model(model) if rewrite else None
        fit(model, batches)
        return bits(model.weights), scaler

    second_only = np.r_[X[:2], BROKEN[2:]]
    weights, scaler = trained([X, second_only, X * 2], True)
    assert weights == trained([X, X * 2], False)[0]
    report = scaler.report()
    assert (report.steps, report.skipped_steps, report.scale) == (3, 1, 2**15)


def test_one_replica_may_be_compiled(kit):
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        model = kit.plain(kit.optimizers.SGD(), jit_compile=True)
    scaler = kit.rewrite_model(model)
    fit(model, [X, BROKEN])
    assert (scaler.report().skipped_steps, model.optimizer.iterations.numpy()) == (1, 1)
    assert model.jit_compile


def test_trained_wrappers_scale_is_taken_over_and_kept_by_compile(kit):
    with kit.mixed_float16():
        model = kit.plain(kit.optimizers.SGD(2.0**-10))
        for x in (BROKEN, X / 64):
            model.train_on_batch(x, Y / 64)
        scaler = kit.rewrite_model(model)
        assert (scaler.report().scale, scaler.state.rule_variables["good_steps"]) == (2**14, 1)
        for optimizer in (model.optimizer, "adam"):
            model.compile(optimizer, "mse")
            assert not isinstance(model.optimizer, kit.keras.mixed_precision.LossScaleOptimizer)
        model.train_on_batch(X / 64, Y / 64)
    assert (scaler.report().scale, scaler.state.rule_variables["good_steps"]) == (2**14, 2)


def test_settings_of_a_wrapper_that_the_user_chose_become_the_rule(kit):
    wrapper = kit.keras.mixed_precision.LossScaleOptimizer
    model = kit.plain(wrapper(kit.optimizers.SGD(), initial_scale=8.0, dynamic_growth_steps=5))
    assert kit.rewrite_model(model).rule == tfls.Backoff(initial_scale=8, growth_interval=5)


def test_settings_of_a_wrapper_in_an_attribute_become_the_rule(kit):
    wrap = lambda scale: kit.keras.mixed_precision.LossScaleOptimizer(  # noqa: E731
        kit.optimizers.SGD(), initial_scale=scale, dynamic_growth_steps=5
    )
    with kit.mixed_float16():
        one, two = (kit.with_own_optimizer(wrap(8.0)) for _ in range(2))
    assert kit.rewrite_model(one).rule == tfls.Backoff(initial_scale=8, growth_interval=5)
    two.other = wrap(4.0)
    with pytest.warns(UserWarning, match="different settings"):
        assert kit.rewrite_model(two).rule.initial_scale == 8


def test_stall_raises_unless_a_monitor_says_otherwise(kit, tmp_path):
    model = kit.plain()
    scaler = kit.rewrite_model(model, patience=3)
    with pytest.raises(tfls.StalledError, match="kernel"):
        fit(model, [X, X, *[BROKEN] * 9])
    assert scaler.report().steps == 5
    model.train_on_batch(X, Y)
    with pytest.raises(tfls.StalledError):
        for _ in range(3):
            model.train_on_batch(BROKEN, Y)
    monitor = kit.monitor(on_stall="warn", trace=tmp_path / "trace.csv")
    assert fit(model, [BROKEN] * 4, monitor).history["skipped_steps"] == [10]
    assert len((tmp_path / "trace.csv").read_text().splitlines()) == 1 + 4

    callbacks = kit.keras.callbacks.CallbackList(add_history=True, model=model)
    history = model.fit(X, Y, 4, 1, 0, callbacks).history
    assert (history["skipped_steps"], len(callbacks.callbacks)) == ([10], 1)


@pytest.mark.parametrize(
    ("compile_with", "arguments", "message"),
    [
        (None, {}, "not compiled"),
        ({"run_eagerly": True}, {}, "run_eagerly"),
        ({}, {"rule": "nonsense"}, "nonsense"),
        ({}, {"patience": 0}, "patience"),
        ({}, {"protect": [1.0]}, "must list variables"),
        ({"optimizer": "ours"}, {}, "one scaler must be in force"),
    ],
)
def test_refusal_leaves_the_model_unchanged(kit, compile_with, arguments, message):
    with kit.mixed_float16():
        model = kit.model()
        if compile_with is not None:
            options = dict(compile_with)
            optimizer = kit.wrap(kit.optimizers.SGD()) if options.pop("optimizer", 0) else "sgd"
            model.compile(optimizer, "mse", **options)
    before = {name: id(value) for name, value in vars(model).items()}
    with pytest.raises((TypeError, ValueError), match=message):
        kit.rewrite_model(model, **arguments)
    assert {name: id(value) for name, value in vars(model).items()} == before


def test_later_misuse_is_refused(kit):
    model = kit.plain()
    optimizer, scaler = model.optimizer, kit.rewrite_model(model)
    with pytest.raises(ValueError, match="rewritten already"):
        kit.rewrite_model(model)
    with pytest.raises(ValueError, match="run_eagerly"):
        model.compile("sgd", "mse", run_eagerly=True)
    with pytest.raises(ValueError, match="one scaler"):
        model.compile(kit.wrap(kit.optimizers.SGD()), "mse")
    assert model.optimizer is optimizer and model._tfls_scaler is scaler
    model.run_eagerly = True
    with pytest.raises(ValueError, match="run_eagerly"):
        model.train_on_batch(X, Y)
    with pytest.raises(TypeError, match="must be a"):
        kit.rewrite_model(optimizer)


def test_training_function_that_passes_train_step_by_is_refused(kit):
    class Own(kit.keras.Sequential):
        def make_train_function(self, force=False):
            self.train_function = lambda _: {"loss": 0.0}
            return self.train_function

    model = Own([kit.keras.Input((3,)), kit.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    kit.rewrite_model(model)
    with pytest.raises(ValueError, match="was not scaled"):
        model.train_on_batch(X, Y)
