"""LossScaler's members, and promises 1 to 6, in every execution mode."""

import math
import pickle
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from modes import MODES, running

import tf_lossscale as tfls

INF, NAN = math.inf, math.nan


def adam(mode):
    return (
        tf.compat.v1.train.AdamOptimizer(0.1)
        if mode == "session"
        else tf.keras.optimizers.Adam(0.1)
    )


def product_step(scaler, optimizer, weight, dtype=tf.float16):
    """A step whose true gradient is its argument, computed in `dtype`."""

    def step(x):
        def loss():
            return tf.reduce_sum(tf.cast(tf.cast(weight, dtype) * tf.cast(x, dtype), tf.float32))

        return scaler.minimize(optimizer, loss, [weight])[1]

    return step


class PromisesTest(parameterized.TestCase):
    @parameterized.parameters(*MODES)
    def test_bad_gradient_leaves_weights_slots_and_counters_bit_identical(self, mode):
        with running(mode) as run:
            scaler, weight, optimizer = tfls.LossScaler(), tf.Variable([1.0, 2.0]), adam(mode)
            step = run.compile(product_step(scaler, optimizer, weight), [2])
            for _ in range(3):
                self.assertTrue(step([0.5, -0.25]))
            slots = optimizer.variables() if mode == "session" else optimizer.variables
            before = run.bits([weight, *slots])
            for bad in (100.0, INF, -INF, NAN):
                self.assertFalse(step([0.5, bad]))
                self.assertEqual(run.bits([weight, *slots]), before)
            self.assertTrue(step([0.5, -0.25]))
            self.assertNotEqual(run.bits([weight, *slots]), before)
            report = scaler.report(run.session)
            self.assertEqual((report.steps, report.skipped_steps, report.scale), (8, 4, 2.0**14))

    @parameterized.parameters(*MODES)
    def test_training_equals_training_without_the_library(self, mode):
        with running(mode) as run:
            ours, bare = tf.Variable([1.0, 2.0]), tf.Variable([1.0, 2.0])
            scaler, optimizer = tfls.LossScaler(tfls.Backoff(growth_interval=1)), adam(mode)
            step = run.compile(product_step(scaler, adam(mode), ours, tf.float32), [2])

            def bare_step(x):
                result = optimizer.apply_gradients([(x, bare)])
                return result if mode == "session" else None

            bare_step = run.compile(bare_step, [2])
            for x in np.random.default_rng(0).normal(size=(5, 2)):
                step(x)
                bare_step(x)
            self.assertEqual(run.bits([ours]), run.bits([bare]))
            self.assertEqual(scaler.report(run.session).scale, 2.0**20)

    @parameterized.product(mode=MODES, scale=[2.0**20, 1000.3, 2.0**-20])
    def test_float16_loss_is_unscaled_by_the_scale_that_it_was_seeded_with(self, mode, scale):
        with running(mode) as run:
            scaler, weight = tfls.LossScaler(scale), tf.Variable(1.0)

            def gradient(x):
                with tf.GradientTape() as tape:
                    loss = tf.cast(weight * x, tf.float16)
                grad, stats = scaler.gradient(tape, loss, weight)
                return grad, stats.scale

            grad, used = run.compile(gradient, [])(0.5)
            self.assertAlmostEqual(float(grad), 0.5, delta=1e-7)
            self.assertEqual(float(used), float(np.float16(np.clip(scale, 2.0**-14, 2.0**15))))

    @parameterized.parameters(("hold", 2.0**15), ("backoff", 2.0**12))
    def test_non_finite_loss_moves_the_scale_only_when_asked(self, policy, scale):
        scaler = tfls.LossScaler(on_non_finite_loss=policy)
        step = product_step(scaler, adam("eager"), tf.Variable([1.0]))
        for _ in range(3):
            step([NAN])
        self.assertEqual(scaler.report().scale, scale)
        self.assertEqual(scaler.report().last_skip.cause, "non_finite_loss")

    def test_non_finite_loss_with_finite_gradients_is_applied(self):
        scaler, weight = tfls.LossScaler(), tf.Variable(1.0)
        _, applied = scaler.minimize(tf.keras.optimizers.SGD(1.0), lambda: weight + INF, [weight])
        self.assertTrue(applied)
        self.assertEqual(weight.numpy(), 0.0)

    @parameterized.parameters(*MODES)
    def test_loss_spoilt_by_an_inner_scaled_gradient_is_an_overflow(self, mode):
        with running(mode) as run:
            scaler, weight, optimizer = tfls.LossScaler(), tf.Variable(8.0), adam(mode)

            def step(x):
                def penalty():
                    with tf.GradientTape() as inner:
                        inner.watch(x)
                        score = tf.cast(
                            tf.cast(weight, tf.float16) * tf.cast(x, tf.float16), tf.float32
                        )
                    return tf.square(scaler.gradient(inner, score, x)[0])

                return scaler.minimize(optimizer, penalty, [weight])

            loss, applied = run.compile(step, [])(1.0)
            self.assertEqual((float(loss), bool(applied)), (INF, False))
            report = scaler.report(run.session)
            self.assertEqual((report.last_skip.cause, report.scale), ("overflow", 2.0**14))


