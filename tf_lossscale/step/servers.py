"""Variables on parameter servers, which workers read and write at their own pace."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.strategies import is_server
from tf_lossscale.step.replicas import copies_of


def server_of(variable: Any) -> str | None:
    """The device of a variable that lives on a parameter server, else `None`."""
    device = getattr(copies_of(variable)[0], "device", None)
    return device if is_server(device) else None


def first_server(variables: Iterable[Any]) -> str | None:
    """The device of the first of these variables that lives on a parameter server."""
    return next(filter(None, map(server_of, variables)), None)


def refuse_own_scaler(scale: tf.Variable, server: str | None) -> None:
    """Raises if weights live on `server` and the scaler that holds `scale` on none."""
    if server is not None and server_of(scale) is None:
        raise ValueError(
            f"The weights are on a parameter server ({server}), but the scaler is not, so the "
            "workers could not share it. Make it where the weights are made: in the strategy's "
            "scope, or under `replica_device_setter`."
        )


def refuse_wrapper() -> None:
    """Raises where a wrapper's notes on a step, which it keeps in a variable, would be shared."""
    kinds = [kind.__name__ for kind in type(tf.distribute.get_strategy()).__mro__]
    sharing = ("ParameterServerStrategy", "CentralStorageStrategy")
    if found := next((kind for kind in kinds if kind.startswith(sharing)), None):
        raise NotImplementedError(
            f"An optimizer wrapper does not support {found}, where replicas would overwrite each "
            "other's notes on a step. Use the plain optimizer with `LossScaler.minimize` or with "
            "the graph rewrite."
        )


def one_at_a_time(server: str, fn: Callable[[], tf.Tensor]) -> tf.Tensor:
    """Builds `fn` on a server, under a lock that all workers' graphs name alike.

    The caller makes this wait for all that `fn` reads from a worker. The lock is then never held
    while a worker is waited for, and so one that dies cannot keep it.
    """

    # A function starts after whatever the caller's own ordering puts before any of its ops.
    @tf.function(autograph=False)
    def locked() -> tf.Tensor:
        with tf.device(server):
            lock = tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name="tfls_update"))
            with tf.control_dependencies([lock]):
                result = fn()
            with tf.control_dependencies([result]):
                released = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
            with tf.control_dependencies([released]):
                return tf.identity(result)

    with tf.device(server):
        return locked()
