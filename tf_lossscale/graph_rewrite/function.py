"""`rewrite`: a training step with loss scaling in its graph."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.contexts import adding_ops, in_xla_context
from tf_lossscale._tf.tracing import clone_function, never_eager
from tf_lossscale.config import as_rule
from tf_lossscale.graph_rewrite import registration, rewriter
from tf_lossscale.graph_rewrite.edit import edit
from tf_lossscale.graph_rewrite.errors import refusal
from tf_lossscale.graph_rewrite.plan import Plan, joined
from tf_lossscale.scaler import LossScaler

_plain = tf.autograph.experimental.do_not_convert


def _python_function(fn: Any) -> Any:
    return fn.python_function if isinstance(fn, tf.types.experimental.PolymorphicFunction) else fn


class _Request:
    """The arguments of `rewrite`, and what was traced for them, out of a checkpoint's sight."""

    def __init__(self, fn: Any, scaler: Any, protect: Any, loss: Any) -> None:
        self.fn, self.scaler, self.protect, self.loss = fn, scaler, protect, loss
        self.functions: dict[bool, Any] = {}
        self.attribute: str | None = None
        self.plan: Plan | None = None


class _Trace:
    """One trace of a step: first the bodies of its dataset loops, then its own graph."""

    def __init__(self, request: _Request, scaler: LossScaler, root: Any) -> None:
        self._request, self._scaler, self._root = request, scaler, id(root)
        self._plans: list[Plan] = []

    def rewrite(self, graph: Any) -> None:
        request, scaler, is_root = self._request, self._scaler, id(graph) == self._root
        analysis = rewriter.plan_for(
            graph,
            explicit=is_root,
            on_overflow=scaler.on_overflow,
            sum_across_workers=scaler.sum_across_workers,
            protect=request.protect,
            may_be_empty=bool(self._plans),
        )
        if analysis is not None and analysis.plan.backward_passes:
            loss = None
            if request.loss is not None and is_root:
                with adding_ops(graph, xla=analysis.root.xla):
                    loss = rewriter.loss_tensors(request.loss(graph.structured_outputs), graph)
            edit(analysis, scaler, loss)
            self._plans.append(analysis.plan)
            request.plan = joined(self._plans)


class Rewritten(tf.Module):
    """A rewritten step. Call it like the original, or put it in a `tf.train.Checkpoint`."""

    def __init__(self, fn: Any, scaler: Any, protect: Any, loss: Any) -> None:
        super().__init__()
        self._request = _Request(fn, scaler, protect, loss)
        self.__doc__ = getattr(fn, "__doc__", None)
        self.__name__ = getattr(fn, "__name__", type(fn).__name__)
        self._scaler = scaler if isinstance(scaler, LossScaler) else None

    @property
    def scaler(self) -> LossScaler:
        """The scaler in force."""
        # Made on first use: a decorator runs at import, when devices may not be set up yet.
        if self._scaler is None:
            self._scaler = LossScaler(self._request.scaler)
        return self._scaler

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(_python_function(self._request.fn))

    def __getattr__(self, name: str) -> Any:
        if name in (
            "input_signature",
            "experimental_get_tracing_count",
            "experimental_get_compiler_ir",
        ):
            return getattr(self._function(), name)
        raise AttributeError(f"A rewritten step has no attribute {name!r}.")

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = {"scaler": self.scaler}
        return children if save_type == "checkpoint" else {**children, "__call__": self._function()}

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.scaler if name == "scaler" else None

    def __set_name__(self, owner: type, name: str) -> None:
        self._request.attribute = name

    def __get__(self, instance: Any, owner: type | None = None) -> Rewritten:
        """Gives each instance its own step, as an attribute that its checkpoint includes."""
        request = self._request
        if instance is None or not hasattr(request.fn, "__get__"):
            return self
        name = request.attribute or self.__name__
        # An overriding method may reach this one through `super()`, and keeps the plain name.
        if inspect.getattr_static(type(instance), name, None) is not self:
            name = f"_{name}_{getattr(request.fn, '__qualname__', '').replace('.', '_')}"
        if name not in vars(instance):
            protect = request.protect
            if callable(protect) and inspect.signature(protect).parameters:
                protect = functools.partial(protect, instance)
            bound = request.fn.__get__(instance, owner)
            vars(instance)[name] = None  # A tf.Module reads an attribute before it sets it.
            setattr(instance, name, Rewritten(bound, request.scaler, protect, request.loss))
        return vars(instance)[name]  # type: ignore[no-any-return]

    @property
    def plan(self) -> Plan | None:
        """What the pass found in the latest trace; `None` before the first."""
        return self._request.plan

    @_plain
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function()(*args, **kwargs)

    def get_concrete_function(self, *args: Any, **kwargs: Any) -> Any:
        """The rewritten graph for these arguments, as with a `tf.function`."""
        return self._function().get_concrete_function(*args, **kwargs)

    def _function(self) -> Any:
        if rewriter.in_one_of_many_replicas():
            raise refusal(None, rewriter.IN_ONE_REPLICA)
        # TensorFlow would reuse a plain trace inside a compiled caller, but the edits differ.
        compiled = in_xla_context()
        functions = self._request.functions
        if compiled not in functions:
            functions[compiled] = never_eager(self._new_function(self.scaler))
        return functions[compiled]

    def _new_function(self, scaler: LossScaler) -> Any:
        request = self._request
        python_function = _python_function(request.fn)

        @_plain
        def claim() -> None:
            root = tf.compat.v1.get_default_graph()
            registration.claim(root, _Trace(request, scaler, root).rewrite)

        def step(*args: Any, **kwargs: Any) -> Any:
            claim()
            return python_function(*args, **kwargs)

        step.__name__ = self.__name__
        step.__signature__ = self.__signature__  # type: ignore[attr-defined]
        if python_function is request.fn:
            return tf.function(step)
        return clone_function(request.fn, step)


def rewrite(
    fn: Callable[..., Any] | None = None,
    scaler: Any = None,
    *,
    protect: Any = (),
    loss: Callable[[Any], Any] | None = None,
) -> Any:
    """Adds loss scaling to the graph of a training step, leaving the step itself alone.

    Also a decorator, with or without arguments. On a method, each instance gets its own scaler,
    unless a `LossScaler` is given.

    Args:
        fn: A `tf.function`, whose options are kept, or a plain function.
        scaler: A `LossScaler`, or a rule for a new one.
        protect: Variables that a skipped step restores, or a function that returns them. On a
            method, that function may take the instance.
        loss: Picks the loss from `fn`'s result, so that a skip can be blamed on it.

    Returns:
        A callable like `fn` that always runs as a graph, with `.scaler` and `.plan`. Its first
        call raises `RewriteError` if the pass cannot prove its edit right.
    """
    if fn is None:
        return functools.partial(rewrite, scaler=scaler, protect=protect, loss=loss)
    if isinstance(fn, Rewritten):
        raise refusal(None, "the function is rewritten already, and one scaler must be in force.")
    if not callable(fn):
        raise TypeError(
            f"rewrite takes the step function first, but got {fn!r}. As a decorator with "
            "arguments, write `@rewrite(scaler=...)`."
        )
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of the step's result, but is {loss!r}.")
    return Rewritten(
        fn, scaler if isinstance(scaler, LossScaler) else as_rule(scaler), protect, loss
    )
