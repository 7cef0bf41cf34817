"""The ways into the library, each driven as its users would, behind one interface."""

import contextlib
import dataclasses
import functools
import types

import field_problems
import numpy as np
import tensorflow as tf
from frameworks import DEFAULT_KERAS, adapter_of, keras_of

import tf_lossscale as tfls
from tf_lossscale.scaler import scalers_in
from tf_lossscale.step.replicas import copies_of

v1 = tf.compat.v1


@dataclasses.dataclass
class Step:
    """What a step left behind. `slots` is all of the optimizers' state, without `global_step`."""

    weights: dict
    slots: list
    statistics: list
    reports: list
    amax: float | None

    @property
    def report(self):
        return self.reports[0]

    @property
    def w(self):
        return np.concatenate([value.ravel() for value in self.weights.values()]).tolist()

    @property
    def bits(self):
        return [np.asarray(value).tobytes() for value in [*self.weights.values(), *self.slots]]


def observe(read, weights, slots, statistics, scalers, session=None):
    amax = scalers and tfls.summary_values(scalers[0], session=session).get("loss_scale/amax")
    reports = [scaler.report(session) for scaler in scalers]
    return Step(*read((weights, slots, statistics)), reports, amax)


def tape_gradient(gradient):
    """`net.gradient`, from a function of a tape, a result and a source."""

    def inner(fn, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = fn(x)
        return gradient(tape, result, x)

    return inner


plain_gradient = tape_gradient(tf.GradientTape.gradient)


@dataclasses.dataclass
class Entry:
    """One model, trained through one entry point.

    Attributes:
        optimizer: `kind` ("sgd" or "adamw"), `learning_rate`, `schedule`, `use_ema`, `accumulate`
            and Keras's clipping arguments.
        options: The scaler's keywords.
        scaled: False trains the same model without the library.
        inner: Changes the optimizer before the entry point gets it.
        forgetful: Whether the user's step takes gradients of the plain loss.
        observed: The steps, from 1, that `train` returns; all if empty.
        rewritten: Whether the graph rewrite is run over the entry point's result.
    """

    directory: object
    problem: object
    rule: object = None
    optimizer: dict = dataclasses.field(default_factory=dict)
    options: dict = dataclasses.field(default_factory=dict)
    scaled: bool = True
    jit: bool = False
    protect: bool = False
    ref_variables: bool = False
    inner: object = None
    forgetful: bool = False
    rewritten: bool = False
    observed: tuple = ()

    keras_version = None
    scales_by_itself = True
    has_a_scaler_for_each_optimizer = True

    def __post_init__(self):
        self.graphs, self.count = [], 0
        self.directory.mkdir(exist_ok=True)
        self.start()

    def record(self, seen, observe):
        self.count += 1
        if not self.observed or self.count in self.observed:
            seen.append(observe())

    def new_optimizer(self):
        optimizer = self.bare_optimizer(**self.optimizer)
        return self.inner(optimizer) if self.inner else optimizer


@functools.cache
def keras_classes(version):
    keras = keras_of(version)

    @keras.saving.register_keras_serializable(package="field_cases")
    class Net(keras.Model):
        """Its output is its loss, so that Keras's own training step can run it."""

        def __init__(self, problem):
            super().__init__(name="net")
            self.problem = getattr(field_problems, problem)()
            self.tools = types.SimpleNamespace(w={}, gradient=plain_gradient, graphs=[], step=None)
            self.by_name, self.mean_loss = {}, keras.metrics.Mean("loss")
            for name, value in self.problem.initial:
                self.by_name[name] = self.add_weight(
                    name=name, shape=value.shape, dtype=value.dtype.name, initializer="zeros"
                )
                self.by_name[name].assign(value)
                self.tools.w[name] = copies_of(self.by_name[name])[0]
            if self.problem.batch_norm:
                self.norm = keras.layers.BatchNormalization(center=False, scale=False)
                self.norm.build((None, 1))
                self.tools.normalize = lambda x: self.norm(x, training=True)
            self.built = True

        def get_config(self):
            return {"problem": type(self.problem).__name__}

        @classmethod
        def from_config(cls, config):
            return cls(**config)

        @tf.autograph.experimental.do_not_convert
        def call(self, x, training=None):
            self.tools.graphs.append(v1.get_default_graph())
            return self.problem.players()[0][0](self.tools, x)

        def compute_loss(self, x=None, y=None, y_pred=None, *args, **kwargs):
            return y_pred

        def compute_metrics(self, x=None, y=None, y_pred=None, *args, **kwargs):
            if y_pred is None:
                return {"loss": tf.zeros([])}
            self.mean_loss.update_state(y_pred)
            return {"loss": self.mean_loss.result()}

        @property
        def metrics(self):
            return [self.mean_loss]

        @tf.autograph.experimental.do_not_convert
        def train_step(self, data):
            if self.tools.step is None:
                return super().train_step(data)
            self.tools.step(data)
            return self.compute_metrics()

    class Accumulating(keras.optimizers.SGD):
        """What users of Keras 2 write in place of `gradient_accumulation_steps`."""

        def build(self, variables):
            super().build(variables)
            if not hasattr(self, "sums"):
                self.sums = [self.add_variable_from_reference(v, "sum") for v in variables]

        def update_step(self, gradient, variable):
            sum_ = self.sums[self._index_dict[self._var_key(variable)]]
            accumulate(sum_, gradient, variable, self.iterations)

    return Net, Accumulating


def accumulate(sum_, gradient, variable, count):
    """Subtracts the mean of every four gradients."""
    due, new = tf.equal(count % 4, 3), sum_ + gradient
    return tf.group(
        variable.assign_sub(tf.where(due, new / 4, 0.0)), sum_.assign(tf.where(due, 0.0, new))
    )


class EagerEntry(Entry):
    """A Keras model and optimizer, trained by `fit` or by a loop."""

    keras_version = DEFAULT_KERAS
    always_fits = False

    @property
    def keras(self):
        return keras_of(self.keras_version)

    def bare_optimizer(self, kind="sgd", learning_rate=1.0, schedule=False, accumulate=False, **kw):
        optimizers = self.keras.optimizers
        if schedule:
            learning_rate = optimizers.schedules.ExponentialDecay(learning_rate, 1, 0.5)
        if accumulate and self.keras_version == 2:
            return keras_classes(2)[1]()
        if accumulate:
            kw["gradient_accumulation_steps"] = 4
        return {"sgd": optimizers.SGD, "adamw": optimizers.AdamW}[kind](learning_rate, **kw)

    def wrap(self, optimizer, *args, **kwargs):
        return adapter_of(self.keras_version).LossScaleOptimizer(optimizer, *args, **kwargs)

    def built_in(self, optimizer):
        return self.keras.mixed_precision.LossScaleOptimizer(optimizer)

    def start(self):
        self.model = keras_classes(self.keras_version)[0](type(self.problem).__name__)
        self.graphs = self.model.tools.graphs
        self.protected = self.model.non_trainable_variables if self.protect else ()
        self.optimizers, self.scalers, steps = [], [], []
        for loss, names in self.problem.players():
            variables = [self.model.by_name[name] for name in names]
            make = self.player if self.scaled else self.bare_player
            optimizer, scaler, step = make(self.loss_of(loss), variables)
            self.optimizers.append(optimizer)
            self.scalers += [scaler] if scaler else []
            steps.append(step)

        def step(x):
            return [one(x) for one in steps]

        self.step = tfls.rewrite(step) if self.rewritten else step
        self.function = tf.function(lambda x: self.step(x), jit_compile=self.jit, autograph=False)
        if not self.always_fits or len(steps) > 1 or self.forgetful or self.rewritten:
            self.model.tools.step = self.step
        self.compile()

    def compile(self, **options):
        self.model.compile(self.optimizers[0], jit_compile=self.jit, **options)

    def loss_of(self, loss):
        def of_batch(x):
            self.graphs.append(v1.get_default_graph())
            return loss(self.model.tools, x)

        return of_batch

    def plain_step(self, optimizer, loss_fn, variables):
        """The step of Keras's guides, which lets a wrapper scale."""

        @tf.autograph.experimental.do_not_convert
        def step(x):
            with tf.GradientTape() as tape:
                loss = target = loss_fn(x)
                if self.keras_version == 3 and not self.forgetful:
                    target = optimizer.scale_loss(loss)
            if self.keras_version == 3 or self.forgetful:
                grads = tape.gradient(target, variables)
                optimizer.apply_gradients(zip(grads, variables, strict=True))
            else:
                optimizer.minimize(loss, variables, tape=tape)
            return loss

        return step

    def bare_player(self, loss_fn, variables):
        optimizer = self.new_optimizer()
        return optimizer, None, self.plain_step(optimizer, loss_fn, variables)

    def observe(self):
        inner = [getattr(one, "inner_optimizer", one) for one in self.optimizers]
        return observe(
            lambda nest: tf.nest.map_structure(lambda variable: np.array(variable.numpy()), nest),
            {name: self.model.tools.w[name] for name, _ in self.problem.initial},
            [variable for optimizer in inner for variable in optimizer.variables],
            list(self.model.norm.variables) if self.problem.batch_norm else [],
            self.scalers,
        )

    def session(self):
        """The context in which steps are traced and run."""
        return contextlib.nullcontext()

    def train(self, batches, **options):
        with self.session():
            return self._train(batches, **options)

    def _train(self, batches, *, callbacks=(), epochs=1, steps_per_execution=1):
        batches, seen = np.float32(batches), []
        if not (self.always_fits or callbacks or steps_per_execution > 1):
            for x in batches:
                self.function(x)
                self.record(seen, self.observe)
            return seen
        if steps_per_execution > 1:
            self.compile(steps_per_execution=steps_per_execution)
        recorder = self.keras.callbacks.LambdaCallback()
        recorder.on_train_batch_end = lambda batch, logs: self.record(seen, self.observe)
        self.model.fit(
            tf.data.Dataset.from_tensor_slices(batches),
            epochs=epochs,
            callbacks=[recorder, *callbacks],
            shuffle=False,
            verbose=0,
        )
        return seen

    def checkpoint(self):
        extra = {"scaler": self.scalers[0]} if self.scaled and not self.always_fits else {}
        return tf.train.Checkpoint(w=self.model.tools.w["w"], optimizer=self.optimizers[0], **extra)

    def save(self, *, whole_model=False):
        self.checkpoint().write(str(self.directory / "checkpoint"))

    def load(self, *, whole_model=False):
        self.checkpoint().read(str(self.directory / "checkpoint")).expect_partial()

    def export(self):
        """The model, its optimizer and the training step that has already run."""
        root, path = self.checkpoint(), str(self.directory / "export")
        root.train = self.function
        signature = [tf.TensorSpec([2], name="x")]
        root.serve = tf.function(self.loss_of(self.problem.loss), input_signature=signature)
        tf.saved_model.save(root, path, signatures=root.serve)
        return path


class Minimize(EagerEntry):
    def player(self, loss_fn, variables):
        optimizer, scaler = self.new_optimizer(), tfls.LossScaler(self.rule, **self.options)
        self.model.tools.gradient = tape_gradient(lambda *args: scaler.gradient(*args)[0])

        def step(x):
            loss = functools.partial(loss_fn, x)
            return scaler.minimize(optimizer, loss, variables, protect=self.protected)[0]

        return optimizer, scaler, step


class Rewrite(EagerEntry):
    def player(self, loss_fn, variables):
        optimizer, _, step = self.bare_player(loss_fn, variables)
        scaler = tfls.LossScaler(self.rule, **self.options)
        step = tfls.rewrite(step, scaler, protect=self.protected, loss=lambda loss: loss)
        return optimizer, scaler, step


class Registered(EagerEntry):
    has_a_scaler_for_each_optimizer = False

    def player(self, loss_fn, variables):
        optimizer, _, step = self.bare_player(loss_fn, variables)
        return optimizer, None if self.scalers else tfls.LossScaler(self.rule, **self.options), step

    def session(self):
        if not self.scaled:
            return super().session()
        return tfls.enable_graph_rewrite(self.scalers[0], protect=self.protected)


class KerasFiles:
    """An entry whose whole model is saved in a `.keras` file."""

    def save(self, *, whole_model=False):
        return self.model.save(str(self.directory / "net.keras")) if whole_model else super().save()

    def load(self, *, whole_model=False):
        if not whole_model:
            return super().load()
        self.model = self.keras.models.load_model(str(self.directory / "net.keras"))
        self.scalers = [self.loaded_scaler()]
        self.optimizers = [self.model.optimizer]

    def export(self):
        path = str(self.directory / "export")
        if self.keras_version == 3:
            self.model.export(path, input_signature=[tf.TensorSpec([2], name="x")], verbose=False)
        else:
            self.model(tf.zeros([2]))
            self.model.save(path, save_format="tf")
        return path


class RewriteModel(KerasFiles, EagerEntry):
    always_fits = True
    has_a_scaler_for_each_optimizer = False

    def player(self, loss_fn, variables):
        return self.bare_player(loss_fn, variables)

    def start(self):
        super().start()
        if self.scaled:
            self.scalers = [self.loaded_scaler(self.rule, protect=self.protected, **self.options)]
            self.optimizers[0] = self.model.optimizer
            self.function = tf.function(self.model.train_step, autograph=False)

    def loaded_scaler(self, *args, **options):
        return adapter_of(self.keras_version).rewrite_model(self.model, *args, **options)

    def train(self, batches, *, callbacks=(), **options):
        monitors = [adapter_of(self.keras_version).LossScaleMonitor(on_stall="warn")] * self.scaled
        return super().train(batches, callbacks=[*callbacks, *monitors], **options)


class KerasWrapper(KerasFiles, EagerEntry):
    always_fits = True
    scales_by_itself = False

    def player(self, loss_fn, variables):
        wrapper = self.wrap(self.new_optimizer(), self.rule, protect=self.protected, **self.options)
        self.model.tools.gradient = functools.partial(self.inner_gradient, wrapper)
        return wrapper, wrapper.scaler, self.plain_step(wrapper, loss_fn, variables)

    def loaded_scaler(self):
        return self.model.optimizer.scaler


class Keras3(KerasWrapper):
    keras_version = 3
    scale_call = "scale_loss"

    def inner_gradient(self, wrapper, fn, x):
        return tape_gradient(lambda *args: wrapper.scaler.gradient(*args)[0])(fn, x)


class Keras2(KerasWrapper):
    keras_version = 2
    scale_call = "get_scaled_loss"

    def inner_gradient(self, wrapper, fn, x):
        scaled = plain_gradient(lambda x: wrapper.get_scaled_loss(fn(x)), x)
        return wrapper.get_unscaled_gradients([scaled])[0]


class AdamW(v1.train.AdamOptimizer):
    def _resource_apply_dense(self, grad, var):
        with tf.control_dependencies([var.assign_sub(var / 128)]):
            return super()._resource_apply_dense(grad, var)


class AccumulatingV1(v1.train.GradientDescentOptimizer):
    def _create_slots(self, variables):
        for variable in variables:
            self._zeros_slot(variable, "sum", "sum")
            self._get_or_make_slot(variable, tf.zeros_like(variable, tf.int64), "count", "count")

    def _resource_apply_dense(self, grad, var):
        count = self.get_slot(var, "count")
        with tf.control_dependencies([accumulate(self.get_slot(var, "sum"), grad, var, count)]):
            return count.assign_add(tf.ones_like(count)).op


def clipped(grads, clipnorm=None, global_clipnorm=None, clipvalue=None, **_):
    if global_clipnorm:
        return tf.clip_by_global_norm(grads, global_clipnorm)[0]
    if clipnorm:
        return [tf.clip_by_norm(grad, clipnorm) for grad in grads]
    return [tf.clip_by_value(g, -clipvalue, clipvalue) for g in grads] if clipvalue else grads


class Recorder(v1.train.SessionRunHook):
    def __init__(self, entry):
        self.entry, self.seen = entry, []

    def after_run(self, context, values):
        session = context.session
        scalers = scalers_in(session.graph)
        watched = self.entry.watched
        self.entry.record(self.seen, lambda: observe(session.run, *watched, scalers, session))


class GraphEntry(Entry):
    """A `model_fn`. Each call of `train` builds a graph and resumes from the model directory."""

    wraps = True
    scale_call = "compute_gradients"
    wrap = staticmethod(lambda *args, **kwargs: tfls.v1.LossScaleOptimizer(*args, **kwargs))

    def bare_optimizer(self, kind="sgd", learning_rate=1.0, schedule=False, accumulate=False, **_):
        if schedule:
            first = learning_rate

            def learning_rate():
                return first * 0.5 ** tf.cast(v1.train.get_global_step(), tf.float32)

        sgd = AccumulatingV1 if accumulate else v1.train.GradientDescentOptimizer
        return {"sgd": sgd, "adamw": AdamW}[kind](learning_rate)

    def built_in(self, optimizer):
        return v1.mixed_precision.MixedPrecisionLossScaleOptimizer(optimizer, "dynamic")

    def start(self):
        self.statistics, self.wrappers = [], None
        if self.wraps and self.scaled:
            protect = (lambda: self.statistics) if self.protect else ()
            self.wrappers = [
                self.wrap(self.new_optimizer(), self.rule, protect=protect, **self.options)
                for _ in self.problem.players()
            ]

    def net(self):
        def variable(name, value):
            initial = value if value.any() else tf.zeros(value.shape, value.dtype)
            return v1.Variable(initial, name=name, use_resource=not self.ref_variables)

        weights = {name: variable(name, value) for name, value in self.problem.initial}
        net = types.SimpleNamespace(w=weights, gradient=lambda fn, x: tf.gradients(fn(x), x)[0])
        if self.problem.batch_norm:
            layer = keras_of(2).layers.BatchNormalization(center=False, scale=False)
            layer.build((None, 1))
            self.statistics = layer.variables

            def normalize(x):
                y = layer(x, training=True)
                v1.get_collection_ref(v1.GraphKeys.UPDATE_OPS).extend(layer.updates)
                return y

            net.normalize = normalize
        return net

    def training(self, net, x):
        """The first loss, and the train op."""
        self.graphs.append(v1.get_default_graph())
        step, losses, ops = v1.train.get_or_create_global_step(), [], []
        before = set(v1.global_variables())
        for at, (loss_fn, names) in enumerate(self.problem.players()):
            optimizer = self.wrappers[at] if self.wrappers else self.new_optimizer()
            if self.wrappers:
                net.gradient = lambda fn, x, o=optimizer: o.compute_gradients(fn(x), [x])[0][0]
            variables = [net.w[name] for name in names]
            with tf.xla.experimental.jit_scope() if self.jit else contextlib.nullcontext():
                losses.append(loss_fn(net, x))
                if self.forgetful:
                    grads = tf.gradients(losses[-1], variables)
                else:
                    grads = [grad for grad, _ in optimizer.compute_gradients(losses[-1], variables)]
            pairs = zip(clipped(grads, **self.optimizer), variables, strict=True)
            ops.append(optimizer.apply_gradients(pairs, None if at else step))
        if self.optimizer.get("use_ema"):
            with tf.control_dependencies(ops):
                ops = [v1.train.ExponentialMovingAverage(0.5).apply(list(net.w.values()))]
        ours = {v for scaler in scalers_in(x.graph) for v in scaler.variables}
        slots = [v for v in v1.global_variables() if v not in before | ours]
        self.watched = (net.w, slots, self.statistics)
        train_op = tf.group(ops, v1.get_collection(v1.GraphKeys.UPDATE_OPS))
        return losses[0], tfls.v1.rewrite_graph(train_op).train_op if self.rewritten else train_op

    def hooks(self, recorder):
        return [recorder, *[tfls.v1.LossScaleHook(on_stall="warn")] * self.scaled]

    def save(self, *, whole_model=False):
        """Training has saved already."""

    def load(self, *, whole_model=False):
        """Training will restore."""


class V1InSession(GraphEntry):
    scales_by_itself = False

    def train(self, batches, steps_per_execution=1):
        recorder, batches = Recorder(self), np.float32(batches)
        with tf.Graph().as_default():
            x = v1.placeholder(tf.float32, batches.shape[1:])
            _, train_op = self.training(self.net(), x)
            scaffold, directory = v1.train.Scaffold(), str(self.directory)
            creator = v1.train.ChiefSessionCreator(scaffold, checkpoint_dir=directory)
            with v1.train.MonitoredSession(creator, self.hooks(recorder)) as session:
                for batch in batches:
                    session.run(train_op, {x: batch})
                raw = session.run_step_fn(lambda step_context: step_context.session)
                scaffold.saver.save(raw, f"{directory}/model", write_meta_graph=False)
        return recorder.seen

    @contextlib.contextmanager
    def restored(self):
        with tf.Graph().as_default(), v1.Session() as session:
            x, net = v1.placeholder(tf.float32, [2]), self.net()
            loss = self.training(net, x)[0]
            v1.train.Saver().restore(session, tf.train.latest_checkpoint(self.directory))
            yield session, x, loss

    def evaluate(self, batch):
        with self.restored() as (session, x, loss):
            return session.run(loss, {x: batch})

    def export(self):
        path = str(self.directory / "export")
        with self.restored() as (session, x, loss):
            v1.saved_model.simple_save(session, path, {"x": x}, {"loss": loss})
        return path


class RewriteGraph(V1InSession):
    wraps = False
    scales_by_itself = True
    has_a_scaler_for_each_optimizer = False

    def training(self, net, x):
        loss, train_op = super().training(net, x)
        if self.scaled:
            protect = self.statistics if self.protect else ()
            rewritten = tfls.v1.rewrite_graph(train_op, self.rule, protect=protect, **self.options)
            train_op = rewritten.train_op
        return loss, train_op


class V1InEstimator(GraphEntry):
    scales_by_itself = False

    def model_fn(self, features, mode):
        net, x = self.net(), features["x"]
        if mode == "infer":
            return tf.estimator.EstimatorSpec(mode, predictions=self.problem.loss(net, x))
        loss, train_op = self.training(net, x)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    def start(self):
        super().start()
        model_fn = self.model_fn
        if self.scaled and not self.wraps:
            protect = (lambda: self.statistics) if self.protect else ()
            model_fn = tfls.v1.rewrite_model_fn(
                model_fn, self.rule, protect=protect, **self.options
            )
        config = tf.estimator.RunConfig(
            str(self.directory),
            save_summary_steps=0,
            log_step_count_steps=None,
            checkpoint_save_graph_def=False,
        )
        self.estimator = tf.estimator.Estimator(model_fn, config=config)

    @staticmethod
    def endless(batches):
        return lambda: tf.data.Dataset.from_tensor_slices({"x": np.float32(batches)}).repeat()

    def train(self, batches, steps_per_execution=1):
        recorder = Recorder(self)
        self.estimator.train(self.endless(batches), self.hooks(recorder), steps=len(batches))
        return recorder.seen

    def evaluate(self, batch):
        return self.estimator.evaluate(self.endless([batch]), steps=1)["loss"]

    def export(self):
        def receiver():
            x = {"x": v1.placeholder(tf.float32, [2])}
            return tf.estimator.export.ServingInputReceiver(x, x)

        return self.estimator.export_saved_model(str(self.directory / "export"), receiver).decode()


class RewriteModelFn(V1InEstimator):
    wraps = False
    scales_by_itself = True
    has_a_scaler_for_each_optimizer = False


def resume(kind, settings, batches):
    """Loads a run and goes on, in whatever process calls this."""
    entry = kind(**settings)
    entry.load(whole_model=True)
    return entry.train(batches)
