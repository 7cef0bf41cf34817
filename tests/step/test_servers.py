"""Parameter servers. One process serves two of them, and another serves three workers.

Each worker has a graph and a Session of its own, as it would in a process of its own.
"""

import concurrent.futures
import contextlib
import math
import uuid

import numpy as np
import pytest
import tensorflow as tf
from local_cluster import Cluster

import tf_lossscale as tfls

v1 = tf.compat.v1
NAN, OVERFLOW = math.nan, 2.0**120
ENTRIES = ("wrapper", "rewrite")
SYNC_ENTRIES = ("wrapper inside", *ENTRIES)
SIZE = 1000


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("servers"), chief=1, ps=2, worker=3) as cluster:
        for job in ("ps", "worker"):
            cluster.start(job, "cluster_member.py", job=job)
        for job in ("ps", "worker"):
            cluster.wait_for(job, "serving")
        yield cluster


class Worker:
    """A model whose every gradient is `x`: dense or sparse, and split over the two servers."""

    def __init__(self, cluster, index, container, entry, *, rule=None, optimizer=None, **options):
        self.graph, self.options = tf.Graph(), options
        device = f"/job:worker/task:{index}"
        setter = v1.train.replica_device_setter(worker_device=device, cluster=cluster.spec)
        with self.graph.as_default(), self.graph.container(container):
            with v1.device(setter):
                loss = self.loss = self._model(device, options.get("resource", True))
            # Many programs build only the model under the setter.
            with v1.device(setter) if options.get("placed", True) else contextlib.nullcontext():
                optimizer = optimizer or v1.train.GradientDescentOptimizer(1.0, use_locking=True)
                self._train(loss, entry, rule, optimizer, options.get("sync"))
            initializer, self.saver = v1.global_variables_initializer(), v1.train.Saver()
        config = v1.ConfigProto(operation_timeout_in_ms=120_000, device_filters=["/job:ps", device])
        self.session = v1.Session(f"grpc://{cluster.spec['worker'][index]}", self.graph, config)
        if index == 0:
            self.session.run(initializer)

    def _model(self, device, resource):
        self.x, self.step = v1.placeholder(tf.float32, []), v1.train.get_or_create_global_step()
        split = v1.fixed_size_partitioner(2)
        with v1.variable_scope("", None, None, v1.zeros_initializer(), None, None, split):
            dense = v1.get_variable("dense", [2 * SIZE], use_resource=resource)
            table = v1.get_variable("table", [2], use_resource=resource)
        self.weights = tf.concat([dense, table], 0)
        # Between these two, a test can hold a step that has read the scale.
        with tf.device(device):
            arrived, allowed = (tf.queue.FIFOQueue(9, tf.float32, []) for _ in range(2))
        self.arrival, self.release = arrived.dequeue(), allowed.enqueue(1.0)
        self.held = v1.placeholder_with_default(False, [])

        def wait(upstream):
            with tf.control_dependencies([arrived.enqueue(upstream)]):
                return allowed.dequeue()

        @tf.custom_gradient
        def pause(value):
            return value, lambda up: up * tf.cond(self.held, lambda: wait(up), lambda: 1.0)

        total = tf.reduce_sum(dense) + tf.reduce_sum(v1.nn.embedding_lookup(table, [0, 1]))
        return (pause(total) if self.pausable else total) * self._input(resource)

    pausable = False

    def _input(self, resource):
        return self.x

    def _minimize(self, optimizer, loss):
        beside = self.options.get("colocated", False)
        return optimizer.minimize(loss, self.step, colocate_gradients_with_ops=beside)

    def _train(self, loss, entry, rule, optimizer, sync):
        if entry == "wrapper inside":
            optimizer = wrapper = tfls.v1.LossScaleOptimizer(optimizer, rule)
        if sync:
            optimizer = v1.train.SyncReplicasOptimizer(optimizer, *sync)
        if entry == "wrapper":
            optimizer = wrapper = tfls.v1.LossScaleOptimizer(optimizer, rule)
        self.train_op = self._minimize(optimizer, loss)
        if entry == "rewrite":
            protect = [self.seen] if self.options.get("protect") else ()
            wrapper = tfls.v1.rewrite_graph(self.train_op, rule, loss=loss, protect=protect)
            self.train_op = wrapper.train_op
        self.scaler, self.optimizer = None if entry == "bare" else wrapper.scaler, optimizer

    def train(self, *values, held=False):
        for value in values:
            self.session.run(self.train_op, {self.x: value, self.held: held})

    def weight(self):
        (value,) = np.unique(self.session.run(self.weights))
        return value

    def counts(self):
        report = self.scaler.report(self.session)
        return report.steps, report.skipped_steps, self.session.run(self.step)


class PausableWorker(Worker):
    pausable = True


