"""Every kind of step is judged at its own scale, and is left exactly as it was."""

import math

import numpy as np
import planted_models as models
import pytest
import tensorflow as tf
from frameworks import KERAS_VERSIONS, adapter_of, keras_of
from planted_models import bits, marked_line, planted

import tf_lossscale as tfls

SCALE = 2.0**20


class Problem:
    """The weight's gradient is `x`, so with ones the highest scale that fits is 2^15."""

    def __init__(self):
        self.w = tf.Variable([1.0, 2.0], name="w")
        self.count = tf.Variable(0, name="count")
        self.generator = tf.random.Generator.from_seed(1)
        self.optimizer = tf.keras.optimizers.Adam()
        self.optimizer.build([self.w])
        self.scaler = tfls.LossScaler(tfls.Backoff(initial_scale=SCALE))

    def loss(self, x):
        self.count.assign_add(1)
        noise = self.generator.normal([2], dtype=tf.float16)
        return tf.reduce_sum(tf.cast(tf.cast(self.w, tf.float16) * x + noise, tf.float32))

    def plain(self, x):
        with tf.GradientTape() as tape:
            loss = self.loss(x)
        self.optimizer.apply_gradients([(tape.gradient(loss, self.w), self.w)])
        return loss

    def explicit(self, x):
        return self.scaler.minimize(self.optimizer, lambda: self.loss(x), [self.w])

    def by_hand(self, x):
        with tf.GradientTape() as tape:
            loss = self.scaler.scale(self.loss(x))
        grads, stats = self.scaler.unscale(tape.gradient(loss, [self.w]))
        self.scaler.apply(self.optimizer, grads, [self.w], stats)

    def bits(self):
        own = [self.w, self.count, self.generator.state]
        return bits(own, list(self.optimizer.variables), self.scaler)


def calling(step):
    return lambda x: step(x)


def registered(problem):
    with tfls.enable_graph_rewrite(problem.scaler):
        step = tf.function(problem.plain)
        step.get_concrete_function(ONES)
    return step


ONES = tf.ones([2], tf.float16)
STEPS = {
    "plain": (lambda p: p.plain, 1),
    "function": (lambda p: tf.function(p.plain), 1),
    "compiled": (lambda p: tf.function(p.plain, jit_compile=True), 1),
    "explicit": (lambda p: p.explicit, SCALE),
    "explicit, compiled": (lambda p: tf.function(p.explicit, jit_compile=True), SCALE),
    "by hand": (lambda p: p.by_hand, SCALE),
    "rewritten": (lambda p: tfls.rewrite(p.plain, p.scaler), SCALE),
    "calls a rewritten step": (lambda p: calling(tfls.rewrite(p.plain, p.scaler)), SCALE),
    "registered": (registered, SCALE),
}


@pytest.mark.parametrize("way", STEPS)
def test_each_step_is_judged_at_its_scale_and_left_alone(way):
    problem, (make, scale) = Problem(), STEPS[way]
    step, before = make(problem), problem.bits()
    diagnosis = tfls.diagnose(step, ONES)
    assert problem.bits() == before
    assert diagnosis.scale_range == (2.0**-24, 2.0**15)
    assert [f.kind for f in diagnosis.findings] == ["scale_too_high"] * (scale > 1)
    assert f"at a scale of {'1' if scale == 1 else '2^20'}." in str(diagnosis)
    assert str(diagnosis).endswith("  w"), diagnosis

    # A skip leaves NaN in the scaler's records, which is no fault of the next batch.
    if scale > 1:
        step(ONES * math.nan)
        problem.scaler.assign_scale(8)
        assert tfls.diagnose(step, x=ONES).findings == []


def test_a_called_rewritten_step_is_judged_as_the_step_itself():
    w = tf.Variable([1.0, 2.0])

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.cast(tf.cast(w, tf.float16) * x, tf.float32) ** 2)
        w.assign_sub(tape.gradient(loss, w))

    step = tfls.rewrite(step, SCALE)
    for diagnosis in (tfls.diagnose(one, ONES) for one in (step, calling(step))):
        assert "at a scale of 2^20." in str(diagnosis) and diagnosis.scale_range[1] == 2.0**13


