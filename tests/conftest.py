"""Process-wide set-up, which has to happen before TensorFlow starts."""

import gc
import itertools
import os
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Test modules import shared helpers from this folder.
sys.path.insert(0, str(Path(__file__).parent))

pytest_plugins = ["selection"]


def pytest_sessionstart(session):
    # The process that only hands tests to workers is spared the import.
    if session.config.pluginmanager.has_plugin("dsession"):
        return
    gc.disable()
    import tensorflow as tf

    if tf.__version__.startswith(("2.16.", "2.17.")):
        # Their XLA drops a cast to float16 and back on a CPU, and tests look for its rounding.
        os.environ.setdefault("XLA_FLAGS", "--xla_disable_hlo_passes=simplify-fp-conversions")
    # Two logical CPUs stand in for two accelerators under tf.distribute.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    # Every MirroredStrategy numbers its collectives alike, and the process remembers their shapes.
    key_bases = itertools.count(step=1000)
    tf.distribute.MirroredStrategy._collective_key_base = property(lambda _: next(key_bases))


def pytest_collection_finish():
    # Half a million imported objects never die, and each full collection would visit them all.
    gc.freeze()
    gc.enable()
