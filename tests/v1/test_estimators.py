"""Real Estimators, canned and custom."""

import math

import numpy as np
import pytest
import tensorflow as tf
from frameworks import needs_estimator
from written_summaries import scalars

import tf_lossscale as tfls

v1 = tf.compat.v1
NAN, OVERFLOW = math.nan, 2.0**120
X = np.random.default_rng(0).normal(size=(8, 2)).astype(np.float32)


def estimator(model_fn, directory, **options):
    config = tf.estimator.RunConfig(
        str(directory), tf_random_seed=1, checkpoint_save_graph_def=False
    )
    return tf.estimator.Estimator(model_fn, config=config, **options)


def cycle(*values):
    return lambda: tf.data.Dataset.from_tensor_slices(np.float32(values)).repeat()


def product_model(make_optimizer=lambda: v1.train.GradientDescentOptimizer(1.0)):
    def model_fn(features, mode):
        weight = v1.get_variable("w", initializer=1.0)
        loss = weight * features
        train_op = make_optimizer().minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss, loss, train_op)

    return model_fn


def regression(*batches):
    def input_fn():
        x = np.stack(batches)
        return tf.data.Dataset.from_tensor_slices(({"x": x}, x[:, :, 0]))

    return input_fn


def values(model):
    names = [name for name in model.get_variable_names() if "loss_scaler" not in name]
    return {name: model.get_variable_value(name).tolist() for name in names}


@needs_estimator
@pytest.mark.parametrize("canned", ["dnn", "wide_and_deep"])
def test_canned_estimator_trains_as_without_us_and_skips_a_bad_batch(tmp_path, canned):
    columns = [tf.feature_column.numeric_column("x", [2])]
    if canned == "dnn":
        model_fn = tf.estimator.DNNRegressor([2], columns, optimizer="Adam").model_fn
    else:
        model_fn = tf.estimator.DNNLinearCombinedRegressor(
            linear_feature_columns=columns, dnn_feature_columns=columns, dnn_hidden_units=[2]
        ).model_fn
    ours = estimator(tfls.v1.rewrite_model_fn(model_fn), tmp_path / "ours")
    bare = estimator(model_fn, tmp_path / "bare")
    ours.train(regression(X, X * 2, X * NAN))
    bare.train(regression(X, X * 2))
    assert values(ours) == {**values(bare), "global_step": 3}
    assert ours.get_variable_value("loss_scaler/skipped_steps") == 1


@needs_estimator
def test_v1_canned_estimator_takes_the_wrapper(tmp_path):
    columns = [tf.feature_column.numeric_column("x", [2])]
    wrapper = tfls.v1.LossScaleOptimizer(v1.train.AdagradOptimizer(0.1), 2.0**100)
    model = v1.estimator.LinearRegressor(columns, str(tmp_path), optimizer=wrapper)
    model.train(regression(X, X * 1e15))
    assert model.get_variable_value("loss_scaler/skipped_steps") == 1
    assert model.get_variable_value("global_step") == 2
    assert 0 < np.abs(model.get_variable_value("linear/linear_model/x/weights")).max() < 1


@needs_estimator
def test_other_modes_are_left_alone_and_params_arrive(tmp_path):
    graphs = {}

    def model_fn(features, mode, params):
        graphs[mode] = v1.get_default_graph()
        return product_model()(features * params["factor"], mode)

    model = estimator(tfls.v1.rewrite_model_fn(model_fn), tmp_path, params={"factor": 2.0})
    model.train(cycle(1.0), steps=1)
    assert model.evaluate(cycle(3.0), steps=1)["loss"] == -6.0
    assert next(model.predict(cycle(4.0), yield_single_examples=False)) == -8.0
    scaled = {mode: "loss_scaler" in str(graph.as_graph_def()) for mode, graph in graphs.items()}
    assert scaled == {"train": True, "eval": False, "infer": False}


@needs_estimator
def test_nan_loss_is_left_to_the_stall_policy_and_summaries_come_by_default(tmp_path):
    model = estimator(tfls.v1.rewrite_model_fn(product_model(), patience=3), tmp_path)
    with pytest.raises(tfls.StalledError, match="forward pass is broken") as caught:
        model.train(cycle(0.5, NAN, NAN, NAN, NAN), steps=10)
    assert caught.value.report.steps == 4
    written = scalars(tmp_path)
    assert written["loss_scale/skipped_steps"] == {1: 0, 4: 3}
    assert written["loss"] == {1: 0.5}


@needs_estimator
def test_wrapper_without_a_hook_resumes_an_older_directory_and_ends(tmp_path):
    estimator(product_model(), tmp_path).train(cycle(0.5), steps=1)
    wrapper = tfls.v1.LossScaleOptimizer(v1.train.GradientDescentOptimizer(1.0), 2**15)
    model = estimator(product_model(lambda: wrapper), tmp_path)
    model.train(cycle(OVERFLOW), steps=10)
    assert values(model) == {"w": 0.5, "global_step": 11}


@needs_estimator
def test_scaffold_with_its_own_saver_resumes_and_saves_the_scaler(tmp_path):
    def model_fn(features, mode):
        spec = product_model()(features, mode)
        return spec._replace(scaffold=v1.train.Scaffold(saver=v1.train.Saver()))

    estimator(model_fn, tmp_path).train(cycle(0.5), steps=1)
    model = estimator(tfls.v1.rewrite_model_fn(model_fn), tmp_path)
    model.train(cycle(0.25, OVERFLOW), steps=2)
    assert values(model) == {"w": 0.25, "global_step": 3}
    assert model.get_variable_value("loss_scaler/scale") == 2**14


@needs_estimator
def test_scaler_in_a_model_fn_advances_a_global_step_that_is_the_counter(tmp_path):
    def model_fn(features, mode):
        weight, optimizer = tf.Variable(1.0, name="w"), tf.keras.optimizers.legacy.SGD(1.0)
        optimizer.iterations = v1.train.get_global_step()
        loss, applied = tfls.LossScaler().minimize(optimizer, lambda: weight * features, [weight])
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=applied)

    model = estimator(model_fn, tmp_path)
    model.train(cycle(OVERFLOW, 0.25), steps=4)
    assert (values(model)["w"], values(model)["global_step"]) == (0.5, 4)


@needs_estimator
@pytest.mark.parametrize(
    ("advance", "expected"), [((), 2), (lambda: v1.global_variables("seen"), 4)]
)
def test_advance_has_a_skipped_step_write_a_counter_that_the_rate_reads(
    tmp_path, advance, expected
):
    def model_fn(features, mode):
        seen = v1.get_variable("seen", initializer=0.0, trainable=False)
        spec = product_model(lambda: v1.train.GradientDescentOptimizer(1 / (1 + seen)))(
            features, mode
        )
        with tf.control_dependencies([spec.train_op]):
            return spec._replace(train_op=seen.assign_add(1.0, read_value=False))

    model = estimator(tfls.v1.rewrite_model_fn(model_fn, advance=advance), tmp_path)
    model.train(cycle(OVERFLOW, 0.25), steps=4)
    assert values(model)["seen"] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model_fn": object()}, "pass its `model_fn`"),
        ({"protect": [1]}, "protect must be a function"),
        ({"advance": [1]}, "advance must be a function"),
        ({"patience": 0}, "patience"),
    ],
)
def test_bad_argument_is_refused_before_training(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tfls.v1.rewrite_model_fn(**{"model_fn": product_model(), **arguments})
