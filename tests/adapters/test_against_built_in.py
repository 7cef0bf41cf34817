"""The same programs under Keras's own wrapper and under ours give the same results.

Whatever is left out of a comparison here is listed in docs/migrating.md.
"""

import contextlib
import inspect
import math
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from frameworks import KERAS_VERSIONS
from keras_models import Kit, X, Y, bits

SETTINGS = {"initial_scale": 8.0, "dynamic_growth_steps": 2}


class Family(Kit):
    """One kind of optimizer, with the two wrappers for it."""

    def __init__(self, name):
        super().__init__(3 if name == "keras3" else 2)
        self.name, self.legacy = name, name == "legacy"
        self.inner = self.optimizers.legacy if self.legacy else self.optimizers
        self.wrappers = (self.keras.mixed_precision.LossScaleOptimizer, self.wrap)

    def adam(self, **options):
        plain = {"jit_compile": False} if self.name == "keras2" else {}
        return self.inner.Adam(0.125, **plain, **options)

    def compare(self, program):
        """What `program` gives, once it has given the same under both wrappers."""
        theirs, ours = (program(wrap) for wrap in self.wrappers)
        assert ours == theirs
        return ours


NAMES = ["keras2", "legacy", *(["keras3"] if 3 in KERAS_VERSIONS else [])]


@pytest.fixture(params=NAMES)
def family(request):
    return Family(request.param)


def inner_state(wrapper):
    variables = wrapper.inner_optimizer.variables
    return bits(variables() if callable(variables) else variables)


def scale_state(wrapper):
    if hasattr(wrapper, "scale_loss"):
        return float(wrapper.dynamic_scale.numpy()), int(wrapper.step_counter.numpy())
    return float(wrapper.loss_scale), int(wrapper.dynamic_counter)


def step(wrapper, loss_fn, weights):
    with tf.GradientTape() as tape:
        scaled = getattr(wrapper, "scale_loss", None) or wrapper.get_scaled_loss
        loss = scaled(loss_fn())
    grads = tape.gradient(loss, weights)
    if not hasattr(wrapper, "scale_loss"):
        grads = wrapper.get_unscaled_gradients(grads)
    wrapper.apply_gradients(zip(grads, weights, strict=True))


@pytest.mark.parametrize("run", [lambda fn: fn, tf.function], ids=["eager", "graph"])
def test_custom_loop_with_sparse_missing_and_overflowing_gradients(family, run):
    def program(wrap):
        weights = [tf.Variable([1.0, 2.0]), tf.Variable(tf.ones([3, 2])), tf.Variable(5.0)]
        # SGD, since Keras 2's wrapper counts skipped steps, and Adam's correction reads the count.
        wrapper = wrap(family.inner.SGD(0.125, momentum=0.5, clipvalue=4.0), **SETTINGS)

        @run
        def train(x):
            loss = lambda: tf.reduce_sum(weights[0] * tf.gather(weights[1], [2])) * x  # noqa: E731
            step(wrapper, loss, weights)

        seen = []
        for x in (1.0, 2.0**125, 3.0, 0.5, 2.0):
            train(tf.constant(x))
            seen.append((bits(weights), inner_state(wrapper)[1:], scale_state(wrapper)))
        return seen

    assert [scale for *_, (scale, _) in family.compare(program)] == [8, 4, 4, 8, 8]


def test_first_step_skipped_leaves_the_same_slots(family):
    def program(wrap):
        weight, wrapper = tf.Variable(1.0), wrap(family.adam(), **SETTINGS)
        step(wrapper, lambda: weight * 2.0**126, [weight])
        return weight.numpy(), inner_state(wrapper)[1:], scale_state(wrapper)

    assert family.compare(program)[2] == (4, 0)


def compiled(family, wrap, eager=True):
    model = family.model()
    model.compile(wrap(family.adam(), **SETTINGS), "mse", run_eagerly=eager)
    return model


