"""`v1.rewrite_graph`, and the command that does the same to a saved graph."""

import contextlib
import subprocess
import sys
import types

import numpy as np
import pytest
import tensorflow as tf
from rewrite_bench import SCALE, TINY, WIDTH, distance, op_types

import tf_lossscale as tfls
from tf_lossscale.cli.main import main

v1 = tf.compat.v1
RANDOM = np.random.default_rng(0)
START = RANDOM.normal(size=(WIDTH, WIDTH)).astype("float32") / 2
GOOD = RANDOM.normal(size=(8, WIDTH))
BAD = np.where(np.arange(8)[:, None] == 2, np.nan, GOOD)


def dense(x, weight):
    return tf.tanh(x @ tf.cast(weight, x.dtype))


def looped(x, weight):
    return tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, dense(h, weight)), (0, x))[1]


def scanned(x, weight):
    return tf.scan(lambda h, row: dense(h + row, weight), tf.reshape(x, [4, 2, WIDTH]))


def branched(x, weight):
    hidden = dense(x, weight)
    return tf.cond(tf.size(x) > 0, lambda: dense(hidden, weight), lambda: hidden)


def checked(x, weight):
    return tf.debugging.check_numerics(tf.sin(tf.cast(weight, x.dtype)), "weight")[0] * x


def embedded(x, weight):
    return tf.tanh(x * tf.cast(tf.gather(weight, tf.range(8) % 3), x.dtype))


@contextlib.contextmanager
def control_flow(version_2):
    (v1.enable_control_flow_v2 if version_2 else v1.disable_control_flow_v2)()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


def build(
    dtype, model=dense, resource=True, optimizer=lambda: v1.train.MomentumOptimizer(0.1, 0.5)
):
    x = v1.placeholder(tf.float32, [None, WIDTH], name="x")
    weight = v1.Variable(START, use_resource=resource, name="weight")
    output = tf.cast(model(tf.cast(x, dtype), weight), tf.float32)
    loss = tf.multiply(tf.reduce_mean(tf.square(output - 1)), TINY, name="loss")
    (grad,) = tf.gradients(loss, [weight])
    enlarged = (
        grad / TINY
        if tf.is_tensor(grad) and not isinstance(grad, tf.IndexedSlices)
        else (tf.IndexedSlices(grad.values / TINY, grad.indices, grad.dense_shape))
    )
    step = v1.train.get_or_create_global_step()
    train = optimizer().apply_gradients([(enlarged, weight)], step, name="train")
    state = [variable for variable in v1.global_variables() if variable is not step]
    return types.SimpleNamespace(**locals())


def moved(session, graph, train_op, steps=2):
    session.run(v1.global_variables_initializer())
    for _ in range(steps):
        session.run(train_op, {graph.x: GOOD})
    return session.run(graph.weight) - START


def unscaled(dtype, *arguments, steps=2):
    with tf.Graph().as_default(), v1.Session() as session:
        graph = build(dtype, *arguments)
        return moved(session, graph, graph.train, steps)


def check(*arguments):
    exact = unscaled(tf.float32, *arguments)
    assert distance(unscaled(tf.float16, *arguments), exact) > 0.2
    with tf.Graph().as_default(), v1.Session() as session:
        graph = build(tf.float16, *arguments)
        result = tfls.v1.rewrite_graph(graph.train, SCALE, loss=graph.loss)
        assert distance(moved(session, graph, result.train_op), exact) < 0.03
        before = [np.asarray(value).tobytes() for value in session.run(graph.state)]
        session.run(result.train_op, {graph.x: BAD})
        assert [np.asarray(value).tobytes() for value in session.run(graph.state)] == before
        report = result.scaler.report(session)
        assert (session.run(graph.step), report.steps, report.skipped_steps) == (3, 3, 1)
        assert report.last_skip.cause == "non_finite_loss"


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize("version_2", [False, True])
@pytest.mark.parametrize("model", [dense, looped, scanned, branched, checked, embedded])
def test_model_matches_float32_and_skips_whole(model, version_2, resource):
    with control_flow(version_2):
        check(model, resource)


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize("model", [dense, embedded])
@pytest.mark.parametrize(
    "name", ["Adam", "Adagrad", "Adadelta", "RMSProp", "GradientDescent", "ProximalAdagrad"]
)
def test_optimizer_matches_float32_and_skips_whole(name, model, resource):
    check(model, resource, lambda: getattr(v1.train, f"{name}Optimizer")(0.1))


