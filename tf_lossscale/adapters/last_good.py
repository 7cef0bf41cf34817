"""`protect` for an optimizer wrapper, which is first called after the forward pass."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_lossscale._tf.contexts import in_save_context
from tf_lossscale._tf.handles import handle_of
from tf_lossscale._tf.keras_models import layers_in, own_weights, weights_made_trainable
from tf_lossscale.adapters.handover import replica_local
from tf_lossscale.step.kept import Kept
from tf_lossscale.step.protection import (
    is_layer,
    is_unbuilt,
    named_by,
    protected_variables,
    shards_of,
)
from tf_lossscale.step.replicas import copies_of, own_copy
from tf_lossscale.step.skipping import variable_name

# In place of a witness: these agree with any weights, and with none.
_CURRENT, _DOUBTFUL = math.inf, math.nan


def _has_value(variable: tf.Variable) -> bool:
    """False for one that the running trace made: it gets its value before the next trace."""
    return bool(variable.is_initialized())


def _is_finite(variable: tf.Variable) -> bool:
    return not variable.dtype.is_floating or bool(tf.reduce_all(tf.math.is_finite(variable)))


def _key(variable: Any) -> int:
    return id(copies_of(variable)[0])


def _keys(variables: Iterable[Any]) -> set[int]:
    return {_key(shard) for variable in variables for shard in shards_of(variable)}


def _state_of(named: Any) -> list[Any]:
    """What this names, less a layer's frozen weights, which something else may be training."""
    if not is_layer(named):
        return protected_variables([named])
    trained = _keys(one for layer in layers_in(named) for one in weights_made_trainable(layer))
    return [one for one in protected_variables(named) if _key(one) not in trained]


class LastGood:
    """Copies of the protected variables, as the last applied step left them.

    Attributes:
        protected: The variables, once they are known.
        saved: The copies, and a `witness` of the weights that they go with.
        model: Gives the model that takes the steps, if one is known.
    """

    def __init__(self, protect: Any) -> None:
        self._strategy = tf.distribute.get_strategy()
        self._protect = protect
        self._built = False
        self._witnessed: Any = None
        self._layers: list[Any] = []
        self.model: Callable[[], Any] = lambda: None
        self.protected: list[Any] = []
        self.saved = tf.Module()
        if isinstance(protect, list) and not protect:
            warnings.warn(
                "protect is an empty list, so nothing is protected. A model has no variables "
                "until it is built: pass the model itself, as in `protect=model`.",
                stacklevel=5,
            )
        if not callable(protect) or is_layer(protect):
            self.build()

    def build(self, *, in_step: bool = False) -> None:
        """Makes the copies. A function that names the variables is not called until now.

        Before the first step the model may not be built, and then this waits for that step.
        """
        if self._built or (is_unbuilt(self._protect) and not in_step):
            return
        named = named_by(self._protect)
        self._layers = [one for one in named if is_layer(one)]
        protected = [variable for one in named for variable in _state_of(one)]
        if not protected and callable(self._protect) and not in_step:
            return
        if protected:
            with tf.init_scope(), self._strategy.scope():
                originals = [copies_of(variable)[0] for variable in protected]
                for variable, original in zip(protected, originals, strict=True):
                    if _has_value(original) and not _is_finite(original):
                        raise ValueError(
                            f"The protected variable {variable_name(variable)} is not finite, "
                            "and there is no earlier value to go back to. Build the model first, "
                            "and pass `protect` its variables as a list."
                        )
                self.saved.witness = replica_local("witness", [], tf.float32)
                self.saved.copies = [
                    replica_local("protected", one.shape, one.dtype) for one in originals
                ]
        self.protected, self._built = protected, True
        self.refresh(current=False)

    def refresh(self, *, current: bool = True) -> None:
        """Copies the values as they are now. Call it between steps.

        With `current=False` the variables may still be loaded behind our back, so a skip of the
        next step only replaces values that are not finite.
        """
        if not self.protected:
            return
        with tf.init_scope():
            for variable, saved in zip(self.protected, self.saved.copies, strict=True):
                sources = copies_of(variable)
                for at, copy in enumerate(copies_of(saved)):
                    source = sources[at % len(sources)]
                    if not _has_value(source):
                        current = False
                    elif _is_finite(source):
                        copy.assign(source)
            for witness in copies_of(self.saved.witness):
                witness.assign(_CURRENT if current else _DOUBTFUL)

    def load(self, values: list[np.ndarray]) -> None:
        """Takes the values that the protected variables had in a file."""
        for value, saved in zip(values, self.saved.copies, strict=True):
            for copy in copies_of(saved):
                copy.assign(value)
        for witness in copies_of(self.saved.witness):
            witness.assign(_CURRENT)

    def prepare(self) -> None:
        """Readies the copies for a step that is being traced, or run eagerly."""
        self.build(in_step=True)
        # While tracing, the forward pass has not run yet, so whatever was loaded is still there.
        if tf.inside_function() and not in_save_context():
            self.refresh()

    def _pairs(self) -> list[tuple[tf.Variable, tf.Variable]]:
        copies = self.saved.copies if self.protected else []
        return [(own_copy(a), own_copy(b)) for a, b in zip(self.protected, copies, strict=True)]

    def witness(self, weights: Sequence[Any]) -> tf.Tensor | None:
        """One number about the weights, which differs if they were loaded or set between steps."""
        if self._built and not self.protected:
            return None
        if self._witnessed is None:
            self._witnessed = min(weights, key=lambda one: math.prod(one.shape) or math.inf)
        return tf.cast(tf.reduce_max(own_copy(self._witnessed)), tf.float32)

    def keep(self, weights: Sequence[Any]) -> None:
        """Notes this replica's values after a step, which `restore` has mended if it was bad."""
        for variable, copy in self._pairs():
            copy.assign(variable)
        if self.protected:
            own_copy(self.saved.witness).assign(self.witness(weights))

    def restore(self, witness: tf.Tensor | None) -> None:
        """Undoes this replica's forward pass. `witness` is from before the step's update.

        Copies that a load has gone past replace only values that are not finite. So do those of
        a frozen layer, which another model may have trained since.
        """
        if not self.protected:
            return
        seen = own_copy(self.saved.witness).read_value()
        current = tf.equal(seen, _CURRENT) | tf.equal(seen, witness)
        frozen = self._frozen()
        for whole, (variable, copy) in zip(self.protected, self._pairs(), strict=True):
            trusted = tf.constant(False) if _key(whole) in frozen else current
            Kept(handle_of(variable), copy.read_value()).put_back(trusted, or_spoilt=True)

    def _frozen(self) -> set[int]:
        """The weights of the layers that are frozen in this step."""
        roots = filter(is_layer, [*self._layers, self.model()])
        layers = [layer for root in roots for layer in layers_in(root)]
        return _keys(one for layer in layers if not layer.trainable for one in own_weights(layer))