def train(model, steps=2):
    for at in range(steps):
        model.train_on_batch(X * (at + 1), Y)
    # Sorted, as a restore creates a legacy optimizer's variables in another order.
    return bits(model.weights), sorted(inner_state(model.optimizer))


def test_fit_with_a_callback_that_sets_the_rate(family):
    def program(wrap):
        model = compiled(family, wrap, eager=False)
        halving = family.keras.callbacks.LearningRateScheduler(lambda _, rate: float(rate) / 2)
        fitted = model.fit(X, Y, 2, epochs=2, shuffle=False, callbacks=[halving], verbose=0)
        return train(model, 0), scale_state(model.optimizer), fitted.history

    assert family.compare(program)[1] == (32, 0)


def root(model):
    return tf.train.Checkpoint(model=model, optimizer=model.optimizer)


def save(model, path):
    if path.endswith("checkpoint"):
        root(model).write(path)
    elif "weights" in Path(path).name:
        model.save_weights(path)
    else:
        model.save(path)


def restore(family, wrap, path, built):
    if Path(path).name.startswith("model"):
        model = family.keras.models.load_model(path)
        model.run_eagerly = True
        return model
    model = compiled(family, wrap)
    if built:
        train(model, 1)
    if path.endswith("checkpoint"):
        root(model).read(path).assert_existing_objects_matched()
    else:
        model.load_weights(path)
    return model


WAYS = [
    *[(name, "checkpoint", built) for name in NAMES for built in (False, True)],
    *[(name, "tf_weights", built) for name in NAMES[:2] for built in (False, True)],
    *[(name, "model.h5", True) for name in NAMES[:2]],
    # In these two, Keras's wrapper loses a legacy optimizer's state, and ours does not.
    *[(n, file, True) for n in NAMES if n != "legacy" for file in ("a.weights.h5", "model.keras")],
]
#: Where Keras's own wrapper does not resume as it was.
LOSSY = [("keras3", "checkpoint", False), ("keras2", "model.h5", True)]


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize(("name", "file", "built"), WAYS)
def test_each_way_of_saving_resumes_with_the_slots(tmp_path, name, file, built):
    family = Family(name)

    def program(wrap):
        model, path = compiled(family, wrap), str(tmp_path / file)
        train(model)
        save(model, path)
        resumed, went_on = train(restore(family, wrap, path, built)), train(model)
        assert resumed == went_on or (wrap is not family.wrap and (name, file, built) in LOSSY)
        return went_on

    family.compare(program)


def test_checkpoints_hold_the_same_but_for_the_scalers_own(family, tmp_path):
    own = ("/loss_scale/", "/scaler/", "/handover/", "_CHECKPOINTABLE")

    def program(wrap):
        model, path = compiled(family, wrap), str(tmp_path / "checkpoint")
        train(model)
        save(model, path)
        reader = tf.train.load_checkpoint(path)
        keys = [key for key, _ in tf.train.list_variables(path) if not any(s in key for s in own)]
        if family.version == 2:
            return {key: np.asarray(reader.get_tensor(key)).tobytes() for key in keys}
        # Keras 3's wrapper has dummy variables, and a list through which it reaches the weights.
        inner = [key for key in keys if "inner_optimizer" in key and "_trainable" not in key]
        return {key: np.asarray(reader.get_tensor(key)).tobytes() for key in inner}

    assert len(family.compare(program)) >= 6


