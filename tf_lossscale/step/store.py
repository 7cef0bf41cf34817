"""Reads and writes a scaler's named fields, which may lie side by side in vectors.

    int64   [ steps | good_steps | credits_used | fruitless_skips | ... | last_skip_kinds ... ]
    float32 [ last_scale | last_amax | last_amaxes ... ]

Each variable that a step touches costs it about one kernel launch, so it should touch few. A
write of neighbouring fields is one op, and leaves all the others alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_lossscale._tf.contexts import in_save_context
from tf_lossscale._types import Session
from tf_lossscale.step.replicas import copies_of
from tf_lossscale.step.skipping import cond

Values = Mapping[str, Any]


class Slot(NamedTuple):
    """Where a field is: in the `span` of a vector, or else in a variable of its own."""

    variable: tf.Variable
    spec: tf.TensorSpec
    span: slice | None = None

    @classmethod
    def of(cls, variable: tf.Variable) -> Slot:
        """All of a variable."""
        return cls(variable, tf.TensorSpec(variable.shape, variable.dtype))

    def of_replica(self, replica: int) -> Slot:
        """The same place in one replica's plain variable."""
        return self._replace(variable=copies_of(self.variable)[replica])

    def part_of(self, whole: np.ndarray) -> Any:
        """The field, from its variable's value."""
        if self.span is None:
            return whole
        part = whole[self.span].astype(self.spec.dtype.as_numpy_dtype)
        return part.reshape(self.spec.shape) if self.spec.shape.rank else part[0]


def packed(initial: Values, make: Callable[[str, tf.Tensor], tf.Variable]) -> dict[str, Slot]:
    """Slots for these values, in their order, in one vector for each type. Bools are integers."""
    by_type: dict[tf.DType, dict[str, tf.Tensor]] = {}
    for name, value in initial.items():
        by_type.setdefault(tf.int64 if value.dtype == tf.bool else value.dtype, {})[name] = value
    slots = {}
    for dtype, own in by_type.items():
        vector, start = make(f"packed_{dtype.name}", _joined(own.values(), dtype)), 0
        for name, value in own.items():
            stop = start + value.shape.num_elements()
            slots[name] = Slot(vector, tf.TensorSpec(value.shape, value.dtype), slice(start, stop))
            start = stop
    return slots


def _joined(values: Iterable[tf.Tensor], dtype: tf.DType) -> tf.Tensor:
    parts = []
    cast = (tf.cast(value, dtype) for value in values)
    for are_scalars, group in itertools.groupby(cast, lambda value: value.shape.rank == 0):
        if are_scalars:
            parts.append(tf.stack(list(group)))
        else:
            flat = (one if one.shape.rank == 1 else tf.reshape(one, [-1]) for one in group)
            parts += [one for one in flat if one.shape != [0]]
    return tf.concat(parts, 0) if parts[1:] else parts[0]


def _part(whole: tf.Tensor, slot: Slot) -> tf.Tensor:
    """A field, from its variable's value. `tf.unstack` would move integers off a GPU."""
    if slot.span is None:
        return whole
    if slot.spec.shape.rank == 0:
        part = tf.raw_ops.Gather(params=whole, indices=np.int64(slot.span.start))
    else:
        part = tf.reshape(whole[slot.span], slot.spec.shape)
    return tf.cast(part, slot.spec.dtype)


def _joint(first: Slot, second: Slot) -> Slot | None:
    """A slot that spans both, if the second follows the first in a vector."""
    if not (first.span and second.span and first.variable is second.variable):
        return None
    if first.span.stop != second.span.start:
        return None
    return first._replace(span=slice(first.span.start, second.span.stop))


def _fitted(value: Any, spec: tf.TensorSpec) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value, spec.dtype)
    return tensor if tensor.shape == spec.shape else tf.ensure_shape(tensor, spec.shape)


def _variables(slots: Mapping[str, Slot]) -> dict[int, tf.Variable]:
    return {id(slot.variable): slot.variable for slot in slots.values()}


def _read(variable: tf.Variable) -> tf.Tensor:
    """`read_value`, less the `Identity` that it adds."""
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def _assign_span(variable: tf.Variable, span: slice, vector: tf.Tensor) -> Any:
    if vector.shape == variable.shape:
        return variable.assign(vector, read_value=False)
    # An assignment to a slice lets go of the variable's lock before it writes. An addition that
    # ran beside it would free the buffer under it.
    indices = np.arange(span.start, span.stop)
    return tf.raw_ops.ResourceScatterUpdate(
        resource=variable.handle, indices=indices, updates=vector
    )


