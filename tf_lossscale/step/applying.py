"""The second half of a step: the replicas agree, the step is applied or not, the scale moves."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf

from tf_lossscale._types import Gradient, Listing, Variable
from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.rules import Rule
from tf_lossscale.step import engines, model_state, replicas, servers, skipping
from tf_lossscale.step.alarm import Alarm
from tf_lossscale.step.flight import Flights
from tf_lossscale.step.protection import Protection
from tf_lossscale.step.seeds import SCALING_SCOPE
from tf_lossscale.step.skipping import EARLIER_GRADIENT
from tf_lossscale.step.state import ScalerState
from tf_lossscale.step.update import announce_skip, update_op


class Settings(Protocol):
    """What a scaler was made with."""

    rule: Rule
    on_overflow: str
    on_non_finite_loss: str
    sum_across_workers: replicas.SumFn | None


@dataclasses.dataclass(frozen=True)
class Branches:
    """The functions that `LossScaler.apply_or_skip` takes."""

    apply: Callable[[list[Gradient]], object]
    on_skip: Callable[[], object]
    prepare: Callable[[], None]
    slots: Callable[[], Sequence[Variable]]


def _check_stats(stats: object) -> None:
    if not isinstance(stats, GradientStats):
        raise TypeError(
            "stats must be the GradientStats that `gradient`, `unscale` or `check_gradients` "
            f"returned, but is a {type(stats).__name__}."
        )


def _names(variables: Sequence[Variable]) -> list[str]:
    return skipping.unique_names([skipping.variable_name(variable) for variable in variables])


@dataclasses.dataclass(frozen=True, eq=False)
class Applying:
    """What `LossScaler`'s methods of the same names do."""

    settings: Settings
    state: ScalerState
    flights: Flights
    protection: Protection
    alarm: Alarm

    def update(self, stats: GradientStats, variables: Sequence[Variable]) -> tf.Tensor:
        _check_stats(stats)
        if strategy := replicas.idle_strategy(self.state.scale):
            scales = strategy.run(lambda own: self.update(own, variables), args=(stats,))
            return strategy.experimental_local_results(scales)[0]
        aligned = stats.per_tensor_amax.shape == [len(variables)]
        dtypes = [tf.as_dtype(variable.dtype).base_dtype for variable in variables if aligned]
        findings = replicas.Findings(stats, replicas.load_of(stats.per_tensor_amax, dtypes))
        step = skipping.ReplicaStep(findings, [], apply=lambda _: None, on_skip=lambda: None)
        self.flights.here.end()

        def for_all(all_: replicas.Replicas) -> tf.Tensor:
            names = [*_names(variables), *[EARLIER_GRADIENT] * aligned]
            return self.record(self.flights.with_unrecorded(self._agree(all_), self.state), names)

        return replicas.across_replicas(for_all, step)

    def record(self, stats: GradientStats, names: Sequence[str]) -> tf.Tensor:
        hold = self.settings.on_non_finite_loss == "hold"
        with tf.name_scope("tfls_update"):
            scale = self.flights.on_updating(
                lambda: update_op(
                    self.settings.rule, self.state, stats, names, hold_on_bad_loss=hold
                )
            )
        self.alarm.on_update()
        return scale

    def apply_or_skip(
        self,
        grads: list[Gradient],
        variables: list[Variable],
        stats: GradientStats,
        branches: Branches,
        *,
        update: bool,
        protect: Listing,
    ) -> tf.Tensor:
        _check_stats(stats)
        replicas.refuse_unsafe(tf.distribute.get_strategy())
        servers.refuse_own_scaler(self.state.scale, servers.first_server(variables))
        apply = branches.apply
        if self.settings.sum_across_workers is None and not tf.distribute.has_strategy():
            apply = engines.warning_of_an_all_reduce(apply)
        grads = skipping.match(grads, variables)
        model_state.watch()
        model_state.watch_session()
        kept, writes = self.protection.earlier(protect, grads, stats.loss_finite)
        with tf.name_scope(SCALING_SCOPE):
            findings = skipping.examine(grads, stats)
        if writes:
            # Under tf.distribute the branch is built elsewhere, and only the verdict leads there.
            with tf.control_dependencies(writes):
                findings = tf.nest.map_structure(tf.identity, findings)

        def skip() -> Any:
            return [branches.on_skip(), *(one.put_back() for one in kept)]

        step = skipping.ReplicaStep(
            findings, grads, apply, skip, lambda: [*variables, *branches.slots()]
        )
        names = [*_names(variables), EARLIER_GRADIENT]
        self.flights.here.end(updated=update)

        def announce() -> Any:
            # A Session may run the update first, and the notice would then count a skip twice.
            known = ~stats.finite if skipping.in_session() else None
            return None if update else announce_skip(self.state, unless=known)

        def for_all(all_: replicas.Replicas) -> tf.Tensor:
            branches.prepare()
            agreed = self._agree(all_)
            zero = self.settings.on_overflow == "zero"
            done = skipping.run_or_skip(all_, agreed.finite, zero=zero, once_on_skip=announce)
            updated = []
            if not update:
                self.flights.leave_unrecorded(agreed.finite)
            elif self.flights.expect_unrecorded:
                whole = self.flights.with_unrecorded(agreed, self.state)
                updated = [self.record(whole, [*names, EARLIER_GRADIENT])]
            else:
                updated = [self.record(agreed, names)]
            with tf.control_dependencies([done, *updated]):
                return tf.identity(agreed.finite, name="applied")

        applied = replicas.across_replicas(for_all, step)
        self.protection.end(kept)
        return applied

    def _agree(self, all_: replicas.Replicas) -> GradientStats:
        if self.settings.sum_across_workers is None:
            engines.warn_under_horovod()
        findings = [step.findings for step in all_.local]
        return replicas.agree(all_.strategy, findings, self.settings.sum_across_workers)
