"""`rewrite_model`, for both Keras versions.

The model keeps its class, which is what a saved file names. It gets attributes that stand before
its methods `compile`, `fit`, `make_train_function` and `train_step`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import tensorflow as tf

from tf_lossscale._tf import patches
from tf_lossscale._tf.keras_models import is_compiled
from tf_lossscale._tf.keras_saving import check_files_are_visited
from tf_lossscale._types import BuiltInWrapper, Listing, Model
from tf_lossscale.adapters.files.loading import saved_scaler
from tf_lossscale.adapters.files.note import FLAGS, reading
from tf_lossscale.adapters.files.writing import ModelFiles
from tf_lossscale.adapters.importing import take_over_if_usable
from tf_lossscale.adapters.keras_wrapper import choose_rule
from tf_lossscale.adapters.model import optimizers
from tf_lossscale.adapters.model.step import ScaledStep
from tf_lossscale.config import RuleLike
from tf_lossscale.diagnosis.program import MODEL_AUTOCAST, MODEL_SCALER
from tf_lossscale.graph_rewrite.rewriter import check_autocast
from tf_lossscale.rules import Backoff
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step.options import check_options
from tf_lossscale.step.protection import protected_variables

DOC = """Adds loss scaling to a compiled model, in place, and returns its `LossScaler`.

    `fit` and `train_on_batch` then run the model's `train_step` through `tf_lossscale.rewrite`.
    A bad batch leaves the model as it was, a stall raises `StalledError`, and the model's files
    hold the scaler. Compiling again keeps all this.

    >>> dense = keras.layers.Dense(1, dtype="mixed_float16")
    >>> model = keras.Sequential([keras.Input((1,)), dense])
    >>> model.compile("sgd", "mse")
    >>> scaler = rewrite_model(model, tfls.Backoff(initial_scale=1024))
    >>> x = tf.constant([[1.0], [float("nan")]])
    >>> model.fit(x, x, batch_size=1, verbose=0).history["skipped_steps"]
    [1]

    Args:
        model: A compiled Keras model, built or not. Keras's own wrapper is taken off.
        rule: A `Rule`, a preset's name or a number (a static scale). The default is the rule
            that a loaded model was saved with, and otherwise `Backoff()`.
        **options: `LossScaler`'s keywords, and `protect`, `advance` and `autocast` as for
            `rewrite`. The model's own state needs no `protect`.
    """

_EAGER = (
    "rewrite_model edits the traced step, so it cannot scale a model with run_eagerly=True. "
    "Compile without that, or leave rewrite_model out and use LossScaleOptimizer, which runs "
    "eagerly."
)


def rewrite_model(
    keras: ModuleType, logs_type: type, model: Model, rule: RuleLike, options: Any
) -> LossScaler:
    """See `DOC`. All that can be refused is checked before the model is changed."""
    _check(keras, model)
    note, values = saved_scaler(model)
    if note is not None:
        options = {**note.options, **options}
    protect = options.pop("protect", ())
    for_rewrite = {name: options.pop(name) for name in ("advance",) if name in options}
    flags = {name: options.pop(name) for name in FLAGS if name in options}
    check_options(**options)
    check_autocast(flags.get("autocast", False))
    for variables in (protect, *for_rewrite.values()):
        if not callable(variables):
            protected_variables(variables)
    wrappers = [one for one in optimizers.optimizers_of(model) if optimizers.is_built_in(one)]
    if rule is None:
        rule = note.make_rule() if note else _chosen_rule(wrappers)
    with model.distribute_strategy.scope():
        scaler = LossScaler(rule, **options)
    trained = [state for state in map(optimizers.trained_state, wrappers) if state]

    files = ModelFiles(keras, model, scaler, flags)
    if values:
        with reading():
            scaler.state.load(values)
    elif trained:
        take_over_if_usable(scaler, min(trained, key=lambda state: state.scale))
    files.install()
    _ScaledModel(keras, logs_type, model, scaler, protect, for_rewrite | flags).install()
    return scaler


def _check(keras: ModuleType, model: Model) -> None:
    if not isinstance(model, keras.Model):
        kind = type(model)
        raise TypeError(
            f"model must be a {keras.__name__}.Model, but is a {kind.__module__}.{kind.__name__}. "
            "tf_lossscale.keras is for Keras 3 and tf_lossscale.tf_keras for Keras 2."
        )
    if not tf.executing_eagerly():
        raise ValueError(
            "rewrite_model must be called outside any graph. In a TensorFlow 1 graph use "
            "tf_lossscale.v1.rewrite_model_fn or v1.rewrite_graph."
        )
    if MODEL_SCALER in vars(model):
        raise ValueError(
            "This model is rewritten already, and one scaler must be in force. Call "
            "rewrite_model once: compiling again keeps the scaling."
        )
    if not is_compiled(model):
        raise ValueError("The model is not compiled. Call `model.compile` before rewrite_model.")
    if model.run_eagerly:
        raise ValueError(_EAGER)
    optimizers.refuse_other_scaling(optimizers.optimizers_of(model))
    check_files_are_visited(keras)


def _rule_of(wrapper: BuiltInWrapper) -> RuleLike:
    """The rule that the settings of Keras's wrapper ask for. Its defaults are `Backoff()`."""
    dynamic = getattr(wrapper, "dynamic", True)
    return choose_rule(None, dynamic, wrapper.initial_scale, wrapper.dynamic_growth_steps)


