"""The `SessionRunHook` that watches a graph's scalers."""

from __future__ import annotations

import warnings

import tensorflow as tf

from tf_lossscale._tf.sessions import rewrites_to_half_precision
from tf_lossscale._types import Session
from tf_lossscale.monitoring.summaries import summary_values
from tf_lossscale.monitoring.watcher import Watcher, Watching
from tf_lossscale.precision.advice import is_all_wide
from tf_lossscale.rules import Identity
from tf_lossscale.scaler import LossScaler, scalers_in
from tf_lossscale.v1.saving import allow_fresh_scaler_by_default
from tf_lossscale.v1.witness import SessionWitness

_v1 = tf.compat.v1
_WATCHED = ("tf_lossscale", "watched")
_NOTHING_TO_SCALE = (
    "The loss is scaled, but this graph has no float16 or bfloat16 op and the session does not "
    "turn on `auto_mixed_precision`, so all of it runs in full precision. For mixed precision, "
    "pass `autocast=True` to `rewrite_model_fn` or `rewrite_graph`, or give the model a half type. "
    "To skip bad steps without scaling, use the rule tfls.Identity()."
)


class LossScaleHook(Watching, tf.compat.v1.train.SessionRunHook):
    """Logs skips, writes summaries and a trace, and stops training on a stall.

    It also lets the graph's saver restore a checkpoint from before scaling was added. It takes
    `scaler`, `on_stall`, `trace`, `log_dir`, `every_n_steps`, `per_variable` and `evidence_dir`:
    see `Watching`.
    """

    def begin(self) -> None:
        """Finds the scalers and the saver."""
        graph, source = _v1.get_default_graph(), self._source
        if source is None:
            self._scalers = scalers_in(graph)
        else:
            self._scalers = [source if isinstance(source, LossScaler) else source.scaler]
        if not self._scalers:
            raise ValueError(
                "LossScaleHook found no scaler in this graph. Train with v1.LossScaleOptimizer, "
                "v1.rewrite_model_fn or v1.rewrite_graph, and leave the hook out of evaluation."
            )
        if len(self._scalers) > 1 and self._trace is not None:
            raise ValueError(
                f"A trace is about one scaler, but the graph has {len(self._scalers)}. Give each "
                "its own hook and file, as in LossScaleHook(scaler, trace=...)."
            )
        self._claim(graph)
        self._several = len(scalers_in(graph)) > 1
        self._global_step = _v1.train.get_global_step(graph)
        allow_fresh_scaler_by_default(graph)

    def _claim(self, graph: tf.Graph) -> None:
        graph.get_collection_ref(_WATCHED).extend(self._scalers)

    def after_create_session(self, session: Session, coord: tf.train.Coordinator) -> None:
        """Notes the state that the run starts from."""
        scaling = any(not isinstance(one.rule, Identity) for one in self._scalers)
        if scaling and not rewrites_to_half_precision(session) and is_all_wide(session.graph):
            warnings.warn(_NOTHING_TO_SCALE, RuntimeWarning, stacklevel=1)
        self._watchers = [self._watch(one, session) for one in self._scalers]
        self._witnesses = [SessionWitness(self._evidence_dir) for _ in self._scalers]

    def before_run(
        self, run_context: tf.compat.v1.train.SessionRunContext
    ) -> tf.compat.v1.train.SessionRunArgs | None:
        """Fetches the batch as well, if this run could end in a stall."""
        if not any(one._alarm.may_stall(1) for one in self._scalers):
            return None
        return _v1.train.SessionRunArgs(self._witnesses[0].fetches(run_context))

    def after_run(
        self,
        run_context: tf.compat.v1.train.SessionRunContext,
        run_values: tf.compat.v1.train.SessionRunValues,
    ) -> None:
        """Records the step, and acts on a stall."""
        for watcher, witness in zip(self._watchers, self._witnesses, strict=True):
            witness.after_run(run_context, run_values.results)
            steps = watcher.latest.steps
            # A run that trained nothing says nothing about a stall that was restored.
            if watcher.after_step(run_context.session).steps != steps:
                self._summarize(watcher, run_context.session)
                watcher.act_on_stall(witness)

    def end(self, session: Session) -> None:
        """Writes the last summaries."""
        for watcher in self._watchers:
            self._summarize(watcher, session, at_end=True)

    def _summarize(self, watcher: Watcher, session: Session, *, at_end: bool = False) -> None:
        if self._log_dir is None or not watcher.summaries_are_due(at_end=at_end):
            return
        values = summary_values(watcher.scaler, per_variable=self._per_variable, session=session)
        prefix = watcher.scaler.state.name_scope.name if self._several else ""
        summary = _v1.Summary(
            value=[_v1.Summary.Value(tag=prefix + tag, simple_value=x) for tag, x in values.items()]
        )
        step = watcher.latest.steps if self._global_step is None else session.run(self._global_step)
        with session.graph.as_default():
            writer = _v1.summary.FileWriterCache.get(self._log_dir)
        writer.add_summary(summary, step)
        writer.flush()


class DefaultHook(LossScaleHook):
    """The hook that `rewrite_model_fn` adds, which gives way to one of the user's own."""

    def _claim(self, graph: tf.Graph) -> None:
        pass

    def after_create_session(self, session: Session, coord: tf.train.Coordinator) -> None:
        """Leaves out the scalers that another hook watches."""
        claimed = session.graph.get_collection(_WATCHED)
        self._scalers = [one for one in self._scalers if one not in claimed]
        super().after_create_session(session, coord)
