"""`autocast`: a float32 function whose heavy ops run in float16."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_lossscale._tf.ops import may_be_recorded
from tf_lossscale.graph_rewrite import describing
from tf_lossscale.graph_rewrite.claiming import (
    LikeAFunction,
    edited_function,
    python_function_of,
)
from tf_lossscale.graph_rewrite.function import Rewritten
from tf_lossscale.graph_rewrite.plan import AutocastPlan
from tf_lossscale.precision.narrowing import Choice, narrow


class Autocast(LikeAFunction):
    """A function under autocast. Call it like the original.

    Attributes:
        plan: What became of the heavy ops in the latest trace; `None` before the first.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn, self._functions = fn, {}
        self.plan: AutocastPlan | None = None
        self._name_after(fn)

    def __repr__(self) -> str:
        return f"<{self.__name__}{self.__signature__}, under autocast>"

    @property
    def python_function(self) -> Callable[..., Any]:
        """The function as it was written, as on a `tf.function`."""
        return python_function_of(self._fn)

    def __get__(self, instance: Any, owner: type | None = None) -> Autocast:
        """Gives each instance its own traces."""
        if instance is None or not hasattr(self._fn, "__get__"):
            return self
        name = f"_tfls_autocast_{id(self)}"
        if vars(instance).get(name, _Bound()).instance is not instance:
            vars(instance)[name] = _Bound(instance, Autocast(self._fn.__get__(instance, owner)))
        return vars(instance)[name].method  # type: ignore[no-any-return]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A tape would differentiate the float16 ops in plain float16.
        function = self._fn if may_be_recorded() else self._function()
        return function(*args, **kwargs)

    def _new_function(self) -> Any:
        return edited_function(
            self._fn, self.__name__, lambda _: functools.partial(self._narrow, [])
        )

    def _narrow(self, choices: list[Choice], graph: tf.Graph) -> None:
        choices += narrow(graph)
        self.plan = describing.summarize_autocast(choices)


class _Bound:
    """An instance's own method. A copy of the instance gets an empty one, and traces afresh."""

    def __init__(self, instance: object = None, method: Autocast | None = None) -> None:
        self.instance, self.method = instance, method

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Bound, ()


def autocast(fn: Callable[..., Any]) -> Autocast:
    """Runs a float32 function's matrix products and convolutions in float16, without overflow.

    This is for evaluation and inference; a training step takes `rewrite(step, autocast=True)`.
    Arguments, variables and results stay float32. Under a `tf.GradientTape` the function runs as
    it was written. Also a decorator, of functions and of methods.

    >>> square = tfls.autocast(lambda x: x @ x)
    >>> float(square(tf.fill([512, 512], 1024.0))[0, 0])  # Far above float16's 65,504.
    536870912.0

    Args:
        fn: A `tf.function`, whose options are kept, or anything else that can be called.

    Returns:
        A callable like `fn` that always runs as a graph, with `.plan`.
    """
    if isinstance(fn, Rewritten):
        raise TypeError("This step is rewritten. Give `autocast=True` to `rewrite` instead.")
    if not callable(fn):
        raise TypeError(f"autocast takes a function, but got {fn!r}.")
    return fn if isinstance(fn, Autocast) else Autocast(fn)
