"""Why each variable is held back or written, and where steps end."""

import pytest
import tensorflow as tf
from hand_made import analysis_of, gradient

from tf_lossscale.graph_rewrite.decide.holding import Reason
from tf_lossscale.graph_rewrite.view.variables import keys_of


def reasons(step, variables, **options):
    analysis = analysis_of(step, **options)
    by_key = {variable.key: variable for variable in analysis.root.variables.values()}
    return [analysis.reason(by_key[keys_of([variable]).pop()]) for variable in variables]


def state(value, name=None):
    return tf.Variable(value, trainable=False, name=name)


@pytest.mark.parametrize("name", [None, "iteration", "dynamic_scale"])
def test_every_row_of_the_table(name):
    weight, idle = tf.Variable(tf.ones([3]), name=name), tf.Variable(tf.ones([3]), name=name)
    slot, average, mean = (state(tf.zeros([3]), name) for _ in range(3))
    cursor, count, seen, listed, kept = (state(0, name) for _ in range(5))
    global_step, norm, losses = state(0, "global_step"), *(tf.keras.metrics.Mean() for _ in "ab")

    def step(x):
        x = tf.stack([x, -x])[cursor % 2]
        mean.assign(0.9 * mean + 0.1 * x)
        grad = gradient(lambda weight: tf.sin(weight * x), weight)
        slot.assign(0.5 * slot + grad)
        weight.assign_sub(slot / tf.cast(count + cursor + listed + global_step + 1, tf.float32))
        idle.assign(idle * 0.99)
        average.assign(0.9 * average + 0.1 * weight)
        for counter in (cursor, count, seen, listed, kept, global_step):
            counter.assign_add(1)
        for metric, value in [(norm, tf.norm(grad)), (losses, x)]:
            metric.update_state(value)

    expected = [
        (listed, Reason.ADVANCED),
        (global_step, Reason.GLOBAL_STEP),
        (kept, Reason.PROTECTED),
        (weight, Reason.WEIGHT),
        (idle, Reason.WEIGHT),
        (slot, Reason.FROM_GRADIENT),
        (average, Reason.FROM_WEIGHT),
        (cursor, Reason.CURSOR),
        (count, Reason.COUNTER),
        (mean, Reason.STATE),
        (norm.total, Reason.FROM_GRADIENT),
        (norm.count, Reason.GRADIENTS_METRIC),
        (losses.total, Reason.METRIC),
        (losses.count, Reason.METRIC),
        (seen, Reason.UNRELATED),
    ]
    variables, wanted = zip(*expected, strict=True)
    options = {"advanced": keys_of([listed]), "protected": keys_of([kept, listed])}
    assert reasons(step, variables, **options) == list(wanted)


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (lambda n, x: (tf.stack([x, -x])[n], 1.0), Reason.CURSOR),
        (lambda n, x: (tf.where(n > 0, x, -x), 1.0), Reason.CURSOR),
        (lambda n, x: (tf.cond(n > 0, lambda: x, lambda: -x), 1.0), Reason.CURSOR),
        (lambda n, x: (tf.function(lambda: tf.roll(x, n, 0))(), 1.0), Reason.CURSOR),
        (lambda n, x: (tf.numpy_function(abs, [n], tf.float32), 1.0), Reason.CURSOR),
        (lambda n, x: (x, tf.random.stateless_uniform([], tf.stack([n, 0]))), Reason.CURSOR),
        (lambda n, x: (x, tf.gather([1.0, 0.5], n)), Reason.COUNTER),
        (lambda n, x: (x * tf.cast(n, tf.float32), 1.0), Reason.COUNTER),
        (lambda n, x: (x * tf.where(n > 0, 1.0, 0.5), 1.0), Reason.COUNTER),
    ],
)
def test_a_counter_that_sets_the_rate_advances_only_if_it_picks_or_draws(use, reason):
    weight, n = tf.Variable(tf.ones([3])), state(0)

    def step(x):
        x, rate = use(n, x)
        grad = gradient(lambda weight: tf.sin(weight * x), weight)
        weight.assign_sub(grad * rate / tf.cast(n + 1, tf.float32))
        n.assign_add(1)

    assert reasons(step, [n]) == [reason]


def test_a_count_that_nothing_reads_is_held_only_if_an_optimizer_writes_it():
    weight, optimizer = tf.Variable(tf.ones([3])), tf.keras.optimizers.SGD()
    mine = state(0, "iteration")

    def step(x):
        optimizer.apply_gradients([(gradient(lambda weight: weight * x, weight), weight)])
        mine.assign_add(1)

    assert reasons(step, [optimizer.iterations, mine]) == [Reason.OPTIMIZER, Reason.UNRELATED]


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_a_distributed_count_is_an_optimizers_by_who_writes_it_and_not_by_its_name(package):
    keras = pytest.importorskip(package)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        weight, optimizer = tf.Variable(tf.ones([3])), keras.optimizers.SGD()
        optimizer.build([weight])
        first = tf.VariableAggregation.ONLY_FIRST_REPLICA
        mine = tf.Variable(0, trainable=False, name="iteration", aggregation=first)

    def step(x):
        optimizer.apply_gradients([(gradient(lambda weight: weight * x, weight), weight)])
        mine.assign_add(1)

    found = reasons(lambda x: strategy.run(step, (x,)), [optimizer.iterations, mine])
    assert found == [Reason.OPTIMIZER, Reason.UNRELATED]


def test_a_running_mean_of_a_penalty_is_state_and_no_weight():
    weight, mean = tf.Variable(tf.ones([3])), state(0.0)

    def penalty(weight, x):
        length = tf.norm(gradient(lambda x: tf.sin(weight * x), x))
        return tf.square(length - mean.assign(0.9 * mean + 0.1 * length))

    def step(x):
        weight.assign_sub(gradient(lambda weight: penalty(weight, x), weight))

    assert reasons(step, [weight, mean]) == [Reason.WEIGHT, Reason.STATE]


