"""The loss scaler: scale the loss, unscale and measure, update the scale, apply or skip."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale.config import as_rule
from tf_lossscale.gradients.measure import unscale_gradients
from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.report import Report, StalledError, fetch, is_stalled, make_report
from tf_lossscale.rules import Backoff, Identity, Rule
from tf_lossscale.state import ScalerState
from tf_lossscale.step import (
    engines,
    model_state,
    optimizers,
    replicas,
    scaled_twice,
    seeds,
    servers,
    skipping,
)
from tf_lossscale.step.alarm import Alarm
from tf_lossscale.step.flight import Flights, unknown_scale
from tf_lossscale.step.protection import Protection
from tf_lossscale.step.seeds import SCALED_SCOPE, SCALING_SCOPE, UNSCALED_SCOPE
from tf_lossscale.step.update import announce_skip, update_op

# Nothing here branches on a tensor in Python, so AutoGraph would only slow tracing down.
_plain = tf.autograph.experimental.do_not_convert

_DEFAULT_NAME = "loss_scaler"
_PYTORCH_NAMES = {"init_scale": "initial_scale"}

# Not a string, so that exporting a graph does not try to serialize the collection.
_SCALERS = ("tf_lossscale", "scalers")


def scalers_in(graph: tf.Graph) -> list[LossScaler]:
    """The scalers that were made in a TensorFlow 1 graph, in order."""
    return list(graph.get_collection(_SCALERS))


def _check_choice(name: str, value: Any, *allowed: str) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}, but is {value!r}.")


def _unknown_option(unknown: dict[str, Any]) -> str:
    """What to write in place of keywords that other libraries' scalers take."""
    name = min(unknown)
    settings = {_PYTORCH_NAMES.get(key, key): value for key, value in unknown.items()}
    fields = {field.name for field in dataclasses.fields(Backoff)}
    written = ", ".join(f"{key}={value!r}" for key, value in settings.items() if key in fields)
    if "enabled" in unknown:
        name = "enabled"
        advice = (
            "To turn scaling off, pass tfls.Identity() as the rule, which still skips bad steps. "
            "To have it on, leave the argument out."
        )
    elif written:
        name = min(key for key in unknown if _PYTORCH_NAMES.get(key, key) in fields)
        advice = f"That is a setting of the rule: pass tfls.Backoff({written}) as the rule."
    else:
        advice = (
            "Besides the rule it takes on_overflow, on_non_finite_loss, patience, "
            "sum_across_workers and name."
        )
    return f"A scaler has no argument {name!r}. {advice}"


def check_options(
    on_overflow: Any = "skip",
    on_non_finite_loss: Any = "hold",
    patience: Any = 1,
    sum_across_workers: Any = None,
    name: Any = None,
    **unknown: Any,
) -> None:
    """Raises for keywords that `LossScaler` would refuse, without making a variable."""
    if unknown:
        raise TypeError(_unknown_option(unknown))
    _check_choice("on_overflow", on_overflow, "skip", "zero")
    _check_choice("on_non_finite_loss", on_non_finite_loss, "hold", "backoff")
    if isinstance(patience, bool) or not isinstance(patience, numbers.Integral):
        raise TypeError(f"patience must be a whole number of steps, but is {patience!r}.")
    if patience < 1:
        raise ValueError(f"patience must be at least 1, but is {patience}.")
    if sum_across_workers is not None and not callable(sum_across_workers):
        raise TypeError(f"sum_across_workers must be a function, but is {sum_across_workers!r}.")


def _checking_options(init: Callable[..., None]) -> Any:
    """Checks the keywords before Python does, which would only say that one is unexpected."""

    @functools.wraps(init)
    def checked(self: Any, *args: Any, **options: Any) -> None:
        check_options(**{key: value for key, value in options.items() if key != "rule"})
        init(self, *args, **options)

    return checked


def _check_stats(stats: Any) -> None:
    if not isinstance(stats, GradientStats):
        raise TypeError(
            "stats must be the GradientStats that `gradient`, `unscale` or `check_gradients` "
            f"returned, but is a {type(stats).__name__}."
        )


def _is_finite(loss: Any) -> tf.Tensor:
    with tf.name_scope(SCALING_SCOPE):
        return seeds.is_finite(loss)


