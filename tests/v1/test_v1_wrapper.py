"""The v1 wrapper and the hook, in Sessions and outside them."""

import math

import numpy as np
import pytest
import tensorflow as tf
from modes import running
from written_summaries import scalars

import tf_lossscale as tfls

v1 = tf.compat.v1
INF, NAN = math.inf, math.nan
OVERFLOW = 2.0**120


@pytest.fixture
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


def product(optimizer, name="w", **variable):
    """A weight, the placeholder of its gradient, and a train op."""
    weight, x = v1.Variable(0.0, name=name, **variable), v1.placeholder(tf.float32, [])
    step = v1.train.get_or_create_global_step()
    return weight, x, optimizer.minimize(weight * x, step, [weight])


def sgd(rule=None, **options):
    return tfls.v1.LossScaleOptimizer(v1.train.GradientDescentOptimizer(1.0), rule, **options)


@pytest.fixture(params=["new", "old"])
def control_flow(request):
    if request.param == "old":
        v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


@pytest.mark.parametrize("resource", [True, False], ids=["resource", "ref"])
def test_adam_trains_as_it_does_bare_under_the_same_names(control_flow, resource):
    def train(optimizer, gradients):
        with running("session") as run:
            weight, x, train_op = product(optimizer, use_resource=resource)
            run.session.run(v1.global_variables_initializer())
            for gradient in gradients:
                run.session.run(train_op, {x: gradient})
            assert v1.get_collection(v1.GraphKeys.TRAIN_OP) == [train_op]
            assert optimizer.get_slot(weight, "m") in optimizer.variables()
            assert optimizer.get_slot_names() == ["m", "v"]
            theirs = [one for one in v1.global_variables() if "loss_scaler" not in one.name]
            return run.session.run({one.op.name: one for one in theirs})

    ours = train(tfls.v1.LossScaleOptimizer(v1.train.AdamOptimizer()), [1, OVERFLOW, NAN, 2])
    assert ours == {**train(v1.train.AdamOptimizer(), [1, 2]), "global_step": 4}


@pytest.mark.parametrize("on_overflow", ["skip", "zero"])
@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
def test_wrapper_works_outside_a_session(mode, on_overflow):
    weight, step = tf.Variable(0.0), tf.Variable(0, dtype=tf.int64)
    inner = v1.train.MomentumOptimizer(1.0, 0.5)
    wrapper = tfls.v1.LossScaleOptimizer(inner, on_overflow=on_overflow)

    def train(x):
        wrapper.minimize(lambda: weight * x, step, [weight])

    with running(mode) as run:
        train = run.compile(train, [])
        train(1.0)
        train(OVERFLOW)
    assert (weight.numpy(), step.numpy()) == (-1.0 if on_overflow == "skip" else -1.5, 2)
    assert wrapper.scaler.report().scale == 2**14


def test_gradients_of_several_passes_share_a_verdict_that_clipping_cannot_hide(graph):
    wrapper, weight, x = sgd(), v1.Variable(0.0), v1.placeholder(tf.float32, [3])
    grads = [wrapper.compute_gradients(weight * x[at], [weight])[0][0] for at in range(3)]
    total = tf.clip_by_value(grads[0], -2, 2) + tf.clip_by_value(grads[1], -2, 2)
    train_op = wrapper.apply_gradients([(total, weight)])
    with v1.train.MonitoredSession() as session:
        # The third pass is no part of this train op.
        for batch in ([1, 4, NAN], [1, OVERFLOW, 1], [OVERFLOW, 1, 1]):
            session.run(train_op, {x: batch})
        assert (session.run(weight), wrapper.scaler.report(session).skipped_steps) == (-3.0, 2)


@pytest.mark.parametrize("route", ["variable", "loop", "branch"])
def test_clipping_cannot_hide_an_overflow_that_came_by_a_detour(graph, control_flow, route):
    wrapper, weight, x = sgd(), v1.Variable(0.0), v1.placeholder(tf.float32, [])

    def gradient():
        return wrapper.compute_gradients(weight * x, [weight])[0][0]

    def apply(grad):
        return wrapper.apply_gradients([(tf.clip_by_value(grad, -2, 2), weight)])

    if route == "variable":
        stored = v1.Variable(0.0)
        steps = [stored.assign(gradient()), apply(stored.read_value())]
    elif route == "loop":
        body = lambda count, total: (count + 1, total + gradient() / 2)  # noqa: E731
        steps = [apply(tf.while_loop(lambda count, _: count < 2, body, (0, 0.0))[1])]
    else:
        grad = gradient()
        steps = [tf.cond(x > 0, lambda: apply(grad), tf.no_op)]
    scaler = wrapper.scaler
    with v1.train.MonitoredSession() as session:
        for value in (1.0, OVERFLOW, 4.0):
            for step in steps:
                session.run(step, {x: value})
        assert (session.run(weight), scaler.report(session).scale) == (-3.0, 2**14)


