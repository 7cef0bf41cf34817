"""The optimizer wrapper of both Keras versions, which each add their own way of stepping."""

from __future__ import annotations

import re
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from tf_lossscale._tf.callers import model_at_work
from tf_lossscale._tf.optimizers import is_built, is_legacy
from tf_lossscale._types import Config, KerasOptimizer, Listing, Store, TensorLike, Variable
from tf_lossscale.adapters.files import entries
from tf_lossscale.adapters.model.wrapped_step import look_for_models
from tf_lossscale.adapters.wrapper.wrapping import Wrapping
from tf_lossscale.config import RuleLike
from tf_lossscale.rules import Backoff, Static
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step import engines, optimizers, servers
from tf_lossscale.step.skipping import in_session

_SCALER_OPTIONS = ("on_overflow", "on_non_finite_loss", "patience", "sum_across_workers")
# The prefixes of attributes that stay on the wrapper: ours, then those of checkpoint bookkeeping.
_OWN = ("_tfls_", "__", "_self_", "_trackable", "_update_uid")
# Keras 3's wrapper takes these at their defaults, and its configs used to hold them.
_UNSET = {
    **dict.fromkeys(("weight_decay", "clipnorm", "global_clipnorm", "clipvalue")),
    **dict.fromkeys(("ema_overwrite_frequency", "loss_scale_factor")),
    "gradient_accumulation_steps": None,
    "use_ema": False,
    "ema_momentum": 0.99,
}


def choose_rule(
    rule: RuleLike, dynamic: bool, initial_scale: float | None, growth_steps: int | None
) -> RuleLike:
    """The rule that `rule`, or else the built-in wrapper's arguments, ask for."""
    if rule is not None:
        if not dynamic or initial_scale is not None or growth_steps is not None:
            raise ValueError(
                "Pass either a rule, or dynamic, initial_scale and dynamic_growth_steps, but not "
                "both. A rule has settings of its own, as in Backoff(initial_scale=1024)."
            )
        return rule
    if not dynamic:
        if initial_scale is None or growth_steps is not None:
            raise ValueError("dynamic=False needs initial_scale, and no dynamic_growth_steps.")
        return Static(scale=initial_scale)
    settings: Config = {"initial_scale": initial_scale, "growth_interval": growth_steps}
    if initial_scale is not None and initial_scale < 1:
        settings["min_scale"] = initial_scale
    return Backoff(**{name: value for name, value in settings.items() if value is not None})


def _rule_of_v1_config(loss_scale: Config) -> RuleLike:
    """The rule for a `LossScale`, which Keras's wrapper had in its config up to TensorFlow 2.3."""
    kind, settings = loss_scale["class_name"], loss_scale["config"]
    if kind == "FixedLossScale":
        return Static(scale=settings["loss_scale_value"])
    if kind != "DynamicLossScale":
        raise ValueError(f"Expected a FixedLossScale or a DynamicLossScale, but got a {kind}.")
    return Backoff(
        initial_scale=settings["initial_loss_scale"],
        growth_interval=settings["increment_period"],
        growth_factor=settings["multiplier"],
        backoff_factor=1 / settings["multiplier"],
    )


