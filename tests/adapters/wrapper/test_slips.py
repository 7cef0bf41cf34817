"""Under a wrapper, a gradient is unscaled by its own scale, once, or the step raises."""

import concurrent.futures
import gc
import math
import weakref

import pytest
import tensorflow as tf
from keras_models import Kit, Steps, kit  # noqa: F401

import tf_lossscale as tfls

# ruff: noqa: F811 (`kit` is a fixture)
WAYS = {"eager": lambda fn: fn, "function": tf.function, "xla": tf.function(jit_compile=True)}


def on_another_thread(work):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


@pytest.mark.parametrize(
    ("first", "second"),
    [("eager", "eager"), ("function", "function"), ("eager", "function"), ("xla", "eager")],
)
def test_another_threads_steps_do_not_change_the_scale_of_this_one(kit, first, second):
    steps = Steps(kit)
    compute = WAYS[first](steps.gradients)
    apply = WAYS[second](lambda grads: steps.apply(steps.unscale(grads)))
    grads = compute(tf.constant(0.5))
    on_another_thread(lambda: [apply(compute(tf.constant(2.0**120))) for _ in range(3)])
    apply(grads)
    assert (steps.weight.numpy(), steps.wrapper.scaler.report().scale) == (-0.5, 2**12)


def test_the_explicit_api_raises_if_another_thread_came_between_its_functions():
    scaler = tfls.LossScaler()
    scale, unscale = tf.function(scaler.scale), tf.function(lambda x: scaler.unscale(x)[0])
    assert unscale(scale(tf.constant(3.0))) == 3
    scaled = scale(tf.constant(3.0))
    on_another_thread(lambda: scaler.update(tfls.GradientStats.from_amax(math.inf)))
    with pytest.raises(ValueError, match="Another thread moves the scale"):
        unscale(scaled)


@pytest.mark.parametrize("way", ["eager", "function"])
def test_micro_batches_of_different_scales_are_never_applied_as_one(kit, way):
    steps = Steps(kit)
    compute = WAYS[way](lambda: steps.gradients(1.0)[0])
    first = compute()
    steps.wrapper.scaler.assign_scale(4)
    steps.apply(steps.unscale([first + compute()]))
    steps.apply(steps.unscale([compute()]))
    assert (steps.weight.numpy(), steps.wrapper.scaler.report().scale) == (-1, 4)


@pytest.mark.parametrize("way", WAYS)
def test_a_function_that_forgets_to_scale_moves_no_weight(kit, way):
    steps = Steps(kit)
    apply = WAYS[way](lambda grads: steps.apply(steps.unscale(grads)))
    right = tf.function(lambda: steps.gradients(0.5))
    for grads in [right(), right()]:
        apply(grads)
    forgetful = tf.function(lambda: steps.gradients(0.5, scale=lambda loss: loss))()
    if way == "xla":  # It drops assertions.
        apply(forgetful)
    else:
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="come through"):
            apply(forgetful)
    assert steps.weight.numpy() == -1


def test_micro_batches_may_be_summed_in_a_loop_and_applied_in_a_branch(kit):
    steps, total = Steps(kit, tfls.Backoff(growth_interval=1)), tf.Variable(0.0, trainable=False)

    @tf.function
    def window(batches, due):
        for x in batches:
            total.assign_add(steps.gradients(x)[0])
        if due:
            steps.apply(steps.unscale([total.read_value()]))
            total.assign(0.0)

    for first in (1.0, math.nan, 1.0):
        window(tf.constant([first, 2.0]), tf.constant(False))
        window(tf.constant([4.0, 8.0]), tf.constant(True))
    report = steps.wrapper.scaler.report()
    assert (steps.weight.numpy(), report.scale, report.last_skip.step) == (-30, 2**17, 2)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("bad", [2.0**120, math.nan])
def test_a_dropped_batch_does_not_cost_the_next_though_that_is_clipped(way, bad):
    steps = Steps(Kit(2))
    compute = WAYS[way](lambda x: steps.unscale(steps.gradients(x))[0])
    compute(tf.constant(bad))
    steps.apply([tf.clip_by_value(compute(tf.constant(4.0)), -1, 1)])
    assert steps.weight.numpy() == -1


DISTORTIONS = {
    "global_norm": lambda g, w: tf.clip_by_global_norm([g], 1.0)[0][0],
    "norm": lambda g, w: tf.clip_by_norm(g, 1.0),
    "value": lambda g, w: tf.clip_by_value(g, -1, 1),
    "normalized": lambda g, w: g / (tf.norm(g) + 1e-8),
    "sign": lambda g, w: tf.sign(g),
    "decay": lambda g, w: g + 0.1 * w,
    "in_a_function": lambda g, w: tf.function(lambda g: tf.clip_by_norm(g, 1.0))(g),
    "in_a_branch": lambda g, w: tf.cond(w < 1, lambda: tf.minimum(g, 1), lambda: g),
}


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize("name", DISTORTIONS)
def test_scaled_gradients_that_were_distorted_are_refused(kit, name, split):
    if (kit.version, name) == (2, "decay"):
        pytest.skip("`get_unscaled_gradients` is not told which variables are the weights.")
    steps = Steps(kit)

    def apply(grad):
        steps.apply(steps.unscale([DISTORTIONS[name](grad, steps.weight)]))

    with pytest.raises(ValueError, match="still carried the loss scale"):
        if split:
            tf.function(apply)(steps.gradients(0.5)[0])
        else:
            tf.function(lambda: apply(steps.gradients(0.5)[0]))()


