"""What the view says of single ops and tensors."""

import pytest
import tensorflow as tf
from hand_made import body_of, gradient, graph_of, through, types

from tf_lossscale.graph_rewrite.view.facts import is_zero
from tf_lossscale.graph_rewrite.view.graph import Body, Library
from tf_lossscale.graph_rewrite.view.masks import Bits, disjoint


def backward(body):
    return types(node for node in body.nodes if node.backward and node.type != "Const")


def test_a_tapes_sums_and_custom_gradients_are_backward_ops():
    body = body_of(lambda x: tf.exp(gradient(lambda x: [through(tf.sign)(x), tf.tanh(x)], x)))
    assert backward(body) == ["AddN", "Sign", "TanhGrad"]
    assert [node.name for node in body.nodes if node.is_seed] == ["ones", "ones_1"]


@pytest.mark.parametrize("scope", ["gradient_tape", "gradients"])
def test_names_do_not_make_a_forward_op_backward(scope):
    def forward(x):
        with tf.name_scope(scope):
            return tf.identity(x * tf.ones([3]), name="grad_ys_0") * 2

    assert not any(node.backward or node.is_seed for node in body_of(forward).nodes)


@pytest.mark.parametrize("name", ["imperative_grad", "_GradientsHelper", "func_graph_from_py_func"])
def test_a_function_that_is_named_like_one_of_tensorflows_changes_nothing(name):
    def call(fn, x):
        return fn(x)

    call.__code__ = call.__code__.replace(co_name=name)

    def forward(x):
        return through(lambda dy: call(tf.sign, dy))(x * call(tf.ones, [3]))

    assert backward(body_of(lambda x: gradient(forward, x))) == ["Mul", "Mul", "Sign"]


def test_a_pass_inside_a_custom_gradient_has_no_seed():
    def fn(x):
        return gradient(through(lambda dy: dy * gradient(tf.tanh, x)), x)

    assert [node.name for node in body_of(fn).nodes if node.is_seed] == ["ones"]


def test_an_imported_graph_goes_by_names():
    definition = graph_of(lambda x: gradient(lambda x: [-x, tf.tanh(x)], x)).as_graph_def()
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(definition)
    assert backward(Body(graph)) == ["AddN", "Neg", "TanhGrad"]


def test_zeros_are_followed_through_homogeneous_ops_only():
    def fn(x):
        zeros = tf.zeros_like(x)
        return tf.reshape(zeros * x, [-1]), tf.cast(0, tf.float32), tf.exp(zeros), zeros + x

    body = body_of(fn, tf.TensorSpec([None]))
    assert [is_zero(value) for value in body.outputs] == [True, True, False, False]


def test_tensors_inside_old_control_flow_are_enclosed():
    tf.compat.v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            x = tf.constant(1.0)
            branch = tf.cond(x > 0, lambda: tf.sin(x), lambda: x)
            tf.exp(tf.while_loop(lambda h: h < 9, lambda h: [tf.square(h + 1)], [branch]))
    finally:
        tf.compat.v1.enable_control_flow_v2()
    enclosed = {node.type: node.outputs[0].enclosed for node in Body(graph).nodes}
    assert [enclosed[kind] for kind in ("Sin", "Square", "Exit", "Exp")] == [
        True,
        True,
        False,
        False,
    ]


def test_a_variable_keeps_its_identity_through_a_call():
    variable = tf.Variable(1.0)
    body = body_of(lambda x: tf.function(lambda: tf.identity(variable.handle))())
    assert Library().resources(body)[body.outputs[0]] is body.inputs[1]


def test_sets_as_bits():
    bits = Bits("abc")
    assert bits.members(bits.mask("ca")) == ["a", "c"]
    assert disjoint([0b0011, 0b0110, 0b1000]) == [0b0111, 0b1000]
