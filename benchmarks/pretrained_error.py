"""Measures float16 gradients against float32: python benchmarks/pretrained_error.py MODEL FOLDER.

FOLDER is where pretrained_record.py wrote MODEL's trace and weights. At each saved step, the
batch runs with no scaling and at the scale that each rule has there when the trace is replayed.
The last batch also runs as one of many accumulated ones, which divides its loss by their number.
"""

import pathlib

import numpy as np
import pretrained_models
import tensorflow as tf
from absl import app

import tf_lossscale as tfls
from tf_lossscale.cli.table import format_scale, format_table
from tf_lossscale.replay import Trace, read_trace, replay

_RULES = {"none": "identity", "Keras": "keras", "Adaptive": "adaptive"}
_ACCUMULATED = 1024
_ERRORS = ["whole gradient", "median variable", "worst variable"]
_HEADER = ["step", "batches", "rule", "scale", *_ERRORS, "scales that work", "findings"]


def gradient_step(task, scaler, batches):
    """Returns a function of a batch. Dropout is off, so that two models compute the same."""

    def gradients(batch):
        with tf.GradientTape() as tape:
            loss = task.loss(batch, training=False) / batches
        grads, _ = scaler.gradient(tape, loss, task.variables)
        return [tf.convert_to_tensor(grad) for grad in grads if grad is not None]

    return gradients


def measure(step, batch, exact):
    """Returns the errors and what `diagnose` says, as cells of the table."""
    # This one figure comes from a second model, and so is a check on `diagnose`.
    wrong = [found - true for found, true in zip(step(batch), exact, strict=True)]
    whole = float(tf.linalg.global_norm(wrong) / tf.linalg.global_norm(exact))
    diagnosis = tfls.diagnose(step, batch)
    by_variable = list(diagnosis._errors.values())
    errors = whole, np.median(by_variable), max(by_variable)
    works = " to ".join(map(format_scale, diagnosis.scale_range or ())) or "none"
    findings = ", ".join(sorted({finding.kind for finding in diagnosis.findings})) or "-"
    return [*(f"{error:.2%}" for error in errors), works, findings]


def rows_at(step, batches, trace, full, half):
    """Returns a row for each rule. Both tasks hold the weights that the run had at `step`."""
    trace = Trace(trace.amax / batches, trace.backward_amax / batches)
    scales = {label: float(replay(rule, trace).scale[step]) for label, rule in _RULES.items()}
    batch = full.batch(step)
    exact = gradient_step(full, tfls.LossScaler("identity"), batches)(batch)
    cells = {
        scale: measure(gradient_step(half, tfls.LossScaler(scale), batches), batch, exact)
        for scale in set(scales.values())
    }
    return [[step, batches, label, format_scale(s), *cells[s]] for label, s in scales.items()]


def main(argv):
    if len(argv) != 3 or argv[1] not in pretrained_models.TASKS:
        raise app.UsageError(f"Give {' or '.join(pretrained_models.TASKS)}, and a folder.")
    name, folder = argv[1], pathlib.Path(argv[2])
    saved = {int(path.stem.rpartition("-")[2]): path for path in folder.glob(f"{name}-*.npz")}
    if not saved:
        raise app.UsageError(f"{folder} holds no weights of {name}. Run pretrained_record.py.")
    trace = read_trace(folder / f"{name}.csv")
    full, half = map(pretrained_models.TASKS[name], ["float32", "mixed_float16"])
    rows = []
    for step, path in sorted(saved.items()):
        for task in full, half:
            task.model.set_weights(list(np.load(path).values()))
        rows += rows_at(step, 1, trace, full, half)
    rows += rows_at(max(saved), _ACCUMULATED, trace, full, half)
    print(format_table(_HEADER, rows))


if __name__ == "__main__":
    app.run(main)
