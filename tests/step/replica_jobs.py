"""One small model, trained through each entry point on a script of good and bad steps.

The model's gradients are its inputs, so a script says exactly what each replica finds. Worker
processes import this module too.
"""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from frameworks import DEFAULT_KERAS, KERAS_VERSIONS, adapter_of, keras_of

import tf_lossscale as tfls
from tf_lossscale.scaler import scalers_in

ENTRIES = (
    "apply",
    "minimize",
    "rewrite",
    "tf_keras",
    "v1",
    *(() if 3 not in KERAS_VERSIONS else ("keras",)),
)
# Below 1, so that gradients near their type's limit get through the backward pass.
RULE = tfls.Backoff(initial_scale=0.5, growth_interval=2, min_scale=2.0**-10)
RATE, MOMENTUM = 2.0**-10, 0.5


class Row(NamedTuple):
    """A replica's batch: each weight's true gradient, and a term of the loss."""

    mixed: float = 1.0  # A float32 weight that computes in float16.
    single: float = 2.0
    half: float = 4.0
    sparse: float = 8.0
    offset: float = 0.0


class Step(NamedTuple):
    """The batches of the first and of the last replica, and why the step is skipped, if it is."""

    first: Row
    last: Row
    cause: str | None = None


SCRIPT = {
    "clean": Step(Row(), Row(mixed=-3.0, sparse=64.0)),
    "overflow on the last replica": Step(Row(), Row(mixed=1e9), "overflow"),
    "overflow on the first replica": Step(Row(mixed=-1e9), Row(), "overflow"),
    "largest on the first replica": Step(Row(single=-512.0), Row(single=256.0)),
    "float32 sum overflows": Step(Row(single=3e38), Row(single=3e38), "overflow"),
    "float16 sum overflows": Step(Row(half=-40000.0), Row(half=-40000.0), "overflow"),
    "sparse sum overflows": Step(Row(sparse=3e38), Row(sparse=3e38), "overflow"),
    "float16 sum fits": Step(Row(half=16384.0), Row(half=16384.0)),
    "NaN loss on the last replica": Step(Row(), Row(*[math.nan] * 5), "non_finite_loss"),
    "growth": Step(Row(half=0.0), Row(half=0.0)),
}
ALONE = [step for name, step in SCRIPT.items() if "sum" not in name and "first" not in name]
"""The steps that mean the same on one replica."""


def mirrored(kind=tf.distribute.MirroredStrategy):
    # The default reduction packs all gradients into one tensor, which mixed types cannot share.
    return kind(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())


def rows_of(step, replicas):
    return [step.first, *[Row()] * (replicas - 2), step.last][-replicas:]


def new_weights(make=tf.Variable):
    kinds = {"mixed": "float32", "single": "float32", "half": "float16", "sparse": "float32"}
    return [make(np.zeros([1], dtype), name=name, dtype=dtype) for name, dtype in kinds.items()]


def loss_of(weights, row):
    """A loss that is `row.offset`, however large its gradients are."""
    mixed, single, half, sparse = weights
    values = [tf.cast(mixed, tf.float16), single, half, tf.gather(sparse, [0])]
    values = tf.concat([tf.cast(value, tf.float32) for value in values], 0)
    return tf.reduce_sum((values - tf.stop_gradient(values) + row[4]) * row[:4])


def copies(variable):
    variable = variable if isinstance(variable, tf.Variable) else variable.value
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else [variable]


def observe(scaler, weights, read=lambda variable: variable.numpy(), session=None):
    """What this worker holds, after checking that all its replicas hold the same."""
    values = []
    for variable in [*weights, *scaler.state.store.variables]:
        first, *others = [np.asarray(read(copy)) for copy in copies(variable)]
        assert all(other.tobytes() == first.tobytes() for other in others), variable.name
        values.append(first)
    report = scaler.report(session)
    skipped = report.last_skip is not None and report.last_skip.step == report.steps
    return {
        "weights": [value.item() for value in values[: len(weights)]],
        "scale": report.scale,
        "steps": report.steps,
        "cause": report.last_skip.cause if skipped else None,
        "amax": None if skipped else float(read(copies(scaler.state.last_amax)[0])),
    }