@pytest.mark.parametrize("settings", [SETTINGS, {"dynamic": False, "initial_scale": 4.0}], ids=str)
def test_built_in_config_is_taken(family, settings):
    if family.version == 3 and "dynamic" in settings:
        pytest.skip("Keras 3's wrapper has no static scale")
    theirs = family.wrappers[0](family.adam(clipnorm=2.0), **settings)
    ours = family.wrap.from_config(theirs.get_config())
    assert ours.inner_optimizer.get_config() == theirs.inner_optimizer.get_config()
    assert type(ours.inner_optimizer) is type(theirs.inner_optimizer)
    for name in settings:
        assert getattr(ours, name) == getattr(theirs, name)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("FixedLossScale", {"loss_scale_value": 4}),
        ("DynamicLossScale", {"initial_loss_scale": 4, "increment_period": 3, "multiplier": 2}),
    ],
)
def test_config_of_tensorflow_2_3_is_taken(kind, settings):
    family = Family("legacy")

    def program(wrap):
        wrapper = type(wrap(family.adam())).from_config(
            {
                "optimizer": {"class_name": "SGD", "config": {"learning_rate": 2.0}},
                "loss_scale": {"class_name": kind, "config": settings},
            }
        )
        facts = wrapper.dynamic, wrapper.initial_scale, wrapper.dynamic_growth_steps
        return facts, type(wrapper.inner_optimizer), float(wrapper.lr)

    assert family.compare(program)[0][1] == 4


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(one) for one in value]
    if isinstance(value, tf.IndexedSlices):
        return plain(tf.convert_to_tensor(value))
    return np.asarray(value).tolist() if hasattr(value, "shape") else value


def in_graph(call):
    return lambda wrapper, w: tf.function(lambda: call(wrapper, w))()


def under_tape(call):
    def run(wrapper, w):
        with tf.GradientTape() as tape:
            loss = w * w
        return call(wrapper, loss, [w], tape)

    return run


def discarding(call):
    return lambda wrapper, w: [call(wrapper, w), None][1]


def unscaled(wrapper, w):
    return wrapper.get_unscaled_gradients([wrapper.get_scaled_loss(1.0 * w), None])


def own_values(wrapper, w):
    store = {}
    wrapper.save_own_variables(store)
    step(wrapper, lambda: w * w, [w])
    wrapper.load_own_variables(store)


def working(wrapper):
    """For a method that is broken on Keras's own wrapper, the optimizer inside that."""
    return wrapper if hasattr(wrapper, "scaler") else wrapper.inner_optimizer


def set_weights(wrapper, w):
    working(wrapper).set_weights([np.array(7)] * len(inner_state(wrapper)))


#: A call of each public method, on a wrapper that has taken one step on the weight `w`.
CALLS = {
    "add_slot": lambda o, w: o.add_slot(w, "extra", "ones"),
    "aggregate_gradients": lambda o, w: working(o).aggregate_gradients([(tf.constant(3.0), w)]),
    "apply": lambda o, w: o.apply([o.scale_loss(1.0)], [w]),
    "apply_gradients": lambda o, w: step(o, lambda: w * w, [w]),
    "assign": lambda o, w: o.assign(w, 2.0),
    "assign_add": lambda o, w: o.assign_add(w, 2.0),
    "assign_sub": lambda o, w: o.assign_sub(w, 2.0),
    "build": lambda o, w: o.inner_optimizer.built if hasattr(o, "scale_loss") else o.build([w]),
    "check_finite": lambda o, w: o.check_finite([tf.constant(math.inf), None]),
    "compute_gradients": under_tape(lambda o, *args: o.compute_gradients(*args)),
    "finalize_variable_values": lambda o, w: o.finalize_variable_values([w]),
    "get_gradients": in_graph(lambda o, w: o.get_gradients(w * w, [w])),
    "get_scaled_loss": lambda o, w: [o.get_scaled_loss(w * 1), o.get_scaled_loss(lambda: w * 1)()],
    "get_slot": lambda o, w: o.get_slot(w, "m"),
    "get_slot_names": lambda o, w: o.get_slot_names(),
    "get_unscaled_gradients": unscaled,
    "get_updates": in_graph(discarding(lambda o, w: o.get_updates(w * w, [w]))),
    "get_weights": lambda o, w: o.get_weights(),
    "load_own_variables": own_values,
    "minimize": discarding(under_tape(lambda o, loss, ws, tape: o.minimize(loss, ws, tape=tape))),
    "save_own_variables": own_values,
    "scale_loss": lambda o, w: o.scale_loss(w * 1),
    "set_weights": set_weights,
}
#: These have a test of their own here, or hold the scaler's state too, or are for subclasses.
NOT_COMPARED = {"get_config", "from_config", "inner_optimizer", "variables", "name"} | {
    *("add_variable", "add_variable_from_reference", "add_optimizer_variables", "add_weight"),
    *("update_step", "stateless_apply"),
    "exclude_from_weight_decay",  # The built-in wrappers ignore it, or raise.
}


