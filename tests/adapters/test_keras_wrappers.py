"""Both Keras wrappers: their arguments, `fit` and custom steps."""

import math
import runpy

import numpy as np
import pytest
import tensorflow as tf
from frameworks import keras_of, needs_keras_3
from keras_models import BROKEN, Kit, Steps, X, Y, bits, kit  # noqa: F401

import tf_lossscale as tfls

# ruff: noqa: F811 (`kit` is a fixture)


def test_compile_does_not_wrap_again_and_float16_learns_what_it_would_lose(kit):
    with kit.mixed_float16():
        model, wrapper = kit.model(), kit.wrap(kit.optimizers.SGD(2.0**26))
        model.compile(wrapper, lambda _, y: tf.cast(y, tf.float32) * 2.0**-26, jit_compile=True)
    assert model.optimizer is wrapper
    model.train_on_batch(X, Y)
    assert model.weights[1].numpy() == [-1.0]
    model.train_on_batch(BROKEN, Y)
    assert (model.weights[1].numpy(), wrapper.scaler.report().skipped_steps) == ([-1.0], 1)


def test_training_cannot_be_told_from_the_bare_optimizer(kit):
    def train(wrap):
        model = kit.model()
        optimizer = wrap(kit.optimizers.AdamW(0.125, 0.25, global_clipnorm=0.125, use_ema=True))
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        model.compile(optimizer, "mse")
        halving = kit.keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2)
        model.fit(X, Y, batch_size=2, epochs=2, shuffle=False, callbacks=[halving], verbose=0)
        return bits([*model.weights, optimizer.iterations, optimizer.learning_rate])

    rule = tfls.Backoff(growth_interval=1)
    assert train(lambda inner: kit.wrap(inner, rule)) == train(lambda inner: inner)


