"""`model_to_estimator` under `mixed_float16`."""

import pytest
import tensorflow as tf
from frameworks import needs_estimator

import tf_lossscale as tfls
from tf_lossscale.adapters.keras_estimators import in_place_of_keras_wrapper
from tf_lossscale.scaler import scalers_in


@pytest.fixture
def mixed_float16():
    tf.keras.mixed_precision.set_global_policy("mixed_float16")
    yield
    tf.keras.mixed_precision.set_global_policy("float32")


@needs_estimator
@pytest.mark.parametrize("checkpoint_format", ["checkpoint", "saver"])
def test_rewrite_replaces_the_wrapper_and_resumes(mixed_float16, tmp_path, checkpoint_format):
    keras = tf.keras
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), dense, keras.layers.Layer(dtype="float32")])
    model.compile(keras.optimizers.legacy.SGD(0.25), "mse")
    made = keras.estimator.model_to_estimator(
        model, model_dir=str(tmp_path), checkpoint_format=checkpoint_format
    )

    def model_fn(features, labels, mode, config):
        with in_place_of_keras_wrapper(scalers_in(tf.compat.v1.get_default_graph())[0]):
            return made.model_fn(features, labels, mode, config)

    estimator = tf.estimator.Estimator(tfls.v1.rewrite_model_fn(model_fn), str(tmp_path))
    # The gradient is 2 at first, which overflows at 2 ** 15. Each later step halves the weight.
    for steps in (2, 1):
        estimator.train(
            lambda: tf.data.Dataset.from_tensors(([[1.0]], [[0.0]])).repeat(), steps=steps
        )

    def value(part):
        (name,) = (name for name in estimator.get_variable_names() if part in name)
        return estimator.get_variable_value(name).item()

    assert (value("kernel"), value("global_step"), value("skipped_steps")) == (0.25, 3, 1)
    assert value("last_scale") == 2**14
