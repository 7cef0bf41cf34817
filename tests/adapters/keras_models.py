"""Small real Keras models, for either Keras."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from frameworks import KERAS_VERSIONS, adapter_of, keras_of

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
Y = X[:, :1] / 2
BROKEN = np.full_like(X, np.inf)


class Kit:
    """One version of Keras, with our adapter for it."""

    def __init__(self, version):
        self.version, self.keras = version, keras_of(version)
        self.wrap = adapter_of(version).LossScaleOptimizer
        self.monitor = adapter_of(version).LossScaleMonitor
        self.rewrite_model = adapter_of(version).rewrite_model
        self.optimizers = self.keras.optimizers

    def model(self, *, normalized=False):
        layers = self.keras.layers
        first = [layers.BatchNormalization(center=False, scale=False)] if normalized else []
        last = layers.Dense(1, kernel_initializer=self.keras.initializers.Constant(0.25))
        return self.keras.Sequential([self.keras.Input((3,)), *first, last])

    @contextlib.contextmanager
    def mixed_float16(self):
        self.keras.mixed_precision.set_global_policy("mixed_float16")
        try:
            yield
        finally:
            self.keras.mixed_precision.set_global_policy("float32")

    def plain(self, optimizer=None, *, normalized=False, **options):
        model = self.model(normalized=normalized)
        model.compile(optimizer or self.optimizers.Adam(0.125), "mse", **options)
        return model

    def with_own_optimizer(self, optimizer):
        """A model whose step uses an optimizer in an attribute, as a GAN's does."""
        kit = self

        class Own(self.keras.Model):
            def __init__(self):
                super().__init__()
                self.net = kit.model()

            def call(self, x):
                return self.net(x)

            def train_step(self, data):
                own, weights = self.own, self.net.trainable_weights
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((tf.cast(self(data[0]), tf.float32) - data[1]) ** 2)
                    if kit.version == 3:
                        loss = own.scale_loss(loss)
                own.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
                return {"loss": loss}

        model = Own()
        model(X)
        model.compile()
        model.own = optimizer
        return model

    def compiled(self, rule=None, *, inner=None, normalized=False, eager=True, **options):
        model = self.model(normalized=normalized)
        protect = model.non_trainable_variables or ()
        inner = inner or self.optimizers.Adam(0.125)
        model.compile(self.wrap(inner, rule, protect=protect, **options), "mse", run_eagerly=eager)
        return model


class Steps:
    """The parts of a custom step on one weight, whose gradient is the argument."""

    def __init__(self, kit, rule=None, **options):
        self.weight = tf.Variable(0.0, name="w")
        self.wrapper = kit.wrap(kit.optimizers.SGD(1.0), rule, **options)
        self.wrapper.build([self.weight])
        new = kit.version == 3
        self.scale = self.wrapper.scale_loss if new else self.wrapper.get_scaled_loss
        self.unscale = (lambda grads: grads) if new else self.wrapper.get_unscaled_gradients

    def gradients(self, x, dtype=tf.float32, scale=None):
        with tf.GradientTape() as tape:
            loss = (scale or self.scale)(tf.cast(self.weight * x, dtype))
        return tape.gradient(loss, [self.weight])

    def apply(self, grads):
        self.wrapper.apply_gradients(zip(grads, [self.weight], strict=True))

    def step(self, x, **options):
        self.apply(self.unscale(self.gradients(x, **options)))


@pytest.fixture(params=KERAS_VERSIONS, ids=lambda version: f"keras{version}")
def kit(request):
    return Kit(request.param)


def fit(model, batches, *callbacks, verbose=0, **options):
    x, y = np.concatenate(batches), np.concatenate([Y] * len(batches))
    return model.fit(x, y, 4, shuffle=False, verbose=verbose, callbacks=list(callbacks), **options)


def bits(variables):
    return [np.asarray(variable.numpy()).tobytes() for variable in variables]


def state(model):
    return bits([*model.weights, *model.optimizer.variables])
