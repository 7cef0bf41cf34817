"""Running one op of a graph at once, as it is or with float32 in place of float16."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.eager_ops import run_op
from tf_lossscale._tf.ops import is_stateful
from tf_lossscale._tf.plain_variables import plain_variable
from tf_lossscale.diagnosis.program import Program
from tf_lossscale.graph_rewrite.view.facts import writes
from tf_lossscale.graph_rewrite.view.graph import Node
from tf_lossscale.precision.dtypes import HALVES
from tf_lossscale.precision.editing import changed_types

_RANDOM = re.compile(r"Random|Multinomial|TruncatedNormal|CandidateSampler|^Stateful(Uni|Sta)")
_PYTHON = re.compile(r"(Eager)?PyFunc\w*")
# TensorFlow calls these stateful, but running them changes nothing that lasts.
_HARMLESS = re.compile(r"Cudnn\w+|Empty|Timestamp|LookupTable(Find|Size|Export)\w*|ReadVariableOp")
_FOR_VARIABLES = re.compile(r"Assign|Resource|Rng|Var")
# At this output or NaN, TensorFlow's kernel gives 0 for a gradient of 0, and XLA gives NaN.
_POLES = {"SqrtGrad": 0.0, "RsqrtGrad": math.inf, "ReciprocalGrad": math.inf}
# Any constant would do. An op with the same seeds as an eager op would share its generator.
_OTHER_STREAM = 0x5CA1AB1E


def widen(tensor: tf.Tensor) -> tf.Tensor:
    """A float16 or bfloat16 tensor as float32, and any other as it is."""
    return cast(tensor, tf.float32) if tensor.dtype in HALVES else tensor


def cast(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """`tf.cast`, without its cost in Python."""
    return tensor if tensor.dtype == dtype else tf.raw_ops.Cast(x=tensor, DstT=dtype)


def times(tensor: tf.Tensor, factor: float) -> tf.Tensor:
    """The product, rounded once: the factor itself need not fit float16."""
    if factor == 1:
        return tensor
    wide = widen(tensor)
    return cast(wide * tf.constant(factor, wide.dtype), tensor.dtype)


def _least_true_value(constant: tf.Tensor) -> tf.Tensor:
    """Takes infinity for a number that overflowed. As a mask, that does no less."""
    limit = 2.0**16 if constant.dtype == tf.float16 else math.inf
    return tf.clip_by_value(widen(constant), -limit, limit)


def _attribute(value: Any) -> Any:
    """What `get_attr` gave, as an eager op takes it."""
    if isinstance(value, list):
        return [_attribute(part) for part in value]
    if isinstance(value, tf.DType):
        return value.as_datatype_enum
    if hasattr(value, "unknown_rank"):
        return None if value.unknown_rank else [dimension.size for dimension in value.dim]
    return value


class Kernel:
    """One op, ready to run.

    Attributes:
        has_half: It reads, writes or stores float16.
        is_narrowed: It is float32, and autocast runs it in float16.
        is_random: It draws numbers, which differ between float16 and float32 for the same seed.
        is_python: It calls the user's Python.
        has_effect: It may change something outside the graph.
        is_for_variables: Its only effect is on the variables that it is given.
        is_unknown: It is a half-precision constant whose true value was not noted.
        writes: It may write the variables that it is given.
    """

    def __init__(self, node: Node, program: Program, *, compiled: bool) -> None:
        self._node = node
        self._pole = _POLES.get(node.type) if compiled else None
        op = node.op
        self._constants: list[tf.Tensor] = []
        self.is_unknown = False
        values = {}
        if node.type == "Const":
            true = real = tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype)
            if real.dtype in HALVES:
                written = program.noted.true_value(node.traced)
                self.is_unknown = written is None
                true = _least_true_value(real) if written is None else tf.constant(written)
            self._constants = [real, true]
        else:
            values = {name: op.get_attr(name) for name in op.node_def.attr if name[0] != "_"}
        if values.get("seed") or values.get("seed2"):
            values["seed2"] = values.get("seed2", 0) ^ _OTHER_STREAM
        as_traced = {name: _attribute(value) for name, value in values.items()}
        widened = {k: v for k, v in changed_types(op, HALVES, tf.float32).items() if k in values}
        self._attributes = [as_traced, as_traced | widened]
        self.has_half = bool(widened) or any(
            value.dtype in HALVES for value in (*node.inputs, *node.outputs)
        )
        self._narrowed = program.library.run_of(node)
        self.is_narrowed = self._narrowed is not None
        self.is_random = _RANDOM.search(node.type) is not None
        self.is_python = _PYTHON.fullmatch(node.type) is not None
        self.is_stateful = is_stateful(op)
        harmless = self.is_random or _HARMLESS.fullmatch(node.type) is not None
        harmless = harmless or (self.is_python and program.runs_python)
        calls = any(
            one.HasField("func") or one.list.func for one in op.node_def.attr.values() if values
        )
        self.is_for_variables = _FOR_VARIABLES.match(node.type) is not None
        self.writes = any(writes(node, slot) for slot in range(len(node.inputs)))
        # An op that writes a reference variable does not count as stateful.
        self.has_effect = calls or self.writes or (self.is_stateful and not harmless)

    def run(
        self, inputs: Sequence[tf.Tensor], variables: Sequence[int] = (), *, wide: bool = False
    ) -> list[tf.Tensor]:
        """The outputs, and then the new value of each variable, if the op writes them.

        The inputs at the positions `variables` are values, and the op gets a copy of each.
        """
        if self._constants:
            return [self._constants[wide]]
        copies = {at: plain_variable(inputs[at]) for at in variables}
        inputs = [copies[at].handle if at in copies else one for at, one in enumerate(inputs)]
        outputs = run_op(self._node.type, inputs, self._attributes[wide], len(self._node.outputs))
        if self._pole is not None and inputs[0].dtype.is_floating:
            y, dy = inputs
            undefined = (tf.equal(tf.abs(y), self._pole) | tf.math.is_nan(y)) & tf.equal(dy, 0)
            outputs = [tf.where(undefined, tf.constant(math.nan, y.dtype), outputs[0])]
        return outputs + [copy.read_value() for copy in copies.values() if self.writes]

    def run_as_traced(
        self, inputs: Sequence[tf.Tensor], variables: Sequence[int] = ()
    ) -> list[tf.Tensor]:
        """`run` in the op's own types. Where only XLA has a float16 kernel, it rounds float32's."""
        if self._narrowed is not None:
            return list(self._narrowed(*inputs))
        try:
            return self.run(inputs, variables)
        except (tf.errors.NotFoundError, tf.errors.UnimplementedError):
            if not self.has_half or variables:
                raise
        outputs = self.run([widen(tensor) for tensor in inputs], wide=True)
        return [cast(t, value.dtype) for t, value in zip(outputs, self._node.outputs, strict=True)]
