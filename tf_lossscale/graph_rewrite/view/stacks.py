"""What the Python stack that made an op says about it.

Names can mislead, since a user may choose any. The stack cannot, but an imported op has none.
"""

from __future__ import annotations

import importlib.util
import os
import re

import tensorflow as tf

from tf_lossscale._tf import patches


def _installed(*packages: str) -> str:
    """A pattern for these packages' own folders, which a user's may well be named like."""
    specs = filter(None, map(importlib.util.find_spec, packages))
    folders = [os.path.dirname(spec.origin) for spec in specs if spec.origin]
    return f'File "(?:{"|".join(map(re.escape, folders))})/'


_TENSORFLOW = _installed("tensorflow")
_LIBRARY = _installed("tensorflow", "keras", "tf_keras")
_PATH, _CALLING = r'[^"\n]*', r'", line \d+, in '
# These make copies of ops, whose stacks say nothing of the originals.
_COPYING = ('/python/eager/lift_to_graph.py"', '/python/ops/parallel_for/pfor.py"')
_TRACE_START = "in func_graph_from_py_func"
_DIFFERENTIATION = re.compile(r"in (?:imperative_grad|_GradientsHelper)$", re.MULTILINE)
_DEFAULT_SEED = re.compile(r"in imperative_grad\n.*, in (_ones|ones_like)$", re.MULTILINE)
_USERS_LINE = re.compile(rf'(?!{_TENSORFLOW})File "[^\n]*", line \d+')
_METRIC = re.compile(r'.*(in update_state$|/metrics_impl\.py"[^\n]*)', re.MULTILINE | re.DOTALL)
_METRICS_FILE = re.compile(rf'{_LIBRARY}((src/)?metrics/\w+|python/ops/metrics_impl)\.py"')
_OPTIMIZER = re.compile(
    rf"{_LIBRARY}{_PATH}optimizer{_PATH}{_CALLING}(apply|apply_gradients)$", re.MULTILINE
)
_SCALER = re.compile(rf'{_LIBRARY}{_PATH}/loss_scale(_optimizer)?\.py"')


class Stack:
    """The frames as text, which TensorFlow gives twice as fast as it gives them one by one."""

    def __init__(self, op: tf.Operation) -> None:
        text = repr(patches.OP_STACKS.of(op))
        self.known = 'File "' in text and not any(file in text for file in _COPYING)
        self.text = text if self.known else ""

    @property
    def within_trace(self) -> str:
        """The frames below the start of the op's own graph."""
        return self.text.rpartition(_TRACE_START)[2]

    @property
    def users_lines(self) -> tuple[str, ...]:
        """The files and lines that lead from the start of the op's graph into differentiation."""
        before = _DIFFERENTIATION.split(self.within_trace)[0]
        return tuple(_USERS_LINE.findall(before))

    @property
    def differentiations(self) -> int:
        """How many calls of a tape's `gradient` or of `tf.gradients` were under way."""
        return len(_DIFFERENTIATION.findall(self.within_trace))

    @property
    def makes_default_seed(self) -> bool:
        """Whether a tape was making the ones that it starts from."""
        return _DEFAULT_SEED.search(self.within_trace) is not None

    @property
    def metric_call(self) -> str | None:
        """The frames that lead into a metric's update, if one was under way."""
        found = _METRIC.match(self.text)
        return found and found[0].rpartition(", line ")[0]

    @property
    def in_metrics(self) -> bool:
        """Whether the code of Keras's or TensorFlow's own metrics was at work."""
        return _METRICS_FILE.search(self.text) is not None

    @property
    def optimizer_call(self) -> str | None:
        """The frames that lead into an optimizer, if one was applying gradients."""
        found = _OPTIMIZER.search(self.text)
        return found and self.text[: found.end()].rpartition(", line ")[0]

    @property
    def in_optimizer(self) -> bool:
        """Whether an optimizer was applying gradients."""
        return self.optimizer_call is not None

    @property
    def in_other_scaler(self) -> bool:
        """Whether Keras's or TensorFlow's own loss scaling was at work."""
        return _SCALER.search(self.text) is not None
