"""`protect`: the variables that a skipped step leaves exactly as it found them."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.handles import handle_of
from tf_lossscale._tf.keras_models import layers_in, weights_made_trainable
from tf_lossscale._tf.ops import add_control_inputs
from tf_lossscale._tf.strategies import is_partitioned
from tf_lossscale._tf.tapes import on_eager_tape
from tf_lossscale._tf.traces import is_ordered, number_of
from tf_lossscale.step.flight import Flights, Stage
from tf_lossscale.step.graphs import ancestors
from tf_lossscale.step.kept import Kept
from tf_lossscale.step.replicas import copies_of, own_copy, refuse_unsafe
from tf_lossscale.step.skipping import in_session, values_of

_INPUTS = ("Placeholder", "IteratorGetNext", "QueueDequeue", "MultiDeviceIteratorGetNext")
_READS = ("ReadVariableOp", "VarIsInitializedOp", "IsVariableInitialized", "Identity", "SaveV2")
_UNSEEN = (
    "A loss was not finite in a step that runs eagerly. The step was skipped, but its forward "
    "pass may have left inf or NaN in the model's state, such as BatchNormalization's statistics, "
    "and an eager loop does not show which model that is. {} Or run the step in a `tf.function`."
)


def is_layer(value: Any) -> bool:
    """Whether this is a Keras layer or model. The class is asked, as an unbuilt one may raise."""
    return hasattr(type(value), "non_trainable_weights")


def _variables_of(value: Any) -> list[Any]:
    if is_layer(value):
        # Keras 2 raises if an unbuilt model is asked, though its layers may have been called.
        if not value.built and hasattr(value, "layers"):
            return [variable for layer in value.layers for variable in _variables_of(layer)]
        return list(value.non_trainable_weights)
    return list(value.non_trainable_variables) if isinstance(value, tf.Module) else [value]


def shards_of(variable: Any) -> list[Any]:
    """The parts of a variable that is split over servers; of any other, itself."""
    return list(variable) if is_partitioned(variable) else [variable]


def named_by(protect: Any) -> list[Any]:
    """The variables, layers and modules in a `protect` argument, which may be a function."""
    if callable(protect) and not (is_layer(protect) or isinstance(protect, tf.Module)):
        protect = protect()
    return list(tf.nest.flatten(protect))


def protected_variables(protect: Any) -> list[Any]:
    """The flat list that a `protect` argument names.

    That is variables, models and layers, which stand for their non-trainable weights, or a
    function that gives any of these.
    """
    listed = [variable for one in named_by(protect) for variable in _variables_of(one)]
    variables = [shard for variable in listed for shard in shards_of(variable)]
    for variable in variables:
        if not (hasattr(variable, "assign") and hasattr(variable, "dtype")):
            raise TypeError(
                "protect must list variables, layers or models, such as a BatchNormalization "
                f"layer, but holds {variable!r}."
            )
    return variables


def state_in(protect: Any) -> list[Any]:
    """`protected_variables`, less a layer's frozen weights, which another step may be training."""
    named = named_by(protect)
    layers = [layer for one in named if is_layer(one) for layer in layers_in(one)]
    weights = (
        shard for one in layers for v in weights_made_trainable(one) for shard in shards_of(v)
    )
    trained = {id(copies_of(weight)[0]) for weight in weights}
    return [one for one in protected_variables(named) if id(copies_of(one)[0]) not in trained]


