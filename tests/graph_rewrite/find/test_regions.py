"""Which ops of a backward pass run scaled, and where the scale enters and leaves."""

import pytest
import tensorflow as tf
from hand_made import VECTOR, gradient, regions_of, through, types

clipped = through(lambda dy: tf.clip_by_value(dy, -1.0, 1.0))


def sources(values):
    return [value.node.type for value in values]


def test_a_plain_pass_has_one_entry_and_one_exit():
    (region,) = regions_of(lambda x: gradient(lambda x: tf.tanh(tf.sin(x)), x))
    assert types(region.scaled_nodes) == ["Mul", "TanhGrad"]  # The cosine is only a factor.
    assert (sources(region.entries), sources(region.exits), region.islands) == (
        ["Const"],
        ["Mul"],
        [],
    )


def test_an_island_is_measured_on_the_way_in_and_scaled_again_on_the_way_out():
    (region,) = regions_of(lambda x: gradient(lambda x: tf.tanh(clipped(tf.sigmoid(x))), x))
    assert [types(island) for island in region.islands] == [["Maximum", "Minimum"]]
    assert sources(region.entries) == ["Const", "Maximum"]
    assert (sources(region.exits), sources(region.results)) == (
        ["TanhGrad", "SigmoidGrad"],
        ["SigmoidGrad"],
    )


def test_a_norm_between_two_parts_of_an_island_is_not_scaled():
    normalised = through(lambda dy: tf.sign(dy) / tf.sqrt(tf.reduce_sum(dy * dy)))
    (region,) = regions_of(lambda x: gradient(lambda x: tf.tanh(normalised(tf.sigmoid(x))), x))
    assert types(region.scaled_nodes) == ["SigmoidGrad", "TanhGrad"]


@pytest.mark.parametrize(("inside", "islands"), [(tf.sin, 0), (clipped, 1)])
@pytest.mark.parametrize(
    "wrap",
    [
        tf.function,
        lambda fn: lambda x: tf.cond(x[0] > 0, lambda: fn(x), lambda: x * 2),
        lambda fn: lambda x: tf.map_fn(fn, x),
    ],
    ids=["call", "branch", "loop"],
)
def test_a_call_is_an_island_only_if_it_holds_one(wrap, inside, islands):
    (region,) = regions_of(lambda x: gradient(lambda x: tf.tanh(wrap(inside)(tf.sigmoid(x))), x))
    assert len(region.islands) == islands
    assert {"SigmoidGrad", "TanhGrad"} <= set(types(region.scaled_nodes))
    assert all(value.numeric for value in [*region.entries, *region.exits])


@pytest.mark.parametrize(
    "head", [tf.exp, tf.sin, tf.square, lambda x: x * tf.ones([3]), tf.function(tf.exp), clipped]
)
def test_output_gradients_are_found(head):
    (region,) = regions_of(
        lambda x, dy: gradient(lambda x: head(tf.tanh(x)), x, dy), VECTOR, VECTOR
    )
    assert [seed.node.name for seed in region.seeds] == ["dy"]


def test_a_seed_that_is_itself_a_gradient_is_measured_and_not_replaced():
    def fn(x, dy):
        bias = tf.identity(x)
        with tf.GradientTape() as tape:
            tape.watch([x, bias])
            target = tf.tanh(x) + bias
        return tape.gradient(target, [x, bias], dy)

    (region,) = regions_of(fn, VECTOR, VECTOR)
    assert [one.is_given for one in region.exits.values()] == [True, False]


def test_passes_are_apart_unless_their_seeds_meet():
    def two(x):
        return gradient(tf.tanh, x), gradient(lambda x: [tf.tanh(x), tf.sigmoid(x)], x)

    assert [len(region.seeds) for region in regions_of(two)] == [1, 2]


def test_a_pass_that_is_differentiated_again_is_inner():
    regions = regions_of(lambda x: gradient(lambda x: tf.square(gradient(tf.tanh, x)), x))
    assert [region.inner for region in regions] == [True, False]


def test_a_gradient_that_is_only_data_to_the_next_pass_is_not_inner():
    def fn(x):
        first = gradient(tf.tanh, x)
        return gradient(lambda x: x * first, x)

    assert [region.inner for region in regions_of(fn)] == [False, False]


def test_recomputed_forward_ops_stay_at_true_size():
    (region,) = regions_of(lambda x: gradient(lambda x: tf.tanh(tf.recompute_grad(tf.exp)(-x)), x))
    assert not region.islands
    assert not {"Exp", "AddV2"} & set(types(region.nodes))
