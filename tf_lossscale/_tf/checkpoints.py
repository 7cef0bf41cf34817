"""How an optimizer wrapper appears in a `tf.train.Checkpoint`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.checkpoint_extras import children_being_restored
from tf_lossscale._tf.optimizers import is_legacy


class AddsToCheckpoint(tf.__internal__.tracking.DelegatingTrackableMixin):
    """A wrapper that is checkpointed as the optimizer inside it, with a few more children."""

    def __init__(self, optimizer: Any) -> None:
        tf.__internal__.tracking.DelegatingTrackableMixin.__init__(self, optimizer)

    def _added_children(self) -> dict[str, Any]:
        raise NotImplementedError

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {**super()._trackable_children(*args, **kwargs), **self._added_children()}

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        added = self._added_children()
        return added[name] if name in added else super()._lookup_dependency(name, *args, **kwargs)

    def _create_or_restore_slot_variable(self, *args: Any, **kwargs: Any) -> Any:
        return self._trackable._create_or_restore_slot_variable(*args, **kwargs)


class KeepsLegacySlots(AddsToCheckpoint):
    """The same for Keras 2, which tells of a file that lacks a legacy optimizer's slots."""

    # A child with no values, by which a file shows that it holds whatever slots there were.
    _MARK = "with_slots"

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._tfls_mark = tf.Module()

    def _slots_were_not_saved(self) -> None:
        raise NotImplementedError

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(*args, **kwargs)
        return {**children, self._MARK: self._tfls_mark} if is_legacy(self._trackable) else children

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "handover" and is_legacy(self._trackable):
            children, has_slots = children_being_restored()
            if "iter" in children and self._MARK not in children and not has_slots:
                self._slots_were_not_saved()
        if name == self._MARK:
            return self._tfls_mark
        return super()._lookup_dependency(name, *args, **kwargs)


class _Unclaimed(dict[str, Any]):
    """Stands in for the table in which TensorFlow keeps the children that it found no home for."""

    def __init__(self, offer: Callable[[str, Any], None]) -> None:
        super().__init__()
        self._offer = offer
        self._name = ""

    def setdefault(self, name: str, default: Any = None) -> Any:
        self._name = name
        return self

    def append(self, position: Any) -> None:
        self._offer(self._name, position)


class NestsInCheckpoint:
    """A wrapper whose optimizer is its child `inner_optimizer`, as under Keras 3's own wrapper.

    Where a checkpoint has a bare optimizer in the wrapper's place, that child gets its values.
    """

    inner_optimizer: Any

    def _added_children(self) -> dict[str, Any]:
        raise NotImplementedError

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._maybe_initialize_trackable()  # type: ignore[attr-defined]
        return {"inner_optimizer": self.inner_optimizer, **self._added_children()}

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self._trackable_children().get(name)

    @property
    def _deferred_dependencies(self) -> dict[str, Any]:
        return _Unclaimed(self._hand_to_inner_optimizer)

    def _hand_to_inner_optimizer(self, name: str, position: Any) -> None:
        checkpoint = position.checkpoint
        node = next(at for at, bound in checkpoint.object_by_proto_id.items() if bound is self)
        siblings = checkpoint.object_graph_proto.nodes[node].children
        if any(sibling.local_name == "inner_optimizer" for sibling in siblings):
            # These belong to Keras's wrapper, whose own learning rate is a dummy of 0.
            return
        inner = self.inner_optimizer
        child = inner._lookup_dependency(name)
        inner._deferred_dependencies.setdefault(name, []).append(position)
        if child is not None:
            inner._handle_deferred_dependencies(name, child)
