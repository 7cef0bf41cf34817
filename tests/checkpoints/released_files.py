"""Files that a release wrote, which are only ever added to.

`python released_files.py NAME...` writes those runs under `released/VERSION`, with the installed
version. Each run is saved half-way, beside the values that it had then and the way it went on.
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from frameworks import adapter_of, keras_of
from saved_runs import RULES, SAVED_AT, RewrittenRun, SaverRun, batches, loss_of, new_weight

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


class RewrittenSession(WrapperInSession):
    def minimize(self, optimizer, loss, rule):
        rewritten = tfls.v1.rewrite_graph(optimizer.minimize(loss), rule, loss=loss)
        return rewritten.train_op, rewritten.scaler


class Pickled:
    """A scaler that comes from a pickle, with its report and a rule of each kind beside it."""

    session = None

    def __init__(self, folder=None):
        self.scaler, self.weight = tfls.LossScaler(RULE), new_weight()
        if folder:
            self.scaler = pickle.loads((folder / "scaler.pickle").read_bytes())
            self.weight.assign(np.load(folder / "weight.npy"))
        self.optimizer = v1.train.GradientDescentOptimizer(0.01)

    def step(self, x, y):
        self.scaler.minimize(self.optimizer, lambda: loss_of(self.weight, x, y), [self.weight])

    def save(self, folder):
        np.save(folder / "weight.npy", self.weight.numpy())
        things = {"scaler": self.scaler, "report": self.scaler.report(), "rules": RULES}
        for name, thing in things.items():
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing))

    def weights(self):
        return [self.weight.numpy()]


class Keras:
    """A model whose moving statistics are protected, from a `.keras` or a `.weights.h5` file."""

    session = None

    def __init__(self, version, folder=None, file="model.keras"):
        keras, adapter = keras_of(version), adapter_of(version)
        if folder and file == "model.keras":
            self.model = keras.models.load_model(folder / file)
        else:
            start = keras.initializers.Constant([[0.5, -1.0], [0.25, 2.0]])
            norm = keras.layers.BatchNormalization(momentum=0.5, name="norm")
            dense = keras.layers.Dense(2, None, False, start, dtype="mixed_float16", name="dense")
            widen = keras.layers.Activation("linear", dtype="float32", name="widen")
            self.model = keras.Sequential([keras.Input([2]), norm, dense, widen], name="model")
            protect = self.model.non_trainable_weights
            wrapper = adapter.LossScaleOptimizer(keras.optimizers.Adam(0.01), RULE, protect=protect)
            self.model.compile(wrapper, "mse")
            if folder:
                wrapper.build(self.model.trainable_variables)
                self.model.load_weights(str(folder / file))
        self.scaler, self.step = self.model.optimizer.scaler, self.model.train_on_batch

    def save(self, folder):
        self.model.save(folder / "model.keras")
        self.model.save_weights(str(folder / "model.weights.h5"))

    def weights(self):
        return self.model.get_weights()


RUNS = {
    "rewritten_step": Rewritten,
    "saver_wrapper": WrapperInSession,
    "saver_rewrite": RewrittenSession,
    "pickles": Pickled,
    "keras_2": lambda *args: Keras(2, *args),
    "keras_3": lambda *args: Keras(3, *args),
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


def add(name):
    folder = RELEASED / tfls.__version__ / name
    folder.mkdir(parents=True)
    run = RUNS[name]()
    trace = tfls.TraceWriter(folder / "trace.csv") if name == "pickles" else None
    for x, y in BEFORE:
        run.step(x, y)
        if trace:
            trace.write(run.scaler)
    run.save(folder)
    lines = ",\n".join(map(json.dumps, go_on(run)))
    (folder / "facts.json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        add(argument)