def options_in_repr(options: Mapping[str, Any]) -> list[str]:
    """Those of a scaler's keywords that differ from their defaults, as they would be written."""
    defaults = inspect.signature(LossScaler).parameters
    return [
        f"{name}={options[name]!r}"
        for name, parameter in defaults.items()
        if name != "rule" and options.get(name, parameter.default) != parameter.default
    ]


class LossScaler(tf.Module):
    """Owns a loss scale and its counters, and runs a rule over them inside the graph.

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

    @_checking_options
    def __init__(
        self,
        rule: Rule | str | float | None = None,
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
        self._seed_types: frozenset[tf.DType] = frozenset()
        super().__init__(name=name)
        if skipping.in_session():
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
        return seeds.mark_read(seeds.representable(self.state.read_scale(), self._seed_types))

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
        if tf.executing_eagerly() and not skipping.in_session():
            return tf.constant(self.report().stalled)
        aborted = tf.cast(self.state.rule_variables.get("aborted", False), tf.bool)
        return is_stalled({**self.state.by_name, "aborted": aborted}, self.patience)

    @_plain
    def assign_scale(self, value: Any) -> tf.Tensor:
        """Sets the scale by hand. A value known only at run time is clamped to the bounds."""
        value = tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float32), tf.float32)
        if not value.shape.is_compatible_with([]):
            raise ValueError(f"The scale must be one number, but has shape {value.shape}.")
        known = tf.get_static_value(value)
        low, high = self.state.bounds
        if known is not None and not low * (1 - 1e-6) <= float(known) <= high * (1 + 1e-6):
            raise ValueError(
                f"The scale must be between {low:g} and {high:g} under {self.rule}, but is {known}."
            )
        value = self.state.bounded(value, self.state.read_scale())
        return self._flights.on_updating(lambda: tf.identity(self.state.scale.assign(value)))

    @_plain
    def scale(self, values: Any, *, scale: tf.Tensor | None = None) -> Any:
        """Multiplies a nest of tensors by the scale, or by `scale`, in float32 or wider."""
        scaled_twice.refuse_scaled(values)
        self._flights.on_scaling()
        flight, watch = self._flights.here, scaled_twice.watcher()

        def widen(value: tf.Tensor) -> tf.Tensor:
            return value if value.dtype == tf.float64 else tf.cast(value, tf.float32)

        def multiply(value: tf.Tensor) -> tf.Tensor:
            factor = tf.cast(scale, value.dtype)
            with tf.name_scope(SCALED_SCOPE):
                return watch(value * factor)

        with tf.name_scope(SCALING_SCOPE):
            values = tf.nest.map_structure(functools.partial(skipping.map_values, widen), values)
            numbers = [
                skipping.values_of(one) for one in tf.nest.flatten(values) if one is not None
            ]
            if scale is None:
                shared = flight.scale_to_share()
                scale = self.scale_for(()) if shared is None else shared
            flight.scaled(scale, seeds.is_finite(numbers))
            if scale is None:
                return values
            return tf.nest.map_structure(functools.partial(skipping.map_values, multiply), values)

    @_plain
    def scale_for(self, seed_dtypes: Sequence[tf.DType]) -> tf.Tensor | None:
        """The scale for a backward pass seeded in these types; `None` if the rule never scales."""
        self.state.check_restored_format()
        if isinstance(self.rule, Identity):
            return None
        self._note_seeds(seed_dtypes)
        return seeds.mark_read(seeds.representable(self.state.read_scale(), seed_dtypes))

    def _note_seeds(self, dtypes: Iterable[tf.DType]) -> None:
        """A half-precision loss limits the scale in use, which is the one to report."""
        self._seed_types |= {tf.float16, tf.bfloat16}.intersection(dtypes)

    @_plain
    def unscale(
        self, grads: Any, loss: Any = None, *, scale: Any = None
    ) -> tuple[Any, GradientStats]:
        """Divides gradients by the scale and measures them, in one differentiable pass.

        Args:
            grads: A nest of tensors, `IndexedSlices` and `None`. Half types come back as float32.
            loss: The loss, so that a skip can be blamed on it and not on the scale.
            scale: The scale that the loss was multiplied by, if there was an update since, or if
                it was scaled in another function while other threads or workers train.
        """
        scaled_twice.undo()
        flight = self._flights.here
        if scale is None and flight.has_scale:
            scale = flight.scale
        elif scale is None:
            self._refuse_second_read()
        known = flight.loss_finite if flight.has_scale and not skipping.in_session() else None
        return self._unscale(grads, known if loss is None else _is_finite(loss), scale)

    def _refuse_second_read(self) -> None:
        low, high = self.state.bounds
        if low < high and servers.server_of(self.state.scale):
            raise unknown_scale("Workers on parameter servers move")
        if low < high:
            self._flights.on_second_read()

    def _unscale(
        self, grads: Any, loss_finite: tf.Tensor | None, scale: Any
    ) -> tuple[Any, GradientStats]:
        model_state.watch()
        with tf.name_scope(SCALING_SCOPE), tf.name_scope(UNSCALED_SCOPE):
            scale = self.scale_for(()) if scale is None else tf.cast(scale, tf.float32)
            grads, stats = unscale_gradients(grads, scale)
            if loss_finite is not None:
                stats = stats._replace(loss_finite=loss_finite)
            stats = self._flights.here.unscaled(stats)
        skipping.vouch(grads, stats)
        return grads, stats

    @_plain
    def gradient(self, tape: tf.GradientTape, loss: Any, sources: Any) -> tuple[Any, GradientStats]:
        """The true-size gradients of `loss`, from a scaled backward pass. Changes no state."""
        losses = tf.nest.flatten(loss)
        if not losses or not all(tf.is_tensor(one) and one.dtype.is_floating for one in losses):
            raise TypeError(
                f"loss must be a floating-point tensor or a nest of them: got {loss!r}."
            )
        scaled_twice.refuse_scaled(losses)
        with tf.name_scope(SCALING_SCOPE):
            scale = self.scale_for([one.dtype for one in losses])
            # Seeding with the scale needs no op on the tape, which may be closed by now.
            seeded = None
            if scale is not None:
                seeded = [tf.fill(tf.shape(one), tf.cast(scale, one.dtype)) for one in losses]
        with scaled_twice.refusing():
            grads = tape.gradient(losses, sources, output_gradients=seeded)
        return self._unscale(grads, _is_finite(loss), scale)

    @_plain
    def update(self, stats: GradientStats, variables: Any = None) -> tf.Tensor:
        """Moves the scale by one step and returns it. `variables` names the gradients."""
        _check_stats(stats)
        if strategy := replicas.idle_strategy(self.state.scale):
            scales = strategy.run(lambda own: self.update(own, variables), args=(stats,))
            return strategy.experimental_local_results(scales)[0]
        variables = [] if variables is None else tf.nest.flatten(variables)
        aligned = stats.per_tensor_amax.shape == [len(variables)]
        dtypes = [tf.as_dtype(variable.dtype).base_dtype for variable in variables if aligned]
        findings = replicas.Findings(stats, replicas.load_of(stats.per_tensor_amax, dtypes))
        step = skipping.ReplicaStep(findings, [], apply=lambda _: None, on_skip=lambda: None)
        self._flights.here.end()

        def for_all(all_: replicas.Replicas) -> tf.Tensor:
            names = [*self._names(variables), *[skipping.EARLIER_GRADIENT] * aligned]
            return self.record(self._flights.with_unrecorded(self._agree(all_), self.state), names)

        return replicas.across_replicas(for_all, step)

    @_plain
    def record(self, stats: GradientStats, names: Sequence[str]) -> tf.Tensor:
        """The update op alone, for stats that the replicas already agree on."""
        hold = self.on_non_finite_loss == "hold"
        with tf.name_scope("tfls_update"):
            scale = self._flights.on_updating(
                lambda: update_op(self.rule, self.state, stats, names, hold_on_bad_loss=hold)
            )
        self._alarm.on_update()
        return scale

    @_plain
    def apply(
        self,
        optimizer: Any,
        grads: Any,
        variables: Any,
        stats: GradientStats,
        *,
        update: bool = True,
        protect: Any = (),
    ) -> tf.Tensor:
        """Applies the gradients or skips the step, then updates the scale; true if applied.

        Gradients that were changed since `stats` are checked again. With several optimizers,
        pass `update=False` and call `update` once, on the combined stats. `protect` names
        variables that the forward pass writes; a skipped step restores them.
        """
        optimizers.refuse_self_scaling(optimizer)
        variables = tf.nest.flatten(variables)
        global_step = optimizers.global_step_of(optimizer) if self.on_overflow == "skip" else None
        return self.apply_or_skip(
            grads,
            variables,
            stats,
            lambda checked: optimizers.apply(optimizer, checked, variables),
            prepare=lambda: optimizers.build(optimizer, grads, variables),
            on_skip=lambda: None if global_step is None else global_step.assign_add(1),
            update=update,
            protect=protect,
            slots=lambda: optimizers.variables_of(optimizer),
        )

    def minimize(
        self, optimizer: Any, loss_fn: Callable[[], Any], variables: Any, *, protect: Any = ()
    ) -> tuple[Any, tf.Tensor]:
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
        grads: Any,
        variables: Any,
        stats: GradientStats,
        apply: Callable[[list[Any]], Any],
        *,
        on_skip: Callable[[], Any] = lambda: None,
        prepare: Callable[[], None] = lambda: None,
        update: bool = True,
        protect: Any = (),
        slots: Callable[[], Sequence[Any]] = list,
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
        _check_stats(stats)
        grads, variables = tf.nest.flatten(grads), tf.nest.flatten(variables)
        replicas.refuse_unsafe(tf.distribute.get_strategy())
        servers.refuse_own_scaler(self.state.scale, servers.first_server(variables))
        if self.sum_across_workers is None and not tf.distribute.has_strategy():
            apply = engines.warning_of_an_all_reduce(apply)
        grads = skipping.match(grads, variables)
        model_state.watch()
        model_state.watch_session()
        kept, writes = self._protection.earlier(protect, grads, stats.loss_finite)
        with tf.name_scope(SCALING_SCOPE):
            findings = skipping.examine(grads, stats)
        if writes:
            # Under tf.distribute the branch is built elsewhere, and only the verdict leads there.
            with tf.control_dependencies(writes):
                findings = tf.nest.map_structure(tf.identity, findings)

        def skip() -> Any:
            return [on_skip(), *(one.put_back() for one in kept)]

        step = skipping.ReplicaStep(findings, grads, apply, skip, lambda: [*variables, *slots()])
        names = [*self._names(variables), skipping.EARLIER_GRADIENT]
        self._flights.here.end(updated=update)

        def announce() -> Any:
            # A Session may run the update first, and the notice would then count a skip twice.
            known = ~stats.finite if skipping.in_session() else None
            return None if update else announce_skip(self.state, unless=known)

        def for_all(all_: replicas.Replicas) -> tf.Tensor:
            prepare()
            agreed = self._agree(all_)
            zero = self.on_overflow == "zero"
            done = skipping.run_or_skip(all_, agreed.finite, zero=zero, once_on_skip=announce)
            updated = []
            if not update:
                self._flights.leave_unrecorded(agreed.finite)
            elif self._flights.expect_unrecorded:
                whole = self._flights.with_unrecorded(agreed, self.state)
                updated = [self.record(whole, [*names, skipping.EARLIER_GRADIENT])]
            else:
                updated = [self.record(agreed, names)]
            with tf.control_dependencies([done, *updated]):
                return tf.identity(agreed.finite, name="applied")

        applied = replicas.across_replicas(for_all, step)
        self._protection.end(kept)
        return applied

    def _agree(self, all_: replicas.Replicas) -> GradientStats:
        if self.sum_across_workers is None:
            engines.warn_under_horovod()
        findings = [step.findings for step in all_.local]
        return replicas.agree(all_.strategy, findings, self.sum_across_workers)

    @staticmethod
    def _names(variables: Sequence[Any]) -> list[str]:
        return skipping.unique_names([skipping.variable_name(variable) for variable in variables])

    def report(self, session: Any = None) -> Report:
        """The state in plain Python values. Its `str()` is a diagnosis with advice."""
        return make_report(fetch(self, session), self.state.bounds, self.patience)

    def raise_if_stalled(self, session: Any = None) -> None:
        """Raises `StalledError`, carrying the diagnosis, if training has stalled."""
        report = self.report(session)
        if report.stalled:
            raise self._alarm.error(report, ends_run=True) or StalledError(report)
