"""Where one GPU would run a graph's ops, read from the kernels that TensorFlow was built with."""

import collections
import dataclasses
import functools

import tensorflow as tf
from tensorflow.python.framework import function_def_to_graph, kernels

from tf_lossscale._tf.handles import handle_contents

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_BRANCHES = ("If", "StatelessIf")


@functools.cache
def _gpu_kernels():
    by_op = collections.defaultdict(list)
    registered = kernels.get_all_registered_kernels().kernel
    for device in ("GPU", "DEFAULT"):
        for kernel in registered:
            if kernel.device_type == device and not kernel.label:
                by_op[kernel.op].append(kernel)
    assert by_op["Conv2D"], "These tests need the `tensorflow` wheel, which has GPU kernels."
    return by_op


def _kernel(op):
    def allows(constraint):
        value = op.get_attr(constraint.name)
        dtypes = value if isinstance(value, list) else [value]
        return all(one.as_datatype_enum in constraint.allowed_values.list.type for one in dtypes)

    return next((k for k in _gpu_kernels()[op.type] if all(map(allows, k.constraint))), None)


def _argument_at(op, arguments, position):
    for argument in arguments:
        if argument.type_list_attr:
            position -= len(op.get_attr(argument.type_list_attr))
        else:
            position -= op.get_attr(argument.number_attr) if argument.number_attr else 1
        if position < 0:
            return argument.name
    raise IndexError(position)


def _on_host(op, arguments, position, dtype):
    if op.type in (*_CALLS, "Placeholder"):
        return dtype == tf.int32
    kernel = _kernel(op)
    return kernel is None or _argument_at(op, arguments, position) in kernel.host_memory_arg


def _live(ends):
    live, pending = set(), list(ends)
    while pending:
        if (op := pending.pop()) not in live:
            live.add(op)
            pending += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return live


def _dead(ops):
    """The ops in the false branches of the old kind of `cond`."""
    dead = set()
    for op in sorted(ops, key=lambda op: op._id):
        inputs = [t.op in dead or (t.op.type == "Switch" and t.value_index == 0) for t in op.inputs]
        if all(inputs) if op.type == "Merge" else any(inputs) or dead & set(op.control_inputs):
            dead.add(op)
    return dead


def _describe_variables(callee, caller):
    """A function's definition lacks the shapes of its variables, and so of what it reads."""
    for argument, given in zip(callee.signature.input_arg[::-1], caller.inputs[::-1], strict=False):
        contents = handle_contents(given) if given.dtype == tf.resource else None
        if contents is not None and not argument.handle_data:
            dtype, shape = contents.dtype.as_datatype_enum, contents.shape.as_proto()
            argument.handle_data.add(dtype=dtype, shape=shape)
            for node in callee.node_def:
                if node.op == "ReadVariableOp" and node.input[0] == argument.name:
                    node.attr["_output_shapes"].list.shape.append(shape)


def _source(tensor):
    """Grappler removes an `Identity` that waits for nothing."""
    op = tensor.op
    return _source(op.inputs[0]) if op.type == "Identity" and not op.control_inputs else tensor


@dataclasses.dataclass
class Audit:
    """What a step would do off the GPU.

    Attributes:
        without_kernel: The type of each op that has to run on the host, in any branch.
        largest_copy: The most values in one copy to the host, in any branch; inf if unknown.
        to_host: The tensors that are copied to the host when every `cond` is true.
        to_device: Those that are then copied back.
    """

    without_kernel: list = dataclasses.field(default_factory=list)
    largest_copy: float = 0
    to_host: list = dataclasses.field(default_factory=list)
    to_device: list = dataclasses.field(default_factory=list)


def audit(graph, ends=None):
    """Audits all that `ends` wait for: by default, a function's results and effects."""
    found, copied = Audit(), set()
    library = {f.signature.name: f for f in graph.as_graph_def().library.function}

    def walk(ops, called):
        dead = _dead(ops)
        for op in ops:
            taken = called and op not in dead
            if op.type != "Placeholder" and _kernel(op) is None:
                found.without_kernel.append(op.type)
            for tensor in op.outputs if op.type != "Const" else ():
                if tensor.dtype not in (tf.resource, tf.string):
                    note_copies(tensor, ops, ops - dead if taken else set())
            for key, attribute in op.node_def.attr.items():
                callee = library[attribute.func.name] if attribute.HasField("func") else None
                if callee is not None and not callee.attr["_XlaMustCompile"].b:
                    _describe_variables(callee, op)
                    with graph.as_default():
                        body = function_def_to_graph.function_def_to_graph(callee)
                    walk(_live(_ends(body)), taken and key != "else_branch")

    def note_copies(tensor, ops, running):
        made_on_host = _on_host(
            tensor.op, tensor.op.op_def.output_arg, tensor.value_index, tensor.dtype
        )
        across = {
            reader
            for reader in ops.intersection(tensor.consumers())
            for position, read in enumerate(reader.inputs)
            # A branch's arguments go where its own ops want them.
            if read is tensor and (position == 0 or reader.type not in _BRANCHES)
            if _on_host(reader, reader.op_def.input_arg, position, tensor.dtype) != made_on_host
        }
        if across and not made_on_host:
            size = tensor.shape.num_elements()
            found.largest_copy = max(found.largest_copy, float("inf") if size is None else size)
        copies, source = found.to_device if made_on_host else found.to_host, _source(tensor)
        if across & running and source.ref() not in copied:
            copied.add(source.ref())
            copies.append(source.name)

    walk(_live(_ends(graph) if ends is None else ends), True)
    return found


def _ends(function_graph):
    return [*(tensor.op for tensor in function_graph.outputs), *function_graph.control_outputs]