def test_optimizer_that_makes_its_slots_while_applying(graph, control_flow):
    class LikeBerts(v1.train.Optimizer):
        def apply_gradients(self, pairs, global_step=None, name=None):
            ((grad, weight),) = pairs
            total = v1.get_variable(
                "total", [], initializer=v1.zeros_initializer(), trainable=False
            )
            return tf.group(weight.assign_sub(total.assign_add(grad)))

    weight, x, train_op = product(tfls.v1.LossScaleOptimizer(LikeBerts(False, "Bert")))
    with v1.train.MonitoredSession() as session:
        for value in (1.0, OVERFLOW, 2.0):
            session.run(train_op, {x: value})
        assert session.run(weight) == -4.0


def test_protect_undoes_a_write_that_the_loss_waits_for(graph, control_flow):
    seen, weight, x = v1.Variable(0.0), v1.Variable(0.0), v1.placeholder(tf.float32, [])
    with tf.control_dependencies([v1.assign_add(seen, x)]):
        loss = weight * x
    train_op = sgd(protect=[seen]).minimize(loss, var_list=[weight])
    with v1.train.MonitoredSession() as session:
        for value in (2.0, NAN, 3.0):
            session.run(train_op, {x: value})
        assert session.run([seen, weight]) == [5.0, -5.0]


def test_protect_covers_update_ops_that_run_beside_the_train_op(graph):
    seen, weight, x = v1.Variable(0.0), v1.Variable(0.0), v1.placeholder(tf.float32, [])
    v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, v1.assign_add(seen, x))
    train_op = sgd(protect=[seen]).minimize(weight * x, var_list=[weight])
    with v1.train.MonitoredSession() as session:
        for value in (2.0, NAN, 3.0) * 20:
            session.run([train_op, v1.get_collection(v1.GraphKeys.UPDATE_OPS)], {x: value})
        assert session.run(seen) == 100.0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"optimizer": "adam"}, TypeError, "must be a tf.compat.v1.train.Optimizer"),
        ({"patience": 0}, ValueError, "patience"),
        ({"patiense": 1}, TypeError, "patiense"),
        ({"rule": "bakoff"}, ValueError, "backoff"),
    ],
)
def test_bad_argument_is_refused_before_there_is_a_graph(arguments, error, message):
    with pytest.raises(error, match=message):
        tfls.v1.LossScaleOptimizer(**{"optimizer": v1.train.AdamOptimizer(), **arguments})


def save(directory, make_optimizer=lambda: v1.train.GradientDescentOptimizer(1.0)):
    with tf.Graph().as_default():
        _, x, train_op = product(make_optimizer())
        with v1.train.MonitoredTrainingSession(checkpoint_dir=str(directory)) as session:
            session.run(train_op, {x: 1.0})


@pytest.mark.parametrize("earlier", ["bare", "another rule"])
def test_older_directory_trains_on_without_a_hook(tmp_path, graph, caplog, earlier):
    save(tmp_path, lambda: v1.train.GradientDescentOptimizer(1.0) if earlier == "bare" else sgd(8))
    wrapper = sgd()
    weight, x, train_op = product(wrapper)
    with v1.train.MonitoredTrainingSession(checkpoint_dir=str(tmp_path)) as session:
        session.run(train_op, {x: 1.0})
        assert session.run(weight) == -2.0
        assert wrapper.scaler.report(session).scale == (2**15 if earlier == "bare" else 8)
    assert "start afresh" in caplog.text


def test_built_in_wrappers_directory_gives_its_slots(tmp_path, control_flow):
    built_in = v1.mixed_precision.MixedPrecisionLossScaleOptimizer
    save(tmp_path, lambda: built_in(v1.train.AdamOptimizer(beta1=0.5), "dynamic"))
    with tf.Graph().as_default():
        wrapper = tfls.v1.LossScaleOptimizer(v1.train.AdamOptimizer(beta1=0.5))
        weight, _, _ = product(wrapper)
        with v1.train.MonitoredTrainingSession(checkpoint_dir=str(tmp_path)) as session:
            assert session.run(
                [wrapper.get_slot(weight, "m"), "beta1_power/Read/ReadVariableOp:0"]
            ) == [0.5, 0.25]


