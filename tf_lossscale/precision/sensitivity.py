"""Finds the tensors for which float16's range is not enough, as they need its precision too.

    queries x keys --> * 0.125 --> + mask --> Softmax

Scores near 40,000 fit float16, but lie 32 apart, and an exponential turns that into a factor of
e^32. The search runs backwards from such ops, through calls, branches and loops, and ends at the
nearest heavy op.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_lossscale._tf.calls import Call, call_of
from tf_lossscale._tf.functions import traced_function_graph
from tf_lossscale.precision.dtypes import carries_numbers
from tf_lossscale.precision.editing import live_ops
from tf_lossscale.precision.heavy import is_heavy

#: Each op that magnifies a small relative error, with the position of the input that has it.
SENSITIVE = {
    # Exponentials.
    "Cosh": 0,
    "CTCLoss": 0,
    "CTCLossV2": 0,
    "Exp": 0,
    "Expm1": 0,
    "LogSoftmax": 0,
    "Multinomial": 0,
    "Pow": 1,
    "Sinh": 0,
    "Softmax": 0,
    "SoftmaxCrossEntropyWithLogits": 0,
    "SparseSoftmaxCrossEntropyWithLogits": 0,
    "StatelessMultinomial": 0,
    # Those of an imaginary number, where only the phase counts.
    "Cos": 0,
    "Sin": 0,
    "Tan": 0,
    # Factorizations, which multiply an error by the matrix's condition number.
    "Cholesky": 0,
    "LogMatrixDeterminant": 0,
    "Lu": 0,
    "MatrixDeterminant": 0,
    "MatrixInverse": 0,
    "MatrixSolve": 0,
    "MatrixSolveLs": 0,
    "MatrixSquareRoot": 0,
    "Qr": 0,
    "SelfAdjointEigV2": 0,
    "Svd": 0,
}
# The result is bounded, and so is its error. Or it does not depend on the input's values.
_ENDS = frozenset({"Erf", "OnesLike", "Sigmoid", "Softsign", "Tanh", "ZerosLike"})

Reached = Mapping[int, str]
"""For some of a function's inputs or outputs, by position, the type of the op that they reach."""
Found = Mapping[str, str]
"""The same for the tensors of one graph, by name."""


def _is_sensitive(op: tf.Operation) -> bool:
    """exp(-x^2) is not, and it is in the gradient of every gelu."""
    if op.type == "Exp" and (source := op.inputs[0].op).type == "Neg":
        return source.inputs[0].op.type != "Square"
    return op.type in SENSITIVE


class Sensitivity:
    """The search, which remembers what it found in each function."""

    def __init__(self) -> None:
        self._inputs: dict[tuple[str, frozenset[int]], Reached] = {}

    def search(self, graph: tf.Graph, ops: Sequence[tf.Operation], outputs: Reached) -> Found:
        """Searches these ops of a graph, given what its outputs reach in its caller."""
        found: dict[str, str] = {}
        pending = [(graph.outputs[at], kind) for at, kind in outputs.items()]
        pending += [(op.inputs[SENSITIVE[op.type]], op.type) for op in ops if _is_sensitive(op)]
        # A call is read once the rest is done, so as not to read it again for each output.
        calls = {op: call for op in ops if (call := call_of(op, op.type))}
        while pending or calls:
            if not pending:
                op, call = calls.popitem()
                arguments = op.inputs[call.first_argument :]
                reached = self._arguments(op, call, outputs_of(op, found))
                pending = [(arguments[at], kind) for at, kind in reached.items()]
                continue
            tensor, kind = pending.pop()
            if tensor.name in found or not carries_numbers(tensor.dtype):
                continue
            found[tensor.name], op = kind, tensor.op
            if call := call_of(op, op.type):
                calls[op] = call
            elif op.type == "IdentityN":
                pending.append((op.inputs[tensor.value_index], kind))
            elif not (is_heavy(op) or op.type in _ENDS):
                pending += [(source, kind) for source in op.inputs]
        return found

    def results(self, op: tf.Operation, call: Call, outputs: Reached) -> Reached:
        """The results of an op's bodies that reach a sensitive op. A loop's may do so later."""
        return self._arguments(op, call, outputs) if call.kind == "loop" else outputs

    def _arguments(self, op: tf.Operation, call: Call, outputs: Reached) -> Reached:
        if call.kind != "loop":
            inputs = (self._of_function(op.graph, name, outputs) for name in call.functions)
            return {at: kind for reached in inputs for at, kind in reached.items()}
        body, condition = call.functions
        reached = {**outputs, **self._of_function(op.graph, condition, {})}
        while not (more := self._of_function(op.graph, body, reached)).keys() <= reached.keys():
            reached = {**more, **reached}
        return reached

    def _of_function(self, caller: tf.Graph, name: str, outputs: Reached) -> Reached:
        key = name, frozenset(outputs)
        if key not in self._inputs:
            body = traced_function_graph(caller, name)
            found = self.search(body, live_ops(body), outputs)
            self._inputs[key] = _by_position(body.inputs, found)
        return self._inputs[key]


def _by_position(tensors: Sequence[tf.Tensor], found: Found) -> Reached:
    return {at: found[tensor.name] for at, tensor in enumerate(tensors) if tensor.name in found}


def outputs_of(op: tf.Operation, found: Found) -> Reached:
    """What a search found of one op's outputs."""
    return _by_position(op.outputs, found)
