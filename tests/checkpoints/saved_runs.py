"""Training runs that can be saved in one process and resumed in another."""

import numpy as np
import tensorflow as tf

import tf_lossscale as tfls

v1 = tf.compat.v1
SAVED_AT, LENGTH = 23, 50

RULES = {
    "identity": tfls.Identity(),
    "static": tfls.Static(scale=1024),
    "backoff": tfls.Backoff(initial_scale=4096, growth_interval=4, hysteresis=2),
    "step_counting": tfls.StepCounting(initial_scale=4096, growth_interval=4),
    "tolerance": tfls.Tolerance(initial_scale=4096, growth_interval=4, tolerance=0.3),
    "log_max": tfls.LogMax(max_scale=None, log_max=13, beta1=0.8, beta2=0.9),
    "adaptive": tfls.Adaptive(),
}


def public_rules():
    exported = [getattr(tfls, name) for name in tfls.__all__]
    kinds = {kind for kind in exported if isinstance(kind, type) and issubclass(kind, tfls.Rule)}
    return kinds - {tfls.Rule}


def values_of(variables, read=lambda variable: variable.numpy()):
    """The bits of a nest of variables."""
    return tf.nest.map_structure(lambda one: np.asarray(read(one)).tobytes().hex(), variables)


def scales_after(scaler, amaxes):
    return [float(scaler.update(tfls.GradientStats.from_amax(amax))) for amax in amaxes]


def batches():
    """Inputs and targets, with overflows and NaN losses on both sides of the save."""
    rng = np.random.default_rng(6)
    x, y = rng.normal(size=(2, LENGTH, 4, 2)).astype(np.float32)
    y[[5, 6, 14, 20, 25, 33, 34, 44]] *= 1e7
    x[[11, 39], 0, 0] = np.nan
    return list(zip(x, y, strict=True))


def new_weight():
    return tf.Variable([[0.5, -1.0], [0.25, 2.0]], name="weight")


def loss_of(weight, x, y):
    outputs = tf.cast(x, tf.float16) @ tf.cast(weight, tf.float16)
    return tf.reduce_mean(tf.square(tf.cast(outputs, tf.float32) - y))


class Run:
    """`tf.train.Checkpoint`, restored before the optimizer has its slots."""

    session = None
    containers = ("checkpoint",)

    def __init__(self, rule, restore_from=None):
        self.weight, self.scaler = new_weight(), tfls.LossScaler(rule)
        self.optimizer = tf.keras.optimizers.Adam(0.01)
        self.step, saved = self.build()
        self.checkpoint = tf.train.Checkpoint(weight=self.weight, opt=self.optimizer, **saved)
        if restore_from:
            self.checkpoint.read(restore_from)

    def build(self):
        def step(x, y):
            self.scaler.minimize(self.optimizer, lambda: loss_of(self.weight, x, y), [self.weight])

        return tf.function(step, autograph=False), {"scaler": self.scaler}

    def save(self, path):
        return self.checkpoint.write(path)

    def state(self):
        return values_of([self.weight, *self.optimizer.variables, self.scaler.state.by_name])

    def train(self, start, stop):
        """The scale after each step, and the bits of all state after the last."""
        scales = []
        for x, y in batches()[start:stop]:
            self.step(x, y)
            scales.append(self.scaler.report(self.session).scale)
        return {"scales": scales, "state": self.state()}


class RewrittenRun(Run):
    def plain_step(self):
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = loss_of(self.weight, x, y)
            self.optimizer.apply_gradients([(tape.gradient(loss, self.weight), self.weight)])

        return tf.function(step, autograph=False)

    def build(self):
        rewritten = tfls.rewrite(self.plain_step(), self.scaler)
        return rewritten, {"step": rewritten}


class SaverRun(Run):
    containers = ("saver",)

    def __init__(self, rule, restore_from=None):
        with tf.Graph().as_default():
            self.inputs = v1.placeholder(tf.float32, [2, 4, 2])
            loss = loss_of(new_weight(), *tf.unstack(self.inputs))
            self.train_op, self.scaler = self.minimize(v1.train.AdamOptimizer(0.01), loss, rule)
            self.saver, self.session = v1.train.Saver(), v1.Session()
            self.variables = v1.global_variables()
            if restore_from:
                self.saver.restore(self.session, restore_from)
            else:
                self.session.run(v1.global_variables_initializer())

    def minimize(self, optimizer, loss, rule):
        wrapper = tfls.v1.LossScaleOptimizer(optimizer, rule)
        return wrapper.minimize(loss), wrapper.scaler

    def step(self, x, y):
        self.session.run(self.train_op, {self.inputs: [x, y]})

    def save(self, path):
        with self.session.graph.as_default():
            return self.saver.save(self.session, path, write_meta_graph=False)

    def state(self):
        return values_of(self.session.run(self.variables), lambda value: value)


class RewrittenSessionRun(SaverRun):
    def minimize(self, optimizer, loss, rule):
        rewritten = tfls.v1.rewrite_graph(optimizer.minimize(loss), rule, loss=loss)
        return rewritten.train_op, rewritten.scaler