class Store:
    """A scaler's fields. Each write is atomic, and returns the ops that make it."""

    def __init__(self, slots: Mapping[str, Slot]) -> None:
        self.slots = dict(slots)

    @property
    def variables(self) -> list[tf.Variable]:
        """Those that hold the fields."""
        return list(_variables(self.slots).values())

    @property
    def is_packed(self) -> bool:
        """False in a Session's graph and in an export's."""
        return self.slots["steps"].span is not None

    def copies(self) -> list[Store]:
        """The store of each replica of this worker. Only these can read and write."""
        # An export has one variable for all the replicas.
        is_export = in_save_context() and tf.inside_function()
        count = 1 if is_export else len(copies_of(self.slots["scale"].variable))
        return [
            Store({name: slot.of_replica(replica) for name, slot in self.slots.items()})
            for replica in range(count)
        ]

    def _runs(self, values: Values) -> list[tuple[Slot, list[tf.Tensor]]]:
        """The values in groups of neighbours, each with one slot that spans them."""
        runs: list[tuple[Slot, list[tf.Tensor]]] = []
        for name, slot in self.slots.items():
            if name in values:
                tensors = [_fitted(values[name], slot.spec)]
                if runs and (joint := _joint(runs[-1][0], slot)):
                    slot, tensors = joint, runs.pop()[1] + tensors
                runs.append((slot, tensors))
        return runs

    def read(self, names: Iterable[str]) -> dict[str, tf.Tensor]:
        """The values of these fields."""
        slots = {name: self.slots[name] for name in names}
        whole = {key: _read(variable) for key, variable in _variables(slots).items()}
        return {name: _part(whole[id(slot.variable)], slot) for name, slot in slots.items()}

    def assign(self, values: Values) -> list[Any]:
        """Sets these fields."""
        writes = []
        for (variable, _, span), run in self._runs(values):
            if span is None:
                writes.append(variable.assign(*run, read_value=False))
            else:
                writes.append(_assign_span(variable, span, _joined(run, variable.dtype)))
        return writes

    def add(self, amounts: Values) -> list[Any]:
        """Adds to these fields."""
        writes = []
        for (variable, _, span), run in self._runs(amounts):
            if span is not None:
                before = tf.zeros([span.start], variable.dtype)
                behind = tf.zeros([variable.shape[0] - span.stop], variable.dtype)
                run = [_joined([before, *run, behind], variable.dtype)]
            writes.append(variable.assign_add(*run, read_value=False))
        return writes

    def are_within(self, ranges: Mapping[str, tuple[int, int]]) -> tf.Tensor:
        """Whether each of these packed int64 scalars is at least one number and at most another."""
        (vector,) = _variables({name: self.slots[name] for name in ranges}).values()
        lowest, highest = (np.full(vector.shape, end) for end in (tf.int64.min, tf.int64.max))
        for name, ends in ranges.items():
            lowest[self.slots[name].span], highest[self.slots[name].span] = ends
        values = _read(vector)
        return tf.reduce_all((values >= lowest) & (values <= highest))

    def cond(self, predicate: tf.Tensor, *branches: Callable[[], tf.Tensor]) -> tf.Tensor:
        """Makes the writes of one of two branches, and gives its result."""
        return cond(predicate, *branches)

    def fetch(self, session: Session | None = None) -> dict[str, Any]:
        """Every field's value, in NumPy. Each variable is read once."""
        variables = _variables(self.slots)
        if session is None:
            whole = {key: _read(copies_of(one)[0]).numpy() for key, one in variables.items()}
        else:
            whole = session.run(variables)
        return {name: slot.part_of(whole[id(slot.variable)]) for name, slot in self.slots.items()}


class Draft(Store):
    """A store that holds its writes back until `commit`, and runs both branches of a `cond`.

    That suits XLA, where no other step can come between, and a GPU would wait for the host to
    choose a branch.
    """

    def __init__(self, store: Store, names: Iterable[str]) -> None:
        super().__init__(store.slots)
        self._stored = store.read(names)
        self._values = dict(self._stored)

    def read(self, names: Iterable[str]) -> dict[str, tf.Tensor]:
        return {name: self._values[name] for name in names}

    def assign(self, values: Values) -> list[Any]:
        for name, value in values.items():
            self._values[name] = tf.convert_to_tensor(value, self.slots[name].spec.dtype)
        return []

    def add(self, amounts: Values) -> list[Any]:
        return self.assign({name: self._values[name] + one for name, one in amounts.items()})

    def cond(self, predicate: tf.Tensor, *branches: Callable[[], tf.Tensor]) -> tf.Tensor:
        before, outcomes = self._values, []
        for branch in branches:
            self._values = dict(before)
            outcomes.append((branch(), self._values))
        result, self._values = tf.nest.map_structure(
            lambda first, second: first if first is second else tf.where(predicate, first, second),
            *outcomes,
        )
        return result

    def commit(self) -> list[Any]:
        """Makes the writes. Selects over a whole vector fuse into one kernel, as slices do not."""
        wholes: dict[int, tuple[tf.Variable, tf.Tensor]] = {}
        for name, value in self._values.items():
            variable, spec, span = self.slots[name]
            if value is self._stored.get(name):
                continue
            if span is not None:
                (size,) = variable.shape
                value = tf.cast(value, variable.dtype)
                if spec.shape.rank:
                    value = tf.pad(tf.reshape(value, [-1]), [[span.start, size - span.stop]])
                _, whole = wholes.get(id(variable)) or (variable, _read(variable))
                at = tf.range(size)
                value = tf.where((at >= span.start) & (at < span.stop), value, whole)
            wholes[id(variable)] = variable, value
        return [variable.assign(value, read_value=False) for variable, value in wholes.values()]
