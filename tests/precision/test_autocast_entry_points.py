"""Autocast through each way in."""

import copy
import inspect

import numpy as np
import pytest
import tensorflow as tf
from narrowed import assert_rounded, error, normal

import tf_lossscale as tfls
from tf_lossscale.cli.main import main

v1 = tf.compat.v1
START = normal(16, 16, seed=1).numpy()


def loss_of(x, weight):
    return tf.reduce_mean(tf.square(x @ weight))


def true_gradient(x):
    x = np.float64(x)
    return 2 * x.T @ (x @ START) / (x.size)


def training(size=1.0):
    """A weight that stays as it is, a variable that a step leaves its gradient in, and the step."""
    weight, moved = tf.Variable(START), tf.Variable(tf.zeros([16, 16]))

    def step(x):
        with tf.GradientTape() as tape:
            loss = loss_of(x, weight + moved) * size
        moved.assign_add(tape.gradient(loss, moved))
        return loss

    return moved, step


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("inputs", "size", "scale"),
    [(1e7, 1e-2, 2**15), (1e-9, 1e3, 1), (1, 1e-15, 1), (1, 1, 2.0**100), (1, 1, 2.0**-60)],
)
def test_the_first_step_is_right(inputs, size, scale, compiled):
    moved, step = training(size)
    step = tfls.rewrite(tf.function(step, jit_compile=compiled), scale, autocast=True)
    x = normal(32, 16, size=inputs)
    step(x)
    assert_rounded(moved.numpy(), true_gradient(x) * size)
    assert step.plan.autocast.share == 1
    assert "Autocast: 100.0%" in str(step.plan)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_bad_batch_is_skipped(compiled):
    moved, step = training()
    step = tfls.rewrite(autocast=True)(tf.function(step, jit_compile=compiled))
    for bad in np.inf, np.nan:
        step(tf.tensor_scatter_nd_update(normal(32, 16), [[3, 3]], [bad]))
    assert not moved.numpy().any()
    assert step.scaler.report().skipped_steps == 2


@pytest.mark.parametrize("loop", ["range", "dataset"])
def test_a_step_in_a_loop(loop):
    (moved, step), x = training(), normal(32, 16, size=1e5)
    batches = tf.data.Dataset.from_tensors(x)

    @tfls.rewrite(autocast=True)
    def epoch():
        for batch in batches if loop == "dataset" else x[None]:
            step(batch)
            tf.exp(batch[:1] @ START)

    epoch()
    assert_rounded(moved.numpy(), true_gradient(x))
    assert epoch.plan.autocast.ops[0].origin == f"{__file__}:{loss_of.__code__.co_firstlineno + 1}"


def test_every_training_graph_and_no_other():
    (moved, step), x = training(), normal(32, 16, size=1e5)
    with tfls.enable_graph_rewrite(autocast=True):
        inner = tf.function(step)
        tf.function(lambda x: inner(x))(x)
        assert error(tf.function(loss_of)(x, START), loss_of(x, START)) < 1e-6
    assert_rounded(moved.numpy(), true_gradient(x))


def test_replicas():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        weight, optimizer = tf.Variable(START), tf.keras.optimizers.SGD(1.0)
    x = normal(2, 32, 16) * np.float32([1e5, 1e4])[:, None, None]

    def replica(x):
        with tf.GradientTape() as tape:
            loss = loss_of(x, weight)
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    step = tfls.rewrite(lambda x: strategy.run(replica, (x,)), autocast=True)
    step(
        strategy.experimental_distribute_values_from_function(
            lambda c: x[c.replica_id_in_sync_group]
        )
    )
    assert_rounded(START - weight.numpy(), true_gradient(x[0]) + true_gradient(x[1]))
    assert len(step.plan.autocast.ops) == 4


def in_loop(x, weight):
    def body(i, total):
        return i + 1, total + loss_of(x, weight) / 2

    return tf.while_loop(lambda i, _: i < 2, body, (0, 0.0))[1]


def in_branch(x, weight):
    return tf.cond(tf.reduce_max(x) > 0, lambda: loss_of(x, weight), lambda: loss_of(-x, weight))


@pytest.mark.parametrize("old_style", [False, True])
@pytest.mark.parametrize("model", [loss_of, in_loop, in_branch])
def test_a_session(model, old_style):
    batch = normal(32, 16, size=1e5).numpy()
    (v1.disable_control_flow_v2 if old_style else v1.enable_control_flow_v2)()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [None, 16])
            weight = v1.Variable(START, use_resource=not old_style)
            unused = x @ weight
            train_op = v1.train.GradientDescentOptimizer(1).minimize(model(x, weight))
            result = tfls.v1.rewrite_graph(train_op, autocast=True)
            session.run(v1.global_variables_initializer())
            assert error(session.run(unused, {x: batch}), batch @ START) < 1e-6
            session.run(result.train_op, {x: batch})
            assert_rounded(START - session.run(weight), true_gradient(batch))
            assert result.plan.autocast.share == 1
    finally:
        v1.enable_control_flow_v2()


