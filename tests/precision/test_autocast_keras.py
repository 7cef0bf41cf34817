"""`rewrite_model(model, autocast=True)` narrows training, and nothing else of the model."""

import numpy as np
import pytest
import tensorflow as tf
from narrowed import assert_rounded, normal

import tf_lossscale as tfls

X, Y = normal(32, 16, size=1e6).numpy(), normal(32, 16, seed=1).numpy()


@pytest.fixture(params=["keras", "tf_keras"])
def kit(request):
    """A Keras, and our module for it."""
    if tf.__version__.startswith("2.15."):
        if request.param == "keras":
            pytest.skip("needs Keras 3")
        return tf.keras, tfls.tf_keras
    return pytest.importorskip(request.param), getattr(tfls, request.param)


def compiled_model(keras, **options):
    model = keras.Sequential([keras.Input([16]), keras.layers.Dense(16, use_bias=False)])
    model.set_weights([normal(16, 16, seed=2).numpy()])
    model.compile(keras.optimizers.SGD(1e-11), "mse", **options)
    return model


def movement(model):
    (before,) = model.get_weights()
    model.fit(X, Y, verbose=0, shuffle=False)
    (after,) = model.get_weights()
    model.set_weights([before])
    return after - before


@pytest.mark.parametrize("compiled", [False, True])
def test_only_training_is_narrowed(kit, compiled):
    keras, scaling = kit
    plain, model = (compiled_model(keras, jit_compile=compiled) for _ in range(2))
    scaling.rewrite_model(model, autocast=True)
    assert_rounded(movement(model), movement(plain))
    assert np.array_equal(model.predict(X, verbose=0), plain.predict(X, verbose=0))
    assert model.evaluate(X, Y, verbose=0) == plain.evaluate(X, Y, verbose=0)
    assert_rounded(tfls.autocast(model)(X), plain(X))


def test_a_file_remembers_it(kit, tmp_path):
    keras, scaling = kit
    model, path = compiled_model(keras), str(tmp_path / "model.keras")
    scaling.rewrite_model(model, autocast=True)
    narrowed = movement(model)
    model.save(path)
    resumed, declined = (keras.models.load_model(path) for _ in range(2))
    scaling.rewrite_model(resumed)
    scaling.rewrite_model(declined, autocast=False)
    assert np.array_equal(movement(resumed), narrowed)
    assert_rounded(narrowed, movement(declined))
