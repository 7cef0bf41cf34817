"""The variables of a scaler, whose names are the checkpoint format."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_lossscale._tf.contexts import in_save_context
from tf_lossscale.rules import Rule, rule_name, transition
from tf_lossscale.step import servers
from tf_lossscale.step.records import AMAX_RECORD_SIZE, KIND_WORDS
from tf_lossscale.step.replicas import copies_of
from tf_lossscale.step.skipping import in_session

FORMAT_VERSION = 1


def check_format(version: Any) -> None:
    """Raises for state that a later release wrote, whose fields may mean something else."""
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"The scaler's checkpoint has format version {int(version)}, but this release of "
            f"tf_lossscale reads versions up to {FORMAT_VERSION}. Upgrade tf_lossscale."
        )


def _variable(name: str, value: Any, dtype: tf.DType | None = None) -> tf.Variable:
    # `tf.Variable` ignores the collections that a strategy sets, and a Saver would list it twice.
    make = (
        functools.partial(tf.compat.v1.Variable, use_resource=True) if in_session() else tf.Variable
    )
    return make(
        lambda: tf.convert_to_tensor(value, dtype),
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


class _RuleFields(tf.Module):
    """A rule's state, but for the scale."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        super().__init__(name=name)
        with self.name_scope:
            for field, value in fields.items():
                if hasattr(self, field):
                    raise ValueError(
                        f"The state of rule {name!r} has a field named {field!r}, which "
                        "tf.Module reserves. Give the field another name."
                    )
                setattr(self, field, _variable(field, value))


class ScalerState(tf.Module):
    """Everything that a scaler remembers.

    A rule's own fields are kept under the rule's name, so a checkpoint written under another
    rule gives the scale and the counts, and none of its fields is misread.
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
            self._state_type = type(initial)
            self._rule_attribute = f"rule_{rule_name(rule)}"
            self.bounds = transition.usable_bounds(rule)
            fields = initial._asdict()
            with self.name_scope, contextlib.ExitStack() as placement:
                with _beside_the_weights():
                    self.scale = _variable("scale", tf.cast(fields.pop("scale"), tf.float32))
                if servers.server_of(self.scale):
                    # One server holds all of the state, unsharded, so that one lock can guard it.
                    extended = tf.distribute.get_strategy().extended
                    placement.enter_context(extended.colocate_vars_with(self.scale))
                self.format_version = _variable("format_version", FORMAT_VERSION, tf.int64)
                self.steps = _variable("steps", 0, tf.int64)
                self.skipped_steps = _variable("skipped_steps", 0, tf.int64)
                self.fruitless_skips = _variable("fruitless_skips", 0, tf.int64)
                self.last_scale = _variable("last_scale", 0.0)
                self.last_amax = _variable("last_amax", 0.0)
                self.last_amaxes = _variable("last_amaxes", np.zeros(AMAX_RECORD_SIZE, np.float32))
                self.last_names = _variable("last_names", 0, tf.int64)
                self.last_skip_step = _variable("last_skip_step", 0, tf.int64)
                self.last_skip_loss_finite = _variable("last_skip_loss_finite", True)
                self.last_skip_kinds = _variable("last_skip_kinds", np.zeros(KIND_WORDS, np.int64))
                self.last_skip_names = _variable("last_skip_names", 0, tf.int64)
                setattr(self, self._rule_attribute, _RuleFields(self._rule_attribute, fields))

    @property
    def rule_state_type(self) -> Any:
        """The rule's named tuple."""
        return self._state_type

    @property
    def rule_variables(self) -> dict[str, tf.Variable]:
        """The rule's state by field name, the scale included."""
        fields = getattr(self, self._rule_attribute)
        return {
            field: self.scale if field == "scale" else getattr(fields, field)
            for field in self._state_type._fields
        }

    @property
    def by_name(self) -> dict[str, tf.Variable]:
        """Every variable under its name in a checkpoint, such as "steps" or "rule_static/x"."""
        own = {key: value for key, value in vars(self).items() if isinstance(value, tf.Variable)}
        for field, variable in self.rule_variables.items():
            if field != "scale":
                own[f"{self._rule_attribute}/{field}"] = variable
        return dict(sorted(own.items()))

    def load(self, values: Mapping[str, Any], session: Any = None) -> None:
        """Sets the variables that `values` names, all or none. It adds no op to a graph."""
        check_format(np.asarray(values.get("format_version", FORMAT_VERSION)))
        known = self.by_name
        fitted = {
            name: _value_for(name, known[name], values[name]) for name in known if name in values
        }
        for name, value in fitted.items():
            for copy in copies_of(known[name]):
                if session is None:
                    copy.assign(value)
                else:
                    session.run(copy.initializer, {copy.initializer.inputs[1]: value})

    def check_restored_format(self) -> None:
        """Checks what `tf.train.Checkpoint` restored, since restoring runs no code of ours."""
        if tf.compat.v1.executing_eagerly_outside_functions() and not in_save_context():
            with tf.init_scope():
                check_format(copies_of(self.format_version)[0].numpy())

    def bounded(self, scale: tf.Tensor, instead_of_nan: Any) -> tf.Tensor:
        """`scale` as a normal float32 within the rule's bounds."""
        return transition.bounded(self.bounds, scale, instead_of_nan)

    def read_scale(self) -> tf.Tensor:
        """The scale in force. Bounding it here covers a checkpoint made under other bounds."""
        return self.bounded(self.scale.read_value(), 1.0)
