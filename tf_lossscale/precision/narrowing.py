"""Autocast: runs a float32 graph's heavy ops in float16, and leaves all else as it is.

    before   a, b -------------------------> product --------------------------------> c

    after    a --> / unit a --> float16 --+
                                          +--> product --> float32 --> x both units --> c
             b --> / unit b --> float16 --+

Each unit comes from its own tensor, in the same step: see `shifts`. The pass knows nothing of
forward and backward, and runs after the rewrite has told them apart.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import tensorflow as tf

from tf_lossscale._tf.calls import Call, call_of, function_attributes
from tf_lossscale._tf.contexts import adding_ops, was_traced_for_xla
from tf_lossscale._tf.functions import (
    add_function,
    callees,
    copy_function_graph,
    first_made,
    function_definition,
    must_compile,
)
from tf_lossscale._tf.ops import control_flow_context, replace_control, set_attributes
from tf_lossscale.precision import heavy, shifts
from tf_lossscale.precision.editing import beside, live_ops, retyped, substitute
from tf_lossscale.precision.recomputing import Recomputer
from tf_lossscale.precision.sensitivity import Reached, Sensitivity, outputs_of
from tf_lossscale.precision.shifts import Shifted

#: The name scope, under the name of a heavy op, of every op that stands in for it.
AUTOCAST_SCOPE = "tfls_autocast"
#: Tensor cores work on tiles of about this side, and a thinner product only waits for memory.
SMALLEST_SIDE = 16

# These only rearrange their first input, which keeps its sum of squares.
_REARRANGING = frozenset({"ExpandDims", "Identity", "Reshape", "Squeeze", "Transpose"})
_NO_GRADIENT = (
    "this graph went through tf_lossscale's autocast, and a gradient taken now would run in plain "
    "float16. Take gradients inside the step, and give that to `rewrite` with `autocast=True`."
)


@dataclasses.dataclass(frozen=True)
class Choice:
    """What became of one heavy op.

    Attributes:
        op: The op as it was first made, with its stack.
        arithmetic: Its multiplications.
        why_not: Why it is not float16; `None` if it is.
        rehearsed: Whether it is on a CPU, and has a float32 kernel between float16 roundings.
    """

    op: tf.Operation
    arithmetic: int
    why_not: str | None = None
    rehearsed: bool = False


def narrow(graph: tf.Graph, targets: Iterable[tf.Operation] = ()) -> list[Choice]:
    """Edits a function's graph, or what `targets` need of a Session's, in place.

    The functions that it calls stay as they are, and it gets edited copies. Narrowing a graph
    twice changes nothing more.
    """
    xla = graph.building_function and was_traced_for_xla(graph)
    return _Pass().edit(graph, live_ops(graph, targets), _Place(xla), {})


@dataclasses.dataclass(frozen=True)
class _Place:
    """What a function has from its callers.

    Attributes:
        xla: Whether it is compiled.
        device: The device of ops that name none.
        swappable: Whether Grappler may put another function in its place, such as cuDNN's LSTM.
    """

    xla: bool
    device: str = ""
    swappable: bool = False

    def inside(self, op: tf.Operation, name: str) -> _Place:
        xla = self.xla or must_compile(op.graph, name)
        has_rivals = "api_implements" in function_definition(op.graph, name).attr
        return _Place(xla, op.device or self.device, self.swappable or (has_rivals and not xla))

    def rehearses(self, op: tf.Operation) -> bool:
        """Outside XLA, many of the CPU's float16 kernels sum in float16, as no GPU's does."""
        kind = tf.DeviceSpec.from_string(op.device or self.device).device_type
        has_gpu = bool(tf.config.get_visible_devices("GPU"))
        return not self.xla and (kind == "CPU" or not has_gpu)


class _Pass:
    """Walks the functions, and edits each once for each way in which it is used."""

    def __init__(self) -> None:
        self._sensitivity = Sensitivity()
        self._holds_heavy: dict[str, bool] = {}
        self._copies: dict[object, tuple[tf.Graph | None, list[Choice]]] = {}
        self._names: dict[object, str] = {}

    def edit(
        self, graph: tf.Graph, ops: Sequence[tf.Operation], place: _Place, outputs: Reached
    ) -> list[Choice]:
        found = self._sensitivity.search(graph, ops, outputs)
        editor, choices = _Editor(graph, ops, place), []
        with adding_ops(graph, xla=place.xla):
            for op in ops:
                if heavy.is_heavy(op):
                    choices.append(editor.choose(op, found.get(op.outputs[0].name)))
                elif call := call_of(op, op.type):
                    choices += self._edit_call(op, call, place, outputs_of(op, found))
        return choices

    def _edit_call(
        self, op: tf.Operation, call: Call, place: _Place, outputs: Reached
    ) -> list[Choice]:
        names, choices = list(call.functions), []
        for at, name in enumerate(call.functions):
            if not self._is_worth_reading(op.graph, name):
                continue
            results = self._sensitivity.results(op, call, outputs) if name in call.bodies else {}
            use = name, place.inside(op, name), frozenset(results)
            if use not in self._copies:
                body = copy_function_graph(op.graph, name)
                before = len(body.get_operations()), len(self._names)
                made = self.edit(body, live_ops(body), use[1], results)
                changed = before != (len(body.get_operations()), len(self._names))
                self._copies[use] = body if changed else None, made
            body, made = self._copies[use]
            choices += made
            if body is not None:
                if (op.graph, use) not in self._names:
                    self._names[op.graph, use] = add_function(op.graph, body, name)
                names[at] = self._names[op.graph, use]
        if tuple(names) != call.functions:
            set_attributes(op, function_attributes(call, names))
        return choices

    def _is_worth_reading(self, graph: tf.Graph, name: str) -> bool:
        if name not in self._holds_heavy:
            self._holds_heavy[name] = any(
                node.op in heavy.KINDS for node in function_definition(graph, name).node_def
            ) or any(self._is_worth_reading(graph, callee) for callee in callees(graph, name))
        return self._holds_heavy[name]


class _Editor:
    """Narrows the heavy ops of one graph."""

    def __init__(self, graph: tf.Graph, ops: Sequence[tf.Operation], place: _Place) -> None:
        self._place = place
        self._has_v1_loops = any(op.type == "Enter" for op in ops)
        # A Session may be fed any tensor, so there nothing follows from the op that makes one.
        self._sees_through = graph.building_function and not self._has_v1_loops
        self._narrowed: dict[object, Shifted] = {}
        self._recomputer = Recomputer()

    def choose(self, op: tf.Operation, reaches: str | None) -> Choice:
        """Narrows an op if it should be. `reaches` is the sensitive op that its result reaches."""
        made, kind = first_made(op), heavy.KINDS[op.type]
        size = kind.size(made)  # A copy of a function may know less of its shapes.
        dtype = op.inputs[kind.operands[0]].dtype.base_dtype
        if dtype == tf.float16 or AUTOCAST_SCOPE in op.name:
            return Choice(made, size.arithmetic, rehearsed=dtype != tf.float16)
        if why_not := self._obstacle(op, dtype, size, reaches):
            return Choice(made, size.arithmetic, why_not)
        with beside(op, AUTOCAST_SCOPE):
            self._narrow(op, kind.operands, wide_result=reaches is not None)
        return Choice(made, size.arithmetic, rehearsed=self._place.rehearses(op))

    def _obstacle(
        self, op: tf.Operation, dtype: tf.DType, size: heavy.Size, reaches: str | None
    ) -> str | None:
        if {dtype, op.inputs[-1].dtype.base_dtype, op.outputs[0].dtype} != {tf.float32}:
            return f"it is {dtype.name}, and only float32 is narrowed"
        if min(size.sides) < SMALLEST_SIDE:
            return f"it is too small to gain, with a side of {min(size.sides)}"
        if heavy.sums_one_operand(op):
            return "it sums over an index that only one operand has"
        if self._place.swappable:
            return "TensorFlow may swap its function for another, such as cuDNN's"
        if reaches is None:
            return None
        # The scores of two activations can grow without bound, and are little of the arithmetic.
        if op.type not in heavy.PRODUCTS or not any(map(_is_weight, op.inputs)):
            return f"its result reaches {reaches}, which magnifies rounding"
        if not self._place.xla:
            return f"its result reaches {reaches}, and only under XLA can it come out as float32"
        return None

    def _narrow(self, op: tf.Operation, slots: tuple[int, int], wide_result: bool) -> None:
        inputs = list(op.inputs)
        # A reference variable's value may change, and a constant in a loop needs an edge from it.
        after = list(op.control_inputs)
        a, b = (self._operand(inputs[slot], op, after) for slot in slots)
        inputs[slots[0]], inputs[slots[1]] = a.values, b.values
        if wide_result:
            adj_x, adj_y = heavy.transposes(op)
            with tf.control_dependencies(after):
                values = tf.raw_ops.BatchMatMulV3(
                    x=a.values, y=b.values, Tout=tf.float32, adj_x=adj_x, adj_y=adj_y
                )
        elif self._place.rehearses(op):
            for slot in slots:
                inputs[slot] = tf.cast(inputs[slot], tf.float32)
            values = tf.cast(retyped(op, inputs, tf.float32, tf.float32).outputs[0], tf.float16)
        else:
            values = retyped(op, inputs, tf.float32, tf.float16).outputs[0]
        with tf.control_dependencies([values.op] if self._has_v1_loops else []):
            factors = shifts.factors(tf.raw_ops.Mul(x=a.unit, y=b.unit))
            result = shifts.times(values, factors)
        result = tf.raw_ops.PreventGradient(input=result, message=_NO_GRADIENT)
        result.set_shape(op.outputs[0].shape)
        if not wide_result:
            self._recomputer.note(result, values, factors)
        substitute(op.outputs[0], result)
        replace_control(op, result.op)

    def _operand(self, tensor: tf.Tensor, op: tf.Operation, after: list[tf.Operation]) -> Shifted:
        """Narrows each tensor once, so that the backward pass holds on to the float16 copy."""
        key = tensor.name, op.device, control_flow_context(op), frozenset(after)
        if key in self._narrowed:
            return self._narrowed[key]
        source = tensor.op
        if source.type in _REARRANGING and source.device == op.device and self._sees_through:
            values, unit = self._operand(source.inputs[0], op, after)
            twin = retyped(source, [values, *source.inputs[1:]], tf.float32, tf.float16)
            shifted = Shifted(twin.outputs[0], unit)
        else:
            with tf.control_dependencies(after):
                anchor = [tf.identity(tensor).op] if self._has_v1_loops else []
                with tf.control_dependencies(anchor):
                    shifted = self._round(tensor)
        self._narrowed[key] = shifted
        return shifted

    def _round(self, tensor: tf.Tensor) -> Shifted:
        if tensor.op.type == "Softmax" and self._sees_through:
            return shifts.narrow(tensor, shifts.unit_of_softmax(tensor))
        measured, rounded = self._recomputer.twice(tensor) if self._place.xla else (tensor, tensor)
        return shifts.narrow(rounded, shifts.unit_of(measured))


def _is_weight(tensor: tf.Tensor) -> bool:
    while tensor.op.type in (*_REARRANGING, "Cast", "Pack"):
        tensor = tensor.op.inputs[0]
    return tensor.op.type in ("ReadVariableOp", "Const")
