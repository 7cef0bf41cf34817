"""The pass's entry in TensorFlow's registry of graph transforms."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.graphs import graph_transforms
from tf_lossscale.graph_rewrite import rewriter
from tf_lossscale.graph_rewrite.edit import edit
from tf_lossscale.graph_rewrite.errors import refusal
from tf_lossscale.scaler import LossScaler

_claims: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_enabled: Registration | None = None

_UNAPPLIED = (
    "The function {!r} computes weight gradients but does not apply them, so the registered "
    "rewrite left them unscaled. Wrap that function in `tfls.rewrite`, or compute and apply them "
    "in one `tf.function`."
)
_EAGER = (
    "Functions are running eagerly, so no graph is traced and the registered rewrite scales "
    "nothing. Turn off `tf.config.run_functions_eagerly`, or use `tfls.rewrite`."
)


def _install() -> None:
    if _transform not in graph_transforms():
        # First, so that other passes see the ops that this one adds.
        graph_transforms().insert(0, _transform)


def claim(graph: Any, rewrite: Callable[[Any], None]) -> None:
    """Has `rewrite` called on a graph, in place of the registered pass, once it is traced.

    It is also called, earlier, on the body of each `for batch in dataset` loop in that graph.
    """
    _install()
    _claims[graph] = rewrite


def _is_dataset_loop(graph: Any) -> bool:
    """Whether AutoGraph made this graph for one loop, so that nothing else can be sharing it."""
    return str(graph.name).endswith("scan_scan_body")


def _function_of(graph: Any) -> Any:
    while graph.building_function and (
        _is_dataset_loop(graph) or getattr(graph, "is_control_flow_graph", False)
    ):
        graph = graph.outer_graph
    return graph


def _transform(graph: Any) -> None:
    if graph in _claims:
        _claims.pop(graph)(graph)
    elif _is_dataset_loop(graph) and (function := _function_of(graph)) in _claims:
        _claims[function](graph)
    # A branch or a loop's body is seen again as part of its function.
    elif _enabled is not None and not getattr(graph, "is_control_flow_graph", False):
        outer = graph.outer_graph
        while outer.building_function and outer not in _claims:
            outer = outer.outer_graph
        if outer not in _claims:
            _enabled.rewrite(graph)


class Registration:
    """What `enable_graph_rewrite` returns. As a context manager it yields the scaler."""

    def __init__(self, scaler: LossScaler, protect: Any, previous: Registration | None) -> None:
        self.scaler = scaler
        self._protect = protect
        self._previous = previous
        self._warned: set[str] = set()

    def __enter__(self) -> LossScaler:
        return self.scaler

    def __exit__(self, *_: Any) -> None:
        global _enabled
        self.check_not_eager()
        _enabled = self._previous

    def _warn_once(self, message: str, *details: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message.format(*details), RuntimeWarning, stacklevel=4)

    def check_not_eager(self) -> None:
        """Warns if there are no graphs to rewrite."""
        if tf.config.functions_run_eagerly():
            self._warn_once(_EAGER)

    def rewrite(self, graph: Any) -> None:
        """Rewrites a graph if it trains something."""
        nested = graph.outer_graph.building_function
        in_replica = rewriter.in_one_of_many_replicas()
        if in_replica and nested:
            return  # The function that calls `strategy.run` will show all replicas at once.
        analysis = rewriter.plan_for(
            graph,
            explicit=False,
            on_overflow=self.scaler.on_overflow,
            sum_across_workers=self.scaler.sum_across_workers,
            protect=self._protect,
        )
        if analysis is None:
            return
        if analysis.unapplied and not nested:
            self._warn_once(_UNAPPLIED, graph.name)
        if analysis.plan.backward_passes:
            if in_replica:
                raise refusal(None, rewriter.IN_ONE_REPLICA)
            edit(analysis, self.scaler)


def enable_graph_rewrite(scaler: Any = None, *, protect: Any = ()) -> Registration:
    """Adds loss scaling to every training graph that is traced from now on.

    Args:
        scaler: A `LossScaler`, or a rule for a new one. All the graphs share it.
        protect: Variables that a skipped step restores, or a function that returns them.

    Returns:
        An object with `.scaler`. As a context manager it yields that, and ends the rewriting.
    """
    global _enabled
    _install()
    _enabled = Registration(rewriter.as_scaler(scaler), protect, _enabled)
    _enabled.check_not_eager()
    return _enabled


def disable_graph_rewrite() -> None:
    """Ends `enable_graph_rewrite`. Graphs that were traced meanwhile stay scaled."""
    global _enabled
    if _enabled is not None:
        _enabled.check_not_eager()
    _enabled = None
