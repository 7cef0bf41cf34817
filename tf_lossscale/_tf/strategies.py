"""The contexts and variables of `tf.distribute`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import (
    distribute_lib,
    distribute_utils,
    mirrored_run,
    ps_values,
    sharded_variable,
)
from tensorflow.python.ops import variables

# `replica_device_setter` lets the servers' job have any name, so it is known by not being these.
_WORKING_JOBS = (None, "localhost", "chief", "master", "worker", "evaluator")


def is_server(device: str | None) -> bool:
    """Whether a device belongs to a parameter server."""
    return tf.DeviceSpec.from_string(device or "").job not in _WORKING_JOBS


@contextlib.contextmanager
def cross_replica_context(strategy: tf.distribute.Strategy) -> Iterator[None]:
    """Acts for all of a strategy's replicas, whatever the context was."""
    distribute_lib._push_per_thread_mode(distribute_lib._CrossReplicaThreadMode(strategy))
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


def default_strategy() -> tf.distribute.Strategy:
    """The strategy of code that is not distributed."""
    return distribute_lib._get_default_strategy()


def strategy_of(variable: tf.Variable) -> tf.distribute.Strategy | None:
    """The strategy that a variable was made under, which only a mirrored one shows in public."""
    return getattr(variable, "_distribute_strategy", None)


def distributed_container(variable: tf.Variable) -> Any:
    """The distributed variable that `variable` is one replica's copy of, else `variable`."""
    for part in (variable, getattr(variable, "handle", None)):
        container = getattr(part, "_distributed_container", None)
        if container is not None and container() is not None:
            return container()
    return variable


def centrally_stored(variable: tf.Variable) -> Any:
    """The one plain variable behind a variable that replicas share, else `variable`."""
    return variable.get() if isinstance(variable, ps_values.AggregatingVariable) else variable


def is_partitioned(variable: tf.Variable) -> bool:
    """Whether a variable is split into shards, which iterating over it gives."""
    return isinstance(variable, variables.PartitionedVariable | sharded_variable.ShardedVariable)


def regrouped(nests: Sequence[Any]) -> Any:
    """One nest of per-replica values, from a nest for each replica."""
    return distribute_utils.regroup(nests)


def users_thread() -> threading.Thread:
    """The running thread. A replica's lasts for one `strategy.run`, so it counts as the main."""
    thread = threading.current_thread()
    of_a_replica = isinstance(thread, mirrored_run._MirroredReplicaThread)
    return threading.main_thread() if of_a_replica else thread


def on_a_replica_thread() -> bool:
    """Whether the caller may be one of several replicas, each of which has a thread."""
    return isinstance(threading.current_thread(), mirrored_run._MirroredReplicaThread)


def local_replica() -> int:
    """The position of the running replica among this worker's; 0 outside any.

    Every call of a step asks, and the thread answers sooner than the strategy does.
    """
    thread = threading.current_thread()
    return thread.replica_id if isinstance(thread, mirrored_run._MirroredReplicaThread) else 0
