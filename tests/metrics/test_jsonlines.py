import math

import pytest

from seatrial import JsonLines
from seatrial.metrics import files
from tests.metrics.reading import read_source

CLEAN = '{"loss": 2.5, "step": 4.0, "run_name": "7"}\n{"loss": 1.5, "step": 5.0, "run_name": "7"}\n'


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "m.jsonl").write_bytes(text.encode(encoding))
        return read_source(JsonLines("m.jsonl"), output=f"{tmp_path}/", logs={}, since=None)

    return read


def found(reading):
    assert reading.problem is None
    return {s.label: list(zip(s.steps.tolist(), s.values.tolist(), strict=True)) for s in reading.series}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("{", "\ufeff{"), "utf-8"),
        (CLEAN.replace("\n", " \r\n\r\n"), "utf-8"),
        (CLEAN.replace("\n", "\r").strip(), "utf-8"),
        (CLEAN.replace("step", "Step").replace("2.5", '"2.5"'), "utf-8"),
        (CLEAN.replace("}", ', "note": "fine", "shape": [1, 2]}'), "utf-8"),
    ],
)
def test_flat_rows_read_the_same_however_they_were_saved(read, text, encoding):
    assert found(read(text, encoding)) == {"loss": [(4, 2.5), (5, 1.5)]}


def test_xlml_rows_keep_their_dimensions(read):
    text = """
        {"metrics": {"ms": 3}, "dimensions": {"model": "a", "batch": 8}}
        {"metrics": {"ms": 9, "mfu": 1}, "dimensions": {"model": "b", "batch": 8}}
        {"metrics": {"ms": 4, "mfu": 0.5}, "dimensions": {"batch": 8, "model": "a"}}
    """
    assert found(read(text)) == {
        "ms{batch=8,model=a}": [(0, 3), (1, 4)],
        "ms{batch=8,model=b}": [(0, 9)],
        "mfu{batch=8,model=a}": [(0, 0.5)],
        "mfu{batch=8,model=b}": [(0, 1)],
    }


def test_dimensions_that_look_the_same_are_one_series(read):
    text = r"""
        {"metrics": {"ms": 3}, "dimensions": {"model": "caf\u00e9 a", "batch": 8}}
        {"metrics": {"ms ": 9}, "dimensions": {"model": " cafe\u0301\u00a0a ", "batch": 8.0}}
    """
    assert found(read(text)) == {"ms{batch=8,model=caf\u00e9 a}": [(0, 3), (1, 9)]}


def test_two_runs_in_one_file_stay_apart(read):
    text = '{"loss": 9, "run_name": "a"}\n{"loss": 1, "run_name": "b"}'
    assert found(read(text)) == {"loss{run_name=a}": [(0, 9)], "loss{run_name=b}": [(0, 1)]}


@pytest.mark.parametrize("value", ["NaN", "null", '"nan"', "-Infinity", '"inf"', "1e999", "9" * 400])
def test_a_last_value_that_is_not_finite_is_kept(read, value):
    [series] = read(f'{{"loss": 1}}\n{{"loss": {value}}}').series
    assert not math.isfinite(series.values[1])


def test_a_label_that_is_sometimes_null_is_no_metric(read):
    assert list(
        found(read('{"step": 1, "loss": 1, "error": null}\n{"step": 2, "loss": 2, "error": "slow"}'))
    ) == ["loss"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"loss": 1.', "is not JSON"),
        ('{"loss": 1}{"loss": 2}', "one whole JSON object"),
        ("[1]", "is not an object"),
        ('{"loss": "N/A"}', "a number in one row and 'N/A' in another"),
        ('{"loss": [9]}', "a number in one row"),
        ('{"loss": 9, "loss": 1}', "comes twice"),
        ('{"loss": 1, "step": 1.5}', "not a whole number"),
        ('{"loss": 1, "step": NaN}', "not a whole number"),
        ('{"loss": 1, "step": "end"}', "not a number"),
        ('{"metrics": {"loss": "1,5"}, "dimensions": {}}', "write a number"),
        ('{"metric": {"loss": 1}, "dimensions": {}}', "write such a row as"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(" " * files.MAX_LINE + "{}", "it is over", id="long"),
    ],
)
def test_a_bad_line_is_reported_with_its_number(read, line, cause):
    reading = read(f'{{"loss": 1}}\n\n{line}')
    assert "m.jsonl, line 3: " in reading.problem
    assert cause in reading.problem
    assert reading.series == []


def test_too_many_series_are_refused(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_SERIES", 2)
    assert "over 2 series" in read('{"a": 1, "b": 1, "c": 1}').problem


def test_real_maxtext(read, shared):
    loss = found(read((shared / "data/maxtext/passed.jsonl").read_text()))["learning/loss"]
    assert (len(loss), loss[-1]) == (60, (59, pytest.approx(0.0203, abs=1e-4)))