def expected(steps, replicas, *, zero=False):
    """What `observe` has to give after each step, from arithmetic that uses no library."""
    weights, velocity = np.zeros(4), np.zeros(4)
    scale, clean, history = RULE.initial_scale, 0, []
    for count, step in enumerate(steps, 1):
        grads = np.array(rows_of(step, replicas))[:, :4]
        if step.cause is None or zero:
            velocity = MOMENTUM * velocity - RATE * (0 if step.cause else grads.sum(0))
            velocity[2] = np.float16(velocity[2])
            weights += velocity
            weights[2] = np.float16(weights[2])
        if step.cause == "overflow":
            scale, clean = scale / 2, 0
        elif step.cause is None:
            scale, clean = (scale * 2, 0) if clean + 1 == RULE.growth_interval else (scale, 1)
        amax = None if step.cause else float(np.abs(grads).max())
        history.append(
            dict(weights=weights.tolist(), scale=scale, steps=count, cause=step.cause, amax=amax)
        )
    return history


class Job:
    """The model under a strategy. `entry` may also be "bare", for no loss scaling."""

    def __init__(self, entry, strategy, *, xla=False, eager=False, rule=RULE, **options):
        self.strategy = strategy
        self._compiled = tf.function(jit_compile=True) if xla else lambda fn: fn
        with strategy.scope():
            keras = keras_of(2) if entry == "tf_keras" else tf.keras
            self.weights = new_weights()
            self.optimizer = keras.optimizers.SGD(RATE, MOMENTUM)
            if entry == "v1":
                self.optimizer = tf.compat.v1.train.MomentumOptimizer(RATE, MOMENTUM)
            if entry in ("keras", "tf_keras", "v1"):
                self.optimizer = getattr(tfls, entry).LossScaleOptimizer(
                    self.optimizer, rule, **options
                )
                self.scaler = self.optimizer.scaler
            else:
                self.scaler = tfls.LossScaler(rule, **options)
        replica_step = getattr(self, f"_{entry}")

        def step(rows):
            return strategy.run(replica_step, args=(rows,))

        self.function = step if eager else tf.function(step, autograph=False)
        if entry == "rewrite":
            self.function = tfls.rewrite(self.function, self.scaler)

    def _gradients(self, row, scale_loss=lambda loss: loss):
        with tf.GradientTape() as tape:
            loss = scale_loss(loss_of(self.weights, row))
        return tape.gradient(loss, self.weights)

    def _bare(self, row):
        grads = self._compiled(self._gradients)(row)
        self.optimizer.apply_gradients(zip(grads, self.weights, strict=True))

    _rewrite = _bare

    def _apply(self, row):
        @self._compiled
        def gradients(row):
            with tf.GradientTape() as tape:
                loss = loss_of(self.weights, row)
            return self.scaler.gradient(tape, loss, self.weights)

        grads, stats = gradients(row)
        return self.scaler.apply(self.optimizer, grads, self.weights, stats)

    def _minimize(self, row):
        loss = self._compiled(lambda row: loss_of(self.weights, row))
        return self.scaler.minimize(self.optimizer, lambda: loss(row), self.weights)[1]

    def _keras(self, row):
        grads = self._compiled(lambda row: self._gradients(row, self.optimizer.scale_loss))(row)
        self.optimizer.apply(grads, self.weights)

    def _tf_keras(self, row):
        @self._compiled
        def gradients(row):
            scaled = self._gradients(row, self.optimizer.get_scaled_loss)
            return self.optimizer.get_unscaled_gradients(scaled)

        self.optimizer.apply_gradients(zip(gradients(row), self.weights, strict=True))

    def _v1(self, row):
        @self._compiled
        def gradients(row):
            pairs = self.optimizer.compute_gradients(
                lambda: loss_of(self.weights, row), self.weights
            )
            return [grad for grad, _ in pairs]

        self.optimizer.apply_gradients(zip(gradients(row), self.weights, strict=True))

    def batch(self, step):
        rows = rows_of(step, self.strategy.num_replicas_in_sync)
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(rows[context.replica_id_in_sync_group], tf.float32)
        )

    def play(self, steps):
        """What `observe` gives after each step."""
        history = []
        for step in steps:
            self.function(self.batch(step))
            history.append(observe(self.scaler, self.weights))
        return history