class State(NamedTuple):
    scale: tf.Tensor


@dataclass(frozen=True, kw_only=True)
class Wild(tfls.Rule):
    answer: float

    def initial_state(self):
        return State(tf.constant(4.0))

    def on_finite(self, state, amax):
        return State(tf.constant(self.answer))

    def on_overflow(self, state):
        return State(tf.constant(self.answer))


@pytest.mark.parametrize("answer", [0.0, -1.0, 1e-42, INF, NAN])
@pytest.mark.parametrize("amax", [1.0, INF])
def test_scale_stays_a_positive_normal_float32_under_any_rule(answer, amax):
    rule = Wild(answer=1.0)
    object.__setattr__(rule, "answer", answer)
    scaler = tfls.LossScaler(rule)
    scaler.update(tfls.GradientStats.from_amax(amax))
    limits = np.finfo(np.float32)
    assert limits.tiny <= scaler.state.scale.numpy() <= limits.max


def test_step_that_spans_an_update_is_unscaled_by_its_own_scale():
    scaler = tfls.LossScaler()
    used, scaled = scaler.loss_scale, scaler.scale(tf.constant([3.0]))
    scaler.update(tfls.GradientStats.from_amax(INF))
    assert scaler.unscale(scaled, scale=used)[0].numpy() == [3.0]
    assert scaler.unscale(scaled)[0].numpy() == [6.0]


def test_overflow_under_a_float16_loss_lowers_the_scale_in_use_at_once():
    scaler, weight = tfls.LossScaler(tfls.Backoff(initial_scale=2.0**40)), tf.Variable(1.0)
    optimizer = tf.keras.optimizers.SGD()
    outcomes = [
        bool(scaler.minimize(optimizer, lambda: tf.cast(weight, tf.float16) * 3, [weight])[1])
        for _ in range(2)
    ]
    assert outcomes == [False, True]


def test_scale_widens_and_keeps_the_nest():
    sparse = tf.IndexedSlices(tf.ones([1, 2], tf.bfloat16), tf.constant([3]), tf.constant([5, 2]))
    values = {"a": tf.constant(4.0, tf.float16), "b": None, "c": sparse, "d": np.float64(1)}
    scaled = tfls.LossScaler().scale(values)
    assert (scaled["a"].dtype, scaled["a"].numpy()) == (tf.float32, 2.0**17)
    assert scaled["b"] is None
    assert scaled["c"].values.numpy().tolist() == [[2.0**15, 2.0**15]]
    assert scaled["d"].dtype == tf.float64


def test_identity_emits_no_multiplication_and_still_skips():
    scaler, weight = tfls.LossScaler(tfls.Identity()), tf.Variable(1.0)

    @tf.function
    def gradient(x):
        with tf.GradientTape() as tape:
            loss = scaler.scale(weight + x)
        return scaler.gradient(tape, loss, weight)

    types = {
        op.type for op in gradient.get_concrete_function(tf.constant(1.0)).graph.get_operations()
    }
    assert not types & {"Mul", "RealDiv"}
    assert not product_step(scaler, adam("eager"), tf.Variable([1.0]))([INF])


@pytest.mark.parametrize("mode", MODES)
def test_zero_mode_lets_momentum_move(mode):
    with running(mode) as run:
        scaler, weight = tfls.LossScaler(on_overflow="zero"), tf.Variable([0.0])
        optimizer = tf.compat.v1.train.MomentumOptimizer(1.0, 0.5)
        step = run.compile(product_step(scaler, optimizer, weight), [1])
        assert [bool(step([1.0])), bool(step([INF]))] == [True, False]
        assert run.value(weight) == [-1.5]


def test_protect_restores_what_the_forward_pass_wrote_in_a_session():
    with running("session") as run:
        scaler, weight, seen = tfls.LossScaler(), tf.Variable(1.0), tf.Variable(0.0)
        optimizer = adam("session")

        def step(x):
            def loss():
                seen.assign_add(x)
                return weight * x

            return scaler.minimize(optimizer, loss, [weight], protect=[seen])[1]

        step = run.compile(step, [])
        for x in (2.0, NAN, 3.0):
            step(x)
        assert run.value(seen) == 5.0