class _Serialized(dict[str, Any]):
    """A function's config, which leads back to the function for as long as it is in memory.

    Horovod copies an optimizer through its config, and Keras cannot rebuild a lambda from one.
    """

    def __init__(self, config: Config, original: Any) -> None:
        super().__init__(config)
        self.original = original

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class KerasWrapper:
    """Keeps no optimizer state: every other attribute, read or set, is the inner optimizer's.

    Args:
        inner_optimizer: The optimizer that updates the weights.
        rule: A `Rule`, a preset's name or a number (a static scale). Default: `Backoff()`.
        dynamic, initial_scale, dynamic_growth_steps: The built-in wrapper's arguments, which
            may stand in for `rule`.
        protect: What a skipped step restores: a model or layers, for their non-trainable weights,
            or variables, or a function that returns any of these.
        name: The name of the wrapper, and the prefix of the scaler's variables.
        **options: `LossScaler`'s other keywords.
    """

    _keras: ClassVar[Any]
    _calls: ClassVar[tuple[str, str]]
    """The methods that a training step has to call on the loss and on the gradients."""
    _other_calls: ClassVar[dict[str, str]]
    """The other Keras's names for these, and what to do instead."""

    def __init__(
        self,
        inner_optimizer: KerasOptimizer,
        rule: RuleLike = None,
        *,
        dynamic: bool = True,
        initial_scale: float | None = None,
        dynamic_growth_steps: int | None = None,
        protect: Listing = (),
        name: str | None = None,
        **options: Any,
    ) -> None:
        if in_session():
            raise ValueError(
                "The Keras wrappers need eager execution or tf.function. In a TensorFlow 1 graph "
                "use tf_lossscale.v1.rewrite_model_fn, v1.rewrite_graph or a LossScaler."
            )
        servers.refuse_wrapper()
        standard = self._standardized(inner_optimizer)
        if standard is None:
            kind = type(inner_optimizer)
            raise TypeError(
                f"inner_optimizer must be a {self._keras.__name__}.optimizers.Optimizer, but is a "
                f"{kind.__module__}.{kind.__name__}. tf_lossscale.keras is for Keras 3 and "
                "tf_lossscale.tf_keras for Keras 2."
            )
        optimizers.refuse_self_scaling(inner_optimizer)
        options = {key: value for key, value in options.items() if _UNSET.get(key, ...) != value}
        for option in options.keys() - _SCALER_OPTIONS:
            hint = " Set it on the inner optimizer." if hasattr(inner_optimizer, option) else ""
            raise TypeError(f"LossScaleOptimizer has no argument {option!r}.{hint}")
        rule = choose_rule(rule, dynamic, initial_scale, dynamic_growth_steps)
        scaler = LossScaler(rule, name=name and re.sub(r"\W|^(?=\d)", "_", name), **options)
        engines.refuse_scaled_sums(inner_optimizer, scaler.rule)
        self._tfls_inner: Any = inner_optimizer
        self._tfls_standard = standard
        self._tfls_name = name
        self._tfls_model: Any = None
        self._tfls_wrapping = Wrapping(scaler, protect, *self._calls)
        look_for_models(self._keras.Model, KerasWrapper)

    def _standardized(self, optimizer: Any) -> Any:
        """The optimizer with the methods of Keras's base class; `None` if it is of a wrong kind."""
        return optimizer if isinstance(optimizer, self._keras.optimizers.Optimizer) else None

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_OWN):
            raise AttributeError(name)
        if name in self._other_calls:
            raise AttributeError(f"This Keras has no `{name}`. {self._other_calls[name]}")
        try:
            return getattr(self._tfls_inner, name)
        except AttributeError as error:
            inner = type(self._tfls_inner).__name__
            raise AttributeError(
                f"Neither LossScaleOptimizer nor the {inner} inside it has the attribute {name!r}."
            ) from error

    def __setattr__(self, name: str, value: Any) -> None:
        # The class is asked first: a legacy optimizer makes `iterations` when that is read.
        if not name.startswith(_OWN) and (
            hasattr(type(self._tfls_inner), name) or hasattr(self._tfls_inner, name)
        ):
            setattr(self._tfls_inner, name, value)
        else:
            object.__setattr__(self, name, value)

    def __dir__(self) -> list[str]:
        # Keras files get a group for each optimizer that is listed here. `save_own_variables`
        # writes the inner one in the wrapper's place, so that bare files and ours are alike.
        hidden = ("inner_optimizer", "_tfls_inner", "_tfls_standard", "_trackable")
        # TensorFlow saves slots only for an object that lists this method.
        slots = ["get_slot_names"] if is_legacy(self._tfls_inner) else []
        return [name for name in super().__dir__() if name not in hidden] + slots

    def __repr__(self) -> str:
        return f"<LossScaleOptimizer of {type(self._tfls_inner).__name__}, with {self.scaler!r}>"

    @property
    def inner_optimizer(self) -> Any:
        """The optimizer that updates the weights."""
        return self._tfls_inner

    @property
    def scaler(self) -> LossScaler:
        """The scaler, with the scale, the counts and `report()`."""
        return self._tfls_wrapping.scaler

    @property
    def name(self) -> str:
        """The wrapper's name."""
        return self._tfls_name or "loss_scale_optimizer"

    @property
    def learning_rate(self) -> TensorLike:
        """The inner optimizer's."""
        return self._tfls_inner.learning_rate

    @property
    def iterations(self) -> Variable:
        """The inner optimizer's, which counts applied steps only."""
        return self._tfls_inner.iterations

    @property
    def loss_scale(self) -> tf.Tensor:
        """The current scale."""
        return self.scaler.loss_scale

    @property
    def dynamic(self) -> bool:
        """Whether the scale can move."""
        low, high = self.scaler.rule.bounds
        return low < high

    @property
    def initial_scale(self) -> float:
        """The scale that the rule starts with."""
        return float(getattr(self.scaler.rule, "initial_scale", self.scaler.rule.bounds[0]))

    @property
    def dynamic_growth_steps(self) -> int | None:
        """The rule's `growth_interval`, if it has one."""
        return getattr(self.scaler.rule, "growth_interval", None)

    def refresh_protected(self) -> None:
        """Begins an eager step here, and not where its tape is opened, as far as `protect` goes."""
        self.scaler._protection.take()

    def build(self, var_list: Sequence[Variable]) -> None:
        """Creates the inner optimizer's slots."""
        if is_legacy(self._tfls_inner) or not is_built(self._tfls_inner):
            self._tfls_standard.build(var_list)

    def exclude_from_weight_decay(self, *args: Any, **kwargs: Any) -> None:
        """As on the inner optimizer."""
        self._tfls_inner.exclude_from_weight_decay(*args, **kwargs)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """As on the inner optimizer. `fit` ends with this, so it also warns of a stall."""
        self._tfls_standard.finalize_variable_values(var_list)
        self.scaler._alarm.check()

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Sets `variables`: the inner optimizer's, and then the scaler's if they are given."""
        count, names = len(self._tfls_standard.variables), list(self.scaler.state.by_name)
        if len(weights) not in (count, count + len(names)):
            raise ValueError(
                f"Expected the inner optimizer's {count} values, with or without the scaler's "
                f"{len(names)}, but got {len(weights)}. Is the optimizer built?"
            )
        self._tfls_inner.set_weights(weights[:count])
        self.scaler.state.load(dict(zip(names, map(np.asarray, weights[count:]), strict=False)))

    def save_own_variables(self, store: Store) -> None:
        """Writes the state to a Keras file."""
        entries.save(self._tfls_wrapping, self._tfls_inner, self._tfls_standard, store)

    def load_own_variables(self, store: Store) -> None:
        """Reads the state from a Keras file, which may be from before scaling was added."""
        entries.load(self._tfls_wrapping, self._tfls_inner, self._tfls_standard, store)

    def _note_model(self) -> None:
        """Remembers the model that is taking a step, for a config that is asked for by hand."""
        if self._tfls_model is None:
            model = model_at_work(self._keras.Model)
            self._tfls_model = (lambda: None) if model is None else weakref.ref(model)

    def _added_children(self) -> dict[str, Any]:
        return self._tfls_wrapping.children

    def get_config(self) -> Config:
        """The arguments, with `protect` as positions among the model's variables."""
        keras = self._keras
        model = model_at_work(keras.Model)
        if model is None and self._tfls_model is not None:
            model = self._tfls_model()
        options = {option: getattr(self.scaler, option) for option in _SCALER_OPTIONS}
        add = options["sum_across_workers"]
        return {
            **options,
            "inner_optimizer": keras.optimizers.serialize(self._tfls_inner),
            "rule": self.scaler.rule.to_config(),
            "sum_across_workers": add
            and _Serialized(keras.saving.serialize_keras_object(add), add),
            "protect": entries.positions_of(self._tfls_wrapping.protected(), model),
            "name": self._tfls_name,
        }

    @classmethod
    def from_config(cls, config: Config, custom_objects: dict[str, object] | None = None) -> Any:
        """The inverse of `get_config`. It also takes the built-in wrapper's config."""
        keras, config = cls._keras, dict(config)
        entries.refuse_path_as_rule(config)
        if "loss_scale" in config:
            config["rule"] = _rule_of_v1_config(config.pop("loss_scale"))
            config["inner_optimizer"] = config.pop("optimizer")
        inner = config.pop("inner_optimizer")
        if isinstance(inner, dict):
            # Keras 2's table of optimizers lacks these, which only a top-level config gets round.
            newer = {
                name: getattr(keras.optimizers, name) for name in ("AdamW", "Adafactor", "Lion")
            }
            inner = keras.optimizers.deserialize(dict(inner), {**newer, **(custom_objects or {})})
        if isinstance(add := config.get("sum_across_workers"), _Serialized):
            config["sum_across_workers"] = add.original
        elif add:
            config["sum_across_workers"] = keras.saving.deserialize_keras_object(
                add, custom_objects
            )
        if positions := config.pop("protect", None):
            # The model that is being loaded, or else the one that this is later compiled with.
            loaded = model_at_work(keras.Model)
            config["protect"] = lambda: entries.variables_at(
                positions, model_at_work(keras.Model) if loaded is None else loaded
            )
        # Horovod's subclass takes only keywords, and Keras 2's metaclass would not pass one on.
        return type.__call__(cls, inner_optimizer=inner, **config)