def test_feeding_a_replaced_product_is_an_error():
    with tf.Graph().as_default(), v1.Session() as session:
        hidden = v1.placeholder(tf.float32, [16, 16]) @ tf.Variable(START)
        train_op = v1.train.GradientDescentOptimizer(1).minimize(tf.reduce_sum(hidden**2))
        train_op = tfls.v1.rewrite_graph(train_op, autocast=True).train_op
        with pytest.raises(ValueError, match="may not be fed"):
            session.run(train_op, {hidden: START})


@pytest.mark.skipif(not hasattr(tf, "estimator"), reason="needs Estimators")
def test_an_estimator(tmp_path):
    batch = normal(32, 16, size=1e5).numpy()

    def model_fn(features, mode):
        loss = loss_of(features, v1.get_variable("weight", initializer=START))
        train_op = v1.train.GradientDescentOptimizer(1).minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    estimator = tf.estimator.Estimator(tfls.v1.rewrite_model_fn(model_fn, autocast=True), tmp_path)
    estimator.train(lambda: tf.constant(batch), steps=1)
    assert_rounded(START - estimator.get_variable_value("weight"), true_gradient(batch))


def test_a_function_keeps_its_signature_and_options():
    @tf.function(input_signature=[tf.TensorSpec([None, 16])], jit_compile=True)
    def predict(x):
        """Predicts."""
        return {"y": x @ START}

    narrowed, x = tfls.autocast(predict), normal(32, 16)
    assert narrowed.plan is None
    assert (narrowed.__name__, narrowed.__doc__) == ("predict", "Predicts.")
    assert inspect.signature(narrowed) == inspect.signature(predict.python_function)
    assert_rounded(narrowed(x=x), predict(x))
    assert_rounded(narrowed.get_concrete_function()(x), predict(x))
    assert "f16[32,16]" in narrowed.experimental_get_compiler_ir(x)()
    assert tfls.autocast(narrowed) is narrowed


class Layer(tf.Module):
    def __init__(self):
        self.weight = tf.Variable(START)

    @tfls.autocast
    def __call__(self, x):
        return x @ self.weight


def test_each_instance_and_copy_has_its_own_method():
    layer, x = Layer(), normal(32, 16)
    assert_rounded(layer(x), x @ START)
    assert layer.__call__.plan.share == 1
    for other in Layer(), copy.copy(layer), copy.deepcopy(layer):
        other.weight = tf.Variable(-START)
        assert_rounded(other(x), x @ -START)


def test_an_export(tmp_path):
    layer, x = Layer(), normal(32, 16, size=1e7)
    serve = layer.__call__.get_concrete_function(tf.TensorSpec([None, 16]))
    tf.saved_model.save(layer, str(tmp_path), serve)
    loaded = tf.saved_model.load(str(tmp_path))
    assert_rounded(loaded.signatures["serving_default"](x=x)["output_0"], x @ START)


def test_a_gradient_from_outside_is_float32_or_an_error():
    layer, x = Layer(), normal(32, 16, size=1e-9)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(layer(x)))
    assert error(tape.gradient(loss, layer.weight), true_gradient(x)) < 1e-6
    with pytest.raises(LookupError, match="autocast=True"):
        tf.function(lambda: tf.gradients(layer(x), layer.weight), autograph=False)()


def test_bad_arguments():
    with pytest.raises(TypeError, match="takes a function"):
        tfls.autocast(True)
    with pytest.raises(TypeError, match="`autocast=True` to `rewrite`"):
        tfls.autocast(tfls.rewrite(loss_of))
    for way_in in tfls.rewrite, tfls.v1.rewrite_model_fn, tfls.v1.rewrite_graph:
        with pytest.raises(TypeError, match="True or False, but is 'bfloat16'"):
            way_in(loss_of, autocast="bfloat16")
    with pytest.raises(TypeError, match="True or False"):
        tfls.enable_graph_rewrite(autocast="no")


def test_a_saved_graph(tmp_path, capsys):
    source, target = str(tmp_path / "old.meta"), str(tmp_path / "new.meta")
    batch = normal(32, 16, size=1e5).numpy()
    with tf.Graph().as_default():
        loss = loss_of(v1.placeholder(tf.float32, [None, 16], "x"), tf.Variable(START))
        v1.train.GradientDescentOptimizer(1).minimize(loss, name="train")
        v1.train.export_meta_graph(source)
    assert main(["rewrite", source, target, "--autocast"]) == 0
    assert "Autocast: 100.0%" in capsys.readouterr().out
    with tf.Graph().as_default(), v1.Session() as session:
        v1.train.import_meta_graph(target)
        session.run(v1.global_variables_initializer())
        session.run("train", {"x:0": batch})
        assert_rounded(START - session.run(v1.trainable_variables()[0]), true_gradient(batch))
