"""A step as a graph, with the values that it would start from."""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_lossscale._tf.keras_models import PLAIN_STEP
from tf_lossscale._tf.noting import Noted, noting
from tf_lossscale._tf.tracing import never_eager
from tf_lossscale.diagnosis.narrowed import Narrowing
from tf_lossscale.graph_rewrite.function import Rewritten
from tf_lossscale.graph_rewrite.view.graph import Body, Node, Value
from tf_lossscale.graph_rewrite.view.variables import describe
from tf_lossscale.precision.advice import explaining_mixed_types, grappler_narrows

#: A plain function, a `tf.function`, a rewritten step or a Keras model's `train_step`.
Step = Callable[..., object]
#: A call's positional arguments, and its keywords.
Args = tuple[object, ...]
Kwargs = dict[str, object]

#: The attribute in which a model that went through `rewrite_model` has its scaler.
MODEL_SCALER = "_tfls_scaler"
#: The one in which it has its `autocast`.
MODEL_AUTOCAST = "_tfls_autocast"


@dataclasses.dataclass(frozen=True)
class Given:
    """A value from outside the graph. `kind` is "argument", "variable" or "other"."""

    kind: str
    name: str
    tensor: tf.Tensor
    trainable: bool = False


@dataclasses.dataclass(frozen=True)
class Program:
    """Everything that running a step takes.

    Attributes:
        body: The graph.
        given: The arguments, the variables' values and the captured tensors.
        noted: What the graph does not show, such as its constants before they were rounded.
        library: The functions that the graph calls, and what autocast does to all of them.
        scale: The scale of backward passes that the graph does not scale itself.
        handles: The real variables, which only a `py_function` could reach.
        run_outside: Runs an op that needs a resource of a Session, such as a vocabulary.
        notes: What the user should know about how the step was obtained.
        is_compiled: Whether XLA compiles the whole step.
        is_narrowed: Whether Grappler will turn some ops to half precision, which no run here does.
        runs_python: Whether a `py_function` may run. Unasked it must not, as it may do anything.
        nan_arguments: The arguments that are NaN but no tensor, and so constants of the graph.
    """

    body: Body
    given: Mapping[Value, Given]
    noted: Noted
    library: Narrowing
    scale: float = 1.0
    handles: Mapping[Value, tf.Tensor] = dataclasses.field(default_factory=dict)
    run_outside: Callable[[Node, list[tf.Tensor | None]], list[tf.Tensor]] | None = None
    notes: tuple[str, ...] = ()
    is_compiled: bool = False
    is_narrowed: bool = False
    runs_python: bool = True
    nan_arguments: tuple[str, ...] = ()

    def name_of(self, given: Given, layer: str) -> str:
        """The name of a variable, told from others of that name by the layer that reads it."""
        is_ambiguous = self._name_counts[given.name] > 1
        return f"{layer}/{given.name.rpartition('/')[2]}" if is_ambiguous and layer else given.name

    @functools.cached_property
    def _name_counts(self) -> collections.Counter[str]:
        return collections.Counter(given.name for given in self.given.values())


def cannot_diagnose(reason: str) -> ValueError:
    """The error for a step that cannot be instrumented."""
    return ValueError(f"This step cannot be diagnosed: {reason}")