@pytest.mark.parametrize(
    ("arguments", "rule"),
    [
        ({}, tfls.Backoff()),
        (
            {"initial_scale": 8, "dynamic_growth_steps": 5},
            tfls.Backoff(initial_scale=8, growth_interval=5),
        ),
        ({"initial_scale": 0.25}, tfls.Backoff(initial_scale=0.25, min_scale=0.25)),
        ({"dynamic": False, "initial_scale": 8}, tfls.Static(scale=8)),
        ({"rule": "torch"}, tfls.load_rule("torch")),
    ],
)
def test_built_in_arguments_become_a_rule(kit, arguments, rule):
    wrapper = kit.wrap(kit.optimizers.SGD(), **arguments)
    assert wrapper.scaler.rule == rule
    assert wrapper.initial_scale == float(wrapper.loss_scale)
    assert wrapper.dynamic == arguments.get("dynamic", True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rule": "torch", "initial_scale": 8}, "not both"),
        ({"dynamic": False}, "needs initial_scale"),
        ({"use_ema": True}, "Set it on the inner optimizer"),
        ({"protect": [1.0]}, "must list variables"),
        ({"inner_optimizer": tf.compat.v1.train.AdamOptimizer()}, "inner_optimizer must be"),
    ],
)
def test_bad_argument_is_explained(kit, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kit.wrap(**{"inner_optimizer": kit.optimizers.SGD(), **arguments})


@pytest.mark.parametrize("run", [lambda fn: fn, tf.function], ids=["eager", "function"])
@pytest.mark.parametrize("mistake", ["forgotten", "discarded", "doubled"])
def test_wrongly_scaled_loss_is_an_error_even_after_a_right_step(kit, run, mistake):
    steps = Steps(kit)
    steps.step(1.0)
    scale, message = {
        "forgotten": (lambda loss: loss, "did not come through"),
        "discarded": (lambda loss: [steps.scale(loss), loss][1], "go on with what it returns"),
        "doubled": (lambda loss: steps.scale(steps.scale(loss)), "scaled twice"),
    }[mistake]
    with pytest.raises(ValueError, match=message):
        run(lambda: steps.step(1.0, scale=scale))()
    assert steps.weight.numpy() == -1.0


def test_wrongly_unscaled_gradients_are_an_error_in_keras_2():
    steps = Steps(Kit(2))
    with pytest.raises(ValueError, match="Call `get_unscaled_gradients`"):
        steps.apply(steps.gradients(1.0))
    grads = steps.gradients(1.0)
    unscaled = steps.unscale(grads)
    with pytest.raises(ValueError, match="go on with what it returns"):
        steps.apply(grads)
    with pytest.raises(ValueError, match="unscaled already"):
        steps.unscale(unscaled)
    steps.apply(unscaled)
    assert steps.weight.numpy() == -1.0


def test_keras_2_takes_the_verdict_before_clipping_in_another_function():
    steps = Steps(Kit(2))
    compute = tf.function(lambda x: steps.unscale(steps.gradients(x)))
    apply = tf.function(lambda grads: steps.apply([tf.clip_by_value(grads[0], -2, 2)]))
    for x in (1.0, 2.0**120, 4.0):
        apply(compute(tf.constant(x)))
    report = steps.wrapper.scaler.report()
    assert (steps.weight.numpy(), report.skipped_steps, report.scale) == (-3.0, 1, 2**14)


def test_micro_batches_may_be_summed_in_one_function_and_applied_in_another(kit):
    steps = Steps(kit, tfls.Backoff(growth_interval=1))
    compute = tf.function(steps.gradients)
    apply = tf.function(lambda grad: steps.apply(steps.unscale([grad])))
    for window in ([1.0, 2.0], [math.nan, 1.0], [4.0, 8.0]):
        apply(sum(compute(tf.constant(x))[0] for x in window))
    report = steps.wrapper.scaler.report()
    assert (steps.weight.numpy(), report.scale) == (-15.0, 2**17)
    assert report.last_skip.cause == "non_finite_loss"


def test_step_that_spans_a_change_of_scale_is_unscaled_by_its_own(kit):
    steps = Steps(kit)
    grads = steps.gradients(1.0)
    steps.wrapper.scaler.assign_scale(4)
    steps.apply(steps.unscale(grads))
    assert steps.weight.numpy() == -1.0


def test_float16_loss_trains_under_a_scale_that_it_cannot_hold(kit):
    steps = Steps(kit, 2**20)
    steps.step(0.5, dtype=tf.float16)
    assert steps.weight.numpy() == -0.5


def test_scaler_options_reach_the_scaler(kit):
    steps = Steps(kit, on_overflow="zero", on_non_finite_loss="backoff", patience=7)
    steps.step(math.nan)
    assert (int(steps.wrapper.iterations.numpy()), steps.weight.numpy()) == (1, 0.0)
    assert (steps.wrapper.scaler.patience, float(steps.wrapper.loss_scale)) == (7, 2**14)


@pytest.mark.parametrize("inner", [lambda fn: fn, tf.function], ids=["plain", "traced"])
@pytest.mark.parametrize("run", [lambda fn: fn, tf.function], ids=["eager", "function"])
def test_keras_2_refuses_to_minimize_a_loss_that_is_made_from_a_scaled_one(run, inner):
    steps = Steps(Kit(2))
    loss = inner(lambda: tf.reduce_mean(steps.scale(steps.weight * [1.0, 2.0])))
    loss()
    with pytest.raises(ValueError, match="scaled twice"):
        run(lambda: steps.wrapper.minimize(loss, [steps.weight]))()
    steps.wrapper.minimize(inner(lambda: steps.weight * 3), [steps.weight])
    assert steps.weight.numpy() == -3.0


def test_keras_2_minimizes_a_function():
    steps = Steps(Kit(2))
    steps.wrapper.minimize(lambda: steps.weight * 3, [steps.weight])
    assert (steps.weight.numpy(), int(steps.wrapper.dynamic_counter)) == (-3.0, 1)


@pytest.mark.parametrize("eager", [True, False], ids=["eager", "function"])
def test_protect_holds_from_the_first_step_and_may_be_a_function(kit, eager):
    layers = kit.keras.layers
    model = kit.keras.Sequential(
        [layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(1)]
    )
    model.build(X.shape)
    wrapper = kit.wrap(kit.optimizers.SGD(), protect=lambda: model.non_trainable_variables)
    model.compile(wrapper, "mse", run_eagerly=eager)
    before = bits(model.variables)
    if eager:
        # The function is first called after the forward pass, unless the optimizer is built.
        wrapper.build(model.trainable_variables)
    model.fit(BROKEN, Y, callbacks=[kit.monitor()], verbose=0)
    assert bits(model.variables) == before


@pytest.mark.parametrize("form", ["model", "function", "layers"])
def test_protect_waits_for_a_model_that_the_first_step_builds(kit, form):
    norm = kit.keras.layers.BatchNormalization()
    model = kit.keras.Sequential([kit.keras.layers.Dense(2), norm, kit.keras.layers.Dense(1)])
    protect = {"model": model, "function": lambda: norm.non_trainable_weights, "layers": [norm]}
    wrapper = kit.wrap(kit.optimizers.SGD(), protect=protect[form])
    model.compile(wrapper, "mse")
    assert wrapper.get_config()["protect"] == []
    model.train_on_batch(BROKEN, Y)
    assert [one.numpy().tolist() for one in norm.non_trainable_weights] == [[0, 0], [1, 1]]
    model.train_on_batch(X, Y)
    before = bits(model.weights)
    model.train_on_batch(BROKEN, Y)
    assert bits(model.weights) == before


@pytest.mark.parametrize("form", ["model", "variables", "frozen_later"])
def test_skip_keeps_what_another_model_taught_a_frozen_layer(kit, form):
    critic = kit.plain(kit.optimizers.SGD(0.125), normalized=True)
    critic.train_on_batch(X, Y)
    critic.trainable = form == "frozen_later"
    layers = kit.keras.layers
    both = kit.keras.Sequential([kit.keras.Input((3,)), layers.BatchNormalization(), critic])
    protect = both.non_trainable_weights if form == "variables" else both
    wrapper = kit.wrap(kit.optimizers.SGD(0.125), protect=protect)
    critic.trainable = False
    both.compile(wrapper, "mse")
    both.train_on_batch(X, Y)
    stale = bits(critic.weights)
    critic.train_on_batch(X * 2, Y)
    assert not set(stale) & set(bits(critic.weights))
    before = bits(both.weights)
    both.train_on_batch(BROKEN, Y)
    assert (bits(both.weights), wrapper.scaler.report().skipped_steps) == (before, 1)


def test_layer_that_is_unfrozen_later_is_protected_and_keeps_its_training(kit):
    model = kit.keras.Sequential([kit.keras.Input((3,)), kit.keras.layers.BatchNormalization()])
    model.trainable = False
    wrapper = kit.wrap(kit.optimizers.SGD(0.125), protect=model)
    model.trainable = True
    model.compile(wrapper, "mse")
    model.train_on_batch(X, X)
    before = bits(model.weights)
    model.train_on_batch(X * 2, BROKEN)
    assert bits(model.weights) == before
    assert len(wrapper.get_config()["protect"]) == 2


def test_protect_that_can_name_nothing_yet_is_warned_of(kit):
    norm = kit.keras.layers.BatchNormalization()
    with pytest.warns(UserWarning, match="protect=model"):
        kit.wrap(kit.optimizers.SGD(), protect=norm.non_trainable_weights)
    loss = lambda: tf.reduce_mean(norm(BROKEN, training=True))  # noqa: E731
    with pytest.warns(RuntimeWarning, match="`protect` could not act on this first step"):
        weights = lambda: norm.trainable_weights  # noqa: E731
        tfls.LossScaler().minimize(kit.optimizers.SGD(), loss, weights, protect=norm)


def test_minimize_takes_a_model_to_protect(kit):
    model = kit.model(normalized=True)
    before = bits(model.weights)
    loss = lambda: tf.reduce_mean(model(BROKEN, training=True))  # noqa: E731
    tfls.LossScaler().minimize(kit.optimizers.SGD(), loss, model.trainable_weights, protect=model)
    assert bits(model.weights) == before


def dropping_loop(steps, where, clip):
    """A step that applies nothing unless its gradient is finite."""

    def compute(x):
        return steps.unscale(steps.gradients(x))[0]

    def apply(grad):
        steps.apply([tf.clip_by_value(grad, -8, 8) if clip else grad])

    if where == "two_functions":
        compute, apply = tf.function(compute), tf.function(apply)

    def step(x):
        grad = compute(x)
        tf.cond(tf.math.is_finite(grad), lambda: apply(grad), lambda: None)

    return tf.function(step) if where == "branch" else step


@pytest.mark.parametrize(
    ("where", "bad", "clip"),
    [
        *[(where, math.nan, True) for where in ("eager", "branch", "two_functions")],
        *[(where, bad, False) for where in ("eager", "branch") for bad in (math.inf, 2.0**120)],
    ],
)
def test_batch_that_the_user_drops_leaves_no_verdict(where, bad, clip):
    steps = Steps(Kit(2))
    step = dropping_loop(steps, where, clip)
    for x in (bad, 1.0, bad, bad, 2.0):
        step(tf.constant(x))
    report = steps.wrapper.scaler.report()
    assert (steps.weight.numpy(), report.steps, report.skipped_steps) == (-3.0, 2, 0)


def test_overflow_after_a_dropped_batch_lowers_the_scale():
    steps = Steps(Kit(2))
    steps.unscale(steps.gradients(math.nan))
    steps.step(2.0**120)
    assert float(steps.wrapper.loss_scale) == 2**14


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "xla"])
@pytest.mark.parametrize("bad", [[2.0**120], [math.nan], [2.0**120, math.nan]], ids=str)
def test_bad_micro_batch_that_was_clipped_into_the_sum_is_not_taken_for_dropped(compiled, bad):
    steps = Steps(Kit(2))

    def clipped(x):
        grad = steps.unscale(steps.gradients(x))[0]
        # Wide, since that is where TensorFlow 2.15's XLA loses a NaN.
        return tf.clip_by_value(tf.fill([64], grad), -8, 8)

    clipped = tf.function(clipped, jit_compile=True) if compiled else clipped
    steps.apply([sum(clipped(tf.constant(x))[0] for x in [*bad, 1.0])])
    assert (steps.weight.numpy(), steps.wrapper.scaler.report().skipped_steps) == (0.0, 1)