@pytest.mark.parametrize("resource", [False, True])
def test_a_hand_written_update_is_the_train_op(resource):
    with tf.Graph().as_default(), v1.Session() as session:
        graph = build(tf.float16, dense, resource)
        result = tfls.v1.rewrite_graph(v1.assign_sub(graph.weight, graph.enlarged))
        session.run(v1.global_variables_initializer())
        session.run(result.train_op, {graph.x: BAD})
        assert (session.run(graph.weight) == START).all()
        session.run(result.train_op, {graph.x: GOOD})
        assert (session.run(graph.weight) != START).all()


def under_a_condition(update):
    return tf.cond(v1.placeholder_with_default(True, []), lambda: tf.group(update()), tf.no_op)


def in_a_loop(update):
    def body(i):
        with tf.control_dependencies([update()]):
            return [i + 1]

    return tf.group(tf.while_loop(lambda i: i < 1, body, [0]))


@pytest.mark.parametrize("gradient_inside", [False, True])
@pytest.mark.parametrize("wrap", [under_a_condition, in_a_loop])
def test_an_update_in_control_flow_never_outlives_a_skip(wrap, gradient_inside):
    with tf.Graph().as_default(), v1.Session() as session:
        x, weight = v1.placeholder(tf.float32, []), tf.Variable(tf.ones([100_000]))
        optimizer = v1.train.AdamOptimizer(0.1)

        def gradients():
            return optimizer.compute_gradients(tf.reduce_sum(tf.square(weight * x)), [weight])

        outside = None if gradient_inside else gradients()
        result = tfls.v1.rewrite_graph(
            wrap(lambda: optimizer.apply_gradients(outside or gradients()))
        )
        state = [weight, *optimizer.variables()]
        session.run(v1.global_variables_initializer())
        session.run(result.train_op, {x: 1})
        before = [value.tobytes() for value in session.run(state)]
        assert session.run(weight)[0] < 1
        for _ in range(30):  # A restore that does not wait for the write loses only now and then.
            session.run(result.train_op, {x: np.nan})
        assert [value.tobytes() for value in session.run(state)] == before
        assert result.scaler.report(session).skipped_steps == 30


def test_a_histogram_of_the_gradient_survives_an_overflow():
    with tf.Graph().as_default(), v1.Session() as session:
        graph = build(tf.float16)
        summary = v1.summary.histogram("gradient", graph.grad)
        result = tfls.v1.rewrite_graph(graph.train, 2.0**60)
        session.run(v1.global_variables_initializer())
        _, written = session.run([result.train_op, summary], {graph.x: GOOD})
        assert v1.Summary.FromString(written).value[0].histo.sum_squares == 0
        assert result.scaler.report(session).skipped_steps == 1


def test_a_global_step_of_any_name_advances_on_a_skip():
    with tf.Graph().as_default(), v1.Session() as session:
        step = tf.Variable(0, trainable=False, dtype=tf.int64)
        v1.add_to_collection(v1.GraphKeys.GLOBAL_STEP, step)
        rate = v1.train.exponential_decay(0.1, step, 1, 0.5)
        graph = build(tf.float16, optimizer=lambda: v1.train.GradientDescentOptimizer(rate))
        result = tfls.v1.rewrite_graph(graph.train)
        session.run(v1.global_variables_initializer())
        session.run(result.train_op, {graph.x: BAD})
        assert session.run(step) == 1


