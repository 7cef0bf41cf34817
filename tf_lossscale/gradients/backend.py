"""The choice between the fused op and its stock twin."""

import dataclasses
import functools
import os
import warnings
from types import ModuleType

import tensorflow as tf

from tf_lossscale._tf.contexts import in_save_context, in_xla_context
from tf_lossscale.gradients import compiled, fused, gpu_library, library, stock
from tf_lossscale.gradients.library import LibraryError

_REINSTALL = "Reinstall tf-lossscale on Linux with a C++17 compiler to get it."
_BUILD_FOR_GPU = "Build it with `make -C kernels gpu` in the source of tf-lossscale."
_UNCHECKED = (
    "checking the GPU kernel would open every GPU before your Session does. Check it with "
    "`tf-lossscale doctor`, then set TF_LOSSSCALE_BACKEND=fused."
)


@dataclasses.dataclass(frozen=True)
class Description:
    """What runs here, and why.

    Attributes:
        backend: "fused" or "stock".
        reason: Why, as a phrase.
        instruction_set: What the CPU kernel uses, or None if it cannot be loaded.
        gpu_library: The state of the optional CUDA library, as a phrase.
    """

    backend: str
    reason: str
    instruction_set: str | None
    gpu_library: str


def _requested() -> str:
    given = os.environ.get("TF_LOSSSCALE_BACKEND", "")
    name = given.strip().lower() or "auto"
    if name not in ("auto", "fused", "stock"):
        raise ValueError(f"TF_LOSSSCALE_BACKEND is {given!r}. Set it to auto, fused or stock.")
    return name


def _accelerators() -> set[str]:
    return {device.device_type for device in tf.config.get_visible_devices()} - {"CPU"}


def _twin() -> ModuleType:
    # A plug-in's GPU, such as Apple's, has no XLA.
    return compiled if "GPU" in _accelerators() and tf.test.is_built_with_gpu_support() else stock


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _for_a_session() -> bool:
    return not tf.compat.v1.executing_eagerly_outside_functions()


def _attempt_on_gpu() -> LibraryError | None:
    # The check opens the GPUs, and in TensorFlow 1 that is for the user's Session to do.
    return gpu_library.attempt_loading() if _for_a_session() else gpu_library.attempt()


def _obstacle() -> tuple[str, bool] | None:
    """What keeps the fused op from running, and whether that is a fault worth a warning."""
    accelerators = _accelerators()
    if others := accelerators - {"GPU"}:
        return f"the fused kernel does not run on a {min(others)}.", False
    if isinstance(error := library.attempt(), LibraryError):
        return f"the fused kernel is unavailable: {error}. {_REINSTALL}", True
    if not accelerators:
        return None
    if gpu_error := _attempt_on_gpu():
        problem = f"a GPU is visible but its kernel is unavailable: {gpu_error}. {_BUILD_FOR_GPU}"
        return problem, gpu_library.PATH.exists()
    if _for_a_session() and _requested() != "fused":
        return _UNCHECKED, True
    return None


def _choose() -> tuple[ModuleType, str]:
    requested = _requested()
    if in_xla_context():
        return stock, "XLA compiles only stock ops"
    if in_save_context():
        return stock, "a SavedModel must load without tf_lossscale"
    if requested == "stock":
        return _twin(), "TF_LOSSSCALE_BACKEND is stock"
    obstacle = _obstacle()
    if obstacle is None:
        return fused, "the fused kernel loaded"
    reason, is_fault = obstacle
    if requested == "fused":
        raise LibraryError(f"TF_LOSSSCALE_BACKEND is fused, but {reason}")
    if is_fault:
        _warn_once(f"tf_lossscale uses slower stock ops, with the same results, because {reason}")
    return _twin(), reason


def implementation() -> ModuleType:
    """The module whose `measure` and `unscale` suit the ops being made now."""
    return _choose()[0]


@tf.autograph.experimental.do_not_convert
def backend() -> str:
    """What runs here: "fused" or "stock".

    Stock ops run under XLA, while a SavedModel is being written, on an accelerator without a
    kernel, and where the kernel cannot load. `TF_LOSSSCALE_BACKEND=stock` asks for them always;
    `TF_LOSSSCALE_BACKEND=fused` makes the last two cases an error.
    """
    return "fused" if implementation() is fused else "stock"


def _gpu_library_state() -> str:
    if not gpu_library.PATH.exists():
        return "not built"
    if "GPU" not in _accelerators():
        return "built, but no GPU is visible"
    if error := _attempt_on_gpu():
        return f"unusable: {error}"
    return "loaded, but not checked" if _for_a_session() else "loaded and checked"


def describe() -> Description:
    """The choice with its reason, for diagnosis."""
    cpu = library.attempt()
    instruction_set = None if isinstance(cpu, LibraryError) else cpu.instruction_set()
    return Description(backend(), _choose()[1], instruction_set, _gpu_library_state())