@pytest.mark.parametrize("through", ["wrapper", "minimize"])
def test_optimizer_that_makes_its_scalars_on_first_use_may_skip_its_first_step(through):
    kit, weight = Kit(2), tf.Variable(1.0)

    class Delegating(kit.optimizers.legacy.Optimizer):
        def __init__(self):
            super().__init__("Delegating")
            self._set_hyper("gain", 2.0)
            self.worker = kit.optimizers.legacy.SGD(0.25)

        def apply_gradients(self, pairs, **kwargs):
            self.worker.apply_gradients([(grad * self.gain, v) for grad, v in pairs], **kwargs)
            return self.iterations.assign_add(1, read_value=False)

    inner = Delegating()
    wrapper, scaler = kit.wrap(inner), tfls.LossScaler()

    @tf.function
    def step(x):
        if through == "wrapper":
            wrapper.minimize(lambda: weight * x, [weight])
        else:
            scaler.minimize(inner, lambda: weight * x, [weight])

    for x in (math.inf, 1.0):
        step(tf.constant(x))
    assert (weight.numpy(), inner.iterations.numpy()) == (0.5, 1)


def test_other_keras_method_names_are_explained(kit):
    wrapper = kit.wrap(kit.optimizers.SGD())
    wrong, right = ("get_scaled_loss", "scale_loss")[:: 1 if kit.version == 3 else -1]
    with pytest.raises(AttributeError, match=f"Call `{right}`"):
        getattr(wrapper, wrong)
    with pytest.raises(AttributeError, match="Neither LossScaleOptimizer nor the SGD"):
        _ = wrapper.nonsense


