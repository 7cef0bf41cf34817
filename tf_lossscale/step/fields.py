"""The fields of a packed state, each of which passes for a variable."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.contexts import in_save_context
from tf_lossscale._tf.plain_variables import plain_variable
from tf_lossscale._tf.strategies import local_replica
from tf_lossscale._tf.views import View
from tf_lossscale.step.store import Slot, Store, Values


class Field(View):
    """One field of a packed state, which can be read, assigned and saved as a variable can."""

    def __init__(self, name: str, key: str, stores: Stores) -> None:
        super().__init__(name, stores.live.slots[key].spec)
        self._key, self._stores = key, stores

    @property
    def whole(self) -> tf.Variable:  # type: ignore[override]
        return self._stores.live.slots[self._key].variable

    def stand_in(self, *, for_good: bool = False) -> tf.Variable:
        if for_good:
            self._stores.unpack()
        return self._stores.separate.slots[self._key].variable

    def numpy(self) -> Any:
        """Its value."""
        return Store({self._key: self._stores.live.slots[self._key]}).fetch()[self._key]

    def read_value(self) -> tf.Tensor:
        copies = self._stores.in_use.copies()
        return copies[local_replica() % len(copies)].read([self._key])[self._key]

    def assign(
        self, value: Any, use_locking: bool = False, name: Any = None, read_value: bool = True
    ) -> Any:
        return self._write(Store.assign, value, read_value)

    def assign_add(
        self, delta: Any, use_locking: bool = False, name: Any = None, read_value: bool = True
    ) -> Any:
        return self._write(Store.add, delta, read_value)

    def assign_sub(
        self, delta: Any, use_locking: bool = False, name: Any = None, read_value: bool = True
    ) -> Any:
        return self._write(Store.add, -tf.convert_to_tensor(delta, self.dtype), read_value)

    def _write(self, write: Callable[[Store, Values], Any], value: Any, read_value: bool) -> Any:
        value = tf.convert_to_tensor(value, self.dtype)
        self.shape.assert_is_compatible_with(value.shape)
        copies, writes = self._stores.in_use.copies(), []
        # Every replica makes this call, so the first one's write serves for all.
        if len(copies) == 1 or local_replica() == 0:
            writes = [write(copy, {self._key: value}) for copy in copies]
        return self if read_value else tf.group(writes)


class Stores:
    """Where a state's fields are.

    Attributes:
        live: The store that has the values.
    """

    def __init__(self, live: Store, prefix: str) -> None:
        self.live, self._prefix = live, prefix

    @functools.cached_property
    def separate(self) -> Store:
        """A variable for each field. They have no values of ours, unless this store is `live`."""
        slots = dict(self.live.slots)
        with tf.init_scope(), tf.name_scope(""):
            for key, (_, spec, span) in slots.items():
                if span is not None:
                    zeros = tf.zeros(spec.shape, spec.dtype)
                    slots[key] = Slot.of(plain_variable(zeros, name=self._prefix + key))
        return Store(slots)

    @property
    def in_use(self) -> Store:
        """The store for an op that is made now. An export's functions use its own variables."""
        return self.separate if in_save_context() and tf.inside_function() else self.live

    def unpack(self) -> None:
        """Moves the values to the separate variables. No step may have been traced yet."""
        with tf.init_scope():
            for key, value in self.live.fetch().items():
                self.separate.slots[key].variable.assign(value)
        self.live = self.separate
