"""A bad batch in `fit` reaches neither the model's state nor its metrics."""

import math

import numpy as np
import pytest
import tensorflow as tf
from keras_models import BROKEN, X, Y, fit, kit  # noqa: F401

import tf_lossscale as tfls

# ruff: noqa: F811 (`kit` is a fixture)


def compiled(kit, way, model=None, **options):
    model = model or kit.model(normalized=True)
    optimizer = kit.optimizers.SGD(0.125)
    optimizer = optimizer if way == "rewrite" else kit.wrap(optimizer)
    model.compile(optimizer, "mse", metrics=["mae"], run_eagerly=way == "eager", **options)
    if way == "rewrite":
        kit.rewrite_model(model)
    return model


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("rewrite", {}),
        ("wrapper", {}),
        ("eager", {}),
        ("rewrite", {"jit_compile": True, "steps_per_execution": 2}),
        ("wrapper", {"jit_compile": True}),
    ],
    ids=str,
)
def test_logs_and_state_are_those_of_the_good_batches(kit, way, options, recwarn):
    model, stop = compiled(kit, way, **options), kit.keras.callbacks.TerminateOnNaN()
    logs = fit(model, [BROKEN, X, BROKEN, X], stop, epochs=2).history
    twin = kit.model(normalized=True)
    twin.compile(kit.optimizers.SGD(0.125), "mse", metrics=["mae"], run_eagerly=True)
    expected = fit(twin, [X, X], epochs=2).history
    for name in ("loss", "mae"):
        np.testing.assert_allclose(logs[name], expected[name], rtol=1e-5)
    np.testing.assert_allclose(model(X), twin(X), rtol=1e-5)
    assert not [one for one in recwarn if "not finite" in str(one.message)]

    logs = fit(model, [BROKEN] * 2, stop, validation_data=(X, Y)).history
    assert np.isnan([logs["loss"], logs["mae"]]).all()
    assert np.isfinite(logs["val_loss"]).all()
    model.reset_metrics()
    if "steps_per_execution" not in options:  # Keras 2 would ask one batch for two.
        assert math.isnan(model.train_on_batch(BROKEN, Y, return_dict=True)["loss"])


@pytest.mark.parametrize("way", ["rewrite", "wrapper"])
def test_on_replicas_one_bad_share_keeps_the_whole_batch_out(kit, way):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = compiled(kit, way, kit.model())
    half_bad = np.r_[X[:2], BROKEN[2:]]
    expected = model.evaluate(X, Y, 4, verbose=0)[0]
    assert fit(model, [half_bad, X]).history["loss"] == [pytest.approx(expected)]


@pytest.mark.parametrize("way", ["rewrite", "wrapper"])
def test_a_traced_custom_step_keeps_its_own_metric_clean_and_its_scale(kit, way):
    class Custom(kit.keras.Model):
        def __init__(self):
            super().__init__()
            self.net, self.error = kit.model(), kit.keras.metrics.Mean("error")

        def call(self, x):
            return self.net(x)

        @property
        def metrics(self):
            return [self.error]

        @tf.function
        def train_step(self, data):
            optimizer, weights = self.optimizer, self.net.trainable_weights
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
                target = optimizer.scale_loss(loss) if kit.version == 3 else loss
            self.error.update_state(loss)
            if kit.version == 3:
                optimizer.apply(tape.gradient(target, weights), weights)
            else:
                optimizer.minimize(target, weights, tape=tape)
            return {"error": self.error.result()}

    model = compiled(kit, way, Custom())
    expected = np.mean((model(X) - Y) ** 2)
    monitor = kit.monitor()
    logs = model.fit(np.r_[X, X], np.r_[Y * np.inf, Y], 4, 1, 0, [monitor], shuffle=False).history
    assert (logs["error"], logs["loss_scale"]) == ([pytest.approx(expected)], [2**15])


def test_a_float16_step_that_goes_round_the_rewritten_one_is_refused(kit):
    with kit.mixed_float16():
        model = kit.plain()
    earlier, batch = model.train_step, (tf.constant(X), tf.constant(Y))
    kit.rewrite_model(model)
    with pytest.raises(ValueError, match="outside that model's `train_step`"):
        tf.function(earlier)(batch)
    tfls.rewrite(earlier, 8)(batch)
    assert model.optimizer.iterations.numpy() == 1
