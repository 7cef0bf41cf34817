"""How a model has its optimizers written or read, when Keras's walk over it comes to them."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterable, Iterator

from tf_lossscale._tf.keras_saving import Visitor

_visitors = contextvars.ContextVar[dict[int, Visitor]]("visitors")


@contextlib.contextmanager
def visiting(saveables: Iterable[object], visitor: Visitor) -> Iterator[None]:
    """In this context, these objects are left to `visitor`."""
    token = _visitors.set({**_visitors.get({}), **{id(one): visitor for one in saveables}})
    try:
        yield
    finally:
        _visitors.reset(token)


def visitor_of(saveable: object) -> Visitor | None:
    """What an object is left to, if anything."""
    return _visitors.get({}).get(id(saveable))