@pytest.mark.parametrize("version", KERAS_VERSIONS)
def test_metrics_that_an_earlier_batch_spoilt_are_no_finding(version):
    keras = keras_of(version)
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, dtype="mixed_float16")])
    model.compile("sgd", "mse", metrics=["mae"])
    adapter_of(version).rewrite_model(model, 64)
    x = np.ones([2, 1], np.float32)
    model.test_on_batch(x * math.nan, x)
    diagnosis = tfls.diagnose(model.train_step, (x, x * 4))
    assert diagnosis.findings == [] and "A metric is not finite" in str(diagnosis)


def wrapped_by_us(keras, version):
    return adapter_of(version).LossScaleOptimizer(keras.optimizers.Adam(), initial_scale=4096)


def wrapped_by_keras(keras, version):
    return keras.mixed_precision.LossScaleOptimizer(keras.optimizers.Adam(), initial_scale=4096)


@pytest.mark.parametrize("version", KERAS_VERSIONS)
@pytest.mark.parametrize("wrap", [wrapped_by_us, wrapped_by_keras])
def test_a_keras_train_step(wrap, version):
    model, x, y = planted("dense", models.steep, version=version)
    model.compile(wrap(keras_of(version), version), "mse", metrics=["mae"])
    first = tfls.diagnose(model.train_step, (x, y))
    before = bits(model, list(model.optimizer.variables))
    diagnosis = tfls.diagnose(model.train_step, (x, y))
    assert bits(model, list(model.optimizer.variables)) == before
    (finding,) = diagnosis.findings
    assert (finding.kind, finding.layer) == ("scale_too_high", "planted")
    assert finding.line == marked_line(models.steep) and "scale of 4096" in finding.advice
    assert first.findings == diagnosis.findings
    x[0, 0] = math.inf
    assert "data[0] holds inf" in tfls.diagnose(model.train_step, (x, y)).findings[0].advice


def test_training_goes_on_as_if_it_had_not_been_diagnosed():
    def train(diagnosing):
        tf.random.set_seed(0)
        w = tf.Variable([1.0, 2.0])

        def step():
            with tf.GradientTape() as tape:
                loss = tf.cast(w, tf.float16) * tf.random.normal([2], dtype=tf.float16, seed=1)
            w.assign_sub(tape.gradient(loss, w))

        traced = tf.function(step)
        for _ in range(2):
            step(), traced()
            if diagnosing:
                tfls.diagnose(step), tfls.diagnose(traced)
        return bits([w])

    assert train(True) == train(False)


def test_a_lookup_is_named_by_its_table_and_leaves_it_alone():
    table, optimizer = tf.Variable(tf.ones([5, 2]), name="table"), tf.keras.optimizers.SGD()

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.cast(tf.cast(tf.gather(table, ids), tf.float16), tf.float32) * 1e-9
        optimizer.apply_gradients([(tape.gradient(loss, table), table)])

    (finding,) = tfls.diagnose(step, np.array([1, 3, 1])).findings
    assert "table (100%)" in finding.advice and (table.numpy() == 1).all()


def test_a_second_pass_sees_the_first_update():
    w = tf.Variable(1.0)

    def step():
        for _ in range(2):
            with tf.GradientTape() as tape:
                loss = tf.sqrt(tf.cast(w, tf.float16))
            w.assign_sub(2 * tape.gradient(loss, w))

    assert [finding.kind for finding in tfls.diagnose(step).findings] == ["undefined"]
    assert w.numpy() == 1


def test_mirrored_replicas():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        w, scaler, optimizer = tf.Variable(1.0), tfls.LossScaler(1), tf.keras.optimizers.SGD()

    def replica(x):
        scaler.minimize(optimizer, lambda: tf.sqrt(tf.cast(w, tf.float16) * x), [w])

    for values, kinds in ([1, 4], []), ([1, 0], ["undefined"]):
        batch = strategy.experimental_distribute_values_from_function(
            lambda at, values=values: tf.constant(values[at.replica_id_in_sync_group], tf.float16)
        )
        diagnosis = tfls.diagnose(lambda x: strategy.run(replica, (x,)), batch)
        assert [finding.kind for finding in diagnosis.findings] == kinds
    assert [copy.numpy() for copy in w.values] == [1, 1]


