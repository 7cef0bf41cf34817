"""A gradient that leaves a backward pass: its values, its variable and its error."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_lossscale.diagnosis.frames import Frame, Role, Site, Tap
from tf_lossscale.diagnosis.kernels import widen
from tf_lossscale.diagnosis.magnitudes import MATERIAL, Flow, distance
from tf_lossscale.diagnosis.program import Program
from tf_lossscale.graph_rewrite.view.graph import Node, Value

# float16 has 13 bits fewer than float32, and two values that are each so noisy differ by more.
_NOISE_IN_FLOAT16 = 2 * 2.0**13
# How many tensors before a gradient are searched for an op that read its variable.
_SEARCHED = 64
# These hand a gradient on as it is, and so leave no op of their own in the backward pass.
_SUMS = {"Add", "AddN", "AddV2", "Identity", "Sub"}
_COPIES = {"Cast", "ExpandDims", "Identity", "ReadVariableOp", "Reshape", "Squeeze", "Transpose"}


def true_size(gradient: tf.Tensor, scale: float) -> np.ndarray:
    """A scaled gradient, unscaled in at least float32."""
    array = np.asarray(widen(gradient))
    return np.divide(array, scale, dtype=np.promote_types(array.dtype, np.float32))


def accumulated(total: np.ndarray | None, part: np.ndarray) -> np.ndarray:
    """The gradient of a loop's rounds together. A sparse one may differ in length each time."""
    if total is None:
        return part
    return total + part if total.shape == part.shape else np.append(total, part)


class Scaling(NamedTuple):
    """The scale that a backward pass runs at, and how much of it the graph itself puts in."""

    used: float
    built_in: float


@dataclasses.dataclass(eq=False)
class Gradient:
    """One gradient. Its arrays are at true size.

    Attributes:
        rounds: How often it was computed.
        noise: How far the twin's own rounding moves it.
        astray: How far it is off by going to the wrong rows of its variable.
        doubt: As in `Item`.
    """

    site: Site
    tap: Tap
    scaling: Scaling
    real: np.ndarray = None  # type: ignore[assignment]
    twin: np.ndarray = None  # type: ignore[assignment]
    rounds: int = 0
    noise: float = 0.0
    astray: float = 0.0
    doubt: str | None = None
    flows: list[Flow] = dataclasses.field(default_factory=list)

    @property
    def scale(self) -> float:
        """The step's own scale for it."""
        return self.scaling.used

    @property
    def is_result(self) -> bool:
        """Whether it leaves its pass, and does not only enter an island."""
        return self.tap.role is Role.GRADIENT

    def carried(self, scale: float) -> float:
        """The factor that its tensor holds in a run at `scale`."""
        return scale if self.tap.is_scaled else self.scaling.built_in

    def add(self, real: tf.Tensor, twin: np.ndarray, noise: float, flow: Flow) -> None:
        """Counts in one round."""
        self.real = accumulated(self.real, true_size(real, self.carried(self.scale)))
        self.twin = accumulated(self.twin, twin)
        self.rounds += 1
        self.noise = math.hypot(self.noise, noise)
        self.flows.append(flow)

    @functools.cached_property
    def norm(self) -> float:
        """Its size in float32, once all rounds are in."""
        return distance(self.twin)

    @property
    def allowance(self) -> float:
        """The relative error that is not material: more, if its terms all but cancel."""
        if not 0 < self.norm < math.inf:
            return math.inf
        return max(MATERIAL, _NOISE_IN_FLOAT16 * self.noise / self.norm)

    @property
    def is_measurable(self) -> bool:
        """Whether it is finite in float32, and more than zero or rounding noise."""
        return self.allowance < 1

    def error(self, values: np.ndarray, reference: np.ndarray) -> float:
        """The distance between two versions of it, relative to its true size."""
        error = distance(values, reference) / self.norm
        return math.inf if math.isnan(error) else error

    @functools.cached_property
    def own_error(self) -> float:
        """How far the step's own result is from the twin's."""
        return math.hypot(self.error(self.real, self.twin), self.astray / self.norm)

    def name(self, program: Program) -> str:
        """The variable of this shape that the nearest forward op reads, or else the op's name."""
        shape = self.tap.value.tensor.shape
        pending, seen = collections.deque(self.flows[:1]), set(self.flows[:1])
        while pending and len(seen) < _SEARCHED:
            flow = pending.popleft()
            forward = flow.site.forward
            # A sparse gradient has a row for each index.
            start = int("Gather" in forward.node.type)
            for value in _terms(forward.node):
                given = program.given.get(_source(value, forward.frame))
                fits = given and shape[start:].is_compatible_with(given.tensor.shape[start:])
                if given and fits and given.kind == "variable":
                    return program.name_of(given, forward.layer)
            pending += [parent for parent in flow.parents if parent not in seen]
            seen.update(flow.parents)
        return self.site.node.name


def _terms(node: Node) -> list[Value]:
    """An op's inputs, and then the terms of those that are sums."""
    values = [] if node.call else list(node.inputs)
    for value in values:
        if value.node.type in _SUMS and len(value.consumers) == 1 and len(values) < _SEARCHED:
            values += value.node.inputs
    return values


def _source(value: Value, frame: Frame) -> Value:
    """What a tensor is a copy of, cast or reshaped at most, in the outermost graph."""
    while True:
        node = value.node
        if frame.caller and node.type == "Placeholder":
            value = frame.caller.node.arguments[frame.body.inputs.index(value)]
            frame = frame.caller.frame
        elif node.type in _COPIES:
            value = node.inputs[0]
        else:
            return value