def test_ref_variables_train_and_skip():
    with running("session") as run:
        weight = tf.compat.v1.Variable([1.0], use_resource=False)
        scaler, optimizer = tfls.LossScaler(), tf.compat.v1.train.MomentumOptimizer(1.0, 0.5)

        def step(x):
            grads, stats = scaler.unscale(tf.gradients(scaler.scale(weight * x), [weight]))
            return scaler.apply(optimizer, grads, [weight], stats)

        step = run.compile(step, [1])
        assert [step([x]) for x in (1.0, INF, 1.0)] == [True, False, True]
        assert run.value(weight) == [-1.5]
    assert tf.compat.v1.control_flow_v2_enabled()


def test_gradients_changed_since_the_stats_are_checked_again():
    scaler, weight = tfls.LossScaler(1), tf.Variable([1.0], name="w")
    grads, stats = scaler.unscale([tf.constant([0.0])])
    assert not scaler.apply(adam("eager"), [grads[0] / tf.norm(grads[0])], [weight], stats)
    assert scaler.report().last_skip.variables == {"w": "nan"}


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_skip_that_the_stats_do_not_show_is_counted_by_a_later_update(mode):
    scaler, weight, optimizer = tfls.LossScaler(), tf.Variable([1.0]), tf.keras.optimizers.SGD()

    def step(x):
        grads, stats = scaler.unscale([x])
        scaler.apply(optimizer, [grads[0] / tf.norm(grads[0])], [weight], stats, update=False)
        scaler.update(stats, [weight])

    with running(mode) as run:
        step = run.compile(step, [1])
        for x in (1.0, 0.0, 1.0):
            step([x])
    assert (scaler.report().skipped_steps, scaler.report().last_skip.step) == (1, 2)


def test_loss_is_not_scaled_twice():
    scaler, weight = tfls.LossScaler(), tf.Variable(1.0)
    with pytest.raises(ValueError, match="scaled twice"):
        scaler.minimize(tf.keras.optimizers.SGD(), lambda: scaler.scale(weight), [weight])
    assert weight.numpy() == 1.0


def test_gradient_that_overflows_its_float16_variable_is_skipped():
    scaler, weight = tfls.LossScaler(1), tf.Variable([1.0], dtype=tf.float16)
    grads, stats = scaler.unscale([tf.constant([1e6])])
    assert not scaler.apply(tf.keras.optimizers.SGD(), grads, [weight], stats)
    assert weight.numpy() == [1.0]


def test_first_bad_pass_gives_the_cause_of_combined_stats():
    clean, overflow = map(tfls.GradientStats.from_amax, (2.0, INF))
    broken = tfls.GradientStats.from_amax(NAN, loss_finite=False)
    combine = tfls.GradientStats.combine
    assert combine(clean, overflow, broken).loss_finite
    assert not combine(clean, broken, overflow).loss_finite
    assert combine(clean, overflow, broken).has_nan
    assert combine(clean, tfls.GradientStats.from_amax(3.0)).amax == 3.0


def test_stall_counts_only_skips_that_did_not_lower_the_scale():
    scaler = tfls.LossScaler(tfls.Backoff(initial_scale=8), patience=2)
    stalled = []
    for amax in [INF] * 5 + [1.0]:
        scaler.update(tfls.GradientStats.from_amax(amax))
        stalled.append(bool(scaler.stalled))
        assert scaler.report().stalled == stalled[-1]
    assert stalled == [False, False, False, False, True, False]


@pytest.mark.parametrize(
    ("rule", "history", "advice"),
    [
        (None, [(NAN, False)], "forward pass is broken"),
        (tfls.Backoff(initial_scale=1), [(INF, True)], "Lower the floor"),
        (1024, [(INF, True)], "fixed scale of 1024"),
        (tfls.Tolerance(initial_scale=2, abort_scale=1), [(INF, True)], "abort_scale"),
        (None, [(INF, True), (INF, True), (1.0, True)], "start-up"),
        (None, [(1.0, True), (INF, True)], "start-up"),
        (None, [(1.0, True)] * 100 + [(INF, True)], "occasional overflow"),
        (None, [(NAN, False), (1.0, True)], "broke on that step"),
        (1024, [(INF, True), (1.0, True)], "fixed scale of 1024"),
        (tfls.Backoff(initial_scale=2), [(INF, True), (1.0, True)], "scale to the floor of 1"),
        (tfls.Backoff(hysteresis=500), [(INF, True)] * 100, "not lowering the scale"),
    ],
)
def test_each_cause_gets_its_own_advice(rule, history, advice):
    scaler = tfls.LossScaler(rule)
    for amax, loss_finite in history:
        scaler.update(tfls.GradientStats.from_amax(amax, loss_finite), [tf.Variable(0.0, name="w")])
    assert advice in str(scaler.report())
    assert "w (" in str(scaler.report())