def trace(step: Step, args: Args, kwargs: Kwargs) -> Program:
    """Traces `step(*args, **kwargs)` without running it."""
    if not callable(step):
        raise TypeError(
            f"diagnose takes the step function and then its arguments, but got {step!r}. Write "
            "`diagnose(step, x, y)`, and not `diagnose(step(x, y))`."
        )
    if not tf.executing_eagerly():
        raise cannot_diagnose(
            "`diagnose` was called inside a graph. Call it outside `tf.function`, or for an "
            "Estimator use `tfls.v1.diagnose`."
        )
    # `rewrite_model` keeps the scaler on the model, and the user's step on its own `train_step`.
    owner = getattr(step, "__self__", None)
    scaler = getattr(owner, MODEL_SCALER, None)
    autocast = getattr(owner, MODEL_AUTOCAST, False)
    step = getattr(step, PLAIN_STEP, step)
    args = _as_declared(step, args)
    compiled = getattr(owner, "jit_compile", False) is True
    if isinstance(step, Rewritten):
        compiled, autocast = step._is_compiled, step._traces.request.autocast
        scaler, step = step.scaler, step.python_function
    arguments = _Arguments(step, args, kwargs)
    strategy = getattr(owner, "distribute_strategy", None)
    if strategy is not None and getattr(step, "__name__", None) == "train_step":
        step = _as_fit_runs_it(step, strategy)

    def diagnosed(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        call_args, call_kwargs = arguments.rebuilt(tensors)
        return _tensors_in(step(*call_args, **call_kwargs))

    try:
        with noting() as noted, explaining_mixed_types():
            function = never_eager(tf.function(diagnosed)).get_concrete_function(arguments.tensors)
    except Exception as error:
        raise cannot_diagnose(
            f"tracing it with `tf.function` raised {type(error).__name__}. It has to run as a "
            f"graph, on these arguments.\n\n{error}"
        ) from error
    body = Body(function.graph)
    count = len(arguments.tensors)
    given = {
        value: Given("argument", name, tensor)
        for value, name, tensor in zip(
            body.inputs[:count], arguments.names, arguments.tensors, strict=True
        )
    }
    library = Narrowing(body, asked=autocast)
    variables, handles = describe(body, library), {}
    for value, tensor in zip(body.inputs[count:], function.captured_inputs, strict=True):
        given[value] = Given("other", "a tensor that the step captures", tensor)
        if variable := variables.get(value):
            # This shares the variable's memory until either one is written.
            stored = tf.raw_ops.ReadVariableOp(resource=tensor, dtype=variable.spec.dtype)
            given[value] = Given("variable", variable.name, stored, variable.trainable)
            handles[value] = tensor
    scale = 1.0 if scaler is None else float(scaler.loss_scale)
    return Program(
        body,
        given,
        noted,
        library,
        scale,
        handles,
        is_compiled=compiled,
        is_narrowed=grappler_narrows(),
        nan_arguments=tuple(arguments.nans),
    )


def _as_fit_runs_it(train_step: Step, strategy: tf.distribute.Strategy) -> Step:
    """A Keras model's step is one replica's, and each replica gets its share of the batch."""
    with strategy.scope():
        if not tf.distribute.has_strategy():
            return train_step

    def share(part: Any) -> Any:
        if not isinstance(part, tf.Tensor | tf.RaggedTensor):
            return part
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return part[replica :: strategy.num_replicas_in_sync]

    def on_share(data: Any) -> Any:
        return train_step(tf.nest.map_structure(share, data))

    def on_all(data: Any) -> Any:
        parts = tf.nest.flatten(data)
        is_split = any(isinstance(part, tf.distribute.DistributedValues) for part in parts)
        return strategy.run(train_step if is_split else on_share, (data,))

    return on_all


def _as_declared(step: Step, args: Args) -> Args:
    """The arguments in the types that an `input_signature` would convert them to."""
    specs = getattr(step, "input_signature", None) or ()
    converted = [
        tf.convert_to_tensor(arg, spec.dtype) if isinstance(spec, tf.TensorSpec) else arg
        for arg, spec in zip(args, specs, strict=False)
    ]
    return (*converted, *args[len(converted) :])


@tf.autograph.experimental.do_not_convert
def _tensors_in(result: object) -> list[tf.Tensor]:
    leaves = [leaf for leaf in tf.nest.flatten(result) if not isinstance(leaf, tf.Variable)]
    return [t for t in tf.nest.flatten(leaves, expand_composites=True) if isinstance(t, tf.Tensor)]


def named_leaves(name: str, nest: Any) -> list[tuple[str, Any]]:
    """The leaves in the order of `tf.nest`, each named as Python would reach it: `batch['x']`."""
    if not tf.nest.is_nested(nest):
        return [(name, nest)]
    if isinstance(nest, Mapping):
        parts = [(f"{name}[{key!r}]", nest[key]) for key in sorted(nest)]
    elif hasattr(nest, "_fields"):
        parts = [(f"{name}.{field}", getattr(nest, field)) for field in nest._fields]
    elif isinstance(nest, list | tuple):
        parts = [(f"{name}[{at}]", part) for at, part in enumerate(nest)]
    else:
        return [(name, leaf) for leaf in tf.nest.flatten(nest)]
    return [leaf for part in parts for leaf in named_leaves(*part)]


class _Arguments:
    """The tensors among a call's arguments, by name. All else is passed on as it is."""

    def __init__(self, step: Step, args: Args, kwargs: Kwargs) -> None:
        parameters = inspect.signature(getattr(step, "python_function", step)).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"args[{at}]" for at in range(len(names), len(args))]
        named = [*zip(names, args, strict=False), *sorted(kwargs.items())]
        self._structure = (args, kwargs)
        self._leaves = []
        self.names: list[str] = []
        self.tensors: list[tf.Tensor] = []
        self.nans: list[str] = []
        for name, leaf in (leaf for pair in named for leaf in named_leaves(*pair)):
            if isinstance(leaf, tf.data.Dataset | tf.data.Iterator):
                raise cannot_diagnose(
                    f"`{name}` is a dataset or an iterator, and drawing from it would change it. "
                    "Pass one batch to a step that takes a batch."
                )
            is_array = isinstance(leaf, np.ndarray)
            self._leaves.append(tf.convert_to_tensor(leaf) if is_array else leaf)
            if isinstance(leaf, float | np.floating) and math.isnan(leaf):
                self.nans.append(name)
            for part in self._parts(self._leaves[-1]):
                if _is_data(part):
                    self.names.append(name)
                    self.tensors.append(part)

    @staticmethod
    def _parts(leaf: Any) -> list[Any]:
        return [] if isinstance(leaf, tf.Variable) else tf.nest.flatten(leaf, True)

    @tf.autograph.experimental.do_not_convert
    def rebuilt(self, tensors: list[tf.Tensor]) -> tuple[Args, Kwargs]:
        """The positional and keyword arguments, with `tensors` in place of `self.tensors`."""
        remaining, leaves = iter(tensors), []
        for leaf in self._leaves:
            parts = [next(remaining) if _is_data(part) else part for part in self._parts(leaf)]
            leaves.append(tf.nest.pack_sequence_as(leaf, parts, True) if parts else leaf)
        return tf.nest.pack_sequence_as(self._structure, leaves)


def _is_data(part: object) -> bool:
    return isinstance(part, tf.Tensor) and part.dtype != tf.resource
