"""One small training step through each entry point, as a graph and the ops that end it."""

import functools

import tensorflow as tf
from frameworks import DEFAULT_KERAS, KERAS_VERSIONS, adapter_of, keras_of

import tf_lossscale as tfls

v1 = tf.compat.v1


def keras_step(entry, version, model, rule=None):
    """A step of SGD on a Keras model, which takes a batch."""
    keras, weights = keras_of(version), model.trainable_variables
    optimizer = keras.optimizers.SGD(0.125, **({"jit_compile": False} if version == 2 else {}))
    optimizer.build(weights)
    if entry == "wrapper":
        optimizer = adapter_of(version).LossScaleOptimizer(optimizer, rule)
    elif entry == "built_in":
        optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
        optimizer.build(weights)
    scaler = tfls.LossScaler(rule) if entry == "minimize" else None

    def loss_of(x):
        # Linear in the output, so that no error term shows the rewrite a bad forward pass.
        return -tf.reduce_mean(tf.cast(model(x, training=True), tf.float32))

    @tf.autograph.experimental.do_not_convert
    def step(x):
        if scaler is not None:
            return scaler.minimize(optimizer, functools.partial(loss_of, x), weights)[0]
        with tf.GradientTape() as tape:
            loss = loss_of(x)
            scaled = optimizer.scale_loss(loss) if version == 3 else loss
        if version == 3:
            optimizer.apply(tape.gradient(scaled, weights), weights)
        else:
            optimizer.minimize(loss, weights, tape=tape)
        return loss

    return tfls.rewrite(step, rule) if entry == "rewrite" else tf.function(step)


def traced(entry, version=DEFAULT_KERAS, rule=None):
    keras = keras_of(version)
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(3, dtype="mixed_float16")])
    step = keras_step(entry, version, model, rule)
    return step.get_concrete_function(tf.zeros([2, 4])).graph, None


def for_a_session(entry, **options):
    with tf.Graph().as_default() as graph:
        weight = v1.get_variable("weight", [4, 3], use_resource=True)
        output = tf.cast(v1.placeholder(tf.float32, [2, 4]), tf.float16) @ tf.cast(
            weight, "float16"
        )
        loss = tf.reduce_mean(tf.cast(output, tf.float32))
        optimizer = v1.train.GradientDescentOptimizer(0.125)
        if entry == "wrapper":
            train_op = tfls.v1.LossScaleOptimizer(optimizer, **options).minimize(loss)
        elif entry == "rewrite":
            train_op = tfls.v1.rewrite_graph(
                optimizer.minimize(loss), loss=loss, **options
            ).train_op
        else:
            scaler = tfls.LossScaler(**options)
            grads, stats = scaler.unscale(tf.gradients(scaler.scale(loss), [weight]), loss)
            train_op = scaler.apply(optimizer, grads, [weight], stats)
        return graph, [tf.group(train_op)]


ENTRY_POINTS = {
    "minimize": functools.partial(traced, "minimize"),
    "rewrite": functools.partial(traced, "rewrite"),
    **{f"keras{n}": functools.partial(traced, "wrapper", n) for n in KERAS_VERSIONS},
    "v1_wrapper": functools.partial(for_a_session, "wrapper"),
    # `rewrite_model_fn` runs this same pass over its model's graph.
    "v1_rewrite": functools.partial(for_a_session, "rewrite"),
}
