"""The new process: `python resume_child.py DIRECTORY` goes on with what a test saved there."""

import json
import sys
import traceback
from pathlib import Path

import numpy as np
import tensorflow as tf

directory = Path(sys.argv[1])
saved = json.loads((directory / "saved.json").read_text())
results = {}


def train_export(path):
    loaded = tf.saved_model.load(path)
    for x, y in np.load(directory / "batches.npy"):
        outputs = loaded.signatures["train"](x=tf.constant(x), y=tf.constant(y))
    return {name: value.numpy().tolist() for name, value in outputs.items()}


def resume(name, path):
    from saved_runs import LENGTH, SAVED_AT
    from saved_ways import WAYS

    kind, rule = WAYS[name.partition(" ")[0]]
    return kind(rule, path).train(SAVED_AT, LENGTH)


def train_keras_file(path):
    """Keras's wrapper, the scale that it starts at, and whether a bad batch leaves the weights."""
    model = tf.keras.models.load_model(path)
    wrapper, before = model.optimizer, model.get_weights()
    scale = float(wrapper.dynamic_scale if hasattr(wrapper, "scale_loss") else wrapper.loss_scale)
    model.run_eagerly = True
    model.train_on_batch(np.full((4, 2), np.inf), np.zeros((4, 2)))
    return {"scale": scale, "skips": np.array_equal(before, model.get_weights())}


def consume_checkpoint(path):
    weight, optimizer = tf.Variable(tf.zeros([2, 2])), tf.keras.optimizers.Adam()
    optimizer.build([weight])
    tf.train.Checkpoint(weight=weight, opt=optimizer).read(path).assert_consumed()
    return int(optimizer.iterations.numpy())


def steps_in_weights(path):
    """Loads before the Keras adapter is first used, as a program does."""
    import saved_ways

    import tf_lossscale as tfls

    model = tf.keras.Sequential([tf.keras.Input([2]), *saved_ways.layers(tf.keras)])
    model.compile("adam", "mse")
    assert not {"tf_lossscale.keras", "tf_lossscale.tf_keras"} & sys.modules.keys()
    model.load_weights(path)
    adapter = tfls.keras if hasattr(tf.keras, "ops") else tfls.tf_keras
    return adapter.rewrite_model(model).report().steps


def resume_loaded(model):
    import saved_ways
    from saved_runs import LENGTH, SAVED_AT

    return saved_ways.RewrittenModel(None, model).train(SAVED_AT, LENGTH)


def attempt(name, fn, *args):
    try:
        results[name] = fn(*args)
    except Exception:
        results[name] = traceback.format_exc()


for name, path in saved["exports"].items():
    attempt(f"export {name}", train_export, path)
attempt("without the library", train_keras_file, saved["runs"]["rewrite_model model.keras"])
attempt("consumed", consume_checkpoint, saved["runs"]["rewrite checkpoint"])
loaded_early = tf.keras.models.load_model(saved["runs"]["rewrite_model model.keras"])
results["imported"] = "tf_lossscale" in sys.modules
attempt("early", steps_in_weights, saved["runs"]["rewrite_model only.weights.h5"])
attempt("loaded before the import", resume_loaded, loaded_early)
for name, path in saved["runs"].items():
    attempt(name, resume, name, path)
results["backend"] = sys.modules["tf_lossscale"].backend()
(directory / "results.json").write_text(json.dumps(results))
