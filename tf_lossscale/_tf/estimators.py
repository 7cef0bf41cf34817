"""What an Estimator and its `Saver` keep to themselves."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import tensorflow as tf


def warm_start_settings(estimator: tf.estimator.Estimator) -> Any:
    """The Estimator's `warm_start_from` as `WarmStartSettings`, or `None`."""
    return getattr(estimator, "_warm_start_settings", None)


def save_also(saver: tf.compat.v1.train.Saver, variables: Mapping[str, Any]) -> None:
    """Adds variables to a `Saver` that is built already, under these names if it has names."""
    listed = saver._var_list
    if listed is None:  # It was made from a `SaverDef`, which cannot be added to.
        warnings.warn(
            "The Scaffold's saver does not save the loss scaler, so this run cannot be resumed. "
            "Make a new `Saver()` in `model_fn`.",
            RuntimeWarning,
            stacklevel=1,
        )
        return
    is_named = isinstance(listed, Mapping)
    saver._var_list = {**listed, **variables} if is_named else [*listed, *variables.values()]
    saver._is_built, saver.saver_def = False, None
    saver.build()