def test_stalled_error_carries_the_report_between_processes():
    scaler = tfls.LossScaler(patience=1)
    scaler.raise_if_stalled()
    scaler.update(tfls.GradientStats.from_amax(NAN, loss_finite=False))
    with pytest.raises(FloatingPointError, match="forward pass") as caught:
        scaler.raise_if_stalled()
    assert pickle.loads(pickle.dumps(caught.value)).report == scaler.report()


def test_report_names_the_last_of_ten_thousand_gradients():
    scaler = tfls.LossScaler()
    scaler.update(tfls.GradientStats.from_per_tensor_amax([INF] + [1.0] * 9998 + [NAN]))
    assert scaler.report().last_skip.variables == {"gradient 0": "inf", "gradient 9999": "nan"}


def test_assign_scale_sets_it_or_says_what_is_allowed():
    scaler = tfls.LossScaler(tfls.Backoff(max_scale=2**16))
    scaler.assign_scale(64)
    assert scaler.loss_scale == 64
    for bad in (0, -1, NAN, 2**17, [1, 2]):
        with pytest.raises(ValueError, match="The scale must be"):
            scaler.assign_scale(bad)
    tf.function(scaler.assign_scale)(tf.constant(INF))
    assert scaler.loss_scale == 2**16


@pytest.mark.parametrize(
    "options",
    [
        {"on_overflow": "ignore"},
        {"on_non_finite_loss": None},
        {"patience": 0},
        {"patience": 1.5},
        {"sum_across_workers": 3},
    ],
)
def test_bad_option_is_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        tfls.LossScaler(**options)


def test_bad_arguments_to_apply_change_nothing():
    scaler, weight, optimizer = tfls.LossScaler(), tf.Variable(1.0), tf.keras.optimizers.SGD()
    grads, stats = scaler.unscale([tf.constant(1.0)])
    with pytest.raises(ValueError, match="one gradient for each"):
        scaler.apply(optimizer, grads * 2, [weight], stats)
    with pytest.raises(ValueError, match="No gradients"):
        scaler.apply(optimizer, [None], [weight], stats)
    with pytest.raises(TypeError, match="GradientStats"):
        scaler.apply(optimizer, grads, [weight], True)
    with pytest.raises(ValueError, match="scales the loss itself"):
        scaler.apply(tf.keras.mixed_precision.LossScaleOptimizer(optimizer), grads, [weight], stats)
    assert (scaler.report().steps, weight.numpy()) == (0, 1.0)


@pytest.mark.parametrize("mode", MODES)
def test_last_applied_tells_of_the_latest_step(mode):
    with running(mode) as run:
        scaler = tfls.LossScaler()
        step = run.compile(product_step(scaler, adam(mode), tf.Variable([1.0])), [1])
        seen = [bool(run.value(scaler.last_applied))]
        for x in (0.5, INF, NAN, 0.5):
            step([x])
            seen.append(bool(run.value(scaler.last_applied)))
    assert seen == [False, True, False, False, True]


@pytest.mark.parametrize("traced", ["apply", "update", "both"])
@pytest.mark.parametrize("last", ["update", "apply"])
def test_skip_is_counted_once_by_an_update_in_another_function(traced, last):
    scaler, weight, optimizer = tfls.LossScaler(), tf.Variable([1.0]), tf.keras.optimizers.SGD()

    def apply(x):
        grads, stats = scaler.unscale([x])
        scaler.apply(optimizer, [grads[0] / tf.norm(grads[0])], [weight], stats, update=False)
        return stats

    def update(stats):
        if last == "update":
            return scaler.update(stats, [weight])
        return scaler.apply(optimizer, [tf.ones([1])], [weight], tfls.GradientStats.from_amax(1.0))

    apply = apply if traced == "update" else tf.function(apply, autograph=False)
    update = update if traced == "apply" else tf.function(update, autograph=False)
    skips = []
    for x in (1.0, 0.0, 1.0, INF, 1.0):
        update(apply(tf.constant([x])))
        skips.append(scaler.report().skipped_steps)
    assert skips == [0, 1, 1, 2, 2]
    assert (scaler.report().steps, scaler.report().scale) == (5, 2.0**13)