@pytest.fixture
def workers(cluster):
    container, made = f"test{uuid.uuid4().hex}", []

    def make(count, entry, kind=Worker, **options):
        made.extend(kind(cluster, index, container, entry, **options) for index in range(count))
        return made

    yield make
    for worker in made:
        worker.session.close()


def together(*calls):
    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
        for future in [pool.submit(call) for call in calls]:
            future.result()


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(("resource", "placed"), [(True, True), (False, False)])
def test_racing_workers_lose_no_update_and_no_count(workers, entry, resource, placed):
    rule = tfls.Backoff(initial_scale=1, growth_interval=3)
    first, second, third = workers(3, entry, rule=rule, resource=resource, placed=placed)
    together(
        lambda: first.train(*[1.0] * 40),
        lambda: second.train(*[NAN, 2.0] * 20),
        lambda: third.train(*[NAN] * 40),
    )
    assert first.weight() == -80
    assert third.counts() == (120, 60, 120)
    assert second.scaler.report(second.session).scale == 2.0**20


@pytest.mark.parametrize("entry", ENTRIES)
def test_overtaken_steps_use_the_scale_that_they_read_and_lower_it_once(workers, entry):
    fast, good, bad = workers(3, entry, PausableWorker)

    def meanwhile():
        for slow in (good, bad):
            slow.session.run(slow.arrival)
        fast.train(OVERFLOW, 1.0)
        for slow in (good, bad):
            slow.session.run(slow.release)

    together(meanwhile, lambda: good.train(2.0, held=True), lambda: bad.train(OVERFLOW, held=True))
    assert (fast.weight(), fast.counts()) == (-3, (4, 2, 4))
    assert fast.scaler.report(fast.session).scale == 2.0**14


@pytest.mark.parametrize("entry", ENTRIES)
def test_gradients_that_are_computed_on_a_server_need_no_op_of_ours_there(workers, entry):
    (worker,) = workers(1, entry, colocated=True)
    worker.train(1.0, OVERFLOW)
    assert (worker.weight(), worker.counts()) == (-1, (2, 1, 2))


def when_true(write):
    return tf.cond(v1.placeholder_with_default(True, []), lambda: tf.group(write()), tf.no_op)


def in_a_function(write):
    def call():
        with tf.control_dependencies([write()]):
            return tf.constant(1.0) + 1

    return tf.function(call, autograph=False)()


def in_a_loop(write):
    def body(count):
        with tf.control_dependencies([write()]):
            return [count + 1]

    return tf.while_loop(lambda count: count < 1, body, [0])[0]


def in_an_old_branch(write):
    v1.disable_control_flow_v2()
    try:
        return when_true(write)
    finally:
        v1.enable_control_flow_v2()


PLACES = {
    "plain": lambda write: write(),
    "branch": when_true,
    "function": in_a_function,
    "loop": in_a_loop,
    "function in a branch": lambda write: when_true(lambda: in_a_function(write)),
    "old branch": in_an_old_branch,
}
WRITES = {
    "add": lambda seen, x: v1.assign_add(seen, [x, 1.0]),
    "assign": lambda seen, x: v1.assign(seen, tf.add(seen, [x, 1.0])),
    "scatter": lambda seen, x: v1.scatter_add(seen, [0, 1], [x, 1.0]),
}


class WorkerWithState(PausableWorker):
    """It sums and counts its batches on a server, before the backward pass or beside it."""

    def _input(self, resource):
        self.seen = v1.Variable([0.0, 0.0], trainable=False, use_resource=resource, name="seen")
        place, write = PLACES[self.options["place"]], WRITES[self.options["write"]]
        self.noted = place(lambda: write(self.seen, self.x))
        with tf.control_dependencies([] if self.options.get("beside") else [self.noted]):
            return tf.identity(self.x)

    def _minimize(self, optimizer, loss):
        return tf.group(super()._minimize(optimizer, loss), self.noted)


def overtake(slow, fast, *values):
    """`fast` trains on `values` in the middle of a bad step of `slow`'s."""

    def meanwhile():
        slow.session.run(slow.arrival)
        try:
            fast.train(*values)
        finally:
            slow.session.run(slow.release)

    together(meanwhile, lambda: slow.train(NAN, held=True))


@pytest.mark.parametrize(
    ("place", "write", "resource"),
    [
        *((place, "add", True) for place in PLACES),
        *(
            ("plain", write, resource)
            for write in ("assign", "scatter")
            for resource in (True, False)
        ),
        ("old branch", "add", False),
    ],
)
def test_bad_batch_neither_spoils_model_state_nor_undoes_anothers_write(
    workers, place, write, resource
):
    slow, fast = workers(2, "rewrite", WorkerWithState, place=place, write=write, resource=resource)
    overtake(slow, fast, 2.0, 3.0)
    assert fast.session.run(fast.seen).tolist() == [5, 2]
    assert (fast.weight(), fast.counts()) == (-5, (3, 1, 3))


