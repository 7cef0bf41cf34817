"""A rewritten method belongs to its instance, as a `tf.function` method does."""

import copy
import pickle

import pytest
import tensorflow as tf
from hand_made import gradient

import tf_lossscale as tfls

SHARED = tfls.LossScaler()


class Trainer(tf.Module):
    def __init__(self):
        self.weight = tf.Variable(1.0)

    def train(self):
        self.weight.assign_sub(gradient(lambda w: w * w, self.weight) / 4)

    plain = tfls.rewrite(train)
    traced = tfls.rewrite(tf.function(train))
    shared = tfls.rewrite(train, SHARED)


class Heir(Trainer):
    @tfls.rewrite
    def own(self):
        self.train()


@pytest.mark.parametrize(
    ("kind", "name"), [(Trainer, "plain"), (Trainer, "traced"), (Heir, "plain"), (Heir, "own")]
)
def test_a_save_before_the_first_step_keeps_the_restored_scaler(kind, name, tmp_path):
    first, second, third = kind(), kind(), kind()
    getattr(first, name).scaler.assign_scale(64)
    getattr(first, name)()
    path = tf.train.Checkpoint(first).write(str(tmp_path / "a"))
    tf.train.Checkpoint(second).read(path).assert_consumed()
    path = tf.train.Checkpoint(second).write(str(tmp_path / "b"))
    tf.train.Checkpoint(third).read(path).assert_consumed()
    assert getattr(third, name).scaler.report() == getattr(first, name).scaler.report()


def test_a_checkpoint_from_before_scaling_is_matched_whole(tmp_path):
    old = tf.train.Checkpoint(weight=tf.Variable(3.0)).write(str(tmp_path / "a"))
    trainer = Trainer()
    tf.train.Checkpoint(trainer).read(old).assert_consumed()
    assert (float(trainer.weight), trainer.plain.scaler.report().steps) == (3, 0)


@pytest.mark.parametrize("name", ["plain", "traced"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_trains_itself_from_where_the_original_was(duplicate, name):
    original = Trainer()
    getattr(original, name)()
    twin = duplicate(original)
    getattr(twin, name)()
    assert (float(original.weight), float(twin.weight)) == (0.5, 0.25)
    assert [getattr(one, name).scaler.report().steps for one in (original, twin)] == [1, 2]


def test_a_copy_shares_a_scaler_that_the_class_was_given():
    original = Trainer()
    original.shared()
    assert copy.deepcopy(original).shared.scaler is SHARED


def test_a_copy_of_a_step_that_is_an_attribute_trains_the_copy():
    original = Trainer()
    original.step = tfls.rewrite(original.train)
    original.step()
    twin = copy.deepcopy(original)
    twin.step()
    assert (float(original.weight), float(twin.weight)) == (0.5, 0.25)


def test_repr_names_the_step_and_its_scaler():
    trainer = Trainer()
    trainer.plain()
    assert repr(trainer.plain) == f"<rewritten step train(), with {trainer.plain.scaler!r}>"
