"""Each way of adding loss scaling, with the containers that it has."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf
from frameworks import DEFAULT_KERAS, HAS_ESTIMATOR, adapter_of, keras_of
from saved_runs import (
    RULES,
    RewrittenRun,
    RewrittenSessionRun,
    Run,
    SaverRun,
    batches,
    loss_of,
    new_weight,
    values_of,
)

import tf_lossscale as tfls

v1, keras = tf.compat.v1, tf.keras
RULE = RULES["backoff"]
OF_THIS_KERAS = ("state_tree",) if DEFAULT_KERAS == 3 else ("model.h5", "saved_model")


class RewriteWithOptimizer(RewrittenRun):
    """The checkpoint is the one that the loop had before scaling."""

    def build(self):
        return super().build()[0], {}


class Registered:
    def train(self, start, stop):
        with tfls.enable_graph_rewrite(self.scaler):
            return super().train(start, stop)


class RegisteredLoop(Registered, RewrittenRun):
    def build(self):
        return self.plain_step(), {}


class EstimatorRun:
    containers, session = ("model_dir",), None

    def __init__(self, rule, restore_from=None):
        self.rule, self.folder, self.scaler = rule, restore_from, tfls.LossScaler(rule)

    @staticmethod
    def model_fn(features, labels, mode):
        loss = loss_of(new_weight(), features, labels)
        train_op = v1.train.AdamOptimizer(0.01).minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, None, loss, train_op)

    def train(self, start, stop):
        model_fn = tfls.v1.rewrite_model_fn(self.model_fn, self.rule)
        estimator = tf.estimator.Estimator(model_fn, self.folder)
        data = tuple(map(np.stack, zip(*batches()[start:stop], strict=True)))
        estimator.train(lambda: tf.data.Dataset.from_tensor_slices(data))
        self.folder = estimator.model_dir
        values = {
            name: estimator.get_variable_value(name) for name in estimator.get_variable_names()
        }
        self.scaler.state.load({name.removeprefix("loss_scaler/"): values[name] for name in values})
        return {"state": values_of(values, lambda value: value)}

    def save(self, path):
        return str(shutil.copytree(self.folder, path))


class KerasRun(Run):
    """A model in one of Keras's containers, which the end of the path tells."""

    containers = ("model.keras", "only.weights.h5", "checkpoint", *OF_THIS_KERAS)
    version = DEFAULT_KERAS

    def __init__(self, rule, restore_from=None):
        self.keras, self.adapter, self.rule = keras_of(self.version), adapter_of(self.version), rule
        path = restore_from if isinstance(restore_from, str) else ""
        if path.endswith(("model.keras", "model.h5", "saved_model")):
            self.model, self.rule = self.keras.models.load_model(path), None
        elif path.endswith("state_tree"):
            config, tree = pickle.loads(Path(path).read_bytes())
            self.model, self.rule = self.keras.saving.deserialize_keras_object(config), None
            self.model.set_state_tree(tree)
        else:
            self.model = self.new_model() if path or not restore_from else restore_from
        if path.endswith("early.weights.h5"):
            self.model.load_weights(path)
        self.scaler, self.step = self.add_scaling(), self.model.train_on_batch
        if path.endswith("only.weights.h5"):
            self.load_weights(path)
        elif path.endswith("checkpoint"):
            self.checkpoint().read(path)

    def new_model(self):
        model = self.keras.Sequential([self.keras.Input([2]), *layers(self.keras)], name="model")
        model.compile(self.new_optimizer(), "mse")
        return model

    def new_optimizer(self):
        return self.keras.optimizers.Adam(0.01, name="adam")

    def load_weights(self, path):
        self.model.load_weights(path)

    def checkpoint(self):
        return tf.train.Checkpoint(model=self.model, optimizer=self.model.optimizer)

    def save(self, path):
        if path.endswith("checkpoint"):
            self.checkpoint().write(path)
        elif path.endswith("weights.h5"):
            self.model.save_weights(path)
        elif path.endswith("state_tree"):
            config = self.keras.saving.serialize_keras_object(self.model)
            Path(path).write_bytes(pickle.dumps((config, self.model.get_state_tree("numpy_array"))))
        else:
            self.model.save(path)
        return path

    def state(self):
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        slots = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
        # Keras names a loaded layer's variables anew, and these two stand for lists of names.
        own = {k: v for k, v in self.scaler.state.by_name.items() if not k.endswith("_names")}
        return values_of([*self.model.trainable_weights, *slots, own])


