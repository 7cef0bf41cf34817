"""Which ops autocast narrows, and that their results are float32's, rounded."""

import numpy as np
import pytest
import tensorflow as tf
from narrowed import assert_rounded, check, error, normal, with_gradients

import tf_lossscale as tfls

both_ways = pytest.mark.parametrize("compiled", [False, True], ids=["graph", "xla"])
IMAGES = 2, 6, 6, 16
HEAVY = {
    "matmul": (tf.matmul, (16, 32), (32, 24)),
    "transposed": (lambda a, b: tf.matmul(a, b, True, True), (32, 16), (24, 32)),
    "batch": (lambda a, b: tf.matmul(a, b, adjoint_b=True), (3, 1, 16, 32), (2, 24, 32)),
    "tensordot": (lambda a, b: tf.tensordot(a, b, 1), (4, 4, 32), (32, 24)),
    "einsum": (lambda a, b: tf.einsum("abi,ihd->abhd", a, b), (4, 4, 32), (32, 4, 4)),
    "ellipsis": (lambda a, b: tf.einsum("...ij,...kj->...ik", a, b), (2, 16, 32), (2, 24, 32)),
    "conv1d": (lambda x, w: tf.nn.conv1d(x, w, 1, "SAME"), (2, 9, 16), (3, 16, 16)),
    "conv2d": (lambda x, w: tf.nn.conv2d(x, w, 2, "SAME"), IMAGES, (3, 3, 16, 16)),
    "conv3d": (
        lambda x, w: tf.nn.conv3d(x, w, [1] * 5, "SAME"),
        (1, 3, 3, 3, 16),
        (2, 2, 2, 16, 16),
    ),
    "depthwise": (
        lambda x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, "SAME"),
        IMAGES,
        (3, 3, 16, 1),
    ),
    "transposed_conv": (
        lambda x, w: tf.nn.conv2d_transpose(x, w, [2, 12, 12, 16], 2),
        IMAGES,
        (3, 3, 16, 16),
    ),
}


def looped(fn):
    return lambda a, b: tf.while_loop(
        lambda i, _: i < 2, lambda i, h: (i + 1, fn(h, b)), (0, a), maximum_iterations=2
    )[1]


HOLDERS = {
    "call": tf.function,
    "compiled_call": lambda fn: tf.function(fn, jit_compile=True),
    "branch": lambda fn: lambda a, b: tf.cond(tf.reduce_max(a) > 0, lambda: fn(a, b), lambda: a),
    "case": lambda fn: (
        lambda a, b: tf.switch_case(
            tf.cast(tf.reduce_max(a) > 0, tf.int32), [lambda: a, lambda: fn(a, b)]
        )
    ),
    "loop": looped,
    "call_in_loop": lambda fn: looped(tf.function(fn)),
}


@both_ways
@pytest.mark.parametrize("name", HEAVY)
def test_each_heavy_op_and_its_gradients(name, compiled):
    fn, a, b = HEAVY[name]
    operands = normal(*a, size=1e7), normal(*b, seed=1, size=1e-9)
    assert len(check(with_gradients(fn), *operands, compiled=compiled).ops) == 3


@pytest.mark.parametrize("name", ["matmul", "batch", "einsum", "conv2d", "depthwise"])
def test_dynamic_shapes(name):
    fn, a, b = HEAVY[name]
    signature = [tf.TensorSpec([None] * (len(a) - 1) + [a[-1]]), tf.TensorSpec(b)]
    check(with_gradients(fn), normal(*a), normal(*b, seed=1), input_signature=signature)


def test_a_size_that_xla_knows_only_at_run_time():
    def fn(x, weight):
        return tf.nn.softmax(tf.tanh(tf.boolean_mask(x, x[:, 0] > 0) @ weight) @ weight) @ weight

    check(fn, normal(40, 16), normal(16, 16, seed=1), compiled=True, share=2 / 3)


@pytest.mark.parametrize("fn", [tf.matmul, lambda a, b: tf.einsum("...ij,jk->...ik", a, b)])
def test_unknown_ranks(fn):
    check(fn, normal(2, 16, 16), normal(16, 16), input_signature=[tf.TensorSpec(None)] * 2)