def fitted(entry, strategy, rows, *, normalize=False, after_batch=lambda model: None, **options):
    """A model whose gradient is its input, after `fit` on one row for each replica and step."""
    keras = keras_of(2) if entry == "tf_keras" else tf.keras
    with strategy.scope():
        dense = keras.layers.Dense(1, None, False, "zeros", dtype="mixed_float16")
        widen = keras.layers.Activation("linear", dtype="float32")
        first = [keras.layers.BatchNormalization()] if normalize else []
        model = keras.Sequential([keras.Input([1]), *first, dense, widen])
        optimizer = keras.optimizers.SGD(RATE, MOMENTUM)
        rule, protect = tfls.Backoff(initial_scale=64), model.non_trainable_variables
        if entry == "rewrite":
            scaler = tfls.LossScaler(rule)
            options.update({} if DEFAULT_KERAS == 2 else {"auto_scale_loss": False})
        elif entry != "rewrite_model":
            optimizer = getattr(tfls, entry).LossScaleOptimizer(optimizer, rule, protect=protect)
            scaler = optimizer.scaler
        model.compile(optimizer, lambda _, outputs: outputs, **options)
    if entry == "rewrite_model":
        scaler = adapter_of(DEFAULT_KERAS).rewrite_model(model, rule)
    x = np.reshape(rows, [-1, 1]).astype(np.float32)
    data = tf.data.Dataset.from_tensor_slices((x, x)).batch(len(rows[0]))
    try:
        if entry == "rewrite":
            tfls.enable_graph_rewrite(scaler, protect=protect)
        callback = keras.callbacks.LambdaCallback(
            on_batch_end=lambda batch, logs: after_batch(model)
        )
        model.fit(data, verbose=0, shuffle=False, callbacks=[callback])
    finally:
        tfls.disable_graph_rewrite()
    return model, scaler


def estimator_history(entry, strategy, directory, ranks=(0, 1)):
    """What `observe` gives after each step of an Estimator, whose replicas here are `ranks`."""
    v1, history, found = tf.compat.v1, [], {}

    class Observer(v1.train.SessionRunHook):
        def after_run(self, context, values):
            session = context.session
            scaler = found["scaler"]
            history.append(observe(scaler, found["weights"], session.run, session))
            assert session.run(found["step"]) == len(history)

        def begin(self):
            (found["scaler"],) = scalers_in(v1.get_default_graph())
            found["step"] = copies(v1.train.get_global_step())[0]

    def model_fn(features, mode):
        weights = found["weights"] = new_weights(
            lambda value, name, dtype: v1.get_variable(name, None, dtype, value, use_resource=True)
        )
        loss = loss_of(weights, features[0])
        optimizer = v1.train.MomentumOptimizer(RATE, MOMENTUM)
        if entry == "v1":
            optimizer = tfls.v1.LossScaleOptimizer(optimizer, RULE)
        # An Estimator takes the mean of the replicas' losses, and so would its optimizer.
        train_op = optimizer.minimize(2 * loss, v1.train.get_global_step(), weights)
        # A NaN loss would end the run, where the rewrite does not stand in for it.
        shown = tf.zeros([]) if entry == "v1" else loss
        return tf.estimator.EstimatorSpec(mode, loss=shown, train_op=train_op)

    def input_fn(input_context):
        rows = [step[rank] for step in SCRIPT.values() for rank in ranks]
        return tf.data.Dataset.from_tensor_slices(np.array(rows, np.float32)).batch(1)

    estimator = tf.estimator.Estimator(
        model_fn if entry == "v1" else tfls.v1.rewrite_model_fn(model_fn, RULE),
        str(directory),
        tf.estimator.RunConfig(train_distribute=strategy),
    )
    if len(ranks) == 2:
        estimator.train(input_fn, [Observer()], len(SCRIPT))
    else:
        training = tf.estimator.TrainSpec(input_fn, len(SCRIPT), [Observer()])
        tf.estimator.train_and_evaluate(estimator, training, tf.estimator.EvalSpec(input_fn))
    return history
