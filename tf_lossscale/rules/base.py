"""What every rule is, and the names under which rules are saved."""

import abc
import dataclasses
import inspect
import re
import types
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar, overload

import tensorflow as tf

from tf_lossscale.rules import arithmetic, checks

#: A rule's own named tuple.
State = TypeVar("State")


class Counting(NamedTuple):
    """Clean steps on which `on_finite` only counts, so that a graph need not run it.

    Attributes:
        counters: The fields that gain 1. No other changes.
        while_within: The lowest and the highest value of some int64 fields, for that to hold.
    """

    counters: tuple[str, ...]
    while_within: dict[str, tuple[int, int]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule(abc.ABC, Generic[State]):
    """How the loss scale moves from one step to the next.

    A rule is a frozen dataclass of settings with three pure methods. Its state is a
    named tuple of float32, float64, int64 or bool scalars. The state has a float32
    `scale`, and may have a bool `aborted`, which stalls the scaler. Its field names
    are the checkpoint's.

    The transitions keep every field's type, and choose with `tf.where`, never with a
    Python branch on a tensor. They may be given a state that was saved under other
    settings, or whose scale was set by hand.
    """

    def __new__(cls, *args: Any, **settings: Any) -> "Rule":
        """Refuses an unknown setting by suggesting the nearest, which Python would not."""
        known = dict(inspect.signature(cls.__init__).parameters)
        named_only = [name for name, one in known.items() if one.kind is one.KEYWORD_ONLY]
        if args and named_only and len(named_only) == len(known) - 1:
            raise TypeError(
                f"{cls.__name__} takes its settings by name, as in "
                f"{cls.__name__}({named_only[0]}={args[0]!r})."
            )
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
            for name in settings.keys() - known.keys():
                error = checks.unknown(f"{cls.__name__} setting", name, list(known)[1:])
                raise TypeError(str(error))
        return super().__new__(cls)

    @abc.abstractmethod
    def initial_state(self) -> State:
        """Returns the state before the first step."""

    @abc.abstractmethod
    def on_finite(self, state: State, amax: tf.Tensor) -> State:
        """Returns the state after a clean step whose largest unscaled gradient was `amax`."""

    @abc.abstractmethod
    def on_overflow(self, state: State) -> State:
        """Returns the state after a step with an inf or a NaN among its gradients."""

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest scale allowed, which the scaler enforces."""
        return arithmetic.bounds_of(None, None)

    def to_config(self) -> dict[str, Any]:
        """Returns the rule's name and settings, which `rule_from_config` turns back."""
        fields = [field.name for field in dataclasses.fields(self) if field.init]
        return {"rule": rule_name(self), **{name: getattr(self, name) for name in fields}}

    def _check(self, **check_of: checks.Check) -> None:
        """Checks the named settings, and stores them as plain Python values."""
        for name, check in check_of.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))


class BoundedRule(Rule[State]):
    """A rule whose scale starts at `initial_scale` and stays between two settings."""

    initial_scale: float
    min_scale: float | None
    max_scale: float | None

    @property
    def bounds(self) -> tuple[float, float]:
        """`min_scale` and `max_scale`, with float32's limits for `None`."""
        return arithmetic.bounds_of(self.min_scale, self.max_scale)

    def __post_init__(self) -> None:
        """Checks the three scales."""
        bound = checks.optional(checks.scale)
        self._check(initial_scale=checks.scale, min_scale=bound, max_scale=bound)
        checks.ordered(("min_scale", self.min_scale), ("max_scale", self.max_scale))
        checks.ordered(
            ("min_scale", self.min_scale),
            ("initial_scale", self.initial_scale),
            ("max_scale", self.max_scale),
        )


_RULES: dict[str, type[Rule]] = {}
_RuleClass = TypeVar("_RuleClass", bound=type[Rule])


@overload
def register_rule(target: _RuleClass, /) -> _RuleClass: ...
@overload
def register_rule(target: str, /) -> Callable[[_RuleClass], _RuleClass]: ...
def register_rule(target: Any, /) -> Any:
    """Names a rule class, so that configs and saved models can bring it back.

    `@register_rule("my_rule")` gives the name; a bare `@register_rule` takes the
    class's own, in snake case.

    >>> import dataclasses
    >>> @tfls.register_rule
    ... @dataclasses.dataclass(frozen=True, kw_only=True)
    ... class SlowBackoff(tfls.Backoff):
    ...     growth_interval: int = 10_000
    >>> tfls.load_rule("slow_backoff").growth_interval
    10000
    """
    if isinstance(target, str):
        return lambda cls: _register(cls, target)
    return _register(target, None)


def _register(cls: Any, name: str | None) -> Any:
    if not (isinstance(cls, type) and issubclass(cls, Rule)):
        raise TypeError(f"register_rule takes a name or a subclass of Rule, but got {cls!r}.")
    if name is None:
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower().lstrip("_")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(f"A rule's name must be in snake case, like 'my_rule', but is {name!r}.")
    owner = _RULES.get(name, cls)
    # The same definition may run twice, as in a notebook.
    if (owner.__module__, owner.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ValueError(
            f"The rule name {name!r} belongs to {owner.__module__}.{owner.__qualname__}. "
            "Give register_rule another."
        )
    _RULES[name] = cls
    cls._registered_name = name  # type: ignore[attr-defined]
    return cls


def registered_rules() -> Mapping[str, type[Rule]]:
    """Returns the registered classes by name."""
    return types.MappingProxyType(_RULES)


def rule_name(rule: Rule) -> str:
    """Returns the name that the rule's own class was registered with, else the class's name."""
    return str(vars(type(rule)).get("_registered_name", type(rule).__name__))
