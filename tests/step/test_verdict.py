"""The exchange behind a verdict, for many workers, and the set-ups that are refused."""

import concurrent.futures
import math
import threading
import warnings

import numpy as np
import pytest
import tensorflow as tf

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


def test_tpu_strategy_is_refused_by_name():
    strategy = type("TPUStrategyV2", (tf.distribute.OneDeviceStrategy,), {})("CPU:0")
    with strategy.scope(), pytest.raises(NotImplementedError, match="TPUStrategy"):
        tfls.LossScaler()


def summed(grad):
    return tf.raw_ops.CollectiveReduceV2(
        input=grad,
        group_size=1,
        group_key=77,
        instance_key=77,
        ordering_token=[],
        merge_op="Add",
        final_op="Id",
    )


@pytest.mark.parametrize("nested", [False, True])
def test_all_reduce_after_the_check_gets_a_warning_unless_workers_share_the_verdict(nested):
    weight, add = tf.Variable(1.0), tf.function(summed) if nested else summed

    def step(scaler):
        grads, stats = scaler.unscale([tf.constant(1.0)])
        scaler.apply_or_skip(grads, [weight], stats, lambda g: weight.assign_sub(add(g[0])))

    with pytest.warns(RuntimeWarning, match="CollectiveReduceV2, but the scaler has no `sum_ac"):
        tf.function(step, autograph=False).get_concrete_function(tfls.LossScaler())
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        sharing = tfls.LossScaler(sum_across_workers=summed)
        tf.function(step, autograph=False).get_concrete_function(sharing)


def test_rewrite_refuses_a_collective_that_it_cannot_follow():
    weight = tf.Variable(1.0)

    def step():
        with tf.GradientTape() as tape:
            loss = weight * weight
        weight.assign_sub(summed(tape.gradient(loss, weight)))

    with pytest.raises(tfls.RewriteError, match=r"(?s)CollectiveReduceV2.*sum_across_workers"):
        tfls.rewrite(step)()
    assert weight.numpy() == 1
