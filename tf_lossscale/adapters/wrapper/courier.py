"""Takes a step's notes from one function to another, and keeps the threads' notes apart.

A step that lies within one function, or runs eagerly, never needs the variable.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.ops import set_input
from tf_lossscale._tf.strategies import local_replica, users_thread
from tf_lossscale._tf.traces import accompany, at_end_of_trace, is_ordered, kept_on, open_graphs
from tf_lossscale.adapters.wrapper.notes import SIZE, Notes
from tf_lossscale.step.flight import Flight, Flights, Tally
from tf_lossscale.step.replicas import copies_of


class Courier:
    """A flight's `notes` are `None` while they are in the variable.

    Attributes:
        variable: Where each replica's notes wait between functions.
        is_used: Whether some function has left notes there, or looks for them.
    """

    def __init__(self, flights: Flights) -> None:
        self._flights = flights
        self._lock = threading.RLock()
        self._holder = users_thread()
        self.is_used = False
        with tf.init_scope():
            self.variable = tf.Variable(
                lambda: tf.zeros([SIZE]),
                name="handover",
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            )

    def __reduce__(self) -> tuple[type, tuple[Flights]]:
        return Courier, (self._flights,)

    def notes(self) -> Notes:
        """Those of the caller's step."""
        flight, replica = self._flights.here, local_replica()
        if flight.notes is not None:
            return flight.notes  # type: ignore[no-any-return]
        if tf.executing_eagerly():
            with self._lock:
                self._take_turn()
                flight.notes = Notes.unpack(self._copy(replica).read_value())
            return flight.notes  # type: ignore[no-any-return]
        graph = tf.compat.v1.get_default_graph()
        with tf.control_dependencies(None):
            # Stands for the variable's value, in case the step turns out to reach further.
            blank = tf.identity(tf.zeros([SIZE]))
            flight.notes = Notes.unpack(blank)
        self._blanks(graph)[replica] = blank
        if is_ordered(graph):
            at_end_of_trace(graph, self._at_end)
        if self.is_used:
            self.connect()
        return flight.notes  # type: ignore[no-any-return]

    def connect(self) -> None:
        """Joins the step in the graph being traced with what came before it, wherever that was."""
        own, *outer = open_graphs()
        self.is_used = True
        accompany(self._around_call)
        for graph in outer:
            with graph.as_default():
                self._hand_in(graph)
        self._fill_blanks(own)

    def _copy(self, replica: int) -> tf.Variable:
        copies = copies_of(self.variable)
        return copies[replica % len(copies)]

    def _blanks(self, graph: tf.Graph) -> dict[int, tf.Tensor]:
        return kept_on(graph, self, dict)

    def _fill_blanks(self, graph: tf.Graph) -> None:
        blanks = self._blanks(graph)
        for replica, blank in blanks.items():
            with tf.control_dependencies(None), tf.device(blank.device):
                set_input(blank.op, 0, self._copy(replica).read_value())
            self._flights.of(graph)[replica].tally.is_whole = False
        blanks.clear()

    def _hand_in(self, place: tf.Graph | threading.Thread) -> list[tf.Operation]:
        """Writes the notes of a graph or thread, as another function will go on from them."""
        if isinstance(place, tf.Graph):
            self._fill_blanks(place)
        writes = []
        for replica, flight in self._flights.of(place).items():
            if flight.notes is not None:
                writes.append(self._copy(replica).assign(flight.notes.pack(), read_value=False))
            flight.notes, flight.tally = None, Tally(is_whole=False)
        return writes

    def _at_end(self) -> None:
        graph = tf.compat.v1.get_default_graph()
        if any(map(_goes_on, self._flights.of(graph).values())):
            self.connect()
            graph.control_outputs += self._hand_in(graph)

    def _take_turn(self) -> None:
        """Gives the notes in the variable back to the thread that left them there."""
        holder, self._holder = self._holder, users_thread()
        for replica in range(len(copies_of(self.variable))) if holder is not self._holder else ():
            flight = self._flights.of(holder)[replica]
            if flight.notes is None:
                flight.notes = Notes.unpack(self._copy(replica).read_value())

    def _around_call(self, call: Callable[[], Any]) -> Any:
        if not tf.executing_eagerly():
            for graph in open_graphs():
                with graph.as_default():
                    self._hand_in(graph)
            return call()
        with self._lock:
            self._take_turn()
            self._hand_in(users_thread())
            return call()


def _goes_on(flight: Flight) -> bool:
    """Whether a step that has come to the end of a function concerns any other."""
    tally = flight.tally
    return flight.notes is not None and not (tally.is_whole and tally.updates)