def layers(keras):
    start = keras.initializers.Constant(0.5)
    dense = keras.layers.Dense(2, None, False, start, dtype="mixed_float16", name="dense")
    return dense, keras.layers.Activation("linear", dtype="float32", name="widen")


class Wrapper(KerasRun):
    def new_optimizer(self):
        return self.adapter.LossScaleOptimizer(super().new_optimizer(), self.rule)

    def add_scaling(self):
        return self.model.optimizer.scaler


class Keras2Wrapper(Wrapper):
    containers, version = ("model.keras",), 2


class RewrittenModel(KerasRun):
    containers = (*KerasRun.containers, "early.weights.h5")

    def add_scaling(self):
        return self.adapter.rewrite_model(self.model, self.rule)


class RewrittenLegacy(RewrittenModel):
    containers, version = ("model.keras",), 2

    def new_optimizer(self):
        return self.keras.optimizers.legacy.Adam(0.01)


class PlainOptimizer(KerasRun):
    """Keras itself loads an optimizer that no wrapper or `rewrite_model` has a hand in."""

    def load_weights(self, path):
        self.model.optimizer.build(self.model.trainable_variables)
        super().load_weights(path)


class RegisteredModel(Registered, PlainOptimizer):
    def add_scaling(self):
        return tfls.LossScaler(RULE)


class Net(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense, self.widen = layers(keras)

    def call(self, x):
        return self.widen(self.dense(x))


@keras.utils.register_keras_serializable("tests")
class NetWithRewrittenStep(Net):
    @tfls.rewrite(scaler=RULE)
    def train_step(self, data):
        return super().train_step(data)


@keras.utils.register_keras_serializable("tests")
class NetWithScaler(Net):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.scaler = tfls.LossScaler(RULE)

    def train_step(self, data):
        def loss():
            return tf.reduce_mean(tf.square(self(data[0]) - data[1]))

        return {"loss": self.scaler.minimize(self.optimizer, loss, self.trainable_weights)[0]}


class Method(PlainOptimizer):
    # An `.h5` file cannot hold a subclass.
    containers = tuple(name for name in KerasRun.containers if name != "model.h5")
    net = NetWithRewrittenStep

    def new_model(self):
        model = self.net(name="model")
        model(batches()[0][0])
        model.compile(self.new_optimizer(), "mse")
        return model

    def add_scaling(self):
        return self.model.train_step.scaler


class Attribute(Method):
    net = NetWithScaler

    def add_scaling(self):
        return self.model.scaler


WAYS = {
    **{f"scaler-{name}": (Run, rule) for name, rule in RULES.items()},
    "rewrite-with_its_step": (RewrittenRun, RULES["tolerance"]),
    "rewrite": (RewriteWithOptimizer, RULES["log_max"]),
    "enable_graph_rewrite": (RegisteredLoop, RULES["step_counting"]),
    "v1_wrapper": (SaverRun, RULES["log_max"]),
    "rewrite_graph": (RewrittenSessionRun, RULES["adaptive"]),
    "wrapper": (Wrapper, RULES["log_max"]),
    "wrapper-keras_2": (Keras2Wrapper, RULES["adaptive"]),
    "rewrite_model": (RewrittenModel, RULES["log_max"]),
    "rewrite_model-legacy": (RewrittenLegacy, RULES["tolerance"]),
    "enable_graph_rewrite-fit": (RegisteredModel, RULE),
    "rewritten_method": (Method, RULE),
    "scaler_in_attribute": (Attribute, RULE),
    **({"rewrite_model_fn": (EstimatorRun, RULE)} if HAS_ESTIMATOR else {}),
}
