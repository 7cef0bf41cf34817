"""The pass's entry in TensorFlow's registry of graph transforms."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import tensorflow as tf

from tf_lossscale._tf.graphs import graph_transforms
from tf_lossscale._tf.tapes import note_targets, on_eager_variable_gradient
from tf_lossscale._types import Listing
from tf_lossscale.config import RuleLike
from tf_lossscale.graph_rewrite import rewriter
from tf_lossscale.graph_rewrite.decide.analysis import Analysis
from tf_lossscale.graph_rewrite.decide.refusals import IN_A_DATASET
from tf_lossscale.graph_rewrite.errors import refusal
from tf_lossscale.graph_rewrite.rewriter import Listed, Warner
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step.skipping import in_session

_claims: weakref.WeakKeyDictionary[tf.Graph, Callable[[tf.Graph], None]] = (
    weakref.WeakKeyDictionary()
)
_enabled: Registration | None = None

_UNAPPLIED = (
    "The function {!r} computes weight gradients but does not apply them, so the registered "
    "rewrite left them unscaled. Compute and apply them in one `tf.function`. Or wrap this one in "
    "`tfls.rewrite`, and apply its gradients only `if scaler.last_applied:`."
)
_NO_PASS = (
    "The function {!r} writes weights in a float16 graph, but no backward pass was found in it, "
    "so the registered rewrite scaled nothing. If it trains, scale it with a `tfls.LossScaler`."
)
_IDLE = (
    "The registered rewrite scaled nothing, as no training function was traced while it was on. A "
    "`tf.function` that was traced before stays unscaled, and so does a model's `fit`: make the "
    "function, or compile the model, anew. Or use `tfls.rewrite`."
)
_EAGER = (
    "Functions are running eagerly, so no graph is traced and the registered rewrite scales "
    "nothing. Turn off `tf.config.run_functions_eagerly`, or use `tfls.rewrite`."
)
_EAGER_GRADIENT = (
    "A variable's gradient was computed eagerly, as under `compile(run_eagerly=True)`, where the "
    "registered rewrite has no graph to scale. Run the step in a `tf.function`, or use a "
    "`tfls.LossScaler` or an optimizer wrapper."
)
_SESSION = (
    "The registered rewrite sees only functions, not a graph that is built for a Session. For "
    "that, use `tfls.v1.rewrite_graph` or `tfls.v1.rewrite_model_fn`."
)


def _can_read() -> bool:
    return bool(tf.executing_eagerly()) and not in_session()


def _install() -> None:
    note_targets()
    if _transform not in graph_transforms():
        # First, so that other passes see the ops that this one adds.
        graph_transforms().insert(0, _transform)


def is_enabled() -> bool:
    """Whether `enable_graph_rewrite` is in force."""
    return _enabled is not None


def claim(graph: tf.Graph, rewrite: Callable[[tf.Graph], None]) -> None:
    """Has `rewrite` called on a graph, in place of the registered pass, once it is traced.

    It is also called, earlier, on the body of each `for batch in dataset` loop in that graph.
    """
    _install()
    _claims[graph] = rewrite


def _is_dataset_loop(graph: tf.Graph) -> bool:
    """Whether AutoGraph made this graph for one loop, so that nothing else can be sharing it."""
    return str(graph.name).endswith("scan_scan_body")


def _function_of(graph: tf.Graph) -> tf.Graph:
    while graph.building_function and (
        _is_dataset_loop(graph) or getattr(graph, "is_control_flow_graph", False)
    ):
        graph = graph.outer_graph
    return graph


def _transform(graph: tf.Graph) -> None:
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
            _enabled._rewrite(graph)


class Registration:
    """What `enable_graph_rewrite` returns. As a context manager it yields the scaler."""

    def __init__(
        self, scaler: LossScaler, listed: Listed, previous: Registration | None, autocast: bool
    ) -> None:
        self._autocast = autocast
        self.scaler = scaler
        self._listed = listed
        self._previous = previous
        self._warn = Warner()
        self._is_idle, self._steps = True, scaler.report().steps if _can_read() else None

    def __enter__(self) -> LossScaler:
        return self.scaler

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._is_idle &= error is None
        _put_in_force(self._previous)

    def _check(self) -> None:
        """Warns if there are no graphs to rewrite."""
        if tf.config.functions_run_eagerly():
            self._warn(_EAGER)
        if in_session():
            self._warn(_SESSION)

    def _end(self) -> None:
        """Warns of a stall, or if nothing was scaled and no other warning has said why."""
        if not _can_read():
            return
        self.scaler._alarm.check()
        if self._is_idle and not self._warn.given and self.scaler.report().steps == self._steps:
            self._warn(_IDLE)

    def _rewrite(self, graph: tf.Graph) -> None:
        """Rewrites a graph if it trains something."""
        nested = graph.outer_graph.building_function
        in_replica = rewriter.in_one_of_many_replicas()
        if in_replica and nested:
            return  # The function that calls `strategy.run` will show all replicas at once.
        if not any(tensor.dtype == tf.resource for tensor in graph.inputs):
            return
        analysis = rewriter.analyse(
            graph,
            self._listed,
            explicit=False,
            on_overflow=self.scaler.on_overflow,
            sum_across_workers=self.scaler.sum_across_workers,
        )
        if not nested:
            self._warn_of_what_stays_unscaled(analysis)
        if analysis.needs_edit:
            if in_replica:
                raise refusal(None, rewriter.IN_ONE_REPLICA)
            self._is_idle = False
            rewriter.apply(analysis, self.scaler, self._warn, autocast=self._autocast)

    def _warn_of_what_stays_unscaled(self, analysis: Analysis) -> None:
        name = analysis.root.name
        left = (v for region in analysis.unscaled() for v in region.results)
        if not set(left).isdisjoint(analysis.gradients_like_weights()):
            self._warn(_UNAPPLIED.format(name), kind=_UNAPPLIED)
        elif analysis.dataset_loop is not None:
            self._warn(f"The registered rewrite left part of {name!r} unscaled: {IN_A_DATASET}")
        elif not analysis.root.spans and analysis.trains_without_a_pass():
            self._warn(_NO_PASS.format(name))


def _put_in_force(registration: Registration | None) -> None:
    global _enabled
    ended, _enabled = _enabled, registration
    on_eager_variable_gradient(
        None if registration is None else lambda: registration._warn(_EAGER_GRADIENT)
    )
    for one in filter(None, (ended, registration)):
        one._check()
    if ended is not None and ended is not getattr(registration, "_previous", None):
        ended._end()


def enable_graph_rewrite(
    scaler: LossScaler | RuleLike = None,
    *,
    protect: Listing = (),
    advance: Listing = (),
    autocast: bool = False,
) -> Registration:
    """Adds loss scaling to every training graph that is traced from now on.

    Args:
        scaler: A `LossScaler`, or a rule for a new one. All the graphs share it.
        protect: Variables that a skipped step restores, or a function that returns them.
        advance: Variables that a skipped step still writes, given in the same way.
        autocast: Whether to run those graphs' matrix products and convolutions in float16.

    Returns:
        An object with `.scaler`. As a context manager it yields that, and ends the rewriting.
    """
    rewriter.check_autocast(autocast)
    _install()
    listed = Listed(protect, advance)
    registration = Registration(rewriter.as_scaler(scaler), listed, _enabled, autocast)
    _put_in_force(registration)
    return registration


def disable_graph_rewrite() -> None:
    """Ends `enable_graph_rewrite`. Graphs that were traced meanwhile stay scaled."""
    _put_in_force(None)
