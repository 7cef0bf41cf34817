"""`rewrite`: a training step with loss scaling in its graph."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.contexts import adding_ops
from tf_lossscale._tf.strategies import on_a_replica_thread
from tf_lossscale._tf.tapes import note_targets
from tf_lossscale._tf.tracing import is_compiled_function, make_when_restored
from tf_lossscale._types import Listing, Nest
from tf_lossscale.config import RuleLike, as_rule
from tf_lossscale.graph_rewrite import rewriter
from tf_lossscale.graph_rewrite.claiming import (
    LikeAFunction,
    edited_function,
    python_function_of,
)
from tf_lossscale.graph_rewrite.errors import refusal
from tf_lossscale.graph_rewrite.plan import Plan, joined
from tf_lossscale.graph_rewrite.rewriter import Listed, Warner
from tf_lossscale.graph_rewrite.shortcuts import Shortcuts
from tf_lossscale.monitoring.evidence import CallWitness, check_evidence_dir
from tf_lossscale.rules import Rule
from tf_lossscale.scaler import LossScaler

_NOT_EAGER = (
    "The rewritten step {!r} runs as a graph in spite of `tf.config.run_functions_eagerly(True)`, "
    "since only a graph can be rewritten. To debug it eagerly, without loss scaling, call its "
    "`python_function`."
)


@dataclasses.dataclass(frozen=True)
class _Request:
    """The arguments of `rewrite`."""

    fn: Any
    scaler: LossScaler | Rule
    listed: Listed
    loss: Callable[[Any], Nest[tf.Tensor]] | None
    autocast: bool
    evidence_dir: str | None


@dataclasses.dataclass(frozen=True, eq=False)
class _Method:
    """Stands for a request: that of a class's attribute, for one instance. So it can be copied."""

    owner: type
    attribute: str
    instance: Any

    def request(self) -> _Request:
        request = vars(self.owner)[self.attribute]._traces.request
        listed = Listed(*map(self._of_instance, (request.listed.protect, request.listed.advance)))
        bound = request.fn.__get__(self.instance, type(self.instance))
        return dataclasses.replace(request, fn=bound, listed=listed)

    def _of_instance(self, variables: Any) -> Any:
        takes_it = callable(variables) and inspect.signature(variables).parameters
        return functools.partial(variables, self.instance) if takes_it else variables


class _Traces:
    """What was traced for a request, out of a checkpoint's sight. A copy traces afresh."""

    def __init__(self, source: _Request | _Method) -> None:
        self._source = source
        self.functions: dict[bool, Any] = {}
        self.shortcuts: Shortcuts | None = None
        self.plan: Plan | None = None
        self.warn = Warner()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Traces, (self._source,)

    @functools.cached_property
    def request(self) -> _Request:
        return self._source.request() if isinstance(self._source, _Method) else self._source

    @functools.cached_property
    def witness(self) -> CallWitness:
        return CallWitness(self.request.evidence_dir)


class _Trace:
    """One trace of a step: first the bodies of its dataset loops, then its own graph."""

    def __init__(self, traces: _Traces, scaler: LossScaler, root: Any) -> None:
        self._traces, self._scaler, self._root = traces, scaler, id(root)
        self._plans: list[Plan] = []

    def rewrite(self, graph: Any) -> None:
        request, scaler, is_root = self._traces.request, self._scaler, id(graph) == self._root
        analysis = rewriter.analyse(
            graph,
            request.listed,
            explicit=is_root,
            on_overflow=scaler.on_overflow,
            sum_across_workers=scaler.sum_across_workers,
            may_be_empty=bool(self._plans),
        )
        if analysis.needs_edit:
            loss = None
            if request.loss is not None and is_root and analysis.scaled:
                with adding_ops(graph, xla=analysis.root.xla):
                    loss = rewriter.loss_tensors(request.loss(graph.structured_outputs), graph)
            warn, autocast = self._traces.warn, request.autocast
            self._plans.append(rewriter.apply(analysis, scaler, warn, loss, autocast=autocast)[0])
            self._traces.plan = joined(self._plans)


