"""What optimizers keep to themselves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf


def create_slots(optimizer: Any, variables: Sequence[Any]) -> None:
    """Has a `tf.compat.v1` optimizer make its variables now, as its first update would."""
    with tf.init_scope():
        optimizer._create_slots(list(variables))


def trained_variables(optimizer: Any) -> list[Any]:
    """The variables that a Keras 3 optimizer was built for."""
    return list(optimizer._trainable_variables)


def build_legacy_optimizer(optimizer: Any, variables: Sequence[Any]) -> None:
    """Creates the variables of an optimizer from Keras 2's `optimizers.legacy`."""
    optimizer._create_all_weights(variables)


def legacy_gradients(optimizer: Any, loss: Any, variables: Any, tape: Any) -> Any:
    """`compute_gradients`, which such an optimizer keeps to itself."""
    return optimizer._compute_gradients(loss, variables, tape=tape)
