"""The field cases, through every entry point, on the ops that a GPU gets.

The rows that turn on measuring and unscaling always run. `TFLS_EVERY_ROW=1` adds the others.
"""

import os
import sys
from pathlib import Path

import pretend_gpu
import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "field_cases"))

import test_field_cases as suite
from test_field_cases import make, pytest_generate_tests, pytestmark, server, successor  # noqa: F401

from tf_lossscale.gradients import backend, compiled

ROWS = [
    "test_report_names_the_bad_variables_after_clean_steps",
    "test_gradient_penalty_matches_float32",
    "test_traced_function_is_called_from_a_compiled_one",
    "test_a_million_large_float16_values_are_finite",
    "test_assorted_gradients_keep_their_order_and_sparsity",
    "test_overflow_leaves_adamw_bit_identical",
]
# One is about the CPU's library. The other compares with a new process, which pretends nothing.
_NOT_ON_A_GPU = (
    "test_unusable_library_warns_once_and_changes_no_number",
    "test_23_steps_and_27_in_a_new_process_equal_50",
)
if os.environ.get("TFLS_EVERY_ROW") == "1":
    ROWS = [row for row in vars(suite) if row.startswith("test_") and row not in _NOT_ON_A_GPU]
globals().update({row: getattr(suite, row) for row in ROWS})


@pytest.fixture(autouse=True)
def _gpu():
    with pretend_gpu.visible():
        assert backend.implementation() is compiled
        yield
