"""The loss scaler: scale the loss, unscale and measure, update the scale, apply or skip."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from tf_lossscale._types import Gradient, Listing, Nest, Optimizer, Session, TensorLike, Variable
from tf_lossscale.config import RuleLike, as_rule
from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.report import Report, StalledError, fetch, is_stalled, make_report
from tf_lossscale.step import optimizers, replicas
from tf_lossscale.step.alarm import Alarm
from tf_lossscale.step.applying import Applying, Branches
from tf_lossscale.step.flight import Flights
from tf_lossscale.step.options import checking_options
from tf_lossscale.step.protection import Protection
from tf_lossscale.step.scaling import Scaling
from tf_lossscale.step.skipping import in_session
from tf_lossscale.step.state import ScalerState

# Nothing here branches on a tensor in Python, so AutoGraph would only slow tracing down.
_plain = tf.autograph.experimental.do_not_convert

_DEFAULT_NAME = "loss_scaler"

# Not a string, so that exporting a graph does not try to serialize the collection.
_SCALERS = ("tf_lossscale", "scalers")


def scalers_in(graph: tf.Graph) -> list[LossScaler]:
    """The scalers that were made in a TensorFlow 1 graph, in order."""
    return list(graph.get_collection(_SCALERS))


def options_in_repr(options: Mapping[str, object]) -> list[str]:
    """Those of a scaler's keywords that differ from their defaults, as they would be written."""
    defaults = inspect.signature(LossScaler).parameters
    return [
        f"{name}={options[name]!r}"
        for name, parameter in defaults.items()
        if name != "rule" and options.get(name, parameter.default) != parameter.default
    ]


