"""`v1.diagnose` reads an Estimator's checkpoint and first batch, and writes nothing."""

import math

import pytest
import tensorflow as tf
from frameworks import needs_estimator
from planted_models import marked_line

import tf_lossscale as tfls

pytestmark = needs_estimator
v1 = tf.compat.v1


def root(x):
    with tf.name_scope("root"):
        return tf.sqrt(x)  # here


def model_fn_with(wrap):
    def model_fn(features, labels, mode):
        words = tf.lookup.KeyValueTensorInitializer(["one"], [1.0])
        factor = tf.lookup.StaticHashTable(words, 0.0).lookup(features["word"])
        w = v1.get_variable("w", initializer=1.0, use_resource=False)
        loss = tf.cast(root(tf.cast(w, tf.float16)), tf.float32) * features["x"] * factor
        v1.summary.scalar("loss", loss)
        optimizer = wrap(v1.train.GradientDescentOptimizer(2.0))
        train_op = optimizer.minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    return model_fn


def input_fn_of(*values):
    features = {"x": list(values), "word": ["one"] * len(values)}
    return lambda: tf.data.Dataset.from_tensor_slices(features)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


BUILT_IN = v1.mixed_precision.MixedPrecisionLossScaleOptimizer
WAYS = {
    "plain": (model_fn_with(lambda optimizer: optimizer), 1),
    "wrapper": (model_fn_with(lambda optimizer: tfls.v1.LossScaleOptimizer(optimizer, 64)), 64),
    "built in": (model_fn_with(lambda optimizer: BUILT_IN(optimizer, 64)), 64),
    "rewrite": (tfls.v1.rewrite_model_fn(model_fn_with(lambda optimizer: optimizer), 64), 64),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_latest_checkpoint_and_the_first_batch(way, tmp_path):
    model_fn, scale = WAYS[way]
    estimator = tf.estimator.Estimator(model_fn, str(tmp_path))
    fresh = tfls.v1.diagnose(estimator, input_fn_of(1.0, math.nan))
    assert fresh.findings == [] and fresh.scale_range == (2.0**-23, 2.0**15)
    assert f"at a scale of {scale}." in str(fresh) and "no checkpoint" in str(fresh)
    assert "features['x'] holds NaN" in str(tfls.v1.diagnose(estimator, input_fn_of(math.nan)))
    assert files(tmp_path) == {}

    estimator.train(input_fn_of(1.0))  # This takes the weight to zero.
    before = files(tmp_path)
    (finding,) = tfls.v1.diagnose(estimator, input_fn_of(1.0)).findings
    assert (finding.kind, finding.layer, finding.line) == ("undefined", "root", marked_line(root))
    assert files(tmp_path) == before


def test_a_directory_from_before_scaling_and_a_warm_start(tmp_path):
    older = tf.estimator.Estimator(WAYS["plain"][0], str(tmp_path / "older"))
    older.train(input_fn_of(1.0))  # This takes the weight to zero.
    for folder, start in ((older.model_dir, None), (str(tmp_path / "new"), older.model_dir)):
        estimator = tf.estimator.Estimator(WAYS["rewrite"][0], folder, warm_start_from=start)
        (finding,) = tfls.v1.diagnose(estimator, input_fn_of(1.0)).findings
        assert finding.kind == "undefined"


def test_what_grappler_narrows_gets_no_all_clear(tmp_path):
    session_config = v1.ConfigProto()
    options = session_config.graph_options.rewrite_options
    options.auto_mixed_precision_cpu = options.ON
    config = tf.estimator.RunConfig(str(tmp_path), session_config=session_config)
    estimator = tf.estimator.Estimator(WAYS["rewrite"][0], config=config)
    with pytest.raises(ValueError, match="auto_mixed_precision"):
        tfls.v1.diagnose(estimator, input_fn_of(1.0))
    diagnosis = tfls.v1.diagnose(estimator, input_fn_of(math.nan))
    assert diagnosis.findings[0].kind == "bad_input" and "auto_mixed_precision" in str(diagnosis)


def test_a_canned_estimator(tmp_path):
    columns = tf.feature_column
    words = columns.categorical_column_with_vocabulary_list("word", ["one", "two"])
    inputs = [columns.numeric_column("x"), columns.embedding_column(words, 2)]
    estimator = tf.estimator.DNNClassifier([3], inputs, str(tmp_path), dropout=0.1)

    def input_fn(x):
        return lambda: ({"x": tf.constant([x, 1.0]), "word": tf.constant(["one", "two"])}, [0, 1])

    assert tfls.v1.diagnose(estimator, input_fn(2.0)).findings == []
    assert tfls.v1.diagnose(estimator, input_fn(math.nan)).findings[0].kind == "bad_input"


def test_bad_arguments(tmp_path):
    estimator = tf.estimator.Estimator(WAYS["plain"][0], str(tmp_path))
    with pytest.raises(TypeError, match="takes an Estimator and the function"):
        tfls.v1.diagnose(estimator, input_fn_of(1.0)())
    with pytest.raises(ValueError, match="gives no batch"):
        tfls.v1.diagnose(estimator, lambda: input_fn_of(1.0)().take(0))
