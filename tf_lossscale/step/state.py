"""The fields of a scaler, whose names are the checkpoint format."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_lossscale._tf.contexts import in_save_context
from tf_lossscale._tf.views import ShowsPartsInExports
from tf_lossscale._types import Session, TensorLike
from tf_lossscale.rules import Rule, rule_name, transition
from tf_lossscale.step import servers
from tf_lossscale.step.fields import Field, Stores
from tf_lossscale.step.records import AMAX_RECORD_SIZE, KIND_WORDS
from tf_lossscale.step.skipping import in_session
from tf_lossscale.step.store import Slot, Store, Values, packed

FORMAT_VERSION = 1


def check_format(version: Any) -> None:
    """Raises for state that a later release wrote, whose fields may mean something else."""
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"The scaler's checkpoint has format version {int(version)}, but this release of "
            f"tf_lossscale reads versions up to {FORMAT_VERSION}. Upgrade tf_lossscale."
        )


def _variable(name: str, value: tf.Tensor) -> tf.Variable:
    # `tf.Variable` ignores the collections that a strategy sets, and a Saver would list it twice.
    make = (
        functools.partial(tf.compat.v1.Variable, use_resource=True) if in_session() else tf.Variable
    )
    return make(
        lambda: tf.identity(value),
        name=name,
        trainable=False,
        aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
    )


def _beside_the_weights() -> contextlib.AbstractContextManager[Any]:
    """Many graphs make only their model under `replica_device_setter`, and not the train op."""
    server = None
    if in_session() and not tf.distribute.has_strategy():
        server = servers.first_server(tf.compat.v1.global_variables())
    return tf.device(server) if server else contextlib.nullcontext()


def _value_for(name: str, variable: tf.Variable, value: Any) -> np.ndarray:
    array, dtype = np.asarray(value), np.dtype(variable.dtype.as_numpy_dtype)
    kinds = "bi" if dtype.kind == "b" else dtype.kind
    same_kind = array.dtype.kind in kinds or isinstance(value, int)
    if not same_kind or variable.shape != array.shape:
        raise ValueError(
            f"The scaler's {name} is {dtype} of shape {variable.shape}, but got {array.dtype} of "
            f"shape {array.shape}. Were these values saved under another rule?"
        )
    return array.astype(dtype)


def _initial_values(rule_fields: Values) -> dict[str, tf.Tensor]:
    """All fields but the scale. Those that a step writes together are neighbours."""
    zero = np.int64(0)
    values = {
        "steps": zero,
        **rule_fields,
        "fruitless_skips": zero,
        "last_names": zero,
        "skipped_steps": zero,
        "last_skip_step": zero,
        "last_skip_loss_finite": True,
        "last_skip_names": zero,
        "last_skip_kinds": np.zeros(KIND_WORDS, np.int64),
        "format_version": np.int64(FORMAT_VERSION),
        "last_scale": 0.0,
        "last_amax": 0.0,
        "last_amaxes": np.zeros(AMAX_RECORD_SIZE, np.float32),
    }
    return {key: tf.convert_to_tensor(value) for key, value in values.items()}


def _make_store(rule_state: Values) -> Store:
    fields = dict(rule_state)
    with contextlib.ExitStack() as placement:
        with _beside_the_weights():
            scale = _variable("scale", tf.cast(fields.pop("scale"), tf.float32))
        if servers.server_of(scale):
            # One server holds all of the state, unsharded, so that one lock can guard it.
            extended = tf.distribute.get_strategy().extended
            placement.enter_context(extended.colocate_vars_with(scale))
        initial = _initial_values(fields)
        if in_session():
            slots = {key: Slot.of(_variable(key, value)) for key, value in initial.items()}
        else:
            slots = packed(initial, _variable)
    return Store({"scale": Slot.of(scale), **slots})


class ScalerState(ShowsPartsInExports, tf.Module):
    """Everything that a scaler remembers, with an attribute for each field.

    A rule's own fields are kept under the rule's name, so a checkpoint written under another
    rule gives the scale and the counts, and none of its fields is misread.

    The scale is a variable, and the other fields are views of a few vectors. In a Session's graph
    each is a variable, since a `Saver`, a warm start and a meta graph all go by its collections.
    """

    def __init__(self, rule: Rule, name: str) -> None:
        with tf.init_scope(), tf.name_scope(""):
            super().__init__(name=name)
            initial = rule.initial_state()
            if "scale" not in getattr(initial, "_fields", ()):
                raise TypeError(
                    f"{type(rule).__name__}.initial_state() must return a named tuple with a "
                    f"`scale` field, but returned {initial!r}."
                )
            self.rule_state_type = type(initial)
            self.bounds = transition.usable_bounds(rule)
            self._rule_attribute = f"rule_{rule_name(rule)}"
            setattr(self, self._rule_attribute, tf.Module(self._rule_attribute))
            values = dict(zip(self.rule_keys, initial, strict=True))
            with self.name_scope as prefix:
                self._stores = Stores(_make_store(values), prefix)
            for key, (variable, _, span) in self._stores.live.slots.items():
                self._set(key, variable if span is None else Field(prefix + key, key, self._stores))

    def _owner_of(self, key: str) -> tuple[tf.Module, str]:
        folder, _, attribute = key.rpartition("/")
        return getattr(self, folder) if folder else self, attribute

    def _get(self, key: str) -> tf.Variable:
        owner, attribute = self._owner_of(key)
        return getattr(owner, attribute)

    def _set(self, key: str, variable: tf.Variable) -> None:
        owner, attribute = self._owner_of(key)
        if hasattr(owner, attribute):
            raise ValueError(
                f"The state of rule {owner.name!r} has a field named {attribute!r}, which "
                "tf.Module reserves. Give the field another name."
            )
        setattr(owner, attribute, variable)

    def _parts_for_exports(self) -> dict[str, tf.Variable]:
        """The vectors, which a signature uses if it was traced before the export began."""
        slots = self._stores.live.slots.values() if hasattr(self, "_stores") else ()
        vectors = (slot.variable for slot in slots if slot.span is not None)
        return {f"packed_{vector.dtype.name}": vector for vector in vectors}

    @property
    def store(self) -> Store:
        """What reads and writes several fields at once."""
        return self._stores.in_use

    @property
    def rule_keys(self) -> list[str]:
        """The name of each field of the rule's named tuple, as `by_name` has it."""
        fields = self.rule_state_type._fields
        return [one if one == "scale" else f"{self._rule_attribute}/{one}" for one in fields]

    @property
    def rule_variables(self) -> dict[str, tf.Variable]:
        """The rule's state by field name, the scale included."""
        return dict(zip(self.rule_state_type._fields, map(self._get, self.rule_keys), strict=True))

    @property
    def by_name(self) -> dict[str, tf.Variable]:
        """Every field under its name in a checkpoint, such as "steps" or "rule_static/x"."""
        return {key: self._get(key) for key in sorted(self._stores.live.slots)}

    def fetch(self, session: Session | None = None) -> dict[str, Any]:
        """The values of `by_name`, in NumPy."""
        return dict(sorted(self._stores.live.fetch(session).items()))

    def load(self, values: Mapping[str, TensorLike], session: Session | None = None) -> None:
        """Sets the fields that `values` names, all or none. It adds no op to a Session's graph."""
        check_format(np.asarray(values.get("format_version", FORMAT_VERSION)))
        known = self.by_name
        fitted = {
            name: _value_for(name, known[name], values[name]) for name in known if name in values
        }
        for copy in self.store.copies():
            if session is None:
                copy.assign(fitted)
            else:
                for name, value in fitted.items():
                    initializer = copy.slots[name].variable.initializer
                    session.run(initializer, {initializer.inputs[1]: value})

    def check_restored_format(self) -> None:
        """Checks what `tf.train.Checkpoint` restored, since restoring runs no code of ours."""
        if tf.compat.v1.executing_eagerly_outside_functions() and not in_save_context():
            with tf.init_scope():
                check_format(self.format_version.numpy())

    def bounded(self, scale: tf.Tensor, instead_of_nan: Any) -> tf.Tensor:
        """`scale` as a normal float32 within the rule's bounds."""
        return transition.bounded(self.bounds, scale, instead_of_nan)

    def read_scale(self) -> tf.Tensor:
        """The scale in force. Bounding it here covers a checkpoint made under other bounds."""
        return self.bounded(self.scale.read_value(), 1.0)