class LossScaler(tf.Module):
    """Owns a loss scale and its counters, and runs a rule over them inside the graph.

    A step has three verbs. `scale` multiplies the loss by the scale. `unscale` divides the
    gradients by it, and measures them. `apply` hands them to the optimizer if all are finite, skips
    the step if not, and lets the rule move the scale. `gradient` does the first two, and `minimize`
    all three.

    >>> scaler = tfls.LossScaler(tfls.Backoff(initial_scale=1024.0))
    >>> weight, optimizer = tf.Variable(1.0), tf.compat.v1.train.GradientDescentOptimizer(0.25)
    >>> def step(x):
    ...     with tf.GradientTape() as tape:
    ...         loss = scaler.scale(tf.cast(weight, tf.float16) * x)
    ...     grads, stats = scaler.unscale(tape.gradient(loss, [weight]))
    ...     # Clip here, where the gradients have their true size.
    ...     return bool(scaler.apply(optimizer, grads, [weight], stats))
    >>> step(2.0), float(weight), float(scaler.loss_scale)
    (True, 0.5, 1024.0)
    >>> step(100.0), float(weight), float(scaler.loss_scale)  # 102,400 overflows float16.
    (False, 0.5, 512.0)

    Args:
        rule: A `Rule`, a preset's name, a config file or a number (a static scale). The
            default is `Backoff()`.
        on_overflow: "skip" leaves the optimizer out of a bad step. "zero" runs it on zeroed
            gradients, so momentum and weight decay still move.
        on_non_finite_loss: "hold" keeps the rule's state when a skipped step's loss was not
            finite either. "backoff" treats that as an overflow.
        patience: How many skips that do not lower the scale make a stall: in a row, or more
            than there were applied steps over three times as many.
        sum_across_workers: Sums a small float32 vector over all workers, for engines other
            than `tf.distribute`. It is called three times for each verdict.
        name: The prefix of the variables' names.
    """

    @checking_options
    def __init__(
        self,
        rule: RuleLike = None,
        *,
        on_overflow: str = "skip",
        on_non_finite_loss: str = "hold",
        patience: int = 100,
        sum_across_workers: Callable[[tf.Tensor], tf.Tensor] | None = None,
        name: str | None = None,
    ) -> None:
        replicas.refuse_unsafe(tf.distribute.get_strategy())
        self.rule = as_rule(rule)
        self.on_overflow = on_overflow
        self.on_non_finite_loss = on_non_finite_loss
        self.patience = int(patience)
        self.sum_across_workers = sum_across_workers
        self.state = ScalerState(self.rule, name or _DEFAULT_NAME)
        self._flights = Flights()
        self._protection = Protection(self._flights)
        self._alarm = Alarm(self)
        self._scaling = Scaling(self.rule, self.state, self._flights)
        self._applying = Applying(self, self.state, self._flights, self._protection, self._alarm)
        super().__init__(name=name)
        if in_session():
            with tf.init_scope():
                # Each replica's `model_fn` makes a scaler, and all get the same variables.
                made = scalers_in(tf.compat.v1.get_default_graph())
                if not any(one.state.scale is self.state.scale for one in made):
                    tf.compat.v1.add_to_collection(_SCALERS, self)

    def __repr__(self) -> str:
        """The rule, the options that are not the defaults and, outside a graph, the counts."""
        name = None if self.state.name == _DEFAULT_NAME else self.state.name
        parts = [repr(self.rule), *options_in_repr({**vars(self), "name": name})]
        handle = replicas.copies_of(self.state.scale)[0].handle
        if tf.executing_eagerly() and not tf.is_symbolic_tensor(handle):
            parts += [
                f"loss_scale={float(self.loss_scale):g}",
                f"steps={int(self.steps)}",
                f"skipped_steps={int(self.skipped_steps)}",
                *["stalled=True"] * bool(self.stalled),
            ]
        return f"<{type(self).__name__} {', '.join(parts)}>"

    @property
    def loss_scale(self) -> tf.Tensor:
        """The current scale, a float32 scalar."""
        return self._scaling.read(self._scaling.seed_types)

    @property
    def steps(self) -> tf.Tensor:
        """How many times the scale was updated: applied and skipped steps together."""
        return self.state.steps.read_value()

    @property
    def skipped_steps(self) -> tf.Tensor:
        """How many steps had a non-finite gradient."""
        return self.state.skipped_steps.read_value()

    @property
    def last_applied(self) -> tf.Tensor:
        """Whether the latest step had finite gradients. False before the first."""
        return self.state.last_skip_step.read_value() < self.state.steps.read_value()

    @property
    def stalled(self) -> tf.Tensor:
        """Whether training has stalled. In a graph, only skips in a row can be counted."""
        if tf.executing_eagerly() and not in_session():
            return tf.constant(self.report().stalled)
        aborted = tf.cast(self.state.rule_variables.get("aborted", False), tf.bool)
        return is_stalled({**self.state.by_name, "aborted": aborted}, self.patience)

    @_plain
    def scale(self, values: Nest[Gradient], *, scale: tf.Tensor | None = None) -> Nest[Gradient]:
        """Multiplies a nest of tensors by the scale, or by `scale`, in float32 or wider."""
        return self._scaling.scale(values, scale)

    @_plain
    def unscale(
        self,
        grads: Nest[Gradient],
        loss: Nest[TensorLike] | None = None,
        *,
        scale: TensorLike | None = None,
    ) -> tuple[Nest[Gradient], GradientStats]:
        """Divides gradients by the scale and measures them, in one differentiable pass.

        Args:
            grads: A nest of tensors, `IndexedSlices` and `None`. Half types come back as float32.
            loss: The loss, so that a skip can be blamed on it and not on the scale.
            scale: The scale that the loss was multiplied by, if there was an update since, or if
                it was scaled in another function while other threads or workers train.
        """
        return self._scaling.unscale(grads, loss, scale)

    @_plain
    def gradient(
        self, tape: tf.GradientTape, loss: Nest[tf.Tensor], sources: Nest[Variable | tf.Tensor]
    ) -> tuple[Nest[Gradient], GradientStats]:
        """The true-size gradients of `loss`, from a scaled backward pass. Changes no state."""
        return self._scaling.gradient(tape, loss, sources)

    @_plain
    def update(self, stats: GradientStats, variables: Nest[Variable] | None = None) -> tf.Tensor:
        """Moves the scale by one step and returns it. `variables` names the gradients."""
        return self._applying.update(stats, [] if variables is None else tf.nest.flatten(variables))

    @_plain
    def apply(
        self,
        optimizer: Optimizer,
        grads: Nest[Gradient],
        variables: Nest[Variable],
        stats: GradientStats,
        *,
        update: bool = True,
        protect: Listing = (),
    ) -> tf.Tensor:
        """Applies the gradients or skips the step, then updates the scale; true if applied.

        Gradients that were changed since `stats` are checked again. With several optimizers,
        pass `update=False` and call `update` once, on the combined stats. `protect` names
        variables that the forward pass writes; a skipped step restores them.
        """
        optimizers.refuse_self_scaling(optimizer)
        weights = tf.nest.flatten(variables)
        global_step = optimizers.global_step_of(optimizer) if self.on_overflow == "skip" else None
        return self.apply_or_skip(
            grads,
            weights,
            stats,
            lambda checked: optimizers.apply(optimizer, checked, weights),
            prepare=lambda: optimizers.build(optimizer, tf.nest.flatten(grads), weights),
            on_skip=lambda: None if global_step is None else global_step.assign_add(1),
            update=update,
            protect=protect,
            slots=lambda: optimizers.variables_of(optimizer),
        )

    def minimize(
        self,
        optimizer: Optimizer,
        loss_fn: Callable[[], Nest[tf.Tensor]],
        variables: Nest[Variable] | Callable[[], Nest[Variable]],
        *,
        protect: Listing = (),
    ) -> tuple[Nest[tf.Tensor], tf.Tensor]:
        """A whole training step. Returns the loss, and whether the step was applied.

        `variables` may be a function, for a model that is built by its first call. `protect` is
        as for `apply`.
        """
        self._protection.begin(protect)
        # AutoGraph stays on in this method, so that it reaches `loss_fn`.
        with tf.GradientTape() as tape:
            loss = loss_fn()
        variables = variables() if callable(variables) else variables
        grads, stats = self.gradient(tape, loss, variables)
        return loss, self.apply(optimizer, grads, variables, stats, protect=protect)

    @_plain
    def apply_or_skip(
        self,
        grads: Nest[Gradient],
        variables: Nest[Variable],
        stats: GradientStats,
        apply: Callable[[list[Gradient]], object],
        *,
        on_skip: Callable[[], object] = lambda: None,
        prepare: Callable[[], None] = lambda: None,
        update: bool = True,
        protect: Listing = (),
        slots: Callable[[], Sequence[Variable]] = lambda: (),
    ) -> tf.Tensor:
        """`apply` for an update rule of your own, and the base of every optimizer wrapper.

        Args:
            grads: The unscaled gradients, one for each variable.
            variables: The variables that they are for.
            stats: What unscaling found.
            apply: Takes the flat gradients in their variables' types and updates the weights.
            on_skip: Runs on a bad step: instead of `apply`, or after it if `on_overflow="zero"`.
            prepare: Runs once for all replicas before the branch, to create slots.
            update: Whether to update the scale too.
            protect: What a skipped step restores, as for `apply`.
            slots: Gives what `apply` writes besides `variables`, for "zero" to keep finite.

        `apply` and `on_skip` run in each replica's context. For a Session, they return the ops
        to wait for.
        """
        branches = Branches(apply, on_skip, prepare, slots)
        return self._applying.apply_or_skip(
            tf.nest.flatten(grads),
            tf.nest.flatten(variables),
            stats,
            branches,
            update=update,
            protect=protect,
        )

    @_plain
    def assign_scale(self, value: TensorLike) -> tf.Tensor:
        """Sets the scale by hand. A value known only at run time is clamped to the bounds."""
        return self._scaling.assign_scale(value)

    @_plain
    def scale_for(self, seed_dtypes: Sequence[tf.DType]) -> tf.Tensor | None:
        """The scale for a backward pass seeded in these types; `None` if the rule never scales."""
        return self._scaling.scale_for(seed_dtypes)

    @_plain
    def record(self, stats: GradientStats, names: Sequence[str]) -> tf.Tensor:
        """The update op alone, for stats that the replicas already agree on."""
        return self._applying.record(stats, names)

    def report(self, session: Session | None = None) -> Report:
        """The state in plain Python values. Its `str()` is a diagnosis with advice."""
        return make_report(fetch(self, session), self.state.bounds, self.patience)

    def raise_if_stalled(self, session: Session | None = None) -> None:
        """Raises `StalledError`, carrying the diagnosis, if training has stalled."""
        report = self.report(session)
        if report.stalled:
            raise self._alarm.error(report, ends_run=True) or StalledError(report)
