"""The choice of backend, and libraries that must not be loaded."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import tensorflow as tf
from absl.testing import parameterized
from gradient_cases import op_types, run_python

import tf_lossscale
from tf_lossscale.gradients import backend, fused, gpu_library, library
from tf_lossscale.gradients.measure import check_gradients, unscale_gradients

WITHOUT_KERNEL = """
import json, os, warnings
import tensorflow as tf
from tf_lossscale.gradients import backend, library, measure

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        (unscaled,), stats = measure.unscale_gradients([tf.constant([2.0, -6.0])], 2.0)
    name = backend.backend()
os.environ["TF_LOSSSCALE_BACKEND"] = "fused"
try:
    error = backend.backend()
except library.LibraryError as raised:
    error = str(raised)
ours = [str(warning.message) for warning in caught if "tf_lossscale" in warning.filename]
print(json.dumps([name, unscaled.numpy().tolist(), float(stats.amax), ours, error]))
"""

# Limits only rise from one case to the next, since helper threads never end.
THREADS = """
import glob
import tensorflow as tf
from tf_lossscale.gradients import backend, fused

def helpers():
    names = [open(path).read().strip() for path in glob.glob("/proc/self/task/*/comm")]
    return names.count("tfls_helper")

tf.config.threading.set_intra_op_parallelism_threads(1)
fused.measure([tf.ones([8_000_000])])
print(backend.describe().instruction_set, helpers())
for threads in (1, 3):
    config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=threads, device_count={"CPU": 1})
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        size = tf.compat.v1.placeholder(tf.int32, [1])
        amax = fused.library.load().measure([tf.ones(size)], threads=6)
        for _ in range(20):
            session.run(amax, {size: [8_000_000]})
    print(helpers())
