"""`tf-lossscale rewrite`: loss scaling for a saved TensorFlow 1 MetaGraph."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format

from tf_lossscale._tf.ops import add_control_inputs
from tf_lossscale.config import as_rule
from tf_lossscale.step.graphs import ancestors
from tf_lossscale.v1.rewrite_graph import rewrite_graph

v1 = tf.compat.v1
#: The collection that holds the op which restores an old checkpoint, and its path's tensor.
RESTORE_OLD = "tfls_restore_old"


def run(
    source: str,
    target: str,
    *,
    rule: str | None = None,
    train_op: str | None = None,
    loss: str | None = None,
    autocast: bool = False,
) -> None:
    """Writes a scaled copy of `source` to `target`, and prints the plan."""
    if os.path.exists(target) and os.path.samefile(source, target):
        raise ValueError(f"{target} is the input, which is never overwritten. Give another path.")
    if not Path(target).parent.is_dir() or Path(target).is_dir():
        raise ValueError(f"Cannot write {target}: give a file in a folder that exists.")
    meta, chosen = _read(source), as_rule(rule)
    with tf.Graph().as_default() as graph, _stock_ops():
        v1.train.import_meta_graph(meta)
        op = _train_op(graph, train_op)
        old_variables = v1.global_variables()
        step = rewrite_graph(
            op.outputs[0] if op.outputs else op,
            chosen,
            loss=None if loss is None else _tensor(graph, loss),
            autocast=autocast,
        )
        initializers = [variable.initializer for variable in step.scaler.state.by_name.values()]
        _extend_initializers(graph, old_variables, initializers)
        if meta.HasField("saver_def"):
            _replace_saver(graph, meta.saver_def, initializers)
        keys = [key for key in graph.get_all_collection_keys() if isinstance(key, str)]
        exported = v1.train.export_meta_graph(collection_list=keys)
    _swap_names(exported.graph_def, op.name, getattr(step.train_op, "op", step.train_op).name)
    meta.graph_def.CopyFrom(exported.graph_def)
    meta.meta_info_def.stripped_op_list.CopyFrom(exported.meta_info_def.stripped_op_list)
    for key, collection in exported.collection_def.items():
        meta.collection_def[key].CopyFrom(collection)
    _write(meta, Path(target))
    print(f"{step.plan}\nWrote {target}. Its train op is still named {op.name!r}.")


def _read(path: str) -> Any:
    data, meta = Path(path).read_bytes(), v1.MetaGraphDef()
    try:
        meta.ParseFromString(data)
    except message.DecodeError:
        with contextlib.suppress(text_format.ParseError, UnicodeDecodeError):
            meta = text_format.Parse(data.decode("utf-8-sig"), v1.MetaGraphDef())
    if not meta.graph_def.node:
        raise ValueError(
            f"{path} is not a MetaGraph. Give the .meta file that a tf.compat.v1.train.Saver or "
            "export_meta_graph wrote."
        )
    return meta


def _write(meta: tf.compat.v1.MetaGraphDef, path: Path) -> None:
    as_text = path.suffix in (".pbtxt", ".txt")
    data = text_format.MessageToString(meta).encode() if as_text else meta.SerializeToString()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        Path(folder, path.name).write_bytes(data)
        Path(folder, path.name).replace(path)


@contextlib.contextmanager
def _stock_ops() -> Iterator[None]:
    before = os.environ.get("TF_LOSSSCALE_BACKEND", "")
    os.environ["TF_LOSSSCALE_BACKEND"] = "stock"
    try:
        yield
    finally:
        os.environ["TF_LOSSSCALE_BACKEND"] = before


def _element(graph: tf.Graph, name: str) -> tf.Operation:
    try:
        element = graph.as_graph_element(name)
    except (KeyError, ValueError):
        raise ValueError(f"The graph has no op or tensor named {name!r}.") from None
    return element


def _tensor(graph: tf.Graph, name: str) -> tf.Tensor:
    return _element(graph, name if ":" in name else f"{name}:0")


def _train_op(graph: tf.Graph, name: str | None) -> tf.Operation:
    found = [_element(graph, name)] if name else graph.get_collection(v1.GraphKeys.TRAIN_OP)
    ops = list(dict.fromkeys(getattr(element, "op", element) for element in found))
    if len(ops) != 1:
        listed = ", ".join(op.name for op in ops) or "none"
        raise ValueError(f"Name the op that trains with --train_op. The graph lists {listed}.")
    return ops[0]


def _extend_initializers(graph: tf.Graph, old: list[Any], added: list[tf.Operation]) -> None:
    """Makes each op that initialized every variable still do so."""
    needed = {variable.initializer for variable in old}
    for op in graph.get_operations() if needed else ():
        if op.type == "NoOp" and needed <= set(op.control_inputs):
            add_control_inputs(op, added)


def _saved_names(graph: tf.Graph, saver_def: tf.compat.v1.train.SaverDef) -> set[str]:
    reads = ancestors([graph.as_graph_element(saver_def.restore_op_name)])
    names = (tf.get_static_value(op.inputs[1]) for op in reads if op.type == "RestoreV2")
    return {name.decode() for some in names for name in some}


def _replace_saver(
    graph: tf.Graph, saver_def: tf.compat.v1.train.SaverDef, initializers: list[tf.Operation]
) -> None:
    """Makes `saver_def` that of a saver which has the scaler too, and keeps the old restore."""
    restore = tf.group(graph.as_graph_element(saver_def.restore_op_name), *initializers)
    graph.add_to_collection(RESTORE_OLD, restore)
    graph.add_to_collection(RESTORE_OLD, graph.as_graph_element(saver_def.filename_tensor_name))
    saver = v1.train.Saver(
        sharded=saver_def.sharded,
        max_to_keep=saver_def.max_to_keep,
        keep_checkpoint_every_n_hours=saver_def.keep_checkpoint_every_n_hours,
        name="tfls_save",
    )
    if dropped := _saved_names(graph, saver_def) - _saved_names(graph, saver.saver_def):
        print(
            "The new saver holds every global variable under its own name, and so lacks these "
            f"entries of the old one: {', '.join(sorted(dropped))}.",
            file=sys.stderr,
        )
    if graph.get_collection(v1.GraphKeys.SAVERS):
        graph.get_collection_ref(v1.GraphKeys.SAVERS)[:] = [saver]
    saver_def.CopyFrom(saver.saver_def)


def _swap_names(graph_def: tf.compat.v1.GraphDef, first: str, second: str) -> None:
    """Exchanges two ops' names, so that code which fetches the train op by name gets the new."""
    other = {first: second, second: first}
    for node in graph_def.node:
        node.name = other.get(node.name, node.name)
        for at, reference in enumerate(node.input):
            name = reference.lstrip("^").partition(":")[0]
            node.input[at] = reference.replace(name, other.get(name, name), 1)