@pytest.mark.parametrize(
    "change",
    [
        lambda g, scale: (g + g) / 2,
        lambda g, scale: tf.where(tf.math.is_finite(g), g, 0.0),
        lambda g, scale: g * tf.abs(g) / (tf.norm(g) + 1e-12),
        lambda g, scale: tf.clip_by_norm(g, scale.loss_scale),
        lambda g, scale: tf.ensure_shape(tf.numpy_function(lambda g: g, [g], tf.float32), []),
    ],
    ids=["mean", "select", "projection", "clip_at_the_scale", "unknown"],
)
def test_changes_in_proportion_to_the_scale_are_let_through(kit, change):
    steps = Steps(kit)
    changed = lambda: change(steps.gradients(0.5)[0], steps.wrapper)  # noqa: E731
    tf.function(lambda: steps.apply(steps.unscale([changed()])), autograph=False)()
    assert steps.weight.numpy() == -0.5


def test_a_sum_may_be_kept_in_a_variable_that_is_marked_trainable(kit):
    steps, total = Steps(kit), tf.Variable(0.0)
    tf.function(lambda: total.assign_add(steps.gradients(0.25)[0]))()
    tf.function(lambda: steps.apply(steps.unscale([total + steps.gradients(0.5)[0]])))()
    assert steps.weight.numpy() == -0.75


AGAIN = {
    "branch": lambda scale, x: tf.cond(x < 9, lambda: scale(x), lambda: x),
    "loop": lambda scale, x: tf.while_loop(
        lambda i, _: i < 1, lambda i, x: (i + 1, scale(x)), (0, x)
    )[1],
    "function": lambda scale, x: tf.function(lambda x: scale(x), autograph=False)(x),
}


@pytest.mark.parametrize("place", AGAIN)
def test_a_wrapper_refuses_a_loss_that_is_scaled_again_further_in(kit, place):
    steps = Steps(kit)
    twice = lambda loss: AGAIN[place](steps.scale, steps.scale(loss) + 0)  # noqa: E731
    with pytest.raises(ValueError, match="scaled twice"):
        tf.function(lambda: steps.step(0.5, scale=twice), autograph=False)()


@pytest.mark.parametrize("outer", ["eager", "function"])
@pytest.mark.parametrize("place", AGAIN)
def test_minimize_refuses_a_loss_that_was_scaled_further_in(place, outer):
    scaler, weight = tfls.LossScaler(), tf.Variable(1.0)
    loss = tf.function(lambda: AGAIN[place](scaler.scale, weight * 0.5), autograph=False)
    optimizer = tf.compat.v1.train.GradientDescentOptimizer(1.0)
    with pytest.raises(ValueError, match="scaled twice"):
        WAYS[outer](lambda: scaler.minimize(optimizer, loss, [weight]))()


@pytest.mark.parametrize("place", AGAIN)
@pytest.mark.parametrize("scales", [False, True])
def test_a_branch_or_loop_under_two_tapes_is_searched_like_any_other(place, scales):
    scaler, weight = tfls.LossScaler(), tf.Variable(1.0)
    tf.function(scaler.scale)(tf.constant(1.0))  # From here on, every trace is looked at.

    @tf.function(autograph=False)
    def gradient():
        with tf.GradientTape(), tf.GradientTape() as tape:
            loss = AGAIN[place](scaler.scale if scales else tf.identity, weight * 0.5)
            scaled = scaler.scale(loss)
        return scaler.unscale(tape.gradient(scaled, weight))[0]

    if scales:
        with pytest.raises(ValueError, match="scaled twice"):
            gradient()
    else:
        assert gradient() == 0.5


def test_a_keras_wrapper_refuses_replicas_that_would_share_its_notes(kit):
    strategy = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"])
    with strategy.scope(), pytest.raises(NotImplementedError, match="CentralStorageStrategy"):
        kit.wrap(kit.optimizers.SGD())


@pytest.mark.parametrize("way", ["wrapper", "split", "minimize"])
def test_a_step_that_is_dropped_frees_its_graph_and_its_weights(kit, way, monkeypatch):
    if kit.version == 2:  # On TensorFlow 2.15 its sum over one replica keeps any graph for good.
        monkeypatch.setattr(kit.optimizers.Optimizer, "aggregate_gradients", lambda _, pairs: pairs)

    def train():
        steps, optimizer = Steps(kit), kit.optimizers.SGD()
        loss = lambda: tf.cast(tf.cast(steps.weight, tf.float16) / 2, tf.float32)  # noqa: E731
        step = {
            "wrapper": lambda: steps.step(1.0, scale=lambda _: steps.scale(loss())),
            "split": lambda: steps.gradients(1.0),
            "minimize": lambda: steps.wrapper.scaler.minimize(optimizer, loss, [steps.weight]),
        }[way]
        step = tf.function(step, autograph=False)
        step()
        return weakref.ref(step.get_concrete_function().graph), weakref.ref(steps.weight.handle)

    first = train()
    train()  # TensorFlow itself holds on to its latest trace.
    for _ in range(3):
        gc.collect()
    assert [one() for one in first] == [None, None]


def test_an_eager_wrapper_keeps_no_loss_and_no_gradient_that_it_never_applied(kit):
    steps = Steps(kit)
    made = [steps.scale(tf.constant(1.0)), steps.unscale(steps.gradients(1.0))[0]]
    references = [weakref.ref(one) for one in made]
    del made
    gc.collect()
    assert [one() for one in references] == [None, None]