class Rewritten(LikeAFunction, tf.Module):
    """A rewritten step. Call it like the original, or put it in a `tf.train.Checkpoint`."""

    def __init__(self, source: _Request | _Method) -> None:
        super().__init__()
        self._traces = _Traces(source)
        request = self._traces.request
        self._name_after(request.fn)
        self._scaler = request.scaler if isinstance(request.scaler, LossScaler) else None

    def __repr__(self) -> str:
        scaler = self._traces.request.scaler if self._scaler is None else self._scaler
        return f"<rewritten step {self.__name__}{self.__signature__}, with {scaler!r}>"

    @property
    def scaler(self) -> LossScaler:
        """The scaler in force."""
        given = self._traces.request.scaler
        # A scaler that a method was given is shared by all instances, their copies included.
        if isinstance(given, LossScaler) and self._scaler is not given:
            self._scaler = given
        # Made on first use: a decorator runs at import, when devices may not be set up yet.
        if self._scaler is None:
            self._scaler = LossScaler(given)
        return self._scaler

    @property
    def plan(self) -> Plan | None:
        """What the pass found in the latest trace; `None` before the first."""
        return self._traces.plan

    @property
    def python_function(self) -> Callable[..., Any]:
        """The step as it was written, as on a `tf.function`."""
        return python_function_of(self._traces.request.fn)

    @property
    def _is_compiled(self) -> bool:
        return is_compiled_function(self._traces.request.fn)

    @property
    def _functions(self) -> dict[bool, Any]:  # type: ignore[override]
        return self._traces.functions

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = {"scaler": self.scaler}
        return children if save_type == "checkpoint" else {**children, "__call__": self._function()}

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.scaler if name == "scaler" else None

    def __set_name__(self, owner: type, name: str) -> None:
        make_when_restored(owner, self._name_on, self.__get__)

    def _place_in(self, kind: type) -> tuple[type, str]:
        """The class and the attribute that hold this step as a method."""
        places = ((c, name) for c in kind.__mro__ for name, one in vars(c).items() if one is self)
        return next(places)

    def _name_on(self, instance: Any) -> str:
        _, name = self._place_in(type(instance))
        # An overriding method may reach this one through `super()`, and keeps the plain name.
        if inspect.getattr_static(type(instance), name, None) is self:
            return name
        return f"_{name}_{getattr(self._traces.request.fn, '__qualname__', '').replace('.', '_')}"

    def __get__(self, instance: Any, owner: type | None = None) -> Rewritten:
        """Gives each instance its own step, as an attribute that its checkpoint includes."""
        if instance is None or not hasattr(self._traces.request.fn, "__get__"):
            return self
        name = self._name_on(instance)
        if name not in vars(instance):
            step = Rewritten(_Method(*self._place_in(type(instance)), instance))
            vars(instance)[name] = None  # A tf.Module reads an attribute before it sets it.
            setattr(instance, name, step)
        return vars(instance)[name]  # type: ignore[no-any-return]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        traces = self._traces
        if tf.config.functions_run_eagerly():
            traces.warn(_NOT_EAGER.format(self.__name__))
        if not tf.executing_eagerly():
            return self._function()(*args, **kwargs)
        # A training loop comes this way, and a small step's time shows each call that it makes.
        if traces.shortcuts is None or on_a_replica_thread():
            function = self._function()
            traces.shortcuts = traces.shortcuts or Shortcuts(function)
        traces.witness.call = self, args, kwargs
        call = functools.partial(traces.shortcuts.call, args, kwargs)
        return self.scaler._alarm.witnessed_by(traces.witness, call)

    def _function(self) -> Any:
        if rewriter.in_one_of_many_replicas():
            raise refusal(None, rewriter.IN_ONE_REPLICA)
        return super()._function()

    def _new_function(self) -> Any:
        traces, scaler = self._traces, self.scaler
        return edited_function(
            traces.request.fn, self.__name__, lambda root: _Trace(traces, scaler, root).rewrite
        )


def rewrite(
    fn: Callable[..., Any] | None = None,
    scaler: LossScaler | RuleLike = None,
    *,
    protect: Listing = (),
    advance: Listing = (),
    loss: Callable[[Any], Nest[tf.Tensor]] | None = None,
    autocast: bool = False,
    evidence_dir: str | os.PathLike[str] | None = None,
) -> Any:
    """Adds loss scaling to the graph of a training step, leaving the step itself alone.

    Also a decorator, with or without arguments. On a method, each instance gets its own scaler,
    unless a `LossScaler` is given.

    >>> weight, optimizer = tf.Variable(0.0), tf.compat.v1.train.GradientDescentOptimizer(2.0**26)
    >>> def train():
    ...     with tf.GradientTape() as tape:
    ...         loss = tf.cast(tf.cast(weight, tf.float16), tf.float32) * 2.0**-26
    ...     optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
    >>> train()  # The gradient is too small for float16.
    >>> float(weight)
    0.0
    >>> tfls.rewrite(train)()
    >>> float(weight)
    -1.0

    Args:
        fn: A `tf.function`, whose options are kept, or a plain function.
        scaler: A `LossScaler`, or a rule for a new one.
        protect: Variables that a skipped step restores, or a function that returns them. On a
            method, that function may take the instance.
        advance: Variables that a skipped step still writes, given in the same way.
        loss: Picks the loss from `fn`'s result, if it is not what the step differentiates.
        autocast: Whether to run a float32 step's matrix products and convolutions in float16.
        evidence_dir: A directory that gets each stall's batch, a checkpoint and their diagnosis.

    Returns:
        A callable like `fn` that always runs as a graph, with `.scaler` and `.plan`. Its first
        call raises `RewriteError` for a step that cannot be made safe.
    """
    rewriter.check_autocast(autocast)
    evidence_dir = check_evidence_dir(evidence_dir)
    note_targets()
    if fn is None:
        return functools.partial(
            rewrite,
            scaler=scaler,
            protect=protect,
            advance=advance,
            loss=loss,
            autocast=autocast,
            evidence_dir=evidence_dir,
        )
    if isinstance(fn, Rewritten):
        raise refusal(None, "the function is rewritten already, and one scaler must be in force.")
    if not callable(fn):
        raise TypeError(
            f"rewrite takes the step function first, but got {fn!r}. As a decorator with "
            "arguments, write `@rewrite(scaler=...)`."
        )
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of the step's result, but is {loss!r}.")
    scaler = scaler if isinstance(scaler, LossScaler) else as_rule(scaler)
    return Rewritten(_Request(fn, scaler, Listed(protect, advance), loss, autocast, evidence_dir))