def test_repr_names_the_optimizer_and_the_scaler(kit):
    wrapper = kit.wrap(kit.optimizers.SGD())
    assert repr(wrapper) == f"<LossScaleOptimizer of SGD, with {wrapper.scaler!r}>"


def test_stall_with_no_monitor_warns_once(kit, recwarn):
    def stalls():
        return [one for one in recwarn if "stalled" in str(one.message).lower()]

    x, y = np.tile(BROKEN, (4, 1)), np.tile(Y, (4, 1))
    model = kit.compiled(patience=3, eager=False)
    model.fit(x, y, 4, verbose=0)
    assert [one.category for one in stalls()] == [RuntimeWarning]
    recwarn.clear()
    model.train_on_batch(X, Y)
    model.fit(x, y, 4, verbose=0, callbacks=[kit.monitor(on_stall="warn")])
    assert not stalls()
    steps = Steps(kit, patience=2)
    for _ in range(5):
        steps.step(math.nan)
    assert len(stalls()) == 1


@needs_keras_3
def test_values_that_pass_as_gradients_are_not_unscaled():
    keras = keras_of(3)
    weight, statistic = keras.Variable(0.0), keras.Variable(0.0)
    statistic.overwrite_with_gradient = True
    wrapper = tfls.keras.LossScaleOptimizer(keras.optimizers.SGD(1.0))
    wrapper.apply([wrapper.scale_loss(1.0), tf.constant(5.0)], [weight, statistic])
    assert (weight.numpy(), statistic.numpy()) == (-1.0, 5.0)
    assert (wrapper.dynamic_scale.numpy(), wrapper.step_counter.numpy()) == (2**15, 1)


@needs_keras_3
def test_another_keras_backend_is_refused(monkeypatch):
    path = tfls.keras.__file__
    monkeypatch.setattr(keras_of(3).backend, "backend", lambda: "jax")
    with pytest.raises(ImportError, match="KERAS_BACKEND=tensorflow"):
        runpy.run_path(path)


def test_keras_2_legacy_optimizer_trains_as_it_does_bare(tmp_path):
    kit = Kit(2)
    bare = kit.model()
    bare.compile(kit.optimizers.legacy.Adam(0.125, clipnorm=0.125), "mse", run_eagerly=True)
    model = kit.compiled(inner=kit.optimizers.legacy.Adam(0.125, clipnorm=0.125), eager=False)
    model.fit(np.r_[X, BROKEN], np.r_[Y, Y], batch_size=4, shuffle=False, verbose=0)
    model.save(str(tmp_path / "model.keras"))
    model = kit.keras.models.load_model(str(tmp_path / "model.keras"))
    model.train_on_batch(X, Y)
    bare.fit(X, Y, epochs=2, shuffle=False, verbose=0)
    assert bits(model.weights) == bits(bare.weights)
    assert model.optimizer.scaler.report().skipped_steps == 1