def updates(step):
    return sum(bool(frame.owned) for frame in analysis_of(step).root.walk())


@pytest.mark.parametrize("names", [("first", "second"), ("step", "step"), ("step1", "step2")])
def test_different_functions_share_one_step_whatever_they_are_called(names):
    weight = tf.Variable(tf.ones([3]))

    def first(x):
        weight.assign_sub(gradient(lambda weight: weight * x, weight))

    def second(x):
        weight.assign_sub(gradient(lambda weight: weight / x, weight))

    first.__name__, second.__name__ = names
    a, b = tf.function(first), tf.function(second)
    assert updates(lambda x: (a(x), b(x))) == 1


def test_each_trace_of_one_function_is_a_step_and_is_edited_once():
    weight = tf.Variable(tf.ones([3]))

    @tf.function
    def one(x, rate):
        weight.assign_sub(rate * gradient(lambda weight: weight * x, weight))

    root = analysis_of(lambda x: [one(x, rate) for rate in [1.0, 2.0] * 20]).root
    assert [(len(child.owned), len(sites)) for child, sites in root.call_sites.items()] == [
        (1, 20)
    ] * 2
    assert not root.owned


def descend(weight, loss_of, rate=1.0):
    weight.assign_sub(rate * gradient(loss_of, weight))


@pytest.mark.parametrize("convert", [lambda fn: fn, tf.function], ids=["plain", "autograph"])
def test_only_a_real_metric_is_one_and_the_loss_may_read_it(convert):
    class Mine(tf.keras.metrics.Metric):
        def __init__(self):
            super().__init__()
            self.seen = self.add_weight(name="seen", shape=[3], initializer="zeros")

        def update_state(self, x):
            self.seen.assign_add(x)

        def result(self):
            return self.seen

    weight, mine, baseline = tf.Variable(tf.ones([3])), Mine(), tf.keras.metrics.Mean()
    mean = tf.Variable(tf.zeros([3]), trainable=False, aggregation=tf.VariableAggregation.SUM)

    def update_state(x):
        mean.assign(0.9 * mean + 0.1 * x)

    def step(x):
        for update in (update_state, mine.update_state, baseline.update_state):
            update(x)
        descend(weight, lambda weight: weight * (x - baseline.result()))

    assert reasons(convert(step), [mean, mine.seen, baseline.total, baseline.count]) == [
        Reason.STATE,
        Reason.METRIC,
        *[Reason.LOSSES_METRIC] * 2,
    ]


@pytest.mark.parametrize("source", ["constant", "picked", "variable", "drawn", "seeded"])
def test_what_a_later_forward_pass_writes_is_state_wherever_its_data_comes_from(source):
    first, second = tf.Variable(tf.eye(3)), tf.Variable(tf.ones([3]))
    mean, cursor, stored = state(tf.zeros([3])), state(0), state(tf.ones([4, 3]))
    data = {
        "constant": lambda: tf.constant([[1.0, 2.0, 3.0]]),
        "picked": lambda: tf.numpy_function(abs, [cursor], tf.float32),
        "variable": lambda: stored,
        "drawn": lambda: tf.random.normal([4, 3]),
        "seeded": lambda: tf.random.stateless_normal([4, 3], [cursor, 0]),
    }[source]

    def step(x):
        descend(first, lambda first: first * x)
        hidden = tf.reshape(data(), [-1, 3]) @ first
        mean.assign(0.9 * mean + 0.1 * tf.reduce_mean(hidden, 0))
        descend(second, lambda second: second * (hidden - mean))
        cursor.assign_add(1)

    assert reasons(step, [mean]) == [Reason.STATE]


@pytest.mark.parametrize(
    "load",
    [
        lambda n: tf.numpy_function(abs, [n], tf.uint8),
        lambda n: tf.numpy_function(abs, [n], tf.int32),
        lambda n: tf.io.decode_raw(tf.io.read_file(tf.strings.as_string(n)), tf.uint8),
    ],
)
def test_a_cursor_may_pick_integers_and_takes_its_count_of_epochs_along(load):
    weight, cursor, epoch = tf.Variable(tf.ones([3])), state(0), state(0)

    def step(_):
        x = tf.reshape(tf.cast(load(cursor), tf.float32), [3])
        descend(weight, lambda weight: weight * x, 0.5 ** tf.cast(cursor + epoch, tf.float32))
        epoch.assign_add(tf.cast(cursor == 9, tf.int32))
        cursor.assign((cursor + 1) % 10)

    assert reasons(step, [cursor, epoch]) == [Reason.CURSOR] * 2


def test_an_average_follows_its_weight_though_the_loss_reads_the_same_scalar_argument():
    weight, average = tf.Variable(tf.ones([3])), state(tf.zeros([3]))

    def step(n):
        descend(weight, lambda weight: weight * weight * n)
        average.assign_add((weight - average) / n)

    analysis = analysis_of(step, tf.TensorSpec([]))
    assert {one.reason for one in analysis.decisions.values()} == {
        Reason.WEIGHT,
        Reason.FROM_WEIGHT,
    }


def test_a_scalar_that_only_inference_reads_is_state_unless_it_is_a_total():
    weight, deviation, total = tf.Variable(tf.ones([3])), state(1.0), state(0.0)

    def step(x):
        deviation.assign(tf.math.reduce_std(x))
        total.assign_add(tf.reduce_sum(x))
        descend(weight, lambda weight: weight * x)

    assert reasons(step, [deviation, total]) == [Reason.STATE, Reason.UNRELATED]
