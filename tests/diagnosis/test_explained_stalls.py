"""A stall comes with its batch and that batch's diagnosis, and leaves evidence only if asked."""

import logging
import math
import pickle
import warnings

import numpy as np
import pytest
import tensorflow as tf
from frameworks import DEFAULT_KERAS, adapter_of, keras_of, needs_estimator

import tf_lossscale as tfls
from tf_lossscale.diagnosis import api
from tf_lossscale.monitoring.evidence import has_other_workers

# Each batch can be told by its first value. The third to the fifth hold NaN, and make a stall.
X = np.float32([[at, math.nan if 2 <= at <= 4 else 1] for at in range(8)])
PATIENCE, LAST_BAD = 3, 4
ADAPTER = adapter_of(DEFAULT_KERAS)
FINDING = "holds NaN at [0, 1]"


def flat(text):
    return " ".join(str(text).split())


def check_evidence(folder, batch_name):
    pytest.importorskip("matplotlib")
    suffixes = {path.name.removeprefix("stall-5").split("-")[0] for path in folder.iterdir()}
    assert suffixes == {".txt", ".npz", ".png", ".ckpt.index", ".ckpt.data"}
    assert np.load(folder / "stall-5.npz")[batch_name][0, 0] == LAST_BAD
    text = flat((folder / "stall-5.txt").read_text())
    assert "has stalled" in text and FINDING in text and "No scale works" in text
    assert "Call `tfls.diagnose`" not in text
    return tf.train.load_checkpoint(str(folder / "stall-5.ckpt"))


def rewritten(before=lambda x: x, sum_across_workers=None, **options):
    w = tf.Variable([1.0, 1.0], name="weight")

    def step(x, rate=0.5):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(
                tf.cast(tf.cast(w, tf.float16) * tf.cast(before(x), tf.float16), "float32")
            )
        w.assign_sub(rate * tape.gradient(loss, w))

    scaler = tfls.LossScaler(8, patience=PATIENCE, sum_across_workers=sum_across_workers)
    return tfls.rewrite(step, scaler, **options), w


def run_until_stall(step):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for row in X[: LAST_BAD + 1]:
            step(row[None])
    (text,) = (flat(one.message) for one in caught if "has stalled" in str(one.message))
    return text


def test_a_rewritten_step_explains_its_stall_once(tmp_path):
    step, w = rewritten(evidence_dir=tmp_path / "new")
    text = run_until_stall(step)
    assert f"argument x {FINDING}" in text and "Call `tfls.diagnose`" not in text
    with pytest.raises(tfls.StalledError, match="bad_input") as raised:
        step.scaler.raise_if_stalled()
    error = raised.value
    assert tfls.diagnose(step, *error.batch).findings == error.diagnosis.findings
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
    assert (check_evidence(tmp_path / "new", "x").get_tensor("weight") == w.numpy()).all()
    assert w.numpy().tolist() == [0.5, 0]


def test_only_a_worker_whose_own_share_is_good_points_to_the_others(tmp_path):
    def with_a_worker_that_overflows(vector):
        return vector + math.inf

    step, _ = rewritten(tf.ones_like, with_a_worker_that_overflows, evidence_dir=tmp_path)
    for text in run_until_stall(step), flat(next(tmp_path.glob("*.txt")).read_text()):
        assert "No findings" in text and "another worker's share" in text
    text = run_until_stall(rewritten(sum_across_workers=tf.identity)[0])
    assert FINDING in text and "worker" not in text


def test_other_workers_are_told_from_replicas_of_ones_own():
    assert not has_other_workers(tfls.LossScaler())
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        assert not has_other_workers(tfls.LossScaler())
    with tf.Graph().as_default(), tf.compat.v1.device(tf.compat.v1.train.replica_device_setter(1)):
        assert has_other_workers(tfls.LossScaler())


def test_a_later_stall_with_the_same_step_number_keeps_the_earlier_files(tmp_path):
    for _ in range(2):
        run_until_stall(rewritten(evidence_dir=tmp_path)[0])
    assert {path.name for path in tmp_path.glob("*.npz")} == {"stall-5.npz", "stall-5-2.npz"}


def test_nothing_is_written_unasked_and_clean_steps_are_not_diagnosed(tmp_path, monkeypatch):
    traces, trace = [], api.trace
    monkeypatch.setattr(api, "trace", lambda *call: traces.append(call) or trace(*call))
    monkeypatch.chdir(tmp_path)
    step, _ = rewritten()
    for _ in range(3 * PATIENCE):
        step(X[:1])
    assert not traces
    assert FINDING in run_until_stall(step)
    assert len(traces) == 1 and not list(tmp_path.iterdir())


def test_what_fails_hides_no_stall_and_the_users_python_is_not_run_unasked(tmp_path):
    calls = []

    def in_python(x):
        return tf.py_function(lambda x: calls.append(1) or x, [x], tf.float32)

    (tmp_path / "a file").touch()
    text = run_until_stall(rewritten(in_python, evidence_dir=tmp_path / "a file")[0])
    assert "could not be diagnosed" in text and "No evidence was written" in text
    assert "Call `tfls.diagnose`" in text
    assert len(calls) == LAST_BAD + 1


