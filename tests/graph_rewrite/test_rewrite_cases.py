"""Every kind of backward pass, step and optimizer, plain and compiled."""

import functools
import inspect

import pytest
import tensorflow as tf
from rewrite_bench import BATCH, TINY, WIDTH, check_case, times

layers = tf.keras.layers
CASES = []


def case(fn=None, **expectations):
    if fn is None:
        return functools.partial(case, **expectations)
    CASES.append(pytest.param(fn, expectations, id=fn.__name__))
    return fn


def two_layers(b):
    first, second = b.weight(), b.weight()
    return lambda x: b.loss(b.dense(b.dense(x, first), second))


def sequence(x):
    return tf.reshape(x, [2, BATCH // 2, WIDTH])


# Backward passes.


@case
def convolution(b):
    conv = b.layer(layers.Conv2D, [1, 4, 4, 2], 3, 2, activation="tanh")
    pool = layers.AveragePooling2D(2, dtype="float32")
    return b.step(lambda x: b.loss(pool(conv(tf.reshape(x, [1, 4, 4, 2])))))


@case
def attention(b):
    attend = b.layer(layers.MultiHeadAttention, [2, 4, WIDTH], 2, 2)
    norm = b.layer(layers.LayerNormalization, [2, 4, WIDTH])
    return b.step(lambda x: b.loss(norm(attend(sequence(x), sequence(x)))))


@case
def keras_rnn(b):
    rnn = b.layer(layers.GRU, [2, 4, WIDTH], 3, return_sequences=True)
    return b.step(lambda x: b.loss(rnn(sequence(x))))


@case
def while_loop(b):
    weight = b.weight()

    def loss(x):
        body = lambda i, h: (i + 1, b.dense(h, weight))  # noqa: E731
        return b.loss(
            tf.while_loop(lambda i, _: i < 3, body, (0, b.low(x)), maximum_iterations=3)[1]
        )

    return b.step(loss)


@case
def cond(b):
    first, second = b.weight(), b.weight()

    def loss(x):
        hidden = b.dense(x, first)
        return b.loss(tf.cond(x[0, 0] > 0.2, lambda: b.dense(hidden, second), lambda: hidden * 2))

    return b.step(loss)


@case
def nested_function(b):
    return b.step(tf.function(two_layers(b)))


@case
def custom_gradient(b):
    weight = b.weight()

    @tf.custom_gradient
    def cast_matmul(x, w):
        def backward(dy):
            return None, tf.cast(tf.transpose(x) @ (dy * tf.ones_like(dy)), tf.float32)

        return x @ b.low(w), backward

    return b.step(lambda x: b.loss(cast_matmul(b.low(x), tf.identity(weight))))


def with_activation(b, backward):
    first, second = b.weight(), b.weight()

    @tf.custom_gradient
    def activation(z):
        return tf.tanh(z * 4), lambda dy: backward(dy, z)

    return b.step(lambda x: b.loss(b.dense(activation(b.dense(x, first)), second)))


@case
def custom_gradient_with_a_mask_of_ones(b):
    return with_activation(b, lambda dy, z: dy * tf.where(z > -0.999, tf.ones_like(z), 0) * 4)


@case
def custom_gradient_with_its_own_tape(b):
    def backward(dy, z):
        with tf.GradientTape() as tape:
            tape.watch(z)
            output = tf.tanh(z * 4)
        return dy * tape.gradient(output, z)

    return with_activation(b, backward)


@case
def recompute_grad(b):
    first, second = b.weight(), b.weight()
    block = tf.recompute_grad(lambda h: b.dense(h, second))
    return b.step(lambda x: b.loss(block(b.dense(x, first))))


def lookup(b, table, x):
    return b.low(tf.gather(table, tf.range(BATCH) % 5)) * b.low(x)


@case
def sparse_embedding(b):
    table, weight = b.weight(6, WIDTH), b.weight()
    return b.step(lambda x: b.loss(b.dense(lookup(b, table, x), weight)))


@case
def sparse_embedding_used_twice(b):
    table = b.weight(6, WIDTH)
    optimizer = tf.keras.optimizers.SGD(0.1)
    return b.step(lambda x: b.loss(lookup(b, table, x) + lookup(b, table, x[::-1])), optimizer)


@case
def tied_embedding(b):
    table = b.weight(6, WIDTH)
    return b.step(lambda x: b.loss(b.dense(lookup(b, table, x), tf.transpose(table))))


@case
def shared_weights(b):
    weight = b.weight()
    return b.step(lambda x: b.loss(b.dense(b.dense(x, weight), weight)))


@case
def regulariser(b):
    loss = two_layers(b)
    return b.step(lambda x: loss(x) + 0.01 * TINY * tf.add_n([tf.nn.l2_loss(w) for w in b.weights]))


@case
def none_gradient(b):
    b.weight()
    return b.step(two_layers(b))


@case
def seed_is_a_gradient(b):
    loss, offset, optimizer = two_layers(b), b.state(0.0), b.optimizer()

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(offset)
            total = loss(x) + offset
        *grads, one = b.gradient(tape, total, [*b.weights, offset])
        optimizer.apply_gradients(zip(grads, b.weights, strict=True))
        return offset.assign_sub(one * TINY / 100)

    return step


@case
def float16_loss(b):
    # Not a constant: XLA would multiply the constants first, and their product is 0 in float16.
    weight, small = b.weight(), b.state(2.0**-12)
    return b.step(lambda x: tf.reduce_mean(b.dense(x, weight) * b.low(small)) * b.low(small))


@case
def non_scalar_loss(b):
    weight = b.weight()
    return b.step(lambda x: tf.cast(b.dense(x, weight), tf.float32) * (TINY / 32))


@case
def two_targets(b):
    first, second = b.weight(), b.weight()

    def losses(x):
        hidden = b.dense(x, first)
        return [b.loss(hidden), b.loss(b.dense(hidden, second))]

    return b.step(losses)


@case
def labels_made_of_ones(b):
    weight = b.weight()

    def loss(x):
        logits = tf.cast(b.dense(x, weight) * tf.ones([WIDTH], b.dtype), tf.float32)
        entropy = tf.nn.sigmoid_cross_entropy_with_logits(tf.ones_like(logits), logits)
        return tf.reduce_mean(entropy) * TINY

    return b.step(loss)


@case
def labels_and_loss_weights_of_zero(b):
    first, second = b.weight(), b.weight()

    def loss(x):
        hidden = b.dense(x, first)
        logits = tf.cast(b.dense(hidden, second), tf.float32)
        entropy = tf.nn.sigmoid_cross_entropy_with_logits(tf.zeros_like(logits), logits)
        return tf.reduce_mean(entropy) * TINY + 0.0 * b.loss(hidden)

    return b.step(loss)


def with_output_gradients(b, head):
    weight, optimizer = b.weight(), b.optimizer()

    def step(x):
        with tf.GradientTape() as tape:
            output = head(b.dense(x, weight))
        seeds = tf.nest.map_structure(lambda _: (x + 1) * (TINY / 32), output)
        optimizer.apply_gradients([(b.gradient(tape, output, [weight], seeds)[0], weight)])

    return step


@case
def output_gradients(b):
    return with_output_gradients(b, lambda h: tf.square(tf.cast(h, tf.float32)))


@case
def output_gradients_into_a_function(b):
    return with_output_gradients(b, tf.function(lambda h: tf.exp(tf.cast(h, tf.float32))))


@case
def output_gradients_of_two_targets(b):
    return with_output_gradients(b, lambda h: [tf.cast(h, tf.float32), tf.cast(h * h, tf.float32)])


@case
def symbolic_gradients(b):
    loss, optimizer = two_layers(b), b.optimizer()

    def step(x):
        grads = tf.gradients(loss(x), b.weights, grad_ys=b.hand_scale, name="mine")
        grads = [grad / (b.hand_scale or 1) / TINY for grad in grads]
        optimizer.apply_gradients(zip(grads, b.weights, strict=True))

    return step


# Steps.


@case(updates=2)
def steps_in_a_loop(b):
    step = b.step(two_layers(b))
    b.optimizers[0].build(b.weights)

    def steps(x):
        for _ in tf.range(2):
            step(x)

    return steps


@case(updates=2)
def steps_in_a_function_called_twice(b):
    step = tf.function(b.step(two_layers(b)))
    return lambda x: (step(x), step(x))


@case(updates=2, modes=[False])  # XLA has no datasets.
def steps_over_a_dataset(b):
    step = b.step(two_layers(b))
    b.optimizers[0].build(b.weights)

    def steps(x):
        for one in tf.data.Dataset.from_tensors(x).repeat(2):
            step(one)

    return steps


@case(updates=2)
def steps_unrolled(b):
    step = b.step(two_layers(b), tf.keras.optimizers.Adam(0.01, epsilon=0.1))
    return lambda x: (step(x), step(x))


@case
def step_under_a_condition(b):
    step = b.step(two_layers(b))
    b.optimizers[0].build(b.weights)

    def maybe(x):
        if x[0, 0] < 100:
            step(x)

    return maybe


@case
def counter_decay_and_average_around_a_condition(b):
    weight, count = b.weight(), b.state(0.0)
    average = b.state(tf.identity(weight))

    def step(x):
        count.assign_add(1)
        weight.assign(weight * 0.999)
        if x[0, 0] < 100:
            (grad,) = b.gradients_of(lambda x: b.loss(b.dense(x, weight)), x)
            weight.assign_sub(grad / count)
        average.assign(0.9 * average + 0.1 * weight)

    return step


@case
def two_optimizers_of_one_weight(b):
    loss = two_layers(b)
    first, second = b.step(loss, weights=b.weights[:1]), b.step(loss)
    return lambda x: (first(x[4:]), second(x))


@case
def gradients_and_update_in_functions_of_their_own(b):
    loss, optimizer = two_layers(b), b.optimizer()
    gradients = tf.function(lambda x: b.gradients_of(loss, x))

    @tf.function
    def update(grads):
        optimizer.apply_gradients(zip(grads, b.weights, strict=True))

    return lambda x: update(gradients(x))


def transforming(b, transform):
    loss, optimizer = two_layers(b), b.optimizer()

    def step(x):
        grads = b.gradients_of(loss, x)
        optimizer.apply_gradients(zip(transform(grads), b.weights, strict=True))

    return step


@case
def clip_by_global_norm(b):
    return transforming(b, lambda grads: tf.clip_by_global_norm(grads, 0.1)[0])


@case
def clip_by_value(b):
    return transforming(b, lambda grads: [tf.clip_by_value(g, -0.05, 0.05) for g in grads])


@case
def logged_and_returned_gradients(b):
    loss, optimizer, norm = two_layers(b), b.optimizer(), b.state(0.0)

    def step(x):
        grads = b.gradients_of(loss, x)
        optimizer.apply_gradients(zip(grads, b.weights, strict=True))
        return grads, norm.assign(tf.linalg.global_norm(grads))

    return step


def micro_batch(x, index):
    return tf.gather(tf.reshape(x, [4, 2, WIDTH]), index)


@case
def accumulation_in_tensors(b):
    loss, optimizer = two_layers(b), b.optimizer()

    def step(x):
        sums = [tf.zeros_like(weight) for weight in b.weights]
        for index in tf.range(4):
            grads = b.gradients_of(lambda x: loss(x) / 4, micro_batch(x, index))
            sums = [total + grad for total, grad in zip(sums, grads)]  # noqa: B905
        optimizer.apply_gradients(zip(sums, b.weights, strict=True))

    return step


def accumulating_in_variables(b, loop):
    loss, optimizer = two_layers(b), b.optimizer()
    sums = [b.state(tf.zeros_like(weight)) for weight in b.weights]

    def add(x):
        for total, grad in zip(sums, b.gradients_of(lambda x: loss(x) / 4, x), strict=True):
            total.assign_add(grad)

    def step(x):
        for index in loop(4):
            add(micro_batch(x, index))
        optimizer.apply_gradients(zip(map(tf.identity, sums), b.weights, strict=True))
        for total in sums:
            total.assign(tf.zeros_like(total))

    return step


@case
def accumulation_in_variables(b):
    return accumulating_in_variables(b, tf.range)


@case
def accumulation_unrolled(b):
    return accumulating_in_variables(b, range)


@case
def accumulator_cleared_by_a_product(b):
    loss = two_layers(b)
    optimizer = b.optimizer(tf.keras.optimizers.SGD(0.1, momentum=0.5, global_clipnorm=9.0))
    sums = [b.state(tf.zeros_like(weight)) for weight in b.weights]

    def step(x):
        for total in sums:
            total.assign(total * 0)
        for index in range(2):
            grads = b.gradients_of(loss, micro_batch(x, index))
            for total, grad in zip(sums, grads, strict=True):
                total.assign_add(grad)
        optimizer.apply_gradients(zip(map(tf.identity, sums), b.weights, strict=True))

    return step


@case
def gradient_that_seeds_a_loop(b):
    weight, optimizer = b.weight(), b.optimizer()

    def step(x):
        hidden = tf.cast(b.dense(x, weight), tf.float32)
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            loss = b.loss(tf.cast(hidden, b.dtype))
        upstream, total = b.gradient(tape, loss, [hidden])[0] * TINY, tf.zeros_like(weight)
        for index in tf.range(4):
            with tf.GradientTape() as tape:
                part = tf.cast(b.dense(micro_batch(x, index), weight), tf.float32)
            total += b.gradient(tape, part, [weight], micro_batch(upstream, index))[0]
        optimizer.apply_gradients([(total, weight)])

    return step


def gan_halves(b):
    generator, critic = b.weight(), b.weight()

    def critic_loss(x):
        return b.loss(b.dense(x, critic)) + b.loss(-b.dense(b.dense(x, generator), critic))

    def generator_loss(x):
        return b.loss(b.dense(b.dense(x, generator), critic))

    return b.step(critic_loss, weights=[critic]), b.step(generator_loss, weights=[generator])


@case
def gan(b):
    first, second = gan_halves(b)
    return lambda x: (first(x), second(x))


@case
def gan_in_two_functions(b):
    first, second = map(tf.function, gan_halves(b))
    return lambda x: (first(x), second(x))


def penalised(b, wrap):
    first, second = b.weight(), b.weight()

    def loss(x):
        with tf.GradientTape() as inner:
            inner.watch(x)
            score = tf.cast(b.dense(b.dense(x, first), second), tf.float32)
        slopes = tf.norm(inner.gradient(score, x), axis=1)
        return b.loss(score) + b.loss(slopes * 3)

    return b.step(wrap(loss))


@case(widened=True)
def gradient_penalty(b):
    return penalised(b, lambda loss: loss)


@case(widened=True)
def gradient_penalty_in_a_function(b):
    return penalised(b, tf.function)


@case
def sharpness_aware(b):
    loss, optimizer = two_layers(b), b.optimizer()

    def step(x):
        nudges = [grad * 0.05 for grad in b.gradients_of(loss, x)]
        for weight, nudge in zip(b.weights, nudges, strict=True):
            weight.assign_add(nudge)
        grads = b.gradients_of(loss, x)
        for weight, nudge in zip(b.weights, nudges, strict=True):
            weight.assign_sub(nudge)
        optimizer.apply_gradients(zip(grads, b.weights, strict=True))

    return step


@case
def sharpness_aware_in_two_functions(b):
    loss, optimizer = two_layers(b), b.optimizer()

    @tf.function
    def ascend(x):
        nudges = [grad * 0.05 for grad in b.gradients_of(loss, x[4:])]
        for weight, nudge in zip(b.weights, nudges, strict=True):
            weight.assign_add(nudge)
        return nudges

    @tf.function
    def descend(x, nudges):
        grads = b.gradients_of(loss, x)
        for weight, nudge in zip(b.weights, nudges, strict=True):
            weight.assign_sub(nudge)
        optimizer.apply_gradients(zip(grads, b.weights, strict=True))

    return lambda x: descend(x, ascend(x))


@case
def hand_written_adam_with_an_average(b):
    loss, count = two_layers(b), b.state(0.0)
    moments = [b.state(tf.zeros_like(weight)) for weight in b.weights]
    averages = [b.state(tf.identity(weight)) for weight in b.weights]

    def step(x):
        count.assign_add(1)
        grads = b.gradients_of(loss, x)
        for grad, weight, moment, average in zip(grads, b.weights, moments, averages, strict=True):
            weight.assign(weight * 0.999)
            moment.assign(0.9 * moment + 0.1 * grad)
            weight.assign_sub(moment / (1 - 0.9**count))
            average.assign(0.9 * average + 0.1 * weight)

    return step


@case
def hand_written_nesterov(b):
    weight, velocity = b.weight(), b.state(tf.zeros([WIDTH, WIDTH]))

    def step(x):
        (grad,) = b.gradients_of(lambda x: b.loss(b.dense(x, weight + 0.5 * velocity)), x)
        velocity.assign(0.5 * velocity - times(grad, 0.1))
        weight.assign_add(tf.clip_by_norm(velocity, 9.0) * (1 + 0 * tf.reduce_sum(x[0])))

    return step


@pytest.mark.parametrize(("build", "expectations"), CASES)
def test_step_matches_hand_scaling_and_skips_whole(build, expectations):
    check_case(build, **expectations)


def keras_optimizers():
    base = tf.keras.optimizers.Optimizer
    for name, kind in inspect.getmembers(tf.keras.optimizers, inspect.isclass):
        if name == "MultiOptimizer":
            yield name, lambda kind=kind: kind(lambda _: tf.keras.optimizers.Adam(0.05))
        elif issubclass(kind, base) and name not in ("Optimizer", "LossScaleOptimizer"):
            # Ftrl moves far on zero gradients too, which at a low rate would hide the underflow.
            yield name, functools.partial(kind, learning_rate=2.0 if name == "Ftrl" else 0.05)


def keras_2():
    return tf.keras if tf.__version__.startswith("2.15") else pytest.importorskip("tf_keras")


def schedule(keras):
    return keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)


v1 = tf.compat.v1.train
EXTRAS = {"weight_decay": 0.01, "use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 3}
OPTIMIZERS = {
    **dict(keras_optimizers()),
    "decay_ema_schedule": lambda: tf.keras.optimizers.Adam(schedule(tf.keras), **EXTRAS),
    "keras2": lambda: keras_2().optimizers.Adam(schedule(keras_2()), jit_compile=True, **EXTRAS),
    "keras2_legacy": lambda: keras_2().optimizers.legacy.Adam(0.05),
    "v1_adam": lambda: v1.AdamOptimizer(0.05),
    "v1_adagrad": lambda: v1.AdagradOptimizer(0.05),
    "v1_momentum": lambda: v1.MomentumOptimizer(0.05, 0.5),
    "v1_rmsprop": lambda: v1.RMSPropOptimizer(0.05, momentum=0.5, centered=True),
}
if "gradient_accumulation_steps" in inspect.getsource(tf.keras.optimizers.Optimizer.__mro__[-2]):
    OPTIMIZERS["accumulating"] = lambda: tf.keras.optimizers.Adam(
        0.05, gradient_accumulation_steps=2
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_matches_hand_scaling_and_skips_whole(name):
    def build(b):
        optimizer = OPTIMIZERS[name]()
        if isinstance(optimizer, tf.keras.optimizers.Optimizer):
            dense = b.layer(layers.Dense, [1, WIDTH], WIDTH, activation="tanh", use_bias=False)
            # Built while tracing, Keras 2's Nadam gives NaN and the other starts from zero weights.
            if name in ("Nadam", "ScheduleFreeAdamW"):
                optimizer.build(b.weights)
            return b.step(lambda x: b.loss(dense(x)), optimizer)
        weight = b.weight()
        return b.step(lambda x: b.loss(b.dense(x, weight)), optimizer)

    check_case(build, calls=3 if name == "accumulating" else 2)
