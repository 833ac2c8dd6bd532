import gzip
import os
from datetime import UTC, datetime

import pytest

from seatrial import Json, JsonLines, storage
from tests.metrics.reading import read_source


@pytest.fixture
def output(tmp_path):
    folder = tmp_path / "odd [1]*"
    (folder / "sub").mkdir(parents=True)
    (folder / "sub/m.jsonl").write_text('{"loss": 1}')
    (folder / "sub/host-0.log").write_text("not JSON")
    return folder


def read(output, path, since=None):
    return read_source(JsonLines(path), output=f"{output}/", logs={}, since=since)


def values(reading):
    assert reading.problem is None
    return {series.label: series.values.tolist() for series in reading.series}


@pytest.mark.parametrize(
    "path", [".", "sub/", "./sub/m.jsonl", "**/*.jsonl", "{output}", "{output}/", "{output}//s*/m.jsonl"]
)
def test_the_output_folder_is_literal_and_the_rest_is_a_glob(output, path):
    assert values(read(output, path.format(output=output))) == {"loss": [1]}


def test_paths_outside_the_output_folder(output, tmp_path):
    (tmp_path / "m.txt").write_text('{"loss": 2}')
    for path in (f"{tmp_path}/m.*", f"file://{tmp_path}/m.txt", "../m.txt"):
        assert values(read(output, path)) == {"loss": [2]}


def test_a_file_of_an_earlier_attempt_is_ignored(output):
    since = datetime(2026, 1, 1, 0, 0, 0, 900_000, UTC)
    os.utime(output / "sub/m.jsonl", (0, since.timestamp() - 0.1))
    reading = read(output, "sub", since)
    assert reading.series == []
    assert reading.looked_in == f"{output}/sub (ignored 1 file last written before this attempt began)"


@pytest.mark.parametrize("lag", [0.01, 0.9], ids=["a kernel tick", "whole seconds"])
def test_a_coarse_clock_does_not_make_a_new_file_stale(output, lag):
    since = datetime(2026, 1, 1, 0, 0, 0, 900_000, UTC)
    os.utime(output / "sub/m.jsonl", (0, round(since.timestamp() - lag, 3)))
    assert values(read(output, "sub", since)) == {"loss": [1]}


def test_files_that_share_a_metric_stay_apart(output):
    (output / "sub/a.jsonl").write_text('{"loss": 9}')
    assert values(read(output, "sub")) == {"loss{file=a.jsonl}": [9], "loss{file=m.jsonl}": [1]}


def test_the_parts_that_maxtext_uploads_are_one_series(output):
    (output / "metrics_step_000000_to_step_000009.txt").write_text('{"loss": 9}')
    (output / "metrics_step_000010_to_step_000019.txt").write_text('{"loss": 2}')
    assert values(read(output, "*.txt")) == {"loss": [9, 2]}


def test_gzipped_files_are_read_and_a_kept_copy_counts_once(output):
    (output / "sub/m.jsonl.gz").write_bytes(gzip.compress(b'{"loss": 1}'))
    (output / "sub/z.jsonl.gz").write_bytes(packed := gzip.compress(b'{"loss": 9}'))
    for path in ("sub", "sub/*.jsonl"):
        assert values(read(output, path)) == {"loss{file=m.jsonl}": [1], "loss{file=z.jsonl}": [9]}
    for damaged in (packed[:-9], b"plain text"):
        (output / "sub/z.jsonl.gz").write_bytes(damaged)
        assert "z.jsonl.gz is cut off, or is not a gzip file" in read(output, "sub").problem


def test_a_folders_json_files_are_for_json_alone_and_our_result_is_for_neither(output):
    (output / "state.json").write_text('{"loss": 5}')
    (output / "result.json").write_text('{\n  "format": 1,\n  "suite": "as format 1 has it", "attempts": 1}')
    assert values(read(output, ".")) == {"loss": [1]}
    assert values(read_source(Json("."), output=f"{output}/", logs={}, since=None)) == {"loss": [5]}


def test_a_writer_of_only_nulls_is_not_hidden_by_one_with_numbers(output):
    (output / "sub/a.jsonl").write_text('{"loss": null, "label": null}')
    reading = read(output, "sub")
    assert list(values(reading)) == ["loss{file=a.jsonl}", "loss{file=m.jsonl}"]
    assert reading.skipped == {"label": "null in every row"}


def test_errors_of_storage_are_raised(output, monkeypatch):
    def unreachable(url):
        raise ConnectionError(url)

    monkeypatch.setattr(storage, "open_file", unreachable)
    with pytest.raises(ConnectionError):
        read(output, "sub")