@pytest.mark.parametrize(
    ("place", "write"), [("plain", "assign"), ("plain", "scatter"), ("function in a branch", "add")]
)
def test_under_the_wrapper_a_bad_batch_leaves_out_the_elements_that_it_would_spoil(
    workers, place, write
):
    slow, fast = workers(2, "wrapper", WorkerWithState, place=place, write=write, resource=True)
    overtake(slow, fast, 2.0, 3.0)
    assert fast.session.run(fast.seen).tolist() == [5, 3]


@pytest.mark.parametrize("resource", [True, False], ids=["resource", "ref"])
def test_protected_write_waits_for_the_verdict(workers, resource):
    options = {"place": "plain", "write": "add", "beside": True, "protect": True}
    slow, fast = workers(2, "rewrite", WorkerWithState, resource=resource, **options)
    overtake(slow, fast, 2.0, OVERFLOW, 3.0)
    assert fast.session.run(fast.seen).tolist() == [5, 2]


def test_protected_write_that_the_gradients_wait_for_is_refused(workers):
    with pytest.raises(tfls.RewriteError, match=r"copy of seen .* leave it out of `protect`"):
        workers(1, "rewrite", WorkerWithState, place="plain", write="add", protect=True)


class WorkerThatUpdatesInACall(Worker):
    def _minimize(self, optimizer, loss):
        pairs = optimizer.compute_gradients(loss)
        return PLACES[self.options["place"]](lambda: optimizer.apply_gradients(pairs, self.step))


@pytest.mark.parametrize("place", ["branch", "function", "loop", "function in a branch"])
def test_skip_passes_over_the_update_inside_a_call_that_also_counts_the_step(workers, place):
    good, bad = workers(2, "rewrite", WorkerThatUpdatesInACall, place=place)
    together(lambda: good.train(*[1.0] * 30), lambda: bad.train(*[NAN] * 30))
    assert (good.weight(), good.counts()) == (-30, (60, 30, 60))
    # The update only subtracts, so an assignment to a weight could only be that of a copy.
    assigns = [op for op in good.graph.get_operations() if op.type == "AssignVariableOp"]
    assert len([op for op in assigns if op.inputs[0].name.startswith("dense")]) == 4  # Start, load.


def large_transfers(worker):
    """How many tensors of a dense shard's size one step sends from one task to another."""
    metadata = v1.RunMetadata()
    options = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE)
    worker.session.run([worker.train_op, worker.loss], {worker.x: 1.0}, options, metadata)
    nodes = [node for device in metadata.step_stats.dev_stats for node in device.node_stats]
    return sum(node.timeline_label.startswith(f"[{4 * SIZE}B]") for node in nodes)


@pytest.mark.parametrize(
    ("entry", "sync"),
    [*((one, None) for one in ("bare", *ENTRIES)), *((one, (1, 1)) for one in SYNC_ENTRIES)],
)
def test_each_dense_gradient_goes_to_its_server_once(workers, entry, sync):
    (worker,) = workers(1, entry, sync=sync)
    with synchronized([worker], tokens=5) if sync else contextlib.nullcontext():
        # A task may hear too late that it should trace, so a trace can lack a transfer.
        most = max(large_transfers(worker) for _ in range(5))
    assert most == 4  # Two shards come, and their gradients go back.


@pytest.mark.parametrize("entry", ENTRIES)
def test_checkpoint_holds_the_shared_scaler(workers, entry, tmp_path):
    first, second = workers(2, entry)
    second.train(OVERFLOW, 1.0)
    with first.graph.as_default():
        path = first.saver.save(first.session, str(tmp_path / "model"), write_meta_graph=False)
    assert tf.train.load_variable(path, "loss_scaler/scale") == 2**14
    second.train(OVERFLOW)
    with first.graph.as_default():
        first.saver.restore(first.session, path)
    assert (second.counts(), second.weight()) == ((2, 1, 2), -1)


@contextlib.contextmanager
def synchronized(team, tokens=0):
    """What `SyncReplicasOptimizer`'s hook does, but each round runs only when it is called for."""
    chief = team[0]
    with chief.graph.as_default():
        starts = [chief.optimizer.chief_init_op, chief.optimizer.get_init_tokens_op(tokens)]
    chief.session.run(starts)
    for worker in team:
        worker.session.run(worker.optimizer.ready_for_local_init_op)
        worker.session.run(worker.optimizer.local_step_init_op)
    (end_of_round,) = chief.optimizer.get_chief_queue_runner().enqueue_ops

    def play(*values):
        steps = [lambda w=w, x=x: w.train(x) for w, x in zip(team, values, strict=True)]
        together(lambda: chief.session.run(end_of_round), *steps)

    yield play


