"""What the Python stack that made an op says about it.

Names can mislead, since a user may choose any. So a function counts here only in the file or the
class that gives its name a meaning. An imported op has no stack.
"""

from __future__ import annotations

import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterator
from types import CodeType
from typing import NewType

import tensorflow as tf

from tf_lossscale._tf import patches

Place = NewType("Place", str)
"""A chain of calls. It serves only to be compared with another."""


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
_TRACE_START = re.compile(rf"/python/framework/func_graph\.py{_CALLING}func_graph_from_py_func")
_TAPE = rf"eager/imperative_grad\.py{_CALLING}imperative_grad"
_DIFFERENTIATION = re.compile(
    rf"/python/(?:{_TAPE}|ops/gradients_util\.py{_CALLING}_GradientsHelper)$", re.MULTILINE
)
_DEFAULT_SEED = re.compile(rf"/python/{_TAPE}\n.*, in (_ones|ones_like)$", re.MULTILINE)
_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+), in (?P<function>.*)')
_USERS_LINE = re.compile(rf'(?!{_TENSORFLOW})File "[^\n]*", line \d+')
_V1_METRICS = re.compile(rf'{_TENSORFLOW}python/ops/metrics_impl\.py"')
_METRICS_FILE = re.compile(rf'{_LIBRARY}((src/)?metrics/\w+|python/ops/metrics_impl)\.py"')
_APPLYING = r"(apply|apply_gradients|_distributed_apply\w*)"
_OPTIMIZER = re.compile(rf"{_LIBRARY}{_PATH}optimizer{_PATH}{_CALLING}{_APPLYING}$", re.MULTILINE)
_SCALER = re.compile(rf'{_LIBRARY}{_PATH}/loss_scale(_optimizer)?\.py"')


def _metric_updates() -> Iterator[CodeType]:
    """The `update_state` of every Keras metric's class that exists by now."""
    packages = filter(None, map(sys.modules.get, ("keras", "tf_keras")))
    classes = [package.metrics.Metric for package in packages]
    while classes:
        metric = classes.pop()
        classes += metric.__subclasses__()
        if code := getattr(inspect.unwrap(metric.update_state), "__code__", None):
            yield code


def _updates_a_metric(frame: re.Match[str]) -> bool:
    if frame["function"] != "update_state":
        return _V1_METRICS.match(frame[0]) is not None
    return re.match(_LIBRARY, frame[0]) is not None or any(
        code.co_firstlineno <= int(frame["line"]) <= max(line or 0 for *_, line in code.co_lines())
        for code in _metric_updates()
        if code.co_filename == frame["file"]
    )


class Stack:
    """The frames as text, which TensorFlow gives twice as fast as it gives them one by one."""

    def __init__(self, op: tf.Operation) -> None:
        text = repr(patches.OP_STACKS.of(op))
        self.known = 'File "' in text and not any(file in text for file in _COPYING)
        self._text = text if self.known else ""

    @property
    def place(self) -> Place:
        """All the calls that led to the op."""
        return Place(self._text)

    def passes_through(self, file: str) -> bool:
        """Whether code in this file was at work."""
        return f'File "{file}"' in self._text

    @property
    def _within_trace(self) -> str:
        """The frames below the start of the op's own graph."""
        return _TRACE_START.split(self._text)[-1]

    @property
    def users_lines(self) -> tuple[str, ...]:
        """The files and lines that lead from the start of the op's graph into differentiation."""
        before = _DIFFERENTIATION.split(self._within_trace)[0]
        return tuple(_USERS_LINE.findall(before))

    @property
    def differentiations(self) -> int:
        """How many calls of a tape's `gradient` or of `tf.gradients` were under way."""
        return len(_DIFFERENTIATION.findall(self._within_trace))

    @property
    def makes_default_seed(self) -> bool:
        """Whether a tape was making the ones that it starts from."""
        return _DEFAULT_SEED.search(self._within_trace) is not None

    @property
    def metric_call(self) -> Place | None:
        """The calls that led into a metric's update, if one was under way."""
        frames = reversed(list(_FRAME.finditer(self._text)))
        found = next(filter(_updates_a_metric, frames), None)
        return found and Place(self._text[: found.end("file")])

    @property
    def in_metrics(self) -> bool:
        """Whether the code of Keras's or TensorFlow's own metrics was at work."""
        return _METRICS_FILE.search(self._text) is not None

    @property
    def optimizer_call(self) -> Place | None:
        """The calls that led into an optimizer, if one was applying gradients."""
        found = _OPTIMIZER.search(self._text)
        return found and Place(self._text[: found.end()].rpartition(", line ")[0])

    @property
    def in_optimizer(self) -> bool:
        """Whether an optimizer was applying gradients."""
        return self.optimizer_call is not None

    @property
    def in_other_scaler(self) -> bool:
        """Whether Keras's or TensorFlow's own loss scaling was at work."""
        return _SCALER.search(self._text) is not None