def test_session_counts_a_skip_that_an_earlier_run_made():
    with running("session") as run:
        scaler, weight = tfls.LossScaler(), tf.Variable([1.0])
        x = tf.compat.v1.placeholder(tf.float32, [1])
        (grad,), stats = scaler.unscale([x])
        apply = scaler.apply(adam("session"), [grad / grad], [weight], stats, update=False)
        update = scaler.update(stats)
        run.session.run(tf.compat.v1.global_variables_initializer())
        for value in (1.0, 0.0, 1.0, INF, 1.0):
            run.session.run(apply, {x: [value]})
            run.session.run(update, {x: [value]})
        assert scaler.report(run.session).skipped_steps == 2


@pytest.mark.parametrize("mode", MODES)
def test_loss_that_is_made_from_a_scaled_one_is_refused(mode):
    with running(mode) as run:
        scaler, weight = tfls.LossScaler(), tf.Variable([1.0, 2.0])

        def gradient(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(scaler.scale(weight * x)) + 1
            return scaler.gradient(tape, loss, weight)[0]

        with pytest.raises(ValueError, match="scaled twice"):
            run.compile(gradient, [])(1.0)


@pytest.mark.parametrize("run", [lambda fn: fn, tf.function], ids=["eager", "function"])
@pytest.mark.parametrize("form", ["new", "traced_earlier", "nested", "compiled"])
def test_loss_that_another_function_scaled_is_refused_but_its_plain_twin_is_not(run, form):
    scaler, weight = tfls.LossScaler(1024), tf.Variable([1.0, 2.0])

    @tf.function(jit_compile=form == "compiled")
    def inner():
        squares = weight * weight
        return {"scaled": tf.reduce_mean(scaler.scale(squares)), "plain": tf.reduce_mean(squares)}

    losses = tf.function(lambda: inner()) if form == "nested" else inner
    if form != "new":
        assert losses()["scaled"] == 2560

    def gradient(name):
        with tf.GradientTape() as tape:
            loss = losses()[name] + 1
        return scaler.gradient(tape, loss, weight)[0]

    for _ in range(2):
        with pytest.raises(ValueError, match="scaled twice"):
            run(gradient)("scaled")
    assert run(gradient)("plain").numpy().tolist() == [1, 2]


def test_what_another_function_scaled_and_unscaled_is_a_plain_loss():
    scaler, weight = tfls.LossScaler(1024), tf.Variable(3.0)
    square = tf.function(lambda: scaler.unscale(scaler.scale(weight * weight))[0])
    with tf.GradientTape() as tape:
        loss = square()
    assert scaler.gradient(tape, loss, weight)[0] == 6.0


def test_penalty_that_was_scaled_and_unscaled_is_a_plain_loss():
    scaler, weight, x = tfls.LossScaler(), tf.Variable(3.0), tf.constant(1.0)
    with tf.GradientTape() as tape:
        with tf.GradientTape() as inner:
            inner.watch(x)
            score = weight * x
        slope, _ = scaler.unscale(inner.gradient(score, x, scaler.scale(weight)))
        unused = scaler.scale(weight)
        loss = slope + tf.stop_gradient(unused)
    assert scaler.gradient(tape, loss, weight)[0] == 6.0


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"initial_scale": 1024}, r"tfls.Backoff\(initial_scale=1024\)"),
        ({"init_scale": 8, "growth_interval": 5}, r"Backoff\(initial_scale=8, growth_interval=5\)"),
        ({"enabled": False}, r"tfls.Identity\(\)"),
        ({"device": "cuda"}, "no argument 'device'. Besides the rule"),
    ],
)
def test_keyword_of_another_library_is_answered_with_what_to_write(options, advice):
    with pytest.raises(TypeError, match=advice):
        tfls.LossScaler(**options)


def test_only_static_takes_its_setting_by_position():
    assert tfls.LossScaler(rule=tfls.Static(1024)).loss_scale == 1024
    with pytest.raises(TypeError, match=r"by name, as in Backoff\(initial_scale=1024\)"):
        tfls.Backoff(1024)


def test_repr_shows_the_rule_the_options_and_the_counts():
    scaler = tfls.LossScaler(1024, patience=1)
    scaler.update(tfls.GradientStats.from_amax(INF))
    assert repr(scaler) == (
        "<LossScaler Static(scale=1024.0), patience=1, loss_scale=1024, steps=1, "
        "skipped_steps=1, stalled=True>"
    )
    with tf.Graph().as_default() as graph:
        scaler = tfls.LossScaler(8, name="critic")
        graph.finalize()
        inside = repr(scaler)
    assert inside == repr(scaler) == "<LossScaler Static(scale=8.0), name='critic'>"