@pytest.mark.parametrize("entry", SYNC_ENTRIES)
@pytest.mark.parametrize("resource", [True, False], ids=["resource", "ref"])
def test_synchronous_round_takes_no_bad_gradient_and_ends(workers, entry, resource):
    def adam():
        return v1.train.AdamOptimizer(0.5)

    team = workers(2, entry, optimizer=adam(), sync=(2, 2), resource=resource)
    chief = team[0]
    with chief.graph.as_default():
        kept = [v for v in v1.global_variables() if not v.name.startswith(("loss_sc", "global_st"))]

    def bits():
        return [value.tobytes() for value in chief.session.run(kept)]

    with synchronized(team) as play:
        play(1.0, 3.0)
        before = bits()
        play(OVERFLOW, OVERFLOW)
        play(NAN, OVERFLOW)
        assert bits() == before
        play(NAN, 4.0)
    # Both applied rounds had a mean gradient of 2, for which Adam steps by its rate.
    assert np.allclose(chief.session.run(chief.weights), -1.0, atol=1e-4)
    assert chief.counts() == (8, 5, 4)


@pytest.mark.parametrize("entry", SYNC_ENTRIES)
def test_gradients_whose_sum_overflows_stay_out_of_the_accumulator(workers, entry):
    team = workers(2, entry, rule=1, sync=(2, 2))
    with synchronized(team) as play:
        play(3e38, 3e38)
    assert (team[0].weight(), team[0].counts()) == (0, (2, 2, 1))


# Closing the session cancels the chief's wait for the next round, in TensorFlow's own thread.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("entry", ENTRIES)
def test_synchronous_run_that_always_overflows_reaches_its_last_step(entry):
    with tf.Graph().as_default():
        weight, step = v1.Variable(0.0), v1.train.get_or_create_global_step()
        optimizer = v1.train.SyncReplicasOptimizer(v1.train.MomentumOptimizer(1.0, 0.5), 1)
        if entry == "wrapper":
            optimizer = tfls.v1.LossScaleOptimizer(optimizer, 2**15)
        train_op = optimizer.minimize(weight * OVERFLOW, step)
        if entry == "rewrite":
            train_op = tfls.v1.rewrite_graph(train_op, 2**15).train_op
        last = v1.train.FinalOpsHook(weight)
        hooks = [optimizer.make_session_run_hook(True, 0), v1.train.StopAtStepHook(5), last]
        creator = v1.train.ChiefSessionCreator(
            config=v1.ConfigProto(operation_timeout_in_ms=120_000)
        )
        with v1.train.MonitoredSession(creator, hooks, stop_grace_period_secs=1) as session:
            while not session.should_stop():
                session.run(train_op)
    assert last.final_ops_values == 0


@pytest.mark.parametrize("entry", ["minimize", "wrapper"])
def test_restoring_a_copy_of_a_shared_variable_is_refused(entry):
    with tf.Graph().as_default(), v1.device(v1.train.replica_device_setter(ps_tasks=1)):
        weight, seen = v1.Variable(1.0), v1.Variable(0.0)
        optimizer = v1.train.GradientDescentOptimizer(1.0)

        def loss():
            return weight * seen.assign_add(1.0)

        with pytest.raises(NotImplementedError, match="undo what other workers have written"):
            if entry == "minimize":
                tfls.LossScaler().minimize(optimizer, loss, [weight], protect=[seen])
            else:
                tfls.v1.LossScaleOptimizer(optimizer, protect=[seen]).minimize(loss())


COORDINATED = ("minimize", "scale and unscale", "rewrite")


@pytest.fixture(scope="module")
def coordinated(cluster):
    cluster.start("coordinator", "cluster_coordinator.py", *COORDINATED, job="chief")
    cluster.wait_for("coordinator", "misuses")
    cluster.kill("coordinator")
    return cluster.told("coordinator")


@pytest.mark.parametrize("entry", COORDINATED)
def test_coordinated_workers_apply_each_good_step_at_its_true_size(coordinated, entry):
    assert coordinated[entry] == [[-45] * 4, 60, 15]


def test_coordinated_keras_layers_skip_with_their_statistics_finite(coordinated):
    weight, mean, iterations, steps, skipped = coordinated["keras"]
    assert (iterations, steps, skipped) == (15, 20, 5)
    assert -15 <= weight <= -5  # Keras's update reads no lock, and may race.
    assert 0 < mean < 1


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        ("wrapper", "does not support ParameterServerStrategy"),
        ("outside", "Make it where the weights are made"),
        ("rewrite outside", "Make it where the weights are made"),
        ("second read", "pass `scale=scale` to both"),
    ],
)
def test_what_coordinated_workers_could_not_share_is_refused(coordinated, misuse, message):
    assert message in coordinated["misuses"][misuse]