def test_arguments_are_named_as_the_step_would_reach_them():
    problem = Problem()

    def step(rate, *, batch):
        return problem.plain(batch["parts"][1].flat_values * rate)

    batch = {"name": "a", "parts": [ONES, tf.RaggedTensor.from_row_lengths(ONES * math.nan, [2])]}
    assert "batch['parts'][1] holds NaN" in str(tfls.diagnose(step, 2.0, batch=batch))
    declared = tf.function(problem.plain, input_signature=[tf.TensorSpec([None], tf.float16)])
    assert "argument x holds inf" in str(tfls.diagnose(declared, [1, math.inf]))


@pytest.mark.parametrize("rule", [tfls.Adaptive(), tfls.LogMax()], ids=["Adaptive", "LogMax"])
def test_the_infinities_in_a_rule_are_no_finding(rule):
    problem = Problem()
    problem.scaler = tfls.LossScaler(rule)
    diagnosis = tfls.diagnose(problem.explicit, ONES * 0)
    assert diagnosis.findings == [] and "Every gradient is zero in float32 too" in str(diagnosis)


@pytest.mark.parametrize("way", ["plain", "explicit"])
def test_a_bad_slot_is_a_bad_variable(way):
    problem = Problem()
    slot = problem.optimizer.variables[-1]
    slot.assign([math.nan, 0])
    problem.scaler.assign_scale(8)
    (finding,) = tfls.diagnose(getattr(problem, way), ONES).findings
    assert finding.kind == "bad_variable" and "holds NaN" in finding.advice


def test_ops_that_cannot_be_widened_are_named_and_their_writes_undone():
    problem = Problem()

    def in_python(x):
        problem.count.assign_add(1)
        return x

    def step(x):
        x = tf.bitcast(tf.bitcast(x, tf.int16, name="to_bits"), tf.float16)
        return problem.plain(tf.reshape(tf.py_function(in_python, [x], tf.float16), [2]))

    before = problem.bits()
    diagnosis = tfls.diagnose(step, ONES)
    assert diagnosis.findings == [] and problem.bits() == before
    assert "could not be widened" in str(diagnosis)
    assert "to_bits" in str(diagnosis) and "EagerPyFunc" in str(diagnosis)


def test_summaries_prints_and_numeric_checks_do_not_run(tmp_path, capfd):
    problem, writer = Problem(), tf.summary.create_file_writer(str(tmp_path))

    def step(x):
        loss = problem.plain(tf.debugging.check_numerics(x, "bad"))
        tf.debugging.assert_less(loss, 100.0)
        tf.print("printed by the step")
        with writer.as_default():
            tf.summary.scalar("loss", loss, step=0)

    diagnosis = tfls.diagnose(step, ONES * math.nan)
    assert [finding.kind for finding in diagnosis.findings] == ["bad_input"]
    assert "left out" in str(diagnosis) and "assertions failed" in str(diagnosis)
    writer.close()
    assert b"loss" not in next(tmp_path.iterdir()).read_bytes()
    assert "printed by the step" not in capfd.readouterr().err


def test_a_step_that_fails_raises_and_changes_nothing():
    problem = Problem()

    def asserting(x):
        tf.debugging.assert_less(problem.plain(x), -100.0, "too large")

    def out_of_bounds(x, at):
        return tf.gather(tf.stack([problem.plain(x)]), at)

    before = problem.bits()
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        tfls.diagnose(asserting, ONES)
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"fails in GatherV2, made at .*_steps"
    ):
        tfls.diagnose(out_of_bounds, ONES, tf.constant(3))
    assert problem.bits() == before


def test_steps_that_cannot_be_instrumented():
    problem = Problem()
    batches = iter(tf.data.Dataset.from_tensor_slices([ONES, 2 * ONES]))
    for step, argument, reason in [
        (lambda x: x.numpy(), ONES, "has to run as a graph"),
        (problem.loss, ONES, "computed no gradient"),
        (lambda it: problem.plain(next(it)), batches, "`it` is a dataset or an iterator"),
        (lambda _: problem.plain(next(batches)), ONES, "depend on IteratorGetNext"),
    ]:
        with pytest.raises(ValueError, match=f"cannot be diagnosed: .*{reason}"):
            tfls.diagnose(step, argument)
    assert next(batches)[0] == 1
    with pytest.raises(TypeError, match="takes the step function"):
        tfls.diagnose(ONES)
    with pytest.raises(ValueError, match="inside a graph"):
        tf.function(lambda: tfls.diagnose(problem.plain, ONES))()


