"""What a forward pass writes stays finite without `protect`, and as it was with it."""

import math
import warnings

import numpy as np
import pytest
import tensorflow as tf
from modes import running

import tf_lossscale as tfls

v1 = tf.compat.v1
INF, NAN = math.inf, math.nan
WRITES = {
    "moving_average": lambda state, x: state.assign_sub((state - x) / 2),
    "assigned_average": lambda state, x: state.assign((state + x) / 2),
    "rows": lambda state, x: state.scatter_add(tf.IndexedSlices(x / 2, [0, 1])),
    "replaced_rows": lambda state, x: state.scatter_nd_update([[0], [1]], (state + x) / 2),
    "slice": lambda state, x: state[:].assign((state + x) / 2),
}
PLACES = {
    "in_line": lambda write: write,
    "in_a_function": lambda write: tf.function(lambda x: write(x), autograph=False),
    "in_a_branch": lambda write: lambda x: tf.cond(x[1] < 1, lambda: write(x), lambda: x),
    "in_a_loop": lambda write: (
        lambda x: tf.while_loop(lambda i, _: i < 1, lambda i, _: (i + 1, write(x)), (0, x))[1]
    ),
}


def state_after(mode, write, place, batches, way="minimize", **options):
    with running(mode) as run:
        scaler, weight = tfls.LossScaler(), tf.Variable([1.0, 1.0])
        state, optimizer = tf.Variable([0.0, 0.0]), v1.train.GradientDescentOptimizer(1.0)
        wrapper = tfls.v1.LossScaleOptimizer(optimizer, **dict.fromkeys(options, (state,)))
        protect = dict.fromkeys(options, state)

        def step(x):
            def loss():
                written = place(lambda x: tf.ensure_shape(tf.identity(write(state, x)), [2]))(x)
                with tf.control_dependencies([written]):
                    return tf.reduce_sum(weight * x)

            if way == "minimize":
                return scaler.minimize(optimizer, loss, [weight], **protect)[1]
            if way == "wrapper":
                return wrapper.minimize(loss() if mode == "session" else loss, var_list=[weight])
            with tf.GradientTape() as tape:
                value = loss()
            grads, stats = scaler.gradient(tape, value, [weight])
            return scaler.apply(optimizer, grads, [weight], stats, **protect)

        compiled = run.compile(lambda x: tf.group(step(x)) if run.session else [step(x)][:0], [2])
        for batch in batches:
            batch(state) if callable(batch) else compiled(batch)
        return run.value(state).tolist()


@pytest.mark.parametrize("mode", ["function", "xla", "session"])
@pytest.mark.parametrize("write", WRITES)
def test_each_kind_of_write_keeps_the_elements_that_it_would_spoil(mode, write):
    batches = [[2, 0], [INF, 0], [NAN, 0]]
    assert state_after(mode, WRITES[write], PLACES["in_line"], batches) == [1, 0]


@pytest.mark.parametrize("mode", ["function", "session"])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("way", ["apply", "wrapper"])
def test_state_stays_finite_wherever_it_is_written(mode, place, way):
    batches = [[2, 0], [INF, 0], [3, 0]]
    assert state_after(mode, WRITES["moving_average"], PLACES[place], batches, way) == [2, 0]


@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
@pytest.mark.parametrize("way", ["minimize", "apply", "wrapper"])
def test_protect_puts_back_the_value_that_the_step_began_with(mode, way):
    batches = [[2, 2], lambda state: state.assign([5, 5]), [INF, 1]]
    arguments = mode, WRITES["moving_average"], PLACES["in_line"], batches, way
    assert state_after(*arguments, protect=True) == [5, 5]


def test_state_stays_finite_in_an_old_style_branch_and_in_a_ref_variable():
    v1.disable_control_flow_v2()
    try:
        with running("session") as run:
            weight, x = v1.Variable(1.0), v1.placeholder(tf.float32, [2])
            states = [v1.Variable([0.0, 0.0], use_resource=kind) for kind in (False, True)]
            updates = [
                tf.cond(x[1] < 1, lambda s=s: tf.identity(v1.assign_sub(s, s - x)), lambda: x)
                for s in states
            ]
            wrapper = tfls.v1.LossScaleOptimizer(v1.train.GradientDescentOptimizer(1.0))
            train_op = wrapper.minimize(tf.reduce_sum(weight * x), var_list=[weight])
            run.session.run(v1.global_variables_initializer())
            for batch in ([2, 0], [INF, 0]):
                run.session.run([train_op, updates], {x: batch})
            assert np.array_equal(run.session.run(states), [[2, 0]] * 2)
    finally:
        v1.enable_control_flow_v2()


@pytest.mark.parametrize("rule", [None, "identity"])
def test_a_sum_of_gradients_a_metric_and_a_mask_keep_their_inf(rule):
    scaler, weight = tfls.LossScaler(rule and tfls.Identity()), tf.Variable([1.0, 1.0])
    total, state, mask = (tf.Variable([0.0, 0.0], trainable=False) for _ in range(3))
    metric = tf.keras.metrics.Mean()

    @tf.function
    def accumulate(batches):
        for x in tf.unstack(batches):
            with tf.GradientTape() as tape:
                state.assign_add(x)
                mask.assign(x)
                loss = tf.reduce_sum(weight * x)
            metric.update_state(loss)
            total.assign_add(scaler.gradient(tape, loss, weight)[0])

    accumulate(tf.constant([[INF, 1], [-INF, 1]]))
    assert state.numpy().tolist() == [0, 2]
    assert (mask[0], math.isnan(total[0]), math.isnan(metric.result())) == (-INF, True, True)


def test_a_bare_eager_loop_warns_once_of_what_it_cannot_see():
    scaler, weight, optimizer = tfls.LossScaler(), tf.Variable(1.0), tf.keras.optimizers.SGD()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scaler.minimize(optimizer, lambda: weight * 2.0**120, [weight])
        assert not caught
        for _ in range(2):
            scaler.minimize(optimizer, lambda: weight * NAN, [weight])
    assert ["protect=model" in str(one.message) for one in caught] == [True]


@pytest.mark.parametrize("mode", ["eager", "function", "xla", "session"])
def test_an_update_on_zeros_that_divides_by_their_norm_leaves_the_weight(mode):
    with running(mode) as run:
        scaler, weight = tfls.LossScaler(on_overflow="zero"), tf.Variable([1.0])

        def step(x):
            grads, stats = scaler.unscale([x])
            update = lambda grads: weight.assign_sub(grads[0] / tf.norm(grads[0]))  # noqa: E731
            return scaler.apply_or_skip(grads, [weight], stats, update)

        step = run.compile(step, [1])
        assert [bool(step([x])) for x in (INF, 3.0)] == [False, True]
        assert run.value(weight) == [0.0]
