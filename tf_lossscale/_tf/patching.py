"""The only means by which this package patches another library, or reads its frames.

Each use goes through an entry of the list in `patches.py`, and is held to what that entry names.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import pkgutil
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf
import wrapt

#: Runs in place of a function. It gets that function, bound to its object if it is a method, then
#: the object or `None`, the positional arguments and the keywords.
Wrapper = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]

#: The packages that a Keras may be in. On TensorFlow 2.15, `keras` is Keras 2.
_KERAS_PACKAGES = ("keras", "tf_keras")


@dataclasses.dataclass(frozen=True)
class Entry:
    """One reason to reach into another library.

    Attributes:
        targets: Each is `module:name` or `module:Class.name`. A module of Keras starts with
            `keras2` or `keras3` if only that version has the name, and with `keras` if both do.
        when: From when, or for how long, and on which objects.
        why: What would go wrong without it.
    """

    targets: tuple[str, ...]
    when: str
    why: str

    def _target(self, name: str) -> str:
        for target in self.targets:
            if target.endswith((f":{name}", f".{name}")):
                return target
        raise LookupError(f"{name!r} is not among this entry's targets, {self.targets}.")


@dataclasses.dataclass(frozen=True)
class Patch(Entry):
    """Puts code of ours in the place of a library's, or into one of its private registries."""

    def put(self, owner: object, name: str, value: object) -> None:
        """Sets an attribute of a module, a class or one object, past Keras's tracking."""
        self._target(name)
        if isinstance(owner, type):
            setattr(owner, name, value)
        else:
            object.__setattr__(owner, name, value)

    def take_back(self, owner: object, name: str, earlier: object = None) -> None:
        """Undoes `put`. `earlier` is what the owner had itself, if it did not inherit it."""
        if earlier is not None:
            self.put(owner, name, earlier)
        elif isinstance(owner, type):
            delattr(owner, name)
        else:
            object.__delattr__(owner, name)

    @contextlib.contextmanager
    def lent(self, owner: object, values: Mapping[str, object]) -> Iterator[None]:
        """`put`, for as long as the context lasts."""
        with contextlib.ExitStack() as stack:
            for name, value in values.items():
                earlier = vars(owner).get(name)
                self.put(owner, name, value)
                stack.callback(self.take_back, owner, name, earlier)
            yield

    def wrap(self, name: str, wrapper: Wrapper) -> None:
        """Wraps a target for good: one of Keras's, once the program imports its module."""
        module, path = self._target(name).split(":")
        package, _, submodule = module.partition(".")
        if not package.startswith("keras"):
            wrapt.wrap_function_wrapper(module, path, wrapper)
            return

        def on_import(imported: types.ModuleType) -> None:
            with contextlib.suppress(AttributeError):  # It is the other Keras.
                wrapt.wrap_function_wrapper(imported, path, wrapper)

        for keras in _KERAS_PACKAGES:
            wrapt.register_post_import_hook(on_import, f"{keras}.{submodule}")

    def registry(self, owner: object = None) -> Any:
        """The one target, where that takes callbacks. It is an attribute of `owner`, if given."""
        (target,) = self.targets
        if owner is None:
            return pkgutil.resolve_name(target)
        return getattr(owner, target.rpartition(".")[2])


@dataclasses.dataclass(frozen=True)
class FrameRead(Entry):
    """Reads the calls that are under way. The targets are the functions that it looks for.

    Attributes:
        variables: The local variables that it may read.
    """

    variables: tuple[str, ...] = ()

    def calls(self) -> Iterator[Call]:
        """This thread's calls, from the one that asks outwards."""
        frame = inspect.currentframe()
        while frame is not None and (frame := frame.f_back) is not None:
            yield Call(frame, self.variables)

    def innermost(self, kind: type) -> Any:
        """The innermost object of this type whose method is running, or `None`."""
        owners = (call.variable("self") for call in self.calls())
        return next((one for one in owners if issubclass(type(one), kind)), None)


class Call:
    """One call that is under way."""

    __slots__ = ("_frame", "_readable")

    def __init__(self, frame: types.FrameType, readable: tuple[str, ...]) -> None:
        self._frame, self._readable = frame, readable

    @property
    def module(self) -> str:
        """The name of the function's module."""
        return str(self._frame.f_globals.get("__name__"))

    @property
    def code(self) -> types.CodeType:
        """The function's code, with its name and its file."""
        return self._frame.f_code

    def variable(self, name: str) -> Any:
        """A local variable's value, or `None` if it has none."""
        if name not in self._readable:
            raise LookupError(f"{name!r} is not among this entry's variables, {self._readable}.")
        code = self.code
        # Asking a frame for its locals makes it keep a copy of them, so few frames are asked.
        if name in code.co_varnames or name in code.co_freevars or name in code.co_cellvars:
            return self._frame.f_locals.get(name)
        return None


@dataclasses.dataclass(frozen=True)
class StackRead(Entry):
    """Reads the frames that TensorFlow recorded when it made an op."""

    def of(self, op: tf.Operation) -> Any:
        """TensorFlow's own sequence of frames, outermost first, or `None`."""
        return op.traceback
