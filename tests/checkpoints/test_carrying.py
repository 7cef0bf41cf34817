"""A checkpoint of an optimizer holds the scalers of the rewritten steps that use it."""

import shutil
import threading

import pytest
import tensorflow as tf
from frameworks import keras_of

import tf_lossscale as tfls

v1 = tf.compat.v1
OPTIMIZERS = {
    "keras": lambda: tf.keras.optimizers.SGD(0.125),
    "legacy": lambda: keras_of(2).optimizers.legacy.SGD(0.125, momentum=0.5),
    "v1": lambda: v1.train.MomentumOptimizer(0.125, 0.5),
    "stateless": lambda: v1.train.GradientDescentOptimizer(0.125),
}


class Loop:
    def __init__(self, optimizer="keras"):
        self.weight, self.optimizer = tf.Variable(1.0), OPTIMIZERS[optimizer]()
        self.checkpoint = tf.train.Checkpoint(weight=self.weight, optimizer=self.optimizer)

    def train(self):
        with tf.GradientTape() as tape:
            loss = tf.square(self.weight)
        self.optimizer.apply_gradients([(tape.gradient(loss, self.weight), self.weight)])

    def train_more(self):
        self.train()

    def at_scale(self, scale, name="train"):
        step = tfls.rewrite(getattr(self, name))
        step.scaler.assign_scale(scale)
        step()
        return step

    def resumed(self, name="train", scaler=None):
        step = tfls.rewrite(getattr(self, name), scaler)
        step()
        report = step.scaler.report()
        return report.scale, report.steps


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "saved")


def written(path, optimizer="keras"):
    loop = Loop(optimizer)
    loop.at_scale(64)
    return loop.checkpoint.write(path)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_any_kind_of_optimizer_brings_the_scaler_back(path, optimizer):
    loop = Loop(optimizer)
    loop.checkpoint.read(written(path, optimizer))
    assert loop.resumed() == (64, 2)


def test_file_is_consumed_and_saved_again_before_the_step_exists(tmp_path):
    loop, later = Loop(), Loop()
    loop.optimizer.build([loop.weight])
    loop.checkpoint.read(written(str(tmp_path / "old" / "a"))).assert_consumed()
    shutil.rmtree(tmp_path / "old")
    later.checkpoint.read(loop.checkpoint.write(str(tmp_path / "b")))
    assert later.resumed() == loop.resumed() == (64, 2)


def test_checkpoint_from_before_is_consumed_by_a_traced_step(path):
    before, loop = Loop(), Loop()
    before.train()
    step = loop.at_scale(64)
    loop.checkpoint.read(before.checkpoint.write(path)).assert_consumed()
    assert step.scaler.report().scale == 64


def test_scaler_adds_tensors_under_the_optimizer_and_no_object(path, tmp_path):
    plain = Loop()
    plain.train()
    paths = written(path), plain.checkpoint.write(str(tmp_path / "plain"))
    ours, theirs = ({name for name, _ in tf.train.list_variables(one)} for one in paths)
    names = tfls.LossScaler().state.by_name
    assert ours - theirs == {f"optimizer/loss_scalers/train/{name}" for name in names}
    # So a program without this library finds nothing left over.
    graphs = [tf.train.load_variable(one, "_CHECKPOINTABLE_OBJECT_GRAPH") for one in paths]
    assert b"weight" in graphs[0] and not any(b"scale" in graph for graph in graphs)


def test_going_back_sets_a_running_scaler_at_once(path):
    loop = Loop()
    step = loop.at_scale(64)
    save = tf.function(lambda: loop.checkpoint.write(path))
    for _ in range(2):
        step()
        save()
    step()
    loop.checkpoint.read(path)
    assert step.scaler.report().steps == 3


@pytest.mark.parametrize("method", ["save", "write"])
def test_asynchronous_checkpoint_has_the_scaler_as_it_was_at_the_call(path, method):
    loop, stepped = Loop(), threading.Event()

    class Slow(tf.Module):
        def _trackable_children(self, *args, **kwargs):
            assert threading.current_thread() is threading.main_thread() or stepped.wait(60)
            return {}

    loop.checkpoint.slow, step = Slow(), loop.at_scale(64)
    path = getattr(loop.checkpoint, method)(path, tf.train.CheckpointOptions(enable_async=True))
    step()
    stepped.set()
    loop.checkpoint.sync()
    assert tf.train.load_variable(path, "optimizer/loss_scalers/train/steps") == 1


def test_two_steps_on_one_optimizer_keep_a_scaler_each(path):
    first, second = Loop(), Loop()
    first.at_scale(64)
    first.at_scale(8, "train_more")
    second.checkpoint.read(first.checkpoint.write(path))
    assert (second.resumed("train_more"), second.resumed()) == ((8, 2), (64, 2))


def test_step_that_was_renamed_resumes(path):
    loop = Loop()
    loop.checkpoint.read(written(path))
    assert loop.resumed("train_more") == (64, 2)


def test_step_that_is_traced_late_does_not_set_a_shared_scaler_back(path):
    def players():
        loops = [Loop(), Loop()]
        return loops, tf.train.Checkpoint(loops=[loop.checkpoint for loop in loops])

    (loops, checkpoint), scaler = players(), tfls.LossScaler()
    assert [loop.resumed(scaler=scaler)[1] for loop in loops] == [1, 2]
    checkpoint.write(path)
    (loops, checkpoint), scaler = players(), tfls.LossScaler()
    checkpoint.read(path)
    assert [loop.resumed(scaler=scaler)[1] for loop in loops] == [3, 4]


def test_scale_that_is_set_after_the_step_was_restored_stands(path):
    first, second = Loop(), Loop()
    first.checkpoint.step, second.checkpoint.step = first.at_scale(64), tfls.rewrite(second.train)
    second.checkpoint.read(first.checkpoint.write(path))
    second.checkpoint.step.scaler.assign_scale(4)
    assert second.resumed(scaler=second.checkpoint.step.scaler) == (4, 2)


def test_export_gains_nothing(tmp_path):
    loop = Loop()
    loop.at_scale(64)
    tf.saved_model.save(loop.checkpoint, str(tmp_path))
    names = [name for name, _ in tf.train.list_variables(str(tmp_path / "variables/variables"))]
    assert any("weight" in name for name in names) and not any("scale" in name for name in names)


@pytest.mark.skipif(
    tf.__version__.startswith(("2.16.", "2.17.")), reason="their Keras fails on the plain step too"
)
@pytest.mark.parametrize("scaled_before", [False, True])
def test_every_replica_gets_the_slots_that_its_first_step_makes(path, scaled_before):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    def new(scaled):
        with strategy.scope():
            weight, optimizer = tf.Variable(1.0), tf.keras.optimizers.Adam(0.125)
            scaler = tfls.LossScaler(8)

        def replica():
            with tf.GradientTape() as tape:
                loss = tf.square(weight)
            optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

        step = tf.function(lambda: strategy.run(replica), autograph=False)
        step = tfls.rewrite(step, scaler) if scaled else step
        return step, weight, tf.train.Checkpoint(weight=weight, optimizer=optimizer)

    step, expected, checkpoint = new(scaled_before)
    step()
    checkpoint.write(path)
    step()
    step, weight, checkpoint = new(True)
    checkpoint.read(path)
    step()
    assert [float(one) for one in weight.values] == [expected.numpy()] * 2