def test_the_batch_of_an_earlier_call_is_not_taken_for_the_stalls():
    step, _ = rewritten()
    step(X[:1])
    assert "finding" not in run_until_stall(tf.function(lambda x: step(x)))
    with pytest.raises(tfls.StalledError) as raised:
        step.scaler.raise_if_stalled()
    assert raised.value.batch is raised.value.diagnosis is None


@pytest.mark.parametrize("bad", [True, 3, ""])
def test_evidence_dir_has_to_be_a_name(bad):
    for make in rewritten, tfls.v1.LossScaleHook:
        with pytest.raises(TypeError, match="evidence_dir must be"):
            make(evidence_dir=bad)


def compiled(is_rewritten, patience=PATIENCE, **options):
    keras = keras_of(DEFAULT_KERAS)
    dense = keras.layers.Dense(1, kernel_initializer="ones", dtype="mixed_float16")
    model, optimizer = keras.Sequential([keras.Input([2]), dense]), keras.optimizers.SGD(0.01)
    if not is_rewritten:
        optimizer = ADAPTER.LossScaleOptimizer(optimizer, rule=8, patience=patience)
    model.compile(optimizer, "mae", **options)
    if is_rewritten:
        ADAPTER.rewrite_model(model, 8, patience=patience)
    return model


def fit(model, *callbacks, x=X, batch_size=1):
    model.fit(x, -x[:, :1], batch_size, shuffle=False, verbose=0, callbacks=list(callbacks))


@pytest.mark.parametrize("patience", [1, PATIENCE])
def test_fit_under_rewrite_model(patience):
    model = compiled(True, patience)
    function = model.make_train_function() or model.train_function
    with pytest.raises(tfls.StalledError, match="last skipped batch") as raised:
        fit(model)
    assert raised.value.batch[0][0, 0] == 1 + patience and FINDING in flat(raised.value)
    assert raised.value.diagnosis.findings[0].kind == "bad_input"
    assert model.train_function is function


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_the_monitor_writes_evidence(is_rewritten, tmp_path):
    model = compiled(is_rewritten)
    with pytest.raises(tfls.StalledError, match="bad_input"):
        fit(model, ADAPTER.LossScaleMonitor(evidence_dir=tmp_path))
    check_evidence(tmp_path, "data[0]")
    restored = compiled(is_rewritten)
    tf.train.Checkpoint(restored).read(str(tmp_path / "stall-5.ckpt")).expect_partial()
    assert restored.get_weights()[0].tolist() == model.get_weights()[0].tolist() != [[1], [1]]


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_a_run_that_goes_on_trains_on_the_same_batches(steps_per_execution, caplog):
    x = np.concatenate([X[:1], X])  # The stall then comes at the end of a call of two steps.
    watched, other = (
        compiled(False, patience, steps_per_execution=steps_per_execution)
        for patience in (PATIENCE, 100)
    )
    with caplog.at_level(logging.WARNING, "tf_lossscale"):
        fit(watched, ADAPTER.LossScaleMonitor(on_stall="warn"), x=x)
    fit(other, x=x)
    assert flat(caplog.text).count(FINDING) == 1
    assert watched.get_weights()[0].tolist() == other.get_weights()[0].tolist()


def test_fit_on_two_replicas():
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = compiled(True)
    with pytest.raises(tfls.StalledError) as raised:
        fit(model, x=np.repeat(X[2:5], 4, axis=0), batch_size=2)
    assert raised.value.diagnosis.findings[0].kind == "bad_input"


@needs_estimator
@pytest.mark.parametrize("use_resource", [True, False])
def test_an_estimator(use_resource, tmp_path):
    v1 = tf.compat.v1

    def model_fn(features, mode):
        w = v1.get_variable("weight", initializer=[1.0, 1.0], use_resource=use_resource)
        product = tf.cast(w, tf.float16) * tf.cast(features["x"], tf.float16)
        loss = tf.reduce_sum(tf.cast(product, tf.float32))
        train_op = v1.train.GradientDescentOptimizer(0.5).minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    model_fn = tfls.v1.rewrite_model_fn(model_fn, 8, patience=PATIENCE)
    estimator = tf.estimator.Estimator(model_fn, str(tmp_path / "model"))
    hook = tfls.v1.LossScaleHook(evidence_dir=tmp_path / "evidence")
    with pytest.raises(tfls.StalledError) as raised:
        estimator.train(lambda: tf.data.Dataset.from_tensor_slices({"x": X}).batch(1), [hook])
    assert f"features['x'] {FINDING}" in flat(raised.value)
    assert raised.value.batch[0]["x"][0, 0] == LAST_BAD
    assert check_evidence(tmp_path / "evidence", "features['x']").get_tensor("weight").tolist() == [
        0.5,
        0,
    ]


def test_a_session_that_is_fed():
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        x, w = v1.placeholder(tf.float16, [None, 2], "x"), tf.Variable([1.0, 1.0])
        loss = tf.reduce_sum(tf.cast(tf.cast(w, tf.float16) * x, tf.float32))
        train_op = v1.train.GradientDescentOptimizer(0.5).minimize(loss)
        train_op = tfls.v1.rewrite_graph(train_op, 8, loss=loss, patience=PATIENCE).train_op
        session = v1.train.MonitoredSession(hooks=[tfls.v1.LossScaleHook()])
        with session, pytest.raises(tfls.StalledError) as raised:
            for row in X:
                session.run(train_op, {x: row[None]})
    assert raised.value.batch["x:0"][0, 0] == LAST_BAD and FINDING in flat(raised.value)