@both_ways
@pytest.mark.parametrize("holder", HOLDERS)
def test_inside_functions(holder, compiled):
    fn = with_gradients(HOLDERS[holder](tf.matmul))
    check(fn, normal(16, 16, size=1e6), normal(16, 16, seed=1), compiled=compiled)


def test_the_called_functions_stay_as_they_were():
    product, a = tf.function(tf.matmul), normal(16, 16)
    before = product(a, a)
    assert_rounded(tfls.autocast(lambda a: product(a, a))(a), before)
    assert np.array_equal(product(a, a), before)


@both_ways
def test_the_whole_range_of_float32(compiled):
    product = tfls.autocast(tf.function(lambda a, b: a @ b, jit_compile=compiled))
    a, b = np.sign(normal(64, 256)) + normal(64, 256, size=0.1), normal(256, 16, seed=1)
    for first, second in [(2e38, 1e-30), (1e-34, 1e34), (1e18, 1e18), (1e-18, 1e-18)]:
        wanted = (np.float64(a) * first) @ (np.float64(b) * second)
        assert_rounded(product(a * first, b * second), wanted)
    assert not product(a * 0, b).numpy().any()
    assert not product(a * 0, b * 0).numpy().any()
    assert (
        not product(
            a * 2e38 * np.float32(np.arange(256) < 9),
            1e37 * np.float32(b) * (np.arange(256) >= 9)[:, None],
        )
        .numpy()
        .any()
    )


@both_ways
def test_a_sum_of_a_million_like_terms(compiled):
    def gram(row):
        rows = tf.tile(row[:, None], [1, 16])
        return tf.matmul(rows, rows, transpose_a=True)

    row = tf.abs(normal(2**20 + 1)) + 300
    narrowed = tfls.autocast(tf.function(gram, jit_compile=compiled))
    assert error(narrowed(row), np.full([16, 16], np.sum(np.float64(row) ** 2))) < 1e-3
    assert narrowed.plan.share == 1


def test_empty_tensors():
    signature = [tf.TensorSpec([None, None])] * 2
    product = tfls.autocast(tf.function(lambda a, b: a @ b, input_signature=signature))
    assert product(tf.zeros([0, 16]), normal(16, 16)).shape == (0, 16)
    assert np.array_equal(product(tf.zeros([16, 0]), tf.zeros([0, 16])), np.zeros([16, 16]))
    assert product.plan.share == 1


@both_ways
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_bad_row_spoils_itself_and_no_other(bad, compiled):
    a, b = normal(16, 16, size=1e7).numpy(), normal(16, 16, seed=1)
    a[0, 3] = bad
    got = tfls.autocast(tf.function(lambda a, b: a @ b, jit_compile=compiled))(a, b)
    assert not np.isfinite(got[0]).any()
    assert_rounded(got[1:], a[1:] @ b.numpy())


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda a: a[:15] @ a, "too small to gain, with a side of 15"),
        (lambda a: tf.cast(a, tf.float64) @ tf.cast(a, tf.float64), "it is float64"),
        (lambda a: tf.einsum("bij,jk->ik", tf.stack([a] * 9), a), "only one operand has"),
        (lambda a: tf.exp(a @ a / 99), "reaches Exp"),
        (lambda a: tf.sin(a @ a), "reaches Sin"),
        (lambda a: tf.linalg.inv(a @ a), "reaches MatrixInverse"),
    ],
)
def test_what_is_left_has_its_reason_and_line(fn, reason):
    narrowed, a = tfls.autocast(fn), normal(16, 16)
    assert np.array_equal(narrowed(a), tf.function(fn)(a))
    (op,) = narrowed.plan.left
    assert reason in op.reason
    assert op.origin == f"{__file__}:{fn.__code__.co_firstlineno}"
    assert op.reason in str(narrowed.plan) and op.origin in str(narrowed.plan)
    assert narrowed.plan.share == 0


