"""`model_to_estimator` under `mixed_float16`."""

import pytest
import tensorflow as tf
from frameworks import needs_estimator

import tf_lossscale as tfls

pytestmark = needs_estimator
FORMATS = ["checkpoint", "saver"]


@pytest.fixture(autouse=True)
def mixed_float16():
    tf.keras.mixed_precision.set_global_policy("mixed_float16")
    yield
    tf.keras.mixed_precision.set_global_policy("float32")


def made_from(optimizer, folder, checkpoint_format="checkpoint", weight=1.0, output="float32"):
    """At a learning rate of 0.25, each step halves the weight."""
    keras = tf.keras
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), dense, keras.layers.Layer(dtype=output)])
    dense.kernel.assign([[weight]])
    model.compile(optimizer, "mse")
    return keras.estimator.model_to_estimator(
        model, model_dir=str(folder), checkpoint_format=checkpoint_format
    )


def rewritten(made):
    folder = made.model_dir
    return tf.estimator.Estimator(
        tfls.v1.rewrite_model_fn(made.model_fn), folder, warm_start_from=f"{folder}/keras"
    )


def batches():
    return tf.data.Dataset.from_tensors(([[1.0]], [[0.0]])).repeat()


def values(estimator, *parts):
    names = estimator.get_variable_names()
    return [estimator.get_variable_value(n).item() for part in parts for n in names if part in n]


@pytest.mark.parametrize("checkpoint_format", FORMATS)
@pytest.mark.parametrize("legacy", [True, False])
def test_rewrite_replaces_the_wrapper_and_resumes(tmp_path, checkpoint_format, legacy):
    optimizers = tf.keras.optimizers.legacy if legacy else tf.keras.optimizers
    estimator = rewritten(made_from(optimizers.SGD(0.25), tmp_path, checkpoint_format))
    # The gradient is 2 at first, which overflows at 2 ** 15.
    for steps in (2, 1):
        estimator.train(batches, steps=steps)
    found = values(estimator, "kernel", "global_step", "skipped_steps", "last_scale")
    assert found == [0.25, 3, 1, 2**14]
    assert estimator.evaluate(batches, steps=1)["loss"] == 0.25**2


@pytest.mark.parametrize("checkpoint_format", FORMATS)
def test_a_directory_trained_under_keras_wrapper_trains_on(tmp_path, checkpoint_format):
    made = made_from(tf.keras.optimizers.legacy.SGD(0.25), tmp_path, checkpoint_format, 0.5)
    made.train(batches, steps=1)
    estimator = rewritten(made)
    estimator.train(batches, steps=1)
    assert values(estimator, "kernel", "global_step", "skipped_steps") == [0.125, 2, 0]


@pytest.mark.parametrize("checkpoint_format", FORMATS)
def test_the_scaler_is_saved_where_keras_adds_no_wrapper(tmp_path, checkpoint_format):
    tf.keras.mixed_precision.set_global_policy("float32")
    estimator = rewritten(
        made_from(tf.keras.optimizers.legacy.SGD(0.25), tmp_path, checkpoint_format)
    )
    with pytest.warns(RuntimeWarning, match="no float16"):
        for _ in range(2):
            estimator.train(batches, steps=1)
    assert values(estimator, "kernel", "loss_scaler/steps") == [0.25, 2]


@pytest.mark.parametrize("rewrite", [False, True])
@pytest.mark.parametrize(("output", "highest"), [("float32", 2**17), ("float16", 2**14)])
def test_diagnose_finds_the_scale_and_the_first_weights(tmp_path, rewrite, output, highest):
    made = made_from(tf.keras.optimizers.legacy.SGD(0.25), tmp_path, weight=2.0**-3, output=output)
    diagnosis = tfls.v1.diagnose(rewritten(made) if rewrite else made, batches)
    assert [one.kind for one in diagnosis.findings] == ["scale_too_high"] * (highest < 2**15)
    assert diagnosis.scale_range == (2.0**-22, highest)
    assert "at a scale of 32768." in str(diagnosis) and "tfls" not in str(diagnosis)


def test_our_wrapper_makes_no_estimator(tmp_path):
    """Keras rebuilds it as its own wrapper, which must not pass over the rule's settings."""
    wrapper = tfls.tf_keras.LossScaleOptimizer(tf.keras.optimizers.legacy.SGD())
    with pytest.raises(TypeError, match=r"LossScaleOptimizer.* unexpected keyword"):
        made_from(wrapper, tmp_path)
