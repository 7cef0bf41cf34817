"""Scales one backward pass: multiplies at its entries, and unscales and measures at its exits."""

from __future__ import annotations

import collections
from collections.abc import Iterable

import tensorflow as tf

from tf_lossscale._tf.ops import add_control_inputs, replace_tensor, set_input
from tf_lossscale.gradients import cast_folding
from tf_lossscale.gradients.late import Postponed
from tf_lossscale.gradients.measure import any_nan, check_gradients, unscale_gradients
from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.graph_rewrite.decide.frames import Frame
from tf_lossscale.graph_rewrite.edit.fetchable import keep_true_size
from tf_lossscale.graph_rewrite.find.regions import Region
from tf_lossscale.graph_rewrite.view import op_kinds
from tf_lossscale.graph_rewrite.view.facts import PROBE_SCOPE
from tf_lossscale.graph_rewrite.view.graph import Edge, Node, Value, reach
from tf_lossscale.precision.dtypes import HALVES
from tf_lossscale.step import seeds
from tf_lossscale.step.skipping import zero_unless


class ScaledPass:
    """Making one edits the pass. Its gradients reach their readers only through `hand_over`.

    Attributes:
        stats: What was measured, with an entry for each exit.
        starts: The gradients that `hand_over` has made fit for `take_turns`.
    """

    def __init__(self, frame: Frame, region: Region, scale: tf.Tensor | None) -> None:
        body = frame.body
        self._frame, self._body, self._region, self._end = frame, body, region, region.end
        self._current: dict[Value, tf.Tensor] = {}
        self._unscaled: dict[Value, tf.Tensor] = {}
        self.starts: list[tf.Tensor] = []
        if scale is not None:
            scale = seeds.representable(scale, [seed.dtype for seed in region.seeds])
            true_size = {
                e: e[0].op.inputs[e[1]] for edges in region.entries.values() for e in edges
            }
            for edges in region.entries.values():
                node, slot = edges[0]
                with tf.device(node.op.device):
                    _feed(edges, _multiply(node.op.inputs[slot], scale))
            if not body.graph.building_function:
                self._current = keep_true_size(region, true_size, scale)
        self._bypass_numeric_checks()
        self.stats = self._measure(scale)

    def hand_over(self, finite: tf.Tensor) -> None:
        """Gives all that read the pass's gradients the true-size ones, or zeros on overflow.

        Zeros cost several ops for each gradient, and are left out where nothing could tell.
        """
        body, exits = self._body, self._region.exits
        late = {
            value: [
                *(edge for edge in exit_.readers if edge[0].position > self._end),
                *self._bystanders(value),
            ]
            for value, exit_ in exits.items()
            if not exit_.is_given
        }
        checked = {v: self._unscaled[v] for v in late if late[v] or v in body.outputs}
        readers = dict.fromkeys(node for edges in late.values() for node, _ in edges)
        if checked.keys().isdisjoint(body.outputs) and self._ends_in_guards(readers):
            # What an optimizer computed any sooner would only wait in memory for the verdict.
            with tf.control_dependencies([finite]):
                tensors, self.starts = Postponed([*checked.values()]).make()
            checked.update(zip(checked, tensors, strict=True))
            for node in readers:
                add_control_inputs(node.op, [finite.op])
        else:
            for device, values in _by_device(checked).items():
                with tf.device(device):
                    zeroed = zero_unless(finite, [checked[value] for value in values])
                checked.update(zip(values, zeroed, strict=True))
        for value, tensor in checked.items():
            tensor.set_shape(value.tensor.shape)
            _feed(late[value], tensor)
        for at, value in enumerate(body.outputs):
            if value in checked:
                body.graph.outputs[at] = checked[value]

    def _ends_in_guards(self, readers: Iterable[Node]) -> bool:
        """Whether all that follows is plain arithmetic, and writes that an overflow holds back."""
        if not self._body.graph.building_function:  # A Session may fetch any tensor.
            return False
        guards, outputs = self._frame.guards, set(self._body.outputs)
        guarded = {
            (node, variable)
            for variable, guard in guards.items()
            if self._region in guard.passes and not (guard.early or guard.mends)
            for node in guard.writes
        }

        def is_harmless(node: Node) -> bool:
            if node.type in op_kinds.ARITHMETIC:
                numbers = all(one.numeric or one.dtype == tf.bool for one in node.outputs)
                return numbers and outputs.isdisjoint(node.outputs)
            written = self._frame.written.get(node, ())
            return (
                not node.outputs
                and op_kinds.VARIABLE_WRITES.fullmatch(node.type) is not None
                and all((node, variable) in guarded for variable in written)
                and len({guards[variable].passes for variable in written}) == 1
            )

        following = reach(readers, lambda node: [n for v in node.outputs for n, _ in v.consumers])
        return all(map(is_harmless, following))

    def _bystanders(self, value: Value) -> list[Edge]:
        """Summaries are no part of a Session's step, and a histogram of NaN is an error."""
        return [
            (reader, slot)
            for reader, slot in value.consumers
            if reader not in self._body.live and not reader.backward
            if reader not in self._region.scaled_nodes and reader.position > self._end
        ]

    def _bypass_numeric_checks(self) -> None:
        """`check_numerics` checks its gradient too, and would turn each overflow into an error."""
        for node in self._region.nodes:
            if node.type in op_kinds.NUMERIC_CHECKS and node in self._region.scaled_nodes:
                (value,) = node.outputs
                op = self._current.get(value, value.tensor).op
                self._current[value] = op.inputs[0]
                replace_tensor(op.outputs[0], op.inputs[0])
                set_input(op, 0, tf.zeros_like(op.inputs[0]))

    def _measure(self, scale: tf.Tensor | None) -> GradientStats:
        """Unscales each gradient where it was made, and as many as can be in one op."""
        region = self._region
        early = [
            v for v, one in region.exits.items() if self._early_readers(v) and not one.is_given
        ]
        groups = [[value] for value in early]
        for values in _by_device(value for value in region.exits if value not in early).values():
            groups.append([value for value in values if value in region.scaled])
            groups.append([value for value in values if value not in region.scaled])
        groups = [group for group in groups if group]
        found = []
        for group in groups:
            with tf.device(group[0].node.op.device):
                found.append(self._unscale(group, scale if group[0] in region.scaled else None))
                if group[0] in early:
                    # The verdict is still to come. An island must not see an overflow meanwhile.
                    tensor = self._unscaled[group[0]]
                    safe = tf.where(found[-1].finite, tensor, tf.zeros_like(tensor))
                    _feed(self._early_readers(group[0]), safe)
        stats = found[0]
        if len(found) > 1:
            place = {value: at for at, value in enumerate(v for group in groups for v in group)}
            amaxes = tf.concat([one.per_tensor_amax for one in found], 0)
            order = tf.constant([place[value] for value in region.exits], tf.int64)
            stats = GradientStats.from_per_tensor_amax(tf.gather(amaxes, order))
        if region.losses:
            with tf.device(region.losses[0].node.op.device), tf.name_scope(PROBE_SCOPE):
                finite = seeds.is_finite([value.tensor for value in region.losses])
                stats = stats._replace(loss_finite=finite)
        if region.probes:
            with tf.device(region.probes[0].node.op.device), tf.name_scope(PROBE_SCOPE):
                spoilt = any_nan([value.tensor for value in region.probes])
                stats = stats._replace(loss_finite=~spoilt)
        return stats if scale is None else stats._replace(scale=scale)

    def _early_readers(self, value: Value) -> list[Edge]:
        return [e for e in self._region.exits[value].readers if e[0].position <= self._end]

    def _unscale(self, values: list[Value], scale: tf.Tensor | None) -> GradientStats:
        tensors = [self._current.get(value, value.tensor) for value in values]
        if scale is None:
            self._unscaled.update(zip(values, tensors, strict=True))
            return check_gradients([_as_real(tensor) for tensor in tensors])
        sources = [cast_folding.source(_as_real(tensor)) for tensor in tensors]
        unscaled, stats = unscale_gradients(sources, scale)
        for value, tensor in zip(values, unscaled, strict=True):
            if value.dtype.is_complex:
                tensor = tf.complex(*tf.unstack(tensor, 2))
            self._unscaled[value] = tf.cast(tensor, value.dtype)
        return stats


def _as_real(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.dtype.is_complex:
        return tf.stack([tf.math.real(tensor), tf.math.imag(tensor)])
    return tensor


def _multiply(tensor: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    """The product, taken in a type that can hold the scale."""
    wide = tf.cast(tensor, tf.float32) if tensor.dtype in HALVES else tensor
    return tf.cast(tf.raw_ops.Mul(x=wide, y=tf.cast(scale, wide.dtype)), tensor.dtype)


def _feed(edges: Iterable[Edge], tensor: tf.Tensor) -> None:
    for node, slot in edges:
        set_input(node.op, slot, tensor)


def _by_device(values: Iterable[Value]) -> dict[str, list[Value]]:
    found = collections.defaultdict(list)
    for value in values:
        found[value.node.op.device].append(value)
    return found