@pytest.mark.parametrize("version", KERAS_VERSIONS)
def test_a_keras_train_step_after_rewrite_model(version):
    model, x, y = planted("dense", models.steep, version=version)
    model.compile(keras_of(version).optimizers.Adam(), "mse")
    scaler = adapter_of(version).rewrite_model(model)
    model.train_on_batch(x, y)
    scaler.assign_scale(4096)
    before = bits(model, list(model.optimizer.variables), scaler)
    (finding,) = tfls.diagnose(model.train_step, (x, y)).findings
    assert (finding.kind, finding.layer) == ("scale_too_high", "planted")
    assert "scale of 4096" in finding.advice
    assert bits(model, list(model.optimizer.variables), scaler) == before


@pytest.mark.parametrize("version", KERAS_VERSIONS)
def test_a_distributed_keras_model_gets_its_batch_in_shares(version):
    keras = keras_of(version)
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype=models.HALF)
        model = keras.Sequential([keras.Input([1]), dense])
        model.compile(keras.optimizers.SGD(), "mae")
    adapter_of(version).rewrite_model(model, 8)
    x, y = np.full([2, 1], 16, np.float32), np.zeros([2, 1], np.float32)
    # Each replica's gradient is 8, in float16. It would be 16 for both examples together.
    diagnosis = tfls.diagnose(model.train_step, (x, y))
    assert diagnosis.findings == [] and diagnosis.scale_range[1] == 2.0**12

    x[1] = 1e6
    (finding,) = tfls.diagnose(model.train_step, (x, y)).findings
    assert finding.kind == "bad_input" and "data[0] holds 1e+06 at [1, 0]" in finding.advice
    assert "replica" not in finding.layer


def test_the_cast_of_an_input_is_on_a_line_of_the_user():
    model, x, y = planted("dense")
    (finding,) = tfls.diagnose(models.gradient_step(model), x * 1e6, y).findings
    assert (finding.kind, finding.file) == ("bad_input", models.__file__)


def test_stats_that_mark_an_overflow_may_be_returned():
    problem = Problem()

    def step(x):
        with tf.GradientTape() as tape:
            loss = problem.loss(x)
        grads, stats = problem.scaler.gradient(tape, loss, [problem.w])
        grads, norm = tf.clip_by_global_norm(grads, 1.0)
        problem.scaler.apply(problem.optimizer, grads, [problem.w], stats)
        return stats, norm

    assert [finding.kind for finding in tfls.diagnose(step, ONES).findings] == ["scale_too_high"]


def test_bfloat16_has_the_range_of_float32():
    w = tf.Variable([1.0, 2.0])

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.cast(tf.cast(w, tf.bfloat16) * x, tf.float32)
        return tape.gradient(loss, w)

    diagnosis = tfls.diagnose(step, tf.fill([2], tf.constant(2.0**-20, tf.bfloat16)))
    lowest, highest = diagnosis.scale_range
    assert diagnosis.findings == [] and 2.0**-115 < lowest <= 2.0**-106 and highest == 2.0**127


@pytest.mark.parametrize("way", ["plain", "rewritten", "called", "tf.gradients"])
def test_a_loss_that_overflows_is_found_though_the_step_does_not_return_it(way):
    weight = tf.Variable(300.0)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.square(tf.cast(weight, tf.float16))
        grads = tf.gradients(loss, [weight]) if way == "tf.gradients" else None
        weight.assign_sub((grads or tape.gradient(loss, [weight]))[0])

    inner = tf.function(step)
    steps = {"rewritten": tfls.rewrite(step, 8), "called": lambda: inner()}
    findings = tfls.diagnose(steps.get(way, step)).findings
    assert [(one.kind, one.op_type) for one in findings] == [("overflow", "Square")]


def test_a_loss_that_overflows_only_once_it_is_scaled_does_no_harm():
    keras, weight = keras_of(2), tf.Variable(10.0)
    optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(), False, 1024)

    def step():
        with tf.GradientTape() as tape:
            scaled = optimizer.get_scaled_loss(tf.square(tf.cast(weight, tf.float16)))
        return optimizer.get_unscaled_gradients(tape.gradient(scaled, [weight]))

    assert not tfls.diagnose(step).findings
