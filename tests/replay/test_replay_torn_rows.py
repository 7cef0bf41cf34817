"""A row that was cut short costs that row alone."""

import warnings

import pytest

import tf_lossscale as tfls
from tf_lossscale.replay import read_trace

_HEADER = "step,scale,amax,outcome\n"
_START = _HEADER + "11,32768,0.5,applied\n"
_ROWS = ["12,32768,1.2345e-05,applied", "12,32768,nan,non_finite_loss"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.csv"


@pytest.fixture(scope="module")
def scaler():
    scaler = tfls.LossScaler()
    scaler.update(tfls.GradientStats.from_amax(0.25))
    return scaler


def _amaxes(path, torn_line=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        amaxes = read_trace(path).amax.tolist()
    expected = [] if torn_line is None else [f"{path}: left out the row at line {torn_line}"]
    assert [str(one.message).partition(", as cut")[0] for one in caught] == expected
    return amaxes


@pytest.mark.parametrize("row", _ROWS)
@pytest.mark.parametrize("zeros", ["", "\0" * 9], ids=["kill", "power cut"])
def test_a_cut_at_any_byte_before_and_after_the_run_goes_on(path, scaler, row, zeros):
    for cut in range(1, len(row)):
        path.write_text(_START + row[:cut] + zeros)
        assert _amaxes(path, torn_line=3) == [0.5]
        tfls.TraceWriter(path).write(scaler)
        assert _amaxes(path, torn_line=3) == [0.5, 0.25]


def test_a_row_that_lacks_only_its_line_break_is_whole(path, scaler):
    path.write_text(_START + _ROWS[0])
    assert _amaxes(path) == [0.5, 1.2345e-05]
    tfls.TraceWriter(path).write(scaler)
    assert _amaxes(path) == [0.5, 1.2345e-05, 0.25]


def test_a_writer_that_outlives_a_failed_write_starts_a_new_row(path, scaler):
    writer = tfls.TraceWriter(path)
    path.write_text(_START + "1")
    writer.write(scaler)
    assert _amaxes(path, torn_line=3) == [0.5, 0.25]


def test_a_torn_header_is_completed(path, scaler):
    for cut in range(len(_HEADER) + 1):
        path.write_text(_HEADER[:cut])
        tfls.TraceWriter(path).write(scaler)
        assert path.read_text() == _HEADER + "1,32768,0.25,applied\n"


def test_a_last_number_is_never_read_short(path):
    row = "2,1.2345e-05"
    for cut in range(1, len(row) + 1):
        path.write_text("step,amax\n1,0.5\n" + row[:cut])
        assert _amaxes(path, torn_line=3) == [0.5]


def test_a_torn_row_is_known_after_a_spreadsheet_padded_it(path):
    path.write_text("Step;Scale;Amax;Outcome\n1;8;0,5;applied\n2;8;0;\n3;8;0,25;applied\n")
    assert _amaxes(path, torn_line=3) == [0.5, 0.25]


def test_an_outcome_column_that_nobody_filled_in_tears_nothing(path):
    path.write_text(_HEADER + "1,8,0.5,\n2,8,0.25,\n")
    assert _amaxes(path) == [0.5, 0.25]


def test_many_torn_rows_get_one_short_warning(path):
    path.write_text(_START + "12,327\n" * 1000)
    with pytest.warns(UserWarning, match="1000 rows, at lines 3, 4") as caught:
        assert read_trace(path).amax.tolist() == [0.5]
    (warning,) = caught
    assert len(str(warning.message)) < 300 + len(str(path))


def test_a_trace_with_no_whole_row_says_why_it_is_empty(path):
    path.write_text("amax\n0.5")
    with pytest.raises(ValueError, match=r"no steps .* line 2, as cut short.* line break"):
        read_trace(path)