def test_the_share_is_of_the_arithmetic_and_counts_what_is_float16_already():
    def fn(a):
        half = tf.cast(a, tf.float16)
        return a @ a, half @ half, a[:8] @ a

    narrowed, a = tfls.autocast(fn), normal(16, 16)
    assert np.array_equal(narrowed(a)[1], tf.function(fn)(a)[1])
    assert narrowed.plan.share == 4 / 5


def scores_in_an_earlier_round(a, b):
    def body(i, scores, _):
        return i + 1, a @ b, tf.nn.softmax(scores)

    return tf.while_loop(lambda i, *_: i < 2, body, (0, a, a))[2]


SCORES = {
    "bare": lambda a, b: tf.nn.softmax(a @ b * 0.5 + 1),
    "product_inside": lambda a, b: tf.nn.softmax(tf.function(tf.matmul)(a, b)),
    "softmax_inside": lambda a, b: HOLDERS["branch"](lambda s, _: tf.nn.softmax(s))(a @ b, b),
    "list": lambda a, b: tf.map_fn(tf.nn.softmax, a @ b),
    "earlier_round": scores_in_an_earlier_round,
}


@both_ways
@pytest.mark.parametrize("name", SCORES)
def test_large_scores_keep_their_precision(name, compiled):
    a, b = 50 + normal(16, 16, size=0.01), 50 + normal(16, 16, seed=1, size=0.01)
    plain = tf.function(SCORES[name], jit_compile=compiled)
    narrowed = tfls.autocast(plain)
    assert error(narrowed(a, b), plain(a, b)) < 1e-5
    assert "reaches Softmax" in narrowed.plan.left[0].reason


@both_ways
@pytest.mark.parametrize("activation", [tf.nn.gelu, tf.nn.silu, tf.nn.softmax])
def test_two_layers(activation, compiled):
    def fn(x, first, bias, second):
        return activation(x @ first + bias) @ second

    arguments = [normal(16, 16, seed=seed) for seed in range(4)]
    arguments[2] = arguments[2][0]
    share = 5 / 6 if activation is tf.nn.softmax else 1
    check(with_gradients(fn), *arguments, compiled=compiled, share=share)


def test_one_function_is_narrowed_only_where_its_result_may_be():
    product, a = tf.function(tf.matmul), normal(16, 16)
    narrowed = tfls.autocast(lambda a: (product(a, a), tf.exp(product(a, a))))
    rounded, exact = narrowed(a)
    assert_rounded(rounded, a @ a)
    assert error(exact, tf.exp(a @ a)) < 1e-6


@both_ways
def test_an_output_layer_gives_float32_under_xla(compiled):
    # float16 holds these operands exactly, but not the logits, which are near 40,000.
    x, kernel = tf.round(50 + normal(16, 16)), tf.Variable(50 + tf.round(normal(16, 16)) / 16)
    narrowed = tfls.autocast(tf.function(lambda x: tf.nn.softmax(x @ kernel), jit_compile=compiled))
    assert error(narrowed(x), tf.nn.softmax(x @ kernel)) < 1e-5
    assert narrowed.plan.share == compiled


def test_each_tensor_is_narrowed_once():
    def fn(x, a, b):
        return tf.tensordot(x, a, 1) * tf.tensordot(x, b, 1)

    arguments = normal(4, 4, 16), normal(16, 16, seed=1), normal(16, 16, seed=2)
    graph = tfls.autocast(with_gradients(fn)).get_concrete_function(*arguments).graph
    # The three arguments, and the gradient of each product.
    assert [op.type for op in graph.get_operations()].count("L2Loss") == 5


def test_with_a_gpu_the_kernels_are_float16(monkeypatch):
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: [gpu])

    def fn(a):
        with tf.device("CPU:0"):
            on_cpu = a @ a
        return a @ a, on_cpu

    narrowed, a = tfls.autocast(fn), normal(16, 16, size=1e7)
    assert_rounded(narrowed(a), fn(a))
    ops = narrowed.get_concrete_function(a).graph.get_operations()
    new = [op for op in ops if op.type == "MatMul" and "autocast" in op.name]
    assert [op.get_attr("T") for op in new] == [tf.float32, tf.float16]
    assert [op.rehearsed for op in narrowed.plan.ops] == [True, False]
