"""The finders' walker and the checker's, each held to the same answers on its own."""

import ast
from pathlib import Path

import pytest
import tensorflow as tf
from hand_made import body_of

import tf_lossscale as tfls
from tf_lossscale.graph_rewrite.decide import checker
from tf_lossscale.graph_rewrite.decide.checker.marking import Marking
from tf_lossscale.graph_rewrite.find.walker import Walker
from tf_lossscale.graph_rewrite.view.graph import Body, Library

v1 = tf.compat.v1
NONE = frozenset()


class Finding(Walker):
    """Which arguments each tensor is computed from. One that only steers is in capitals."""

    def join(self, first, second):
        return first | second

    def read(self, value, found):
        return found or NONE

    def op(self, node, inputs):
        return [NONE.union(*inputs)] * len(node.outputs)

    def function(self, call, at, arguments):
        return self.walk(Library().callee(call, at), arguments)

    def call(self, node, inputs):
        outputs, steering = self.cross(node, inputs)
        return [one.union(map(str.upper, NONE.union(*steering))) for one in outputs]


class Checking(Marking):
    """The same."""

    walk = Marking.run

    def visit(self, node):
        inputs = list(map(self.marks_on, node.inputs))
        if node.call is None:
            return [NONE.union(*inputs)] * len(node.outputs)
        outputs, deciding = self.through(node, inputs)
        return [one.union(map(str.upper, deciding)) for one in outputs]

    def enter(self, call, at, arguments):
        return Checking().run(Library().callee(call, at), arguments)


def rotated(a, b, c, d):
    return tf.while_loop(lambda *_: d > 0, lambda a, b, c: (c, a, b), (a, b, c))[0]


CASES = {
    "call": (lambda a, b, c, d: tf.function(lambda x, y: -y)(a, b), "b"),
    "branch": (lambda a, b, c, d: tf.cond(a > 0, lambda: -b, lambda: -c), "Abc"),
    "case": (
        lambda a, b, c, d: tf.switch_case(tf.cast(a, tf.int32), [lambda: b, lambda: c, lambda: d]),
        "Abcd",
    ),
    "loop": (rotated, "Dabc"),
    "loop that may not run": (
        lambda a, b, c, d: tf.while_loop(lambda _: c > 0, lambda _: [-b], [a]),
        "Cab",
    ),
    "loop in a branch": (
        lambda a, b, c, d: tf.cond(b > 0, lambda: rotated(a, a, c, d), lambda: a),
        "BDac",
    ),
}


def reaching(walker, body):
    (found,) = walker().walk(body, [frozenset(name) for name in "abcd"])
    return "".join(sorted(found))


@pytest.mark.parametrize("walker", [Finding, Checking])
@pytest.mark.parametrize("case", CASES)
def test_what_reaches_a_result(case, walker):
    fn, expected = CASES[case]
    assert reaching(walker, body_of(fn, *[tf.TensorSpec([])] * 4)) == expected


@pytest.fixture
def old_loops():
    v1.disable_control_flow_v2()
    with tf.Graph().as_default() as graph:
        yield graph
    v1.enable_control_flow_v2()


def delayed(x):
    """Gives `x`, once it has gone round a loop three times."""
    start = (0, x, *[tf.zeros([])] * 3)
    return tf.while_loop(lambda i, *_: i < 3, lambda i, a, b, c, _: (i + 1, a, a, b, c), start)[-1]


@pytest.mark.parametrize("walker", [Finding, Checking])
def test_old_loops_are_followed_for_as_many_rounds_as_it_takes(old_loops, walker):
    arguments = [v1.placeholder(tf.float32, []) for _ in "abcd"]
    result = delayed(delayed(arguments[0]))
    body = Body(old_loops, [result.op])
    body.inputs, body.outputs = list(map(body.value_of, arguments)), [body.value_of(result)]
    assert reaching(walker, body) == "a"


def test_a_skip_holds_back_a_weight_whose_gradient_goes_round_an_old_loop(old_loops):
    x, weight = v1.placeholder(tf.float32, []), v1.Variable(1.0, use_resource=True)
    (grad,) = tf.gradients(weight * x, [weight])
    step = tfls.v1.rewrite_graph(weight.assign(weight / 2 - delayed(grad)).op)
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        session.run(step.train_op, {x: float("nan")})
        assert session.run(weight) == 1.0
        session.run(step.train_op, {x: 0.25})
        assert session.run(weight) == 0.25


def test_the_checker_takes_only_the_plan_from_the_finders():
    sources = (path.read_text() for path in Path(checker.__file__).parent.glob("*.py"))
    nodes = (node for source in sources for node in ast.walk(ast.parse(source)))
    taken = {
        alias.name
        for node in nodes
        if isinstance(node, ast.ImportFrom) and {"find", "decide"} & set(node.module.split("."))
        for alias in node.names
        if not node.module.startswith(checker.__name__)
    }
    assert taken == {"Frame", "Framing", "Region"}
