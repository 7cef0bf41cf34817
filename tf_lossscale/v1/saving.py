"""A scaler in a `Saver`, and restoring a checkpoint that lacks some of its variables."""

from __future__ import annotations

import collections
import logging
import re
from typing import Any

import tensorflow as tf

from tf_lossscale._tf import patches
from tf_lossscale._tf.estimators import save_also
from tf_lossscale._tf.graphs import watch_collection
from tf_lossscale._types import Session
from tf_lossscale.scaler import LossScaler, scalers_in
from tf_lossscale.step.graphs import ancestors
from tf_lossscale.step.replicas import copies_of
from tf_lossscale.step.skipping import variable_name

_logger = logging.getLogger("tf_lossscale")
_MARK = "_tfls_allows_fresh_scaler"


def include_scaler(saver: tf.compat.v1.train.Saver, scaler: LossScaler) -> None:
    """Has a `Saver` that lists its own variables save the scaler's too."""
    saver.build()
    graph = tf.compat.v1.get_default_graph()
    restored = {op.inputs[0] for op in _restoring(saver, graph) if op.type == "AssignVariableOp"}
    variables = scaler.state.by_name.values()
    lacking = {variable_name(v): v for v in variables if copies_of(v)[0].handle not in restored}
    if lacking:
        save_also(saver, lacking)


def _restoring(saver: tf.compat.v1.train.Saver, graph: tf.Graph) -> set[tf.Operation]:
    names = [saver.saver_def.restore_op_name] if saver.saver_def else []
    return ancestors(map(graph.as_graph_element, names))


def allow_fresh_scaler(saver: tf.compat.v1.train.Saver) -> tf.compat.v1.train.Saver:
    """Lets a `Saver` restore checkpoints from before scaling was added, or from another rule.

    The scalers' variables that such a checkpoint lacks get their initial values. Any other
    missing variable is an error, as before. Returns `saver`, which is changed in place.
    """
    if not isinstance(saver, tf.compat.v1.train.Saver):
        raise TypeError(f"Expected a tf.compat.v1.train.Saver, but got a {type(saver).__name__}.")
    if hasattr(saver, _MARK):
        return saver
    restore_strictly = saver.restore

    def restore(sess: Session, save_path: str) -> None:
        feeds = _feeds_for_missing(saver, sess, save_path)
        if feeds:
            sess.run(saver.saver_def.restore_op_name, feeds)
        else:
            restore_strictly(sess, save_path)

    patches.SAVERS.put(saver, "restore", restore)
    setattr(saver, _MARK, True)
    return saver


def allow_fresh_scaler_by_default(graph: tf.Graph) -> None:
    """The same for the saver that an Estimator or a `Scaffold` has made for `graph`, or will."""

    def allow(saver: tf.compat.v1.train.Saver) -> None:
        if isinstance(saver, tf.compat.v1.train.Saver):
            allow_fresh_scaler(saver)

    watch_collection(graph, tf.compat.v1.GraphKeys.SAVERS, allow)


def _stored_names(reader: Any) -> dict[str, str]:
    """The checkpoint's keys, by the names that a graph of ours would ask for.

    Under old-style control flow, TensorFlow's own wrapper has "cond/beta1_power" for Adam's.
    """
    keys = list(reader.get_variable_to_shape_map())
    plain = [re.sub(r"(^|/)cond(_\d+)?/", r"\1", key) for key in keys]
    counts = collections.Counter(plain)
    moved = {name: key for name, key in zip(plain, keys, strict=True) if counts[name] == 1}
    return {**moved, **{key: key for key in keys}}


def _initial_values(graph: tf.Graph, restoring: set[tf.Operation]) -> dict[tf.Tensor, tf.Tensor]:
    """For each tensor that is restored into a scaler, under any key, its variable's first value."""
    by_handle = {
        copies_of(variable)[0].handle: copies_of(variable)[0].initial_value
        for scaler in scalers_in(graph)
        for variable in scaler.state.by_name.values()
    }
    initial = {}
    for op in restoring:
        if op.type == "AssignVariableOp" and op.inputs[0] in by_handle:
            handle, value = op.inputs
            while value.op.type == "Identity":
                value = value.op.inputs[0]
            initial[value] = by_handle[handle]
    return initial


def _feeds_for_missing(
    saver: tf.compat.v1.train.Saver, session: Session, path: str
) -> dict[Any, Any]:
    """Values for all that the saver reads; none, unless only scalers' variables are missing.

    One op reads many variables and fails on any that is missing, and the graph may be final, so
    the values are read here and fed in place of that op's outputs.
    """
    graph = session.graph
    if not (scalers_in(graph) and saver.saver_def and path and tf.io.gfile.exists(f"{path}.index")):
        return {}
    restoring = _restoring(saver, graph)
    wanted = [
        (output, name.decode(), part)
        for op in restoring
        if op.type == "RestoreV2"
        for output, name, part in zip(
            op.outputs, *map(tf.get_static_value, op.inputs[1:]), strict=True
        )
    ]
    reader = tf.train.load_checkpoint(path)
    stored = _stored_names(reader)
    missing = {output: name for output, name, _ in wanted if name not in stored}
    initial = _initial_values(graph, restoring)
    if not missing or not missing.keys() <= initial.keys():
        return {}
    _logger.warning(
        "%s is from before loss scaling was added, or from another rule. These start afresh: %s.",
        path,
        ", ".join(sorted(missing.values())),
    )
    fresh = {output: initial[output] for output in missing}
    feeds = {saver.saver_def.filename_tensor_name: path, **session.run(fresh)}
    present = [entry for entry in wanted if entry[0] not in missing]
    if present:
        outputs, names, parts = zip(*present, strict=True)
        with tf.Graph().as_default(), tf.compat.v1.Session() as scratch:
            values = tf.raw_ops.RestoreV2(
                prefix=path,
                tensor_names=[stored[name] for name in names],
                shape_and_slices=parts,
                dtypes=[output.dtype for output in outputs],
            )
            feeds.update(zip(outputs, scratch.run(values), strict=True))
    return feeds
