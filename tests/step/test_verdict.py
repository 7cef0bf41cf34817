"""The exchange behind a verdict, for many workers, and the set-ups that are refused."""

import concurrent.futures
import math
import threading

import numpy as np
import pytest
import tensorflow as tf
from frameworks import needs_estimator
from replica_jobs import SCRIPT, Job, loss_of, new_weights

import tf_lossscale as tfls
from tf_lossscale.step import replicas

v1 = tf.compat.v1


def on_threads(findings, combine=np.sum):
    """Each worker's verdict, where a thread is a worker and they meet at every sum."""
    barrier, sent = threading.Barrier(len(findings), timeout=60), [None] * len(findings)

    def worker(rank):
        def add(vector):
            sent[rank] = vector.numpy()
            barrier.wait()
            with np.errstate(over="ignore"):
                total = combine(sent, axis=0)
            barrier.wait()
            return total

        return replicas.agree(tf.distribute.get_strategy(), [findings[rank]], add)

    with concurrent.futures.ThreadPoolExecutor(len(findings)) as pool:
        return list(pool.map(worker, range(len(findings))))


def finding(amaxes, loss_finite=True):
    stats = tfls.GradientStats.from_per_tensor_amax(amaxes, loss_finite)
    return replicas.Findings(stats, replicas.load_of(stats.per_tensor_amax))


@pytest.mark.parametrize("seed", range(8))
def test_sums_alone_find_the_exact_largest_amax(seed):
    rng = np.random.default_rng(seed)
    # Values this close share their leading digits, so each round of voting has to decide.
    spread = 2.0 ** -rng.integers(-3, 23, (2 + seed % 4, 3))
    amaxes = (2.0 ** rng.integers(-60, 60) * (1 + spread * rng.random(spread.shape))).astype("f")
    for stats in on_threads(list(map(finding, amaxes))):
        assert stats.finite
        assert stats.amax.numpy() == amaxes.max()
        assert (stats.per_tensor_amax.numpy() >= amaxes.max(0)).all()


@pytest.mark.parametrize("combine", [np.sum, np.mean])
def test_one_bad_worker_of_three_decides_even_if_the_sum_is_a_mean(combine):
    findings = [finding([1, 2, 0]), finding([math.inf, 2, math.nan], False), finding([1, 2, 0])]
    for stats in on_threads(findings, combine):
        assert (bool(stats.finite), bool(stats.loss_finite)) == (False, False)
        np.testing.assert_array_equal(stats.per_tensor_amax[::2], [math.inf, math.nan])


@pytest.mark.parametrize(
    ("dtype", "first", "each"), [(tf.float16, 32768, 17), (tf.bfloat16, 2.0**127, 1.125 * 2.0**119)]
)
def test_bound_covers_what_rounding_adds_over_many_replicas(dtype, first, each):
    """Each term is just over half the sum's last digit, so that every addition rounds up."""
    number = dtype.as_numpy_dtype
    total, terms = number(first), [first]
    with np.errstate(over="ignore"):
        while np.isfinite(total):
            total, terms = number(total + number(each)), [*terms, each]
    assert sum(terms) < 0.8 * dtype.max
    loads = replicas.load_of(tf.constant(terms, tf.float32), [dtype] * len(terms))
    assert replicas.overloaded(tf.reduce_sum(loads))


@pytest.mark.parametrize(
    "add", [lambda x: None, tf.reduce_sum, lambda x: tf.cast(x, tf.float16), lambda x: x[1:]]
)
def test_sum_across_workers_that_returns_something_else_changes_nothing(add):
    scaler = tfls.LossScaler(sum_across_workers=add)
    with pytest.raises(TypeError, match="sum_across_workers must return the elementwise sum"):
        scaler.update(tfls.GradientStats.from_amax(1.0))
    assert scaler.report().steps == 0


