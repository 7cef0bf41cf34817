"""Loading the optional CUDA library, which is tied to one build of TensorFlow."""

import ctypes
import functools
from pathlib import Path

import numpy as np
import tensorflow as tf

from tf_lossscale.gradients import fused, library, stock
from tf_lossscale.gradients.library import LibraryError

PATH = Path(__file__).with_name("libtfls.cuda.so")


def stamp() -> str:
    """Names the TensorFlow that is running. The build writes it into the library."""
    return f"tfls:tensorflow:{tf.version.VERSION}:{tf.version.GIT_VERSION}:end"


def register(path: Path) -> None:
    """Adds the ops' GPU kernels. A mismatched C++ ABI can crash, so the stamp is read first."""
    if stamp().encode() not in library.read_whole(path):
        raise LibraryError(f"{path} was not built for this TensorFlow, {tf.version.VERSION}")
    library.load()
    library.register(path)
    # Without a kernel TensorFlow would quietly place the op, and so the gradients, on the host.
    has_kernel = ctypes.CDLL(str(path)).TflsHasGpuKernel
    has_kernel.restype = ctypes.c_bool
    if not (has_kernel(b"TflsMeasure") and has_kernel(b"TflsUnscale")):
        raise LibraryError(f"{path} did not register its GPU kernels")


def check_against_twin(device: str) -> None:
    """Raises `LibraryError` unless the fused ops on `device` give what the twin does."""
    values = np.linspace(-900, 700, 20011)
    # A graph and session of its own work inside a trace.
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tensors = [
            tf.compat.v1.placeholder_with_default(tf.cast(sample, dtype), [None])
            for dtype in (tf.float16, tf.bfloat16, tf.float32, tf.float64)
            for sample in (values, values[:0], np.append(values, np.nan), np.array([1, -np.inf]))
        ]
        # Feeding the scale, and one tensor, keeps the ops from being folded on the CPU.
        scale = tf.compat.v1.placeholder(tf.float32, [])
        feeds = {scale: 3000.0, tensors[0]: values}
        with tf.device(device):
            found = fused.measure(tensors), fused.unscale(tensors, scale)
        with tf.device("/CPU:0"):
            expected = stock.measure(tensors), stock.unscale(tensors, scale)
        try:
            results = session.run((tf.nest.flatten(found), tf.nest.flatten(expected)), feeds)
        except tf.errors.OpError as error:
            raise LibraryError(f"the kernel fails on {device} ({error.message})") from error
    if not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(*results, strict=True)):
        raise LibraryError(f"the kernel on {device} disagrees with stock TensorFlow ops")


@functools.cache
def attempt_loading() -> LibraryError | None:
    """Loads the library, once, which opens no GPU. Returns what went wrong."""
    try:
        register(PATH)
    except LibraryError as error:
        return error
    return None


@functools.cache
def attempt() -> LibraryError | None:
    """Loads the library and checks it on every visible GPU, once. Returns what went wrong."""
    if unloaded := attempt_loading():
        return unloaded
    try:
        for index, _ in enumerate(tf.config.get_visible_devices("GPU")):
            check_against_twin(f"/GPU:{index}")
    except LibraryError as error:
        return error
    return None
