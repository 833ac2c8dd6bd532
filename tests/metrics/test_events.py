import json

import pytest

from seatrial import TensorBoard
from tests.metrics.event_files import SCALARS, event, record
from tests.metrics.reading import read_source


def write(folder, losses, name="a", time=0):
    folder.mkdir(exist_ok=True)
    path = folder / f"events.out.tfevents.{name}"
    path.write_bytes(b"".join(event(s, time + s, tag="loss", simple_value=v) for s, v in losses.items()))
    return path


def read(folder, path="."):
    return read_source(TensorBoard(path), output=f"{folder}/", logs={}, since=None)


def values(reading):
    assert reading.problem is None
    return {series.label: series.values.tolist() for series in reading.series}


def test_every_sample_run_reads_as_tensorboard_reads_it(shared):
    runs = json.loads((shared / "data/events/expected.json").read_text())["runs"]
    assert len(runs) >= 7
    for name, run in runs.items():
        reading = read(shared / "data/events", name)
        found = {
            series.label: list(zip(series.steps.tolist(), map(repr, series.values.tolist()), strict=True))
            for series in reading.series
        }
        expected = {tag: [(s, repr(float(v))) for s, v in points] for tag, points in run["scalars"].items()}
        assert found == expected, name
        assert reading.texts == {tag: points[-1][1] for tag, points in run["text"].items()}


def test_runs_that_share_a_tag_stay_apart(tmp_path):
    write(tmp_path / "eval", {0: 9})
    write(tmp_path / "train", {0: 1})
    assert values(read(tmp_path)) == {"loss{run=eval}": [9], "loss{run=train}": [1]}
    assert values(read(tmp_path, "tr*")) == {"loss": [1]}


def test_a_restart_continues_the_series_whatever_its_file_is_called(tmp_path):
    write(tmp_path, {0: 3, 1: 2}, name="z")
    write(tmp_path, {1: 8}, name="a", time=100)
    assert values(read(tmp_path)) == {"loss": [3, 2, 8]}


def test_hosts_that_write_to_one_folder_at_once_stay_apart(tmp_path):
    write(tmp_path, {0: 3, 5: 9}, name="a")
    write(tmp_path, {0: 3, 5: 1}, name="b", time=1)
    assert values(read(tmp_path)) == {
        "loss{run=events.out.tfevents.a}": [3, 9],
        "loss{run=events.out.tfevents.b}": [3, 1],
    }


def test_a_file_cut_anywhere_in_its_last_record_keeps_the_rest(tmp_path):
    kept = write(tmp_path, {1: 3}).stat().st_size
    path = write(tmp_path, {1: 3, 2: 2})
    data = path.read_bytes()
    for length in range(kept + 1, len(data)):
        path.write_bytes(data[:length])
        reading = read(tmp_path)
        assert values(reading) == {"loss": [3]}
        assert "cut off" in reading.looked_in


def test_any_damaged_byte_is_reported(tmp_path):
    path = write(tmp_path, {1: 3, 2: 2})
    data = path.read_bytes()
    for index in range(len(data)):
        path.write_bytes(data[:index] + bytes([data[index] ^ 0x10]) + data[index + 1 :])
        assert f"{path}, record {1 + index * 2 // len(data)}: its checksum is wrong" in read(tmp_path).problem


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (record(b"\xff\xff\xff"), "record 1"),
        (event(tag="t", metadata=SCALARS, tensor={"dtype": 1, "float_val": [1, 2]}), "exactly one number"),
        (event(tag="t", metadata=SCALARS, tensor={"dtype": 8}), "dtype 8"),
    ],
)
def test_a_record_that_makes_no_sense_is_reported(tmp_path, data, cause):
    (tmp_path / "events.out.tfevents.1").write_bytes(data)
    assert cause in read(tmp_path).problem


def test_other_files_are_passed_over(tmp_path):
    (tmp_path / "events.out.tfevents.1.profile-empty").write_text("not events at all")
    (tmp_path / "result.json").write_text("{}")
    reading = read(tmp_path)
    assert (values(reading), reading.looked_in) == ({}, f"{tmp_path}/ (no event file)")
