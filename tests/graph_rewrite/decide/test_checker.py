"""The checker refuses a plan that has been damaged in any one way."""

import pytest
import tensorflow as tf
from hand_made import analysis_of, gradient, through

import tf_lossscale as tfls
from tf_lossscale.graph_rewrite.find.regions import Exit

clipped = through(lambda dy: tf.clip_by_value(dy, -1.0, 1.0))


def two_models(nested):
    weights = [tf.Variable(tf.ones([3]), name=name) for name in "ab"]
    slot = tf.Variable(tf.zeros([3]), trainable=False, name="slot")
    inner_clip = tf.function(clipped) if nested else clipped

    def step(x):
        grad = gradient(lambda w: tf.tanh(inner_clip(tf.sigmoid(w * x))), weights[0])
        weights[0].assign_sub(slot)  # Before the slot is written, and so from the last step's.
        slot.assign(grad)
        weights[1].assign_sub(gradient(lambda w: tf.sin(w * x), weights[1]))

    inner = tf.function(step)
    return (lambda x: inner(x)) if nested else step


def first(values, kind):
    return next(value for value in values if value.node.type == kind)


def guard_of(frame, name):
    return next((v, guard) for v, guard in frame.guards.items() if v.name == name)


def drop_an_entry(frame, region):
    del region.entries[region.seeds[0]]


def scale_both_factors(frame, region):
    product = first(region.exits, "Mul").node
    slot = next(at for at, value in enumerate(product.inputs) if value not in region.scaled)
    region.entries[product.inputs[slot]] = [(product, slot)]


def scale_a_forward_op(frame, region):
    forward = next(node for node in frame.body.nodes if node.type == "Mul" and not node.backward)
    region.entries[forward.inputs[0]] = [(forward, 0)]


def scale_a_forward_op_and_unscale_it(frame, region):
    scale_a_forward_op(frame, region)
    (value,) = next(iter(reversed(region.entries.values())))[0][0].outputs
    region.scaled_nodes.add(value.node)
    region.scaled.add(value)
    region.exits[value] = Exit(value.consumers, False)


def scale_the_island(frame, region):
    del region.exits[first(region.exits, "TanhGrad")]
    region.entries = {region.seeds[0]: region.entries[region.seeds[0]]}
    region.scaled_nodes.update(region.islands[0])
    region.scaled.update(value for node in region.islands[0] for value in node.outputs)


def feed_the_island_scaled(frame, region):
    del region.exits[first(region.exits, "TanhGrad")]


def forget_a_reader(frame, region):
    region.exits[first(region.exits, "Mul")].readers.clear()


def drop_the_pass(frame, region):
    frame.passes.remove(region)
    frame.regions.remove(region)


def drop_a_guard(frame, region):
    del frame.guards[guard_of(frame, "slot")[0]]


def drop_the_guard_behind_a_slot(frame, region):
    del frame.guards[guard_of(frame, "a")[0]]


def guard_by_the_other_pass(frame, region):
    guard_of(frame, "b")[1].passes = (region,)


def forget_a_write(frame, region):
    guard_of(frame, "b")[1].writes.clear()


def only_mend(frame, region):
    guard_of(frame, "b")[1].mends = True


DAMAGE = [
    (drop_an_entry, "wrong power"),
    (scale_both_factors, "not homogeneous"),
    (scale_a_forward_op, "outside the backward pass"),
    (scale_a_forward_op_and_unscale_it, "forward pass would run scaled"),
    (scale_the_island, "not homogeneous"),
    (feed_the_island_scaled, "outside the backward pass"),
    (forget_a_reader, "outside the backward pass"),
    (drop_the_pass, "unmeasured"),
    (drop_a_guard, "still write slot"),
    (drop_the_guard_behind_a_slot, "still write a"),
    (guard_by_the_other_pass, "still write b"),
    (forget_a_write, "still write b"),
    (only_mend, "still write b"),
]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("damage", "words"), DAMAGE, ids=[one.__name__ for one, _ in DAMAGE])
def test_a_damaged_plan_is_refused(damage, words, nested):
    analysis = analysis_of(two_models(nested))
    frame = next(frame for frame in analysis.root.walk() if frame.passes)
    damage(frame, frame.passes[0])
    with pytest.raises(tfls.RewriteError, match=f"failed its check.*{words}"):
        analysis.check()


def test_it_reads_every_plan_before_the_edit(monkeypatch):
    monkeypatch.setattr("tf_lossscale.graph_rewrite.decide.frames.find_regions", lambda *_: [])
    with tfls.enable_graph_rewrite(), pytest.raises(tfls.RewriteError, match="unmeasured"):
        tf.function(two_models(False))(tf.ones([3]))
