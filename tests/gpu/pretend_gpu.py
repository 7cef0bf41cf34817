"""Has the library choose its ops as it would beside a GPU. They still run on the CPU."""

import contextlib
import os
from unittest import mock

import tensorflow as tf

from tf_lossscale.gradients import backend, gpu_library
from tf_lossscale.gradients.library import LibraryError

#: An NVIDIA GPU gets the compiled twin. A plug-in's gets the uncompiled one, as exports do.
KINDS = ("cuda", "plug_in")


@contextlib.contextmanager
def visible(kind="cuda"):
    with (
        mock.patch.dict(os.environ, TF_LOSSSCALE_BACKEND="auto"),
        mock.patch.object(backend, "_accelerators", lambda: {"GPU"}),
        mock.patch.object(backend, "_attempt_on_gpu", lambda: LibraryError("it is not built")),
        mock.patch.object(gpu_library, "PATH", gpu_library.PATH.with_name("absent.so")),
        mock.patch.object(tf.test, "is_built_with_gpu_support", lambda: kind == "cuda"),
    ):
        yield