"""


def traced_ops(**options):
    step = tf.function(lambda g: (unscale_gradients([g], 2.0), check_gradients([g])), **options)
    return op_types(step.get_concrete_function(tf.ones([3])).graph.as_graph_def())


class BackendTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        library.load()  # Some tests put a mock in the loader's place, and a failure is remembered.
        self.enter_context(mock.patch.dict(os.environ, TF_LOSSSCALE_BACKEND="auto"))
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))

    def pretend_visible(self, kind):
        devices = [tf.config.PhysicalDevice(f"/physical_device:{k}:0", k) for k in ("CPU", kind)]
        self.enter_context(mock.patch.object(tf.config, "get_visible_devices", lambda *_: devices))
        self.enter_context(mock.patch.object(gpu_library, "PATH", self.folder / "cuda.so"))
        for attempt in (gpu_library.attempt, gpu_library.attempt_loading):
            attempt.cache_clear()
            self.addCleanup(attempt.cache_clear)

    def test_the_fused_kernel_loads_and_is_chosen(self):
        description = backend.describe()
        self.assertEqual(description.backend, "fused", description.reason)
        self.assertIn(description.instruction_set, library.load().instruction_sets())
        self.assertContainsSubset(["TflsMeasure", "TflsUnscale"], traced_ops())

    @parameterized.parameters(("stock", False), ("auto", True), ("fused", True))
    def test_stock_ops_on_request_and_under_xla(self, requested, jit_compile):
        os.environ["TF_LOSSSCALE_BACKEND"] = requested
        self.assertNotIn("Tfls", " ".join(traced_ops(jit_compile=jit_compile)))

    def test_an_export_names_none_of_our_ops(self):
        module = tf.Module()
        signature = [tf.TensorSpec([None])]
        module.amax = tf.function(lambda g: check_gradients([g]).amax, input_signature=signature)
        self.assertEqual(module.amax([-2.0]), 2)
        tf.saved_model.save(module, str(self.folder))
        self.assertNotIn(b"Tfls", (self.folder / "saved_model.pb").read_bytes())

    def test_bad_settings_are_refused(self):
        os.environ["TF_LOSSSCALE_BACKEND"] = "fast"
        with self.assertRaisesRegex(ValueError, "'fast'. Set it to auto, fused or stock"):
            backend.backend()
        with self.assertRaisesRegex(ValueError, "'mmx' cannot run here.*portable"):
            library.load().use_instruction_set("mmx")

    @parameterized.parameters("GPU", "TPU")
    def test_an_accelerator_without_a_kernel_gets_stock_ops(self, kind):
        self.pretend_visible(kind)
        self.enter_context(mock.patch.object(tf.test, "is_built_with_gpu_support", lambda: True))
        types = traced_ops()
        self.assertNotIn("Tfls", " ".join(types))
        self.assertEqual("PartitionedCall" in types, kind == "GPU")
        self.assertIn(kind, backend.describe().reason)
        os.environ["TF_LOSSSCALE_BACKEND"] = "fused"
        with self.assertRaisesRegex(library.LibraryError, f"is fused, but .*{kind}"):
            backend.backend()

    def test_a_gpu_library_for_another_tensorflow_is_never_loaded(self):
        self.pretend_visible("GPU")
        other = gpu_library.stamp().replace(tf.version.VERSION, "2.14.0")
        gpu_library.PATH.write_bytes(library.PATH.read_bytes() + other.encode())
        load = self.enter_context(mock.patch.object(tf, "load_op_library"))
        with self.assertWarnsRegex(RuntimeWarning, "was not built for this TensorFlow"):
            self.assertEqual(backend.backend(), "stock")
        load.assert_not_called()

    def test_a_sessions_graph_uses_the_gpu_kernel_only_on_request_and_never_runs_it(self):
        self.pretend_visible("GPU")
        self.enter_context(mock.patch.object(gpu_library, "register"))
        check = self.enter_context(mock.patch.object(gpu_library, "check_against_twin"))
        with tf.Graph().as_default():
            with self.assertWarnsRegex(RuntimeWarning, "would open every GPU.*BACKEND=fused"):
                self.assertEqual(backend.backend(), "stock")
            os.environ["TF_LOSSSCALE_BACKEND"] = "fused"
            self.assertEqual(backend.backend(), "fused")
        check.assert_not_called()
        self.assertEqual(backend.backend(), "fused")
        check.assert_any_call("/GPU:0")

    def test_the_first_use_check_passes_a_right_kernel_and_catches_a_wrong_one(self):
        tf.function(lambda: gpu_library.check_against_twin("/CPU:0"), autograph=False)()
        right = fused.unscale
        wrong = mock.patch.object(fused, "unscale", lambda x, scale: right(x, scale + 0.001))
        with wrong, self.assertRaisesRegex(library.LibraryError, "disagrees"):
            gpu_library.check_against_twin("/CPU:0")

    @parameterized.parameters(("cannot be read", None), ("is truncated", 9000))
    def test_a_broken_library_gives_one_warning_and_the_same_numbers(self, fault, kept_bytes):
        package = self.folder / "tf_lossscale"
        shutil.copytree(Path(tf_lossscale.__file__).parent, package)
        copy = package / "gradients" / library.PATH.name
        if kept_bytes is None:
            copy.unlink()
        else:
            os.truncate(copy, kept_bytes)
        output = run_python(WITHOUT_KERNEL, PYTHONPATH=str(self.folder))
        name, unscaled, amax, warnings, error = json.loads(output)
        self.assertEqual((name, unscaled, amax), ("stock", [1, -3], 3))
        self.assertLen(warnings, 1)
        self.assertIn(fault, warnings[0])
        self.assertRegex(error, f"is fused, but .*{fault}")

    def test_thread_and_instruction_set_settings_are_obeyed(self):
        output = run_python(THREADS, TF_LOSSSCALE_ISA="portable", TF_NUM_INTRAOP_THREADS="5")
        self.assertEqual(output.split(), ["portable", "0", "0", "2"])
