"""Loss scaling for Estimators and for graphs that a `tf.compat.v1.Session` runs."""

from tf_lossscale.v1.automatic import AutomaticLossScaler
from tf_lossscale.v1.diagnosis import diagnose
from tf_lossscale.v1.estimator import rewrite_model_fn
from tf_lossscale.v1.hook import LossScaleHook
from tf_lossscale.v1.optimizer import LossScaleOptimizer
from tf_lossscale.v1.rewrite_graph import RewrittenGraph, rewrite_graph
from tf_lossscale.v1.saving import allow_fresh_scaler

__all__ = [
    "AutomaticLossScaler",
    "LossScaleHook",
    "LossScaleOptimizer",
    "RewrittenGraph",
    "allow_fresh_scaler",
    "diagnose",
    "rewrite_graph",
    "rewrite_model_fn",
]
