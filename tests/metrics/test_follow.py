import math
import os
from datetime import UTC, datetime

import pytest

from seatrial import Csv, Evidence, JsonLines, LogPattern, TensorBoard, storage
from seatrial.metrics.events import EventFile
from seatrial.metrics.files import Malformed
from tests.metrics.event_files import event
from tests.metrics.reading import read_source

ROWS = '{"loss": 3, "é": 1}\r\n\n{"loss": 2.5}\r{"loss": NaN}\n'
LOG = "loss: 3\rloss: information\r\nz_loss: 12.5\nloss: nan\n"


def shown(series):
    return {s.label: list(zip(s.steps.tolist(), map(repr, s.values.tolist()), strict=True)) for s in series}


def loss(step, value, time=0):
    return event(step, time, tag="loss", simple_value=value)


def following(source, folder, since=None):
    return source.follow(Evidence(f"{folder}/", since=since), {"loss"})


@pytest.mark.parametrize(
    ("source", "data"),
    [
        (JsonLines("*"), ROWS.encode("utf-8-sig")),
        (LogPattern(r"loss: (?P<loss>[\d.]+)"), LOG.encode()),
        (LogPattern(r"loss: (?P<loss>[\d.]+)", path="tfevents"), LOG.encode()),
        (Csv("*"), b"epoch,loss\r\n1,3\r\n2,nan\r\n"),
        (TensorBoard("."), loss(0, 3) + event(tag="other", simple_value=1) + loss(1, math.inf)),
    ],
    ids=["rows", "log", "log file", "table", "events"],
)
def test_a_file_that_grows_by_bytes_ends_as_judging_reads_it(tmp_path, source, data):
    follower, logs = following(source, tmp_path), {"host-0": f"{tmp_path}/tfevents"}
    for byte in data:
        storage.append(logs["host-0"], bytes([byte]))
        assert follower.advance(logs)
    whole = read_source(source, output=f"{tmp_path}/", logs=logs, since=None).series
    expected = shown(series.without_first(1) for series in whole if series.metric == "loss")
    assert shown(follower.series("loss", 1)) == expected
    assert expected["loss"]


def test_only_new_bytes_are_read_of_an_object_that_is_uploaded_again(gcs, monkeypatch):
    storage.gcs.configure("gs://followed/", lambda: {"token": "anon", "endpoint_url": gcs.url})
    fed, real = [], EventFile.feed
    monkeypatch.setattr(EventFile, "feed", lambda self, url, new: fed.append(new) or real(self, url, new))
    folder, parts = gcs.bucket("followed"), [loss(1, 3) * 20, loss(2, math.nan)]
    follower = following(TensorBoard("."), f"{folder}/run")
    for count in (1, 2):
        storage.write(f"{folder}/run/tfevents", b"".join(parts[:count]))
        assert follower.advance({})
        assert not follower.advance({})
    assert fed == parts
    assert shown(follower.series("loss", 20)) == {"loss": [(2, "nan")]}


def test_a_file_that_is_rewritten_is_not_trusted(tmp_path):
    follower = following(JsonLines("m"), tmp_path)
    (tmp_path / "m").write_text('{"loss": 1}\n')
    follower.advance({})
    (tmp_path / "m").write_text('{"loss": 2}\n{"loss": NaN}\n')
    with pytest.raises(Malformed, match="rewritten"):
        follower.advance({})


def test_a_stale_file_is_passed_over(tmp_path):
    (tmp_path / "m").write_text('{"loss": NaN}\n')
    os.utime(tmp_path / "m", (1e9, 1e9))
    follower = following(JsonLines("m"), tmp_path, datetime.now(UTC))
    assert (follower.advance({}), follower.series("loss", 0)) == (False, [])


def test_a_second_writers_warm_up_is_skipped_before_it_is_known_to_be_one(tmp_path):
    (tmp_path / "tfevents.a").write_bytes(loss(0, math.nan, time=1) + loss(1, 2, time=2))
    (tmp_path / "tfevents.b").write_bytes(loss(0, math.nan, time=3))
    follower = following(TensorBoard("."), tmp_path)
    follower.advance({})
    assert shown(follower.series("loss", 1)) == {"loss": [(1, "2.0")]}
