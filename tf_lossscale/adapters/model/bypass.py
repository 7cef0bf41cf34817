"""Refuses a float16 step that goes round a rewritten model's own, to its bare optimizer.

Keras's wrapper would have scaled and checked that step, and `rewrite_model` has taken it off.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf import patches
from tf_lossscale._tf.keras_models import held_by, layers_in
from tf_lossscale._types import Model
from tf_lossscale.graph_rewrite.registration import is_enabled

_SCALING_METHODS = ("scale_loss", "get_scaled_loss", "minimize")
_PLAIN_METHOD = "_tfls_plain_method"
_BYPASSED = (
    "This step uses the optimizer of a model that went through rewrite_model, outside that "
    "model's `train_step`, where nothing scales or checks it. Call `model.train_step`, as it is "
    "after rewrite_model, or wrap this step in `tfls.rewrite`."
)


def refuse_bypass(model_type: type, model: Model) -> None:
    """Has the methods by which a step asks these optimizers for scaling raise, if none is on."""

    def guarded(method: Callable[..., Any]) -> Callable[..., Any]:
        @tf.autograph.experimental.do_not_convert
        def check() -> None:
            # A replica's thread does not show who started it.
            if is_enabled() or tf.distribute.has_strategy() or _is_called_by_us():
                return
            stepping = patches.BYPASSING_STEP.innermost(model_type)
            if stepping in (None, model) and _computes_in_float16(model):
                raise ValueError(_BYPASSED)

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            check()
            return method(*args, **kwargs)

        setattr(call, _PLAIN_METHOD, method)
        return call

    for optimizer in (one for one in held_by(model) if hasattr(type(one), "apply_gradients")):
        for name in _SCALING_METHODS:
            if (method := getattr(optimizer, name, None)) is not None:
                plain = getattr(method, _PLAIN_METHOD, method)
                patches.BARE_OPTIMIZERS.put(optimizer, name, guarded(plain))


def _is_called_by_us() -> bool:
    modules = {call.module for call in patches.BYPASSING_STEP.calls()} - {__name__}
    return any(module.startswith("tf_lossscale.") for module in modules)


def _computes_in_float16(model: Model) -> bool:
    return any(layer.compute_dtype == "float16" for layer in layers_in(model))
