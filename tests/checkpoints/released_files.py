"""Files that a release wrote, which are only ever added to.

`python released_files.py RELEASE NAME...` writes those runs under `released/RELEASE`, with the
installed version. Each run is saved half-way, beside the values that it had then and the way it
went on. Write those of Keras 2 on TensorFlow 2.15, which cannot open a later Keras's models.
"""

import functools
import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from frameworks import adapter_of, keras_of
from saved_runs import SAVED_AT, RewrittenRun, RewrittenSessionRun, SaverRun, batches

import tf_lossscale as tfls

RELEASED = Path(__file__).with_name("released")
# Its scales do not depend on the last bits of a gradient, which differ between processors.
RULE = tfls.Backoff(initial_scale=256, growth_interval=6, hysteresis=2, max_scale=512)
# A NaN loss comes first after the save, so that the protected statistics are needed at once.
BEFORE, AFTER = batches()[:SAVED_AT], [batches()[at] for at in (39, 25, 26, 33, 34, 35)]
v1 = tf.compat.v1


class Rewritten(RewrittenRun):
    def __init__(self, folder=None):
        super().__init__(RULE, folder and str(folder / "state"))

    def build(self):
        # The two versions of Keras name their slots differently, and both TensorFlows have this.
        self.optimizer = keras_of(2).optimizers.Adam(0.01)
        return super().build()

    def save(self, folder):
        super().save(str(folder / "state"))

    def weights(self):
        return [self.weight.numpy()]


class WrapperInSession(SaverRun):
    def __init__(self, folder=None):
        super().__init__(RULE, folder and str(folder / "state"))

    def save(self, folder):
        with self.session.graph.as_default():
            path = str(folder / "state")
            self.saver.save(self.session, path, write_meta_graph=False, write_state=False)

    def weights(self):
        return self.session.run(self.variables[:1])


class RewrittenSession(WrapperInSession, RewrittenSessionRun):
    pass


class Keras:
    """A model under the wrapper, whose moving statistics are protected."""

    session = None
    FILES = ("model.keras", "model.weights.h5", "state")

    def __init__(self, version, folder=None, file="model.keras"):
        self.keras, self.adapter = keras_of(version), adapter_of(version)
        whole = folder and file == "model.keras"
        self.model = self.keras.models.load_model(folder / file) if whole else self.new_model()
        self.scaler, self.step = self.add_scaling(whole), self.model.train_on_batch
        if folder and not whole:
            self.model.optimizer.build(self.model.trainable_variables)
            if file == "state":
                self.status = self.checkpoint().read(str(folder / file))
            else:
                self.model.load_weights(str(folder / file))

    def new_model(self):
        keras = self.keras
        start = keras.initializers.Constant([[0.5, -1.0], [0.25, 2.0]])
        norm = keras.layers.BatchNormalization(momentum=0.5, name="norm")
        dense = keras.layers.Dense(2, None, False, start, dtype="mixed_float16", name="dense")
        widen = keras.layers.Activation("linear", dtype="float32", name="widen")
        model = keras.Sequential([keras.Input([2]), norm, dense, widen], name="model")
        model.compile(self.wrapped(keras.optimizers.Adam(0.01), model), "mse")
        return model

    def wrapped(self, optimizer, model):
        return self.adapter.LossScaleOptimizer(optimizer, RULE, protect=model.non_trainable_weights)

    def add_scaling(self, loaded):
        return self.model.optimizer.scaler

    def checkpoint(self):
        return tf.train.Checkpoint(model=self.model, optimizer=self.model.optimizer)

    def save(self, folder):
        self.model.save(folder / "model.keras")
        self.model.save_weights(str(folder / "model.weights.h5"))
        self.checkpoint().write(str(folder / "state"))

    def weights(self):
        return self.model.get_weights()


class RewrittenKeras(Keras):
    """The same under `rewrite_model`, compiled with a bare optimizer."""

    def wrapped(self, optimizer, model):
        return optimizer

    def add_scaling(self, loaded):
        arguments = {} if loaded else {"rule": RULE, "patience": 7}
        return self.adapter.rewrite_model(self.model, **arguments)


class UnwrappedKeras(RewrittenKeras):
    """The same, compiled with Keras's own wrapper."""

    def wrapped(self, optimizer, model):
        return self.keras.mixed_precision.LossScaleOptimizer(optimizer)


KERAS_RUNS = {"keras": Keras, "rewritten_keras": RewrittenKeras, "unwrapped_keras": UnwrappedKeras}
RUNS = {
    "rewritten_step": Rewritten,
    "saver_wrapper": WrapperInSession,
    "saver_rewrite": RewrittenSession,
    **{
        f"{name}_{version}": functools.partial(kind, version)
        for name, kind in KERAS_RUNS.items()
        for version in (2, 3)
    },
}


def facts_of(run):
    report = run.scaler.report(run.session)
    return {
        "counts": [report.scale, report.steps, report.skipped_steps, report.last_skip.step],
        "weights": np.concatenate([one.ravel() for one in run.weights()]).tolist(),
    }


def go_on(run):
    """The facts now, and after each further step."""
    facts = [facts_of(run)]
    for x, y in AFTER:
        run.step(x, y)
        facts.append(facts_of(run))
    return facts


def add(release, name):
    folder = RELEASED / release / name
    folder.mkdir(parents=True)
    run = RUNS[name]()
    trace = tfls.TraceWriter(folder / "trace.csv") if name == "rewritten_step" else None
    for x, y in BEFORE:
        run.step(x, y)
        if trace:
            trace.write(run.scaler)
    run.save(folder)
    lines = ",\n".join(map(json.dumps, go_on(run)))
    (folder / "facts.json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    for argument in sys.argv[2:]:
        add(sys.argv[1], argument)