def test_each_public_attribute_and_method(family):
    def stepped(wrap):
        weight, wrapper = tf.Variable(1.5), wrap(family.adam(), **SETTINGS)
        step(wrapper, lambda: weight * weight, [weight])
        return wrapper, weight

    def use(name, wrap):
        wrapper, weight = stepped(wrap)
        return plain(CALLS[name](wrapper, weight)), weight.numpy(), inner_state(wrapper)

    (theirs, _), (ours, _) = map(stepped, family.wrappers)
    compared = []
    for name in {name for name in dir(theirs) if name[0] != "_"} - NOT_COMPARED:
        with contextlib.suppress(AttributeError):  # Some are broken on Keras's own wrapper.
            expected = getattr(theirs, name)
            compared.append(name)
        if name in compared and inspect.ismethod(expected):
            assert use(name, family.wrap) == use(name, family.wrappers[0]), name
        elif name in compared:
            assert plain(getattr(ours, name)) == plain(expected), name
    assert len(compared) > 15


def test_attributes_that_are_set_reach_the_optimizer(family):
    def program(wrap):
        weight, wrapper = tf.Variable(1.5), wrap(family.adam(), **SETTINGS)
        wrapper.learning_rate = 0.5
        if family.version == 2:
            wrapper.iterations = counter = tf.Variable(40, dtype=tf.int64)
            wrapper.lr = 0.25
            assert wrapper.iterations is counter
        if family.legacy:
            wrapper.beta_1, wrapper.clipvalue = 0.5, 0.125
        step(wrapper, lambda: weight * weight, [weight])
        return weight.numpy(), int(wrapper.iterations.numpy()), inner_state(wrapper)

    family.compare(program)


def test_legacy_minimize_takes_a_seed_a_name_and_a_nest():
    family = Family("legacy")

    def program(wrap):
        weight, wrapper = tf.Variable([1.0, 2.0]), wrap(family.inner.SGD(1.0), **SETTINGS)
        wrapper.minimize(lambda: weight * 2, {"w": weight}, tf.constant([1.0, 4.0]), "step")
        return weight.numpy().tolist()

    assert family.compare(program) == [-1, -6]


@pytest.mark.parametrize("run", [lambda fn: fn, tf.function], ids=["eager", "graph"])
@pytest.mark.parametrize("name", NAMES[:2])
def test_aggregator_runs_once_and_its_overflow_is_skipped(name, run):
    family = Family(name)

    def narrow(pairs):
        return [(tf.cast(tf.cast(grad, tf.float16) * 2, tf.float32), v) for grad, v in pairs]

    class Narrowing(family.optimizers.SGD):
        def aggregate_gradients(self, pairs):
            return narrow(pairs)

    def program(wrap):
        inner = family.inner.SGD(1.0, gradient_aggregator=narrow) if family.legacy else None
        weights, wrapper = [tf.Variable(1.0), tf.Variable(1.0)], wrap(inner or Narrowing(1.0))
        train = run(lambda x: step(wrapper, lambda: weights[1] * x, weights))
        for x in (1e5, 2.0):
            train(tf.constant(x))
        return plain(weights), scale_state(wrapper)

    assert family.compare(program) == ([1, -3], (2**14, 1))