def test_own_saver_forgives_only_the_scaler(tmp_path, graph):
    save(tmp_path)
    weight, path = product(sgd())[0], tf.train.latest_checkpoint(tmp_path)
    with v1.Session() as session:
        tfls.v1.allow_fresh_scaler(v1.train.Saver()).restore(session, path)
        assert session.run(weight) == -1.0
        assert not session.run(v1.report_uninitialized_variables()).size
        v1.Variable(0.0, name="new_layer")
        with pytest.raises(tf.errors.NotFoundError):
            tfls.v1.allow_fresh_scaler(v1.train.Saver()).restore(session, path)


def test_own_saver_may_give_the_scaler_keys_of_its_own(tmp_path, graph):
    save(tmp_path)
    wrapper = sgd()
    weight, path = product(wrapper)[0], tf.train.latest_checkpoint(tmp_path)
    keys = {weight.op.name: weight, **wrapper.scaler.state.by_name}
    with v1.Session() as session:
        tfls.v1.allow_fresh_scaler(v1.train.Saver(keys)).restore(session, path)
        assert (session.run(weight), wrapper.scaler.report(session).steps) == (-1.0, 0)


def test_hook_records_each_step_and_stops_on_a_stall(tmp_path, graph, caplog):
    wrapper = sgd(patience=5)
    weight, x, train_op = product(wrapper)
    options = {"trace": tmp_path / "trace.csv", "log_dir": tmp_path, "per_variable": True}
    with v1.train.MonitoredSession(hooks=[tfls.v1.LossScaleHook(wrapper, **options)]) as session:
        for value in (0.5, OVERFLOW, NAN, NAN, NAN, NAN):
            session.run(train_op, {x: value})
            session.run(weight)
        with pytest.raises(tfls.StalledError, match=r"w \(nan\)"):
            session.run(train_op, {x: NAN})
    assert (tmp_path / "trace.csv").read_text().splitlines()[1:] == [
        "1,32768,0.5,applied",
        "2,32768,inf,overflow",
        *(f"{step},16384,nan,non_finite_loss" for step in range(3, 8)),
    ]
    written = scalars(tmp_path)
    assert written["loss_scale/scale"] == {1: 2**15, 7: 2**14}
    assert written["loss_scale_headroom_bits/w"] == {1: pytest.approx(np.log2(65504 / 2**14))}
    logged = [one.args[0].skipped_steps for one in caplog.records if one.name == "tf_lossscale"]
    assert logged == [1, 2, 4]


def test_hook_tells_two_scalers_apart(tmp_path, graph):
    with pytest.raises(ValueError, match="found no scaler"):
        tfls.v1.LossScaleHook().begin()
    _, x, first = product(sgd(2, name="generator"), "g")
    _, y, second = product(sgd(4, name="critic"), "c")
    with pytest.raises(ValueError, match="about one scaler"):
        tfls.v1.LossScaleHook(trace=tmp_path / "trace.csv").begin()
    with v1.train.MonitoredSession(hooks=[tfls.v1.LossScaleHook(log_dir=tmp_path)]) as session:
        session.run(first, {x: 1.0})
        session.run(second, {y: 1.0})
    written = scalars(tmp_path)
    assert written["generator/loss_scale/scale"] == {1: 2}
    assert written["critic/loss_scale/scale"] == {2: 4}


class LeavesTheStep(v1.train.Optimizer):
    """Reads `global_step` and leaves advancing it to its caller, as BERT's optimizer does."""

    def __init__(self):
        super().__init__(False, "LeavesTheStep")

    def apply_gradients(self, pairs, global_step=None, name=None):
        rate = tf.cond(
            global_step < 100, lambda: tf.cast(global_step * 0 + 1, "float32"), lambda: 0.0
        )
        return tf.group([weight.assign_sub(rate * grad) for grad, weight in pairs])


class TakesTheStep(LeavesTheStep):
    def apply_gradients(self, pairs, global_step=None, name=None):
        with tf.control_dependencies([super().apply_gradients(pairs, global_step)]):
            return tf.group(global_step.assign_add(1))


