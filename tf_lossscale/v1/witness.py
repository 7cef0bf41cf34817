"""Gets hold of the batch at which a Session's training stalls."""

from __future__ import annotations

import dataclasses
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.noting import Noted
from tf_lossscale._tf.sessions import rewrites_to_half_precision
from tf_lossscale.diagnosis.api import diagnose_program
from tf_lossscale.diagnosis.narrowed import Narrowing
from tf_lossscale.diagnosis.result import Diagnosis
from tf_lossscale.graph_rewrite.view.graph import Body
from tf_lossscale.monitoring.evidence import Scene, Witness
from tf_lossscale.step.graphs import ancestors
from tf_lossscale.v1.diagnosis import named_tensors, program_in

_v1 = tf.compat.v1
_BATCHES = ("tf_lossscale", "batches")
_DRAWING = ("IteratorGetNext", "MultiDeviceIteratorGetNextFromShard", "QueueDequeue")


def note_batch(features: Any, labels: Any) -> None:
    """Tells the graph's hooks what a `model_fn` was given, so that they can name its parts."""
    _v1.add_to_collection(_BATCHES, {"features": features, "labels": labels})


class SessionWitness(Witness):
    """Has a run that could end in a stall fetch its own batch."""

    def __init__(self, evidence_dir: str | None) -> None:
        super().__init__(evidence_dir)
        self._context: Any = None
        self._values: dict[str, Any] | None = None

    def fetches(self, run_context: tf.compat.v1.train.SessionRunContext) -> dict[str, tf.Tensor]:
        """The batch of the run that is about to begin. Fetching it draws no other."""
        self._context = run_context
        return {tensor.name: tensor for _, tensor in named_tensors(self._batch())}

    def after_run(
        self, run_context: tf.compat.v1.train.SessionRunContext, values: dict[str, Any] | None
    ) -> None:
        """Takes what `fetches` asked for, if it was asked."""
        self._context, self._values = run_context, values

    def _targets(self) -> list[tf.Operation]:
        graph = self._context.session.graph
        fetches = tf.nest.flatten(self._context.original_args.fetches, expand_composites=True)
        elements = (graph.as_graph_element(fetch) for fetch in fetches if fetch is not None)
        return [one if isinstance(one, tf.Operation) else one.op for one in elements]

    def _batch(self) -> dict[str, Any]:
        """The tensors that the run is fed or draws, in nests and by name."""
        graph, needed = self._context.session.graph, ancestors(self._targets())
        fed = tf.nest.flatten(list(self._context.original_args.feed_dict or ()), True)
        drawing = [op for op in graph.get_operations() if op in needed and _draws(op)]
        noted = graph.get_collection(_BATCHES)
        if len(noted) == 1 and not fed:
            before = ancestors(tensor.op for _, tensor in named_tensors(noted[0]))
            if set(filter(_draws, before)) == set(drawing):
                return dict(noted[0])
        drawn = (tensor for op in drawing for tensor in op.outputs)
        return {tensor.name: tensor for tensor in (*map(graph.as_graph_element, fed), *drawn)}

    def scene(self, *, may_draw: bool) -> Scene | None:
        session, values, batch = self._context.session, self._values, self._batch()
        feed = self._context.original_args.feed_dict
        if values is None and not may_draw:
            return None
        if values is None:
            values = session.run(self.fetches(self._context), feed)
        arrays = tf.nest.map_structure(lambda tensor: _value(tensor, values), batch)
        targets = self._targets()

        def save(path: str) -> None:
            saver = session.graph.get_collection(_v1.GraphKeys.SAVERS)[0]
            saver.save(session, path, write_meta_graph=False, write_state=False)

        def diagnose() -> Diagnosis:
            body = Body(session.graph, targets)
            library = Narrowing(body, targets, asked=False)
            program = program_in(session, body, Noted(), library, batch, values)
            return diagnose_program(
                dataclasses.replace(
                    program, runs_python=False, is_narrowed=rewrites_to_half_precision(session)
                )
            )

        return Scene(
            tuple(arrays.values()) if list(arrays) == ["features", "labels"] else arrays,
            [(name, values[tensor.name]) for name, tensor in named_tensors(batch)],
            diagnose,
            save,
            was_skipped=self._values is not None or bool(feed),
        )


def _draws(op: tf.Operation) -> bool:
    return bool(op.type.startswith(_DRAWING))


def _value(tensor: Any, values: dict[str, Any]) -> Any:
    """A tensor's array, or those of a sparse or ragged one."""
    parts = [values[part.name] for _, part in named_tensors({"": tensor})]
    return tensor if not parts else parts[0] if tf.is_symbolic_tensor(tensor) else tuple(parts)