def test_held_tensors_and_the_old_train_op_stay_right():
    with tf.Graph().as_default(), v1.Session() as session:
        graph = build(tf.float32)
        session.run(v1.global_variables_initializer())
        exact = session.run(graph.grad, {graph.x: GOOD})
    with tf.Graph().as_default(), v1.Session() as session:
        graph = build(tf.float16)
        scaler = tfls.v1.rewrite_graph(graph.train).scaler
        session.run(v1.global_variables_initializer())
        assert distance(session.run(graph.grad, {graph.x: GOOD}), exact) < 0.02
        session.run(graph.train, {graph.x: BAD})
        assert scaler.report(session).skipped_steps == 1
        assert (session.run(graph.weight) == START).all()


def test_a_step_in_a_function_in_a_session():
    with tf.Graph().as_default(), v1.Session() as session:
        weight, x = tf.Variable(1.0), v1.placeholder(tf.float32, [])

        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = weight * x
            weight.assign_sub(tape.gradient(loss, weight))
            return loss

        loss = step(x)
        result = tfls.v1.rewrite_graph(loss, loss=loss)
        session.run(v1.global_variables_initializer())
        assert session.run(result.train_op, {x: 0.25}) == 0.25
        session.run(result.train_op, {x: np.inf})
        assert session.run(weight) == 0.75
        assert result.scaler.report(session).last_skip.cause == "non_finite_loss"


WITHOUT_THE_LIBRARY = """
import sys, numpy as np, tensorflow.compat.v1 as tf
folder = sys.argv[1]
with tf.Graph().as_default() as graph, tf.Session() as session:
    saver = tf.train.import_meta_graph(folder + "/out.meta")
    restore, path = graph.get_collection("tfls_restore_old")
    session.run(restore, {path: folder + "/old"})
    for x in np.load(folder + "/batches.npy"):
        session.run("train", {"x:0": x})
    saver.save(session, folder + "/new")
    session.run("init")
    assert session.run("loss_scaler/steps/Read/ReadVariableOp:0") == 0
assert "tf_lossscale" not in sys.modules
"""


@pytest.fixture
def saved(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        build(tf.float16, dense, False)
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "old"))
    return tmp_path / "old.meta"


def test_saved_graph_trains_without_the_library(saved, capsys):
    folder, original = saved.parent, saved.read_bytes()
    assert main(["rewrite", str(saved), str(folder / "out.meta"), "--loss=loss"]) == 0
    assert "gradient weight" in capsys.readouterr().out
    assert saved.read_bytes() == original
    meta = v1.MetaGraphDef.FromString((folder / "out.meta").read_bytes())
    assert all(hasattr(tf.raw_ops, op) for op in op_types(meta.graph_def))
    np.save(folder / "batches.npy", [GOOD, BAD, GOOD])
    subprocess.run([sys.executable, "-c", WITHOUT_THE_LIBRARY, folder], check=True, timeout=200)
    new = tf.train.load_checkpoint(str(folder / "new"))
    assert distance(new.get_tensor("weight") - START, unscaled(tf.float32)) < 0.03
    assert (new.get_tensor("global_step"), new.get_tensor("loss_scaler/skipped_steps")) == (3, 1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["old.meta", "./old.meta"], "never overwritten"),
        (["old.index", "out.meta"], "not a MetaGraph"),
        (["absent.meta", "out.meta"], "No such file"),
        (["old.meta", "absent/out.meta"], "folder that exists"),
        (["old.meta", "out.meta", "--train_op=fit"], "no op or tensor named 'fit'"),
        (["old.meta", "out.meta", "--train_op=loss"], "nothing to rewrite"),
    ],
)
def test_command_answers_bad_input_with_one_line(saved, arguments, words, capsys, monkeypatch):
    monkeypatch.chdir(saved.parent)
    before = {path: path.read_bytes() for path in saved.parent.iterdir()}
    assert main(["rewrite", *arguments]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert {path: path.read_bytes() for path in saved.parent.iterdir()} == before