class Protection:
    """Gives a scaler's steps the values that their protected variables began with.

    A graph can be made to read a variable before a write that it already has. An eager step has
    made the write by the time that we are called, so its values are taken as its tape is opened.
    """

    def __init__(self, flights: Flights) -> None:
        self._flights = flights
        self._watched: list[Callable[[], list[Any]]] = []
        self._variables: dict[int, Any] = {}
        self._warned = False

    def __reduce__(self) -> tuple[type, tuple[Flights]]:
        return Protection, (self._flights,)

    def watch(self, variables: Callable[[], list[Any]]) -> None:
        """Has each eager step from now on take the values of what this function gives by then."""
        self._watched.append(variables)
        self._listen()

    def _listen(self) -> None:
        _listening.add(self)
        on_eager_tape(_begin_steps)

    def take(self) -> None:
        """Begins an eager step, with the values that the protected variables have now."""
        variables = list(self._variables.values())
        for watched in self._watched:
            # The tape may be another model's, and too early for the user's function. If that
            # still fails in its own step, it raises there.
            with contextlib.suppress(Exception):
                variables += watched()
        self._flights.here.kept = {id(copy): Kept.of(copy) for copy in map(own_copy, variables)}

    def on_tape(self) -> None:
        """`take`, but a further micro-batch belongs to the step that has begun."""
        if self._flights.here.stage is Stage.IDLE:
            self.take()

    @tf.autograph.experimental.do_not_convert
    def begin(self, protect: Any) -> None:
        """Notes that a step begins here."""
        if tf.executing_eagerly():
            self._learn(state_in(protect))
        else:
            self._flights.here.start = tf.compat.v1.get_default_graph().version

    def end(self, kept: Sequence[Kept]) -> None:
        """Notes that a step ends here. A batch that was dropped from it leaves no NaN either."""
        flight = self._flights.here
        if tf.executing_eagerly():
            for one in kept:
                one.put_back(False, or_spoilt=True)
        else:
            flight.start = 0 if in_session() else tf.compat.v1.get_default_graph().version

    def _learn(self, variables: Sequence[Any]) -> None:
        self._variables.update((id(copies_of(one)[0]), one) for one in variables)
        if variables:
            self._listen()

    def earlier(
        self, protect: Any, grads: Sequence[Any], loss_finite: tf.Tensor
    ) -> tuple[list[Kept], list[tf.Operation]]:
        """The values that this step began with, and the ops that a Session has to run first."""
        flight, variables = self._flights.here, state_in(protect)
        copies = [own_copy(variable) for variable in variables]
        refuse_unsafe(tf.distribute.get_strategy(), *(copy.device for copy in copies))
        if tf.executing_eagerly():
            kept = [flight.kept[id(copy)] for copy in copies if id(copy) in flight.kept]
            if not (copies and len(kept) == len(copies)) and not flight.is_modelled:
                self._warn_unless(loss_finite, late=bool(copies))
            self._learn(variables)
            return kept, []
        if is_ordered(tf.compat.v1.get_default_graph()):
            return [Kept.since(copy, flight.start) for copy in copies], []
        return _before_writes(copies, grads, flight.start) if copies else ([], [])

    def _warn_unless(self, loss_finite: tf.Tensor, *, late: bool) -> None:
        if not self._warned and not loss_finite:
            self._warned = True
            advice = "Name it, as in `protect=model`."
            if late:
                advice = "`protect` could not act on this first step: set that state anew."
            warnings.warn(_UNSEEN.format(advice), RuntimeWarning, stacklevel=5)


_listening: weakref.WeakSet[Protection] = weakref.WeakSet()


def _begin_steps() -> None:
    for protection in list(_listening):
        protection.on_tape()


def _before_writes(
    protected: Sequence[Any], grads: Sequence[Any], start: int
) -> tuple[list[Kept], list[tf.Operation]]:
    """In a Session: each written variable's value before the step, and the ops that write them.

    A write belongs to the step if the step or `UPDATE_OPS` waits for it, if the step's inputs
    feed it, or if it was made after a known `start`. That leaves out initializers, savers, and
    other calls of the same model.
    """
    tensors = [tf.convert_to_tensor(values_of(grad)) for grad in grads if grad is not None]
    step = ancestors([*(tensor.op for tensor in tensors), tf.no_op()])
    updates = map(tf.group, tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.UPDATE_OPS))
    end = tf.compat.v1.get_default_graph().version

    def in_step(op: tf.Operation, listed: bool) -> bool:
        if op in step or 0 < start < number_of(op) <= end:
            return True
        inputs = {source for source in ancestors([op]) if source.type.startswith(_INPUTS)}
        return inputs <= step and (listed or bool(inputs))

    writes = [update for update in updates if in_step(update, listed=True)]
    step |= ancestors(writes)
    earlier = []
    for variable in protected:
        users = [op for op in handle_of(variable).consumers() if op.type not in _READS]
        users = [op for op in users if op is not variable.initializer and in_step(op, listed=False)]
        if users:
            with tf.control_dependencies(None):
                kept = Kept.of(variable)
            for user in users:
                add_control_inputs(user, [kept.value.op])
            earlier.append(kept)
            # An old-style branch is entered through a switch, and `updates` waits for its end.
            writes += [op for op in users if not op.type.endswith(("Switch", "Enter"))]
    return earlier, writes
