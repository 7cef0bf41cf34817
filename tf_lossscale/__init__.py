"""Loss scaling for float16 training, inside TensorFlow graphs."""

import importlib
from types import ModuleType

from tf_lossscale._tf import quiet  # noqa: F401 (it has to act before TensorFlow is imported)
from tf_lossscale.adapters.files import hooks  # noqa: F401 (for files that are loaded early)
from tf_lossscale.adapters.importing import import_state
from tf_lossscale.config import load_rule, rule_from_config
from tf_lossscale.diagnosis.api import diagnose
from tf_lossscale.diagnosis.result import Diagnosis
from tf_lossscale.gradients.backend import backend
from tf_lossscale.gradients.measure import all_finite, check_gradients
from tf_lossscale.gradients.stats import GradientStats
from tf_lossscale.graph_rewrite.autocasting import autocast
from tf_lossscale.graph_rewrite.errors import RewriteError
from tf_lossscale.graph_rewrite.function import rewrite
from tf_lossscale.graph_rewrite.plan import AutocastPlan, Plan
from tf_lossscale.graph_rewrite.registration import disable_graph_rewrite, enable_graph_rewrite
from tf_lossscale.monitoring.summaries import summary_values, write_summaries
from tf_lossscale.monitoring.trace import TraceWriter
from tf_lossscale.report import Report, Skip, StalledError
from tf_lossscale.rules import (
    Adaptive,
    Backoff,
    Identity,
    LogMax,
    Rule,
    Static,
    StepCounting,
    Tolerance,
    register_rule,
)
from tf_lossscale.scaler import LossScaler

__version__ = "0.2.0"

__all__ = [
    "Adaptive",
    "AutocastPlan",
    "Backoff",
    "Diagnosis",
    "GradientStats",
    "Identity",
    "LogMax",
    "LossScaler",
    "Plan",
    "Report",
    "RewriteError",
    "Rule",
    "Skip",
    "StalledError",
    "Static",
    "StepCounting",
    "Tolerance",
    "TraceWriter",
    "all_finite",
    "autocast",
    "backend",
    "check_gradients",
    "diagnose",
    "disable_graph_rewrite",
    "enable_graph_rewrite",
    "import_state",
    "load_rule",
    "register_rule",
    "rewrite",
    "rule_from_config",
    "summary_values",
    "write_summaries",
]


def __getattr__(name: str) -> ModuleType:
    """Loads an integration, and the framework that it needs, on first use."""
    if name in ("keras", "tf_keras", "v1"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