def parameter_server_strategy():
    """One that is never run, and so never connects."""
    cluster = tf.train.ClusterSpec({"ps": ["127.0.0.1:0"], "worker": ["127.0.0.1:0"]})
    return v1.distribute.experimental.ParameterServerStrategy(
        tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, "", "worker", 0)
    )


def central_storage_strategy():
    return tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"])


@pytest.mark.parametrize(
    ("make", "name"),
    [(parameter_server_strategy, "ParameterServer"), (central_storage_strategy, "CentralStorage")],
)
def test_strategy_with_shared_variables_is_refused_by_name(make, name):
    with tf.Graph().as_default(), make().scope(), pytest.raises(NotImplementedError, match=name):
        tfls.LossScaler()


@pytest.mark.parametrize("entry", ["minimize", "rewrite"])
def test_scaler_made_outside_such_a_strategy_is_refused_before_the_first_step(entry):
    job = Job("bare", tf.distribute.get_strategy())
    strategy, row = central_storage_strategy(), tf.constant(SCRIPT["clean"].first)
    with strategy.scope():
        job.weights, job.optimizer = new_weights(), v1.train.GradientDescentOptimizer(1.0)

    def step():
        strategy.run(getattr(job, f"_{entry}"), args=(row,))

    with pytest.raises(NotImplementedError, match="CentralStorageStrategy"):
        (tfls.rewrite(step) if entry == "rewrite" else tf.function(step, autograph=False))()
    assert not any(weight.numpy() for weight in job.weights)


@pytest.mark.parametrize("scaler_inside", [True, False])
@pytest.mark.parametrize("entry", ["minimize", "wrapper", "rewrite_graph"])
def test_replica_device_setter_is_refused_by_name(entry, scaler_inside):
    setter = v1.train.replica_device_setter(ps_tasks=1)
    with tf.Graph().as_default():
        with v1.device(setter):
            weights = new_weights()
        optimizer, row = v1.train.GradientDescentOptimizer(1.0), tf.ones([5])
        with (
            v1.device(setter if scaler_inside else ""),
            pytest.raises(NotImplementedError, match="replica_device_setter"),
        ):
            if entry == "minimize":
                tfls.LossScaler().minimize(optimizer, lambda: loss_of(weights, row), weights)
            elif entry == "wrapper":
                tfls.v1.LossScaleOptimizer(optimizer).minimize(loss_of(weights, row))
            else:
                tfls.v1.rewrite_graph(optimizer.minimize(loss_of(weights, row)))


@needs_estimator
@pytest.mark.parametrize("entry", ["wrapper", "rewrite"])
def test_estimator_with_parameter_servers_is_refused_before_training(entry, tmp_path):
    def model_fn(features, mode):
        loss, optimizer = loss_of(new_weights(), features), v1.train.GradientDescentOptimizer(1.0)
        optimizer = tfls.v1.LossScaleOptimizer(optimizer) if entry == "wrapper" else optimizer
        train_op = optimizer.minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    estimator = tf.estimator.Estimator(
        model_fn if entry == "wrapper" else tfls.v1.rewrite_model_fn(model_fn),
        str(tmp_path),
        tf.estimator.RunConfig(device_fn=v1.train.replica_device_setter(ps_tasks=1)),
    )
    with pytest.raises(NotImplementedError, match="replica_device_setter"):
        estimator.train(lambda: tf.ones([5]), steps=1)
    assert estimator.latest_checkpoint() is None


def test_rewrite_refuses_a_collective_that_it_cannot_follow():
    weight = tf.Variable(1.0)

    def step():
        with tf.GradientTape() as tape:
            loss = weight * weight
        total = tf.raw_ops.CollectiveReduceV2(
            input=tape.gradient(loss, weight),
            group_size=1,
            group_key=77,
            instance_key=77,
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
        )
        weight.assign_sub(total)

    with pytest.raises(tfls.RewriteError, match=r"(?s)CollectiveReduceV2.*sum_across_workers"):
        tfls.rewrite(step)()
    assert weight.numpy() == 1