@pytest.mark.parametrize("resource", [True, False], ids=["resource", "ref"])
@pytest.mark.parametrize(("kind", "counted"), [(LeavesTheStep, 0), (TakesTheStep, 4)])
def test_skip_advances_global_step_only_if_the_optimizer_does(
    graph, control_flow, resource, kind, counted
):
    weight, x = v1.Variable(0.0, use_resource=resource), v1.placeholder(tf.float32, [])
    step = v1.Variable(0, dtype=tf.int64, use_resource=resource)
    train_op = tfls.v1.LossScaleOptimizer(kind()).minimize(weight * x, step, [weight])
    with v1.train.MonitoredSession() as session:
        for value in (OVERFLOW, 1.0, OVERFLOW, 2.0):
            session.run(train_op, {x: value})
        assert session.run([weight, step]) == [-3.0, counted]


class OnlyEager(TakesTheStep):
    def apply_gradients(self, pairs, global_step=None, name=None):
        return super().apply_gradients(
            [(g * global_step.numpy(), v) for g, v in pairs], global_step
        )


@pytest.mark.parametrize(
    ("mode", "kind", "counts"),
    [
        *((mode, LeavesTheStep, [0, 0, 0]) for mode in ("eager", "function")),
        *((mode, TakesTheStep, [1, 2, 3]) for mode in ("eager", "function")),
        ("eager", OnlyEager, [1, 2, 3]),
    ],
)
def test_global_step_follows_the_optimizer_outside_a_session(mode, kind, counts):
    weight, step = tf.Variable(0.0), tf.Variable(0, dtype=tf.int64)
    wrapper, seen = tfls.v1.LossScaleOptimizer(kind()), []

    def train(x):
        wrapper.minimize(lambda: weight * x, step, [weight])

    with running(mode) as run:
        train = run.compile(train, [])
        for value in (OVERFLOW, 1.0, OVERFLOW):
            train(value)
            seen.append(int(step))
    assert (seen, weight.numpy()) == (counts, -1.0)


@pytest.mark.parametrize("scale", ["dynamic", 128])
@pytest.mark.parametrize("between", [False, True])
def test_tensorflows_own_wrapper_is_refused_on_either_side(graph, scale, between):
    def theirs(optimizer):
        return v1.mixed_precision.MixedPrecisionLossScaleOptimizer(optimizer, scale)

    def other(optimizer):
        return v1.train.SyncReplicasOptimizer(optimizer, 1) if between else optimizer

    with pytest.raises(ValueError, match="Drop TensorFlow's wrapper"):
        product(theirs(other(sgd())))
    with pytest.raises(ValueError, match="scales the loss itself"):
        tfls.v1.LossScaleOptimizer(other(theirs(v1.train.AdamOptimizer())))


def test_loss_made_from_a_scaled_one_is_refused_but_a_gradient_penalty_is_not(graph):
    wrapper, weight = sgd(), v1.Variable(3.0)
    with pytest.raises(ValueError, match="scaled twice"):
        wrapper.minimize(tf.reduce_mean(wrapper.scaler.scale(weight * [1.0, 2.0])))
    ((slope, _),) = wrapper.compute_gradients(weight * weight / 1024, [weight])
    ((grad, _),) = wrapper.compute_gradients(slope, [weight])
    with v1.train.MonitoredSession() as session:
        assert session.run(grad) == 2 / 1024


def test_repr_names_the_inner_optimizer_and_adds_nothing_to_a_graph(graph):
    assert repr(sgd(8, patience=3)) == (
        "<v1.LossScaleOptimizer around GradientDescentOptimizer, Static(scale=8.0), patience=3>"
    )
    assert not graph.get_operations()


@pytest.mark.parametrize("reason", [None, "half op", "half op in a function", "option", "identity"])
def test_hook_warns_when_there_is_nothing_to_scale_for(graph, recwarn, reason):
    def narrowed(x):
        return tf.cast(tf.cast(x, tf.float16), tf.float32)

    through = {"half op": narrowed, "half op in a function": tf.function(narrowed)}
    through.get(reason, tf.identity)(tf.constant(1.0))
    product(sgd(tfls.Identity() if reason == "identity" else None))
    config = v1.ConfigProto()
    options = config.graph_options.rewrite_options
    options.auto_mixed_precision = options.ON if reason == "option" else options.OFF
    creator = v1.train.ChiefSessionCreator(config=config)
    v1.train.MonitoredSession(creator, hooks=[tfls.v1.LossScaleHook()]).close()
    warned = [one for one in recwarn if "auto_mixed_precision" in str(one.message)]
    assert len(warned) == (reason is None)
