"""Builds one training step four ways: float32, plain float16, scaled by hand, and rewritten."""

import numpy as np
import tensorflow as tf

import tf_lossscale as tfls

SCALE = 2.0**15
# Losses are this small, so that every gradient underflows in plain float16.
TINY = 2.0**-24
BATCH, WIDTH = 8, 4


def batch(seed=0):
    return tf.constant(np.random.default_rng(seed).normal(size=(BATCH, WIDTH)), tf.float32)


def spoilt(value=np.nan):
    values = batch().numpy()
    values[2] = value
    return tf.constant(values)


def times(grad, factor):
    if isinstance(grad, tf.IndexedSlices):
        return tf.IndexedSlices(grad.values * factor, grad.indices, grad.dense_shape)
    return None if grad is None else grad * factor


class Bench:
    """What a case builds its step from. It remembers every variable."""

    def __init__(self, dtype=tf.float16, hand_scale=None):
        self.dtype, self.hand_scale = dtype, hand_scale
        self.weights, self._others, self.optimizers = [], [], []
        self._random = np.random.default_rng(1)

    def weight(self, *shape):
        values = self._random.normal(size=shape or (WIDTH, WIDTH)) / 2
        self.weights.append(tf.Variable(values, dtype=tf.float32, name=f"w{len(self.weights)}"))
        return self.weights[-1]

    def state(self, value):
        self._others.append(tf.Variable(value, trainable=False))
        return self._others[-1]

    def layer(self, kind, shape, *args, **options):
        policy = "mixed_float16" if self.dtype == tf.float16 else "float32"
        layer = kind(*args, dtype=policy, **options)
        layer(*[tf.zeros(shape)] * (2 if "Attention" in kind.__name__ else 1))
        for variable in layer.trainable_variables:
            variable.assign(self._random.normal(size=variable.shape).astype("float32") / 2)
        self.weights += layer.trainable_variables
        return layer

    def optimizer(self, optimizer=None):
        self.optimizers.append(optimizer or tf.keras.optimizers.SGD(0.1, momentum=0.5))
        return self.optimizers[-1]

    def low(self, value):
        return tf.cast(value, self.dtype)

    def dense(self, x, weight):
        return tf.tanh(self.low(x) @ self.low(weight))

    def loss(self, output):
        return tf.reduce_mean(tf.square(tf.cast(output, tf.float32) - 1)) * TINY

    def gradient(self, tape, loss, weights, output_gradients=None):
        """`tape.gradient`, brought back to a size at which any optimizer moves."""
        if self.hand_scale is None:
            grads = tape.gradient(loss, weights, output_gradients=output_gradients)
            return [times(grad, 1 / TINY) for grad in grads]
        seeds = output_gradients
        if seeds is None:
            seeds = tf.nest.map_structure(tf.ones_like, loss)
        seeds = tf.nest.map_structure(lambda seed: seed * self.hand_scale, seeds)
        grads = tape.gradient(loss, weights, output_gradients=seeds)
        return [times(times(grad, 1 / self.hand_scale), 1 / TINY) for grad in grads]

    def gradients_of(self, loss_fn, x, weights=None):
        with tf.GradientTape() as tape:
            loss = loss_fn(x)
        return self.gradient(tape, loss, weights or self.weights)

    def step(self, loss_fn, optimizer=None, weights=None):
        optimizer = self.optimizer(optimizer)

        def step(x):
            chosen = weights or self.weights
            grads = self.gradients_of(loss_fn, x, chosen)
            optimizer.apply_gradients(
                [(g, w) for g, w in zip(grads, chosen, strict=True) if g is not None]
            )

        return step

    def values(self):
        return np.concatenate([np.ravel(weight.numpy()) for weight in self.weights])

    def bits(self):
        variables = [*self.weights, *self._others]
        for optimizer in self.optimizers:
            variables += (
                optimizer.variables() if callable(optimizer.variables) else optimizer.variables
            )
        return {f"{at}:{v.name}": np.asarray(v.numpy()).tobytes() for at, v in enumerate(variables)}


def movement(bench, step, calls):
    """How far the weights move in some clean steps, with whatever the last one returned."""
    start = bench.values()
    for seed in range(calls):
        result = step(batch(seed))
    returned = [np.ravel(tensor) for tensor in tf.nest.flatten(result) if tensor is not None]
    return np.concatenate([bench.values() - start, *returned])


def reference(case, calls, **options):
    bench = Bench(**options)
    return movement(bench, tf.function(case(bench)), calls)


def op_types(graph_def):
    nodes = [*graph_def.node, *(n for f in graph_def.library.function for n in f.node_def)]
    return {node.op for node in nodes}


def distance(values, expected):
    return np.linalg.norm(values - expected) / np.linalg.norm(expected)


def check_case(case, *, modes=(False, True), updates=1, calls=2, widened=False):
    """The rewritten step matches the hand-scaled one, and a bad batch changes no bit.

    Where part of it is `widened`, it rounds less than that one, and is held to float32 instead.
    """
    exact = reference(case, calls, dtype=tf.float32)
    by_hand = reference(case, calls, hand_scale=SCALE)
    assert distance(reference(case, calls), exact) > 0.2, "the case does not underflow"
    for compiled in modes:
        bench = Bench()
        step = tfls.rewrite(tf.function(case(bench), jit_compile=compiled), SCALE)
        moved = movement(bench, step, calls)
        # XLA rounds float16 at other places than the plain kernels do.
        if widened and not compiled:
            assert distance(moved, exact) < 3e-3, step.plan
        else:
            assert distance(moved, by_hand) < (0.03 if compiled else 1e-5), step.plan
        assert distance(moved, exact) < 0.05
        report = step.scaler.report()
        assert (report.steps, report.skipped_steps) == (calls * updates, 0)
        before = bench.bits()
        step(spoilt())
        assert bench.bits() == before, step.plan
        assert step.scaler.report().skipped_steps == updates
        step(batch())
        assert bench.bits() != before
        assert np.isfinite(bench.values()).all()