def _chosen_rule(wrappers: list[BuiltInWrapper]) -> RuleLike:
    """The first rule that is not the default, which `compile` gives even an unused optimizer."""
    chosen = [rule for rule in map(_rule_of, wrappers) if rule != Backoff()]
    if any(rule != chosen[0] for rule in chosen):
        warnings.warn(
            f"The model's wrappers have different settings, and all get one scale, under "
            f"{chosen[0]}. Pass `rule` to choose another.",
            stacklevel=4,
        )
    return chosen[0] if chosen else None


def _bind(method: Any, base: Any, args: Any, kwargs: Any) -> inspect.BoundArguments:
    """A call's arguments by name. An override that only hands them on has those of `base`."""
    signature = inspect.signature(method)
    if any(one.kind is one.VAR_POSITIONAL for one in signature.parameters.values()):
        named = list(inspect.signature(base).parameters.values())[1:]
        if named[-1].kind is not inspect.Parameter.VAR_KEYWORD:
            named.append(inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD))
        signature = inspect.Signature(named)
    return signature.bind_partial(*args, **kwargs)


class _ScaledModel:
    """The methods that a rewritten model has in place of its class's."""

    def __init__(
        self,
        keras: ModuleType,
        logs_type: type,
        model: Model,
        scaler: LossScaler,
        protect: Listing,
        for_rewrite: dict[str, Any],
    ) -> None:
        self._keras, self._logs_type, self._model = keras, logs_type, model
        self._scaler = scaler
        self._protect, self._for_rewrite = protect, for_rewrite
        self._compile, self._fit = model.compile, model.fit
        self._make_train_function = model.make_train_function

    def install(self) -> None:
        """Changes the model."""
        for name in ("compile", "fit", "make_train_function"):
            # With the original's signature and text, for `help` and for tools that pass by name.
            stand_in = functools.partial(getattr(self, name))
            functools.update_wrapper(stand_in, getattr(self._model, name), updated=())
            patches.REWRITTEN_MODELS.put(self._model, name, stand_in)
        vars(self._model)[MODEL_SCALER] = self._scaler
        vars(self._model)[MODEL_AUTOCAST] = self._for_rewrite.get("autocast", False)
        self._scaler._alarm.raises = True
        self._after_compile()

    def _after_compile(self) -> None:
        optimizers.take_wrappers_off(self._model)
        self._model.train_function = None
        self._step = ScaledStep(
            self._keras, self._model, self._scaler, self._protect, self._for_rewrite
        )

    def compile(self, *args: Any, **kwargs: Any) -> Any:
        """Compiles, and takes off the wrapper that Keras puts on again."""
        given = _bind(self._compile, self._keras.Model.compile, args, kwargs).arguments
        if given.get("run_eagerly") or kwargs.get("run_eagerly"):
            raise ValueError(_EAGER)
        optimizers.refuse_other_scaling([*args, *kwargs.values()])
        result = self._compile(*args, **kwargs)
        self._after_compile()
        return result

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """Fits with one callback more, which comes first so that the others see its logs."""
        call = _bind(self._fit, self._keras.Model.fit, args, kwargs)
        parameters = call.signature.parameters
        if "callbacks" in parameters:
            holder = call.arguments
        elif rest := [name for name, one in parameters.items() if one.kind is one.VAR_KEYWORD]:
            holder = call.arguments.setdefault(rest[0], {})
        else:
            return self._fit(*args, **kwargs)
        with self._logging(holder.get("callbacks")) as holder["callbacks"]:
            return self._fit(*call.args, **call.kwargs)

    @contextlib.contextmanager
    def _logging(self, given: Any) -> Iterator[Any]:
        ready_made = isinstance(given, self._keras.callbacks.CallbackList)
        callbacks = given.callbacks if ready_made else tf.nest.flatten(given or [])
        logs = self._logs_type(self._scaler)
        logs.set_model(self._model)  # A list that is ready made would not.
        callbacks.insert(0, logs)
        try:
            yield given if ready_made else callbacks
        finally:
            callbacks.remove(logs)

    def make_train_function(self, force: bool = False) -> Any:
        """Keras's own function, around the rewritten step."""
        model = self._model
        if model.run_eagerly:
            raise ValueError(_EAGER)
        if model.train_function is not None and not force:
            return model.train_function
        # An optimizer may have been put in an attribute since `compile`.
        optimizers.refuse_other_scaling(optimizers.optimizers_of(model))
        self._after_compile()
        step = self._step
        step.warn_of_xla()
        with patches.REWRITTEN_MODELS.lent(model, step.stand_ins):
            made = self._make_train_function()
        function = model.train_function if made is None else made

        def train_function(*args: Any, **kwargs: Any) -> Any:
            with patches.REWRITTEN_MODELS.lent(model, step.stand_ins):
                logs = function(*args, **kwargs)
            if not step.traced:
                raise ValueError(
                    "This step was not scaled, as the model's own `make_train_function` does not "
                    "call `train_step`. Wrap the step that it calls in tf_lossscale.rewrite."
                )
            return logs

        model.train_function = None  # Keras 2 would go on tracking the function that it made.
        patches.REWRITTEN_MODELS.put(model, "train_function", train_function)
        return train_function
