import json
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seatrial import storage
from seatrial.engine.logs import LogWriter
from seatrial.records.logs import browser_link, last_lines, read_log, stored_logs, unmasked
from seatrial.spec.events import Output
from seatrial.spec.masking import Masker
from seatrial.storage import gcs as connection
from seatrial.storage.parts import GrowingFile

SECRET = "s3cret"
streams = st.lists(st.sampled_from([b"s3cret", b"s3", b"cret", b"\n", b"x", b"\xff"]), min_size=1).map(
    b"".join
)


def feed(keeper, stream, start, cuts):
    for begin, end in pairwise(sorted({start, len(stream), *(c for c in cuts if start < c < len(stream))})):
        keeper.add(Output(datetime.now(UTC), "host-0", stream[begin:end], str(end)))
        yield


@given(
    streams, st.lists(st.integers(0, 60)), st.lists(st.integers(0, 60)), st.integers(0, 5), st.integers(0, 5)
)
def test_a_takeover_at_any_point_stores_the_whole_log_masked(stream, cuts, other_cuts, checkpoint, death):
    with TemporaryDirectory() as folder:
        first = LogWriter(f"{folder}/out/", f"{folder}/cursors", Masker({"KEY": SECRET}))
        for step, _ in zip(range(death), feed(first, stream, 0, cuts), strict=False):
            # After the checkpoint, bytes are stored and the cursor is not.
            first.flush() if step <= checkpoint else first._store()
        second = LogWriter(f"{folder}/out/", f"{folder}/cursors", Masker({"KEY": SECRET}))
        list(feed(second, stream, int(second.resume().get("host-0", 0)), other_cuts))
        assert second.finish() is None
        assert Path(second.urls["host-0"]).read_bytes() == stream.replace(SECRET.encode(), b"***")
        with patch.object(storage, "CHUNK_BYTES", 2 + death):
            assert b"".join(unmasked(second.urls["host-0"], Masker({"KEY": SECRET}))) == stream


def test_stopping_in_the_middle_of_a_secret_stores_none_of_it(tmp_path):
    first = LogWriter(f"{tmp_path}/out/", f"{tmp_path}/cursors", Masker({"KEY": SECRET}))
    list(feed(first, b"a long line with s3cr", 0, []))
    first.flush()
    second = LogWriter(f"{tmp_path}/out/", f"{tmp_path}/cursors", Masker({"KEY": SECRET}))
    list(feed(second, b"a long line with s3cret\n", int(second.resume().get("host-0", 0)), []))
    second.finish()
    assert Path(second.urls["host-0"]).read_text() == "a long line with ***\n"


def test_an_append_that_lands_and_reports_failure_is_not_doubled(tmp_path, monkeypatch):
    keeper, append = LogWriter(f"{tmp_path}/out/", f"{tmp_path}/cursors", Masker()), storage.append

    def lose_the_reply(url, data):
        append(url, data)
        raise OSError("no reply")

    steps = feed(keeper, b"one\ntwo\n", 0, [4])
    next(steps)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no reply"):
        patch.setattr(storage, "append", lose_the_reply)
        keeper.flush()
    next(steps)
    assert keeper.finish() is None
    assert Path(keeper.urls["host-0"]).read_text() == "one\ntwo\n"


def test_logs_that_cannot_be_stored_are_reported(tmp_path):
    (tmp_path / "out.logs").touch()
    keeper = LogWriter(f"{tmp_path}/out/", f"{tmp_path}/cursors", Masker())
    list(feed(keeper, b"one\n", 0, []))
    assert "not whole" in keeper.finish()


def test_a_secret_of_several_lines_is_masked_as_it_is_and_in_json():
    key = "first-line\nsecond-line\n"
    assert Masker({"KEY": key}).text(f"{key}{json.dumps(key.strip())}") == '***\n***\n"***"'


def test_a_secret_is_masked_where_a_message_cuts_it_short():
    assert (
        Masker({"KEY": "hf_abcdefgh"}).text("bad row 'x hf_abcde… and so on…") == "bad row 'x ***… and so on…"
    )


def test_logs_that_the_script_removed_are_reported(tmp_path):
    keeper = LogWriter(f"{tmp_path}/out/", f"{tmp_path}/cursors", Masker())
    steps = feed(keeper, b"loss 99\nloss 1\n", 0, [8])
    next(steps)
    keeper.flush()
    Path(keeper.urls["host-0"]).unlink()
    next(steps)
    assert "something else changed them" in keeper.finish()


@pytest.fixture(params=["local", "gs"])
def root(request, tmp_path):
    if request.param == "local":
        return f"{tmp_path}/"
    gcs = request.getfixturevalue("gcs")
    connection.configure("gs://b/", lambda: {"token": "anon", "endpoint_url": gcs.url})
    return gcs.bucket("b") + "/"


def test_logs_leave_the_output_empty_and_are_read_while_they_grow(root):
    masker, stream = Masker({"KEY": SECRET}), b"one s3cret\ntwo\nthree s3cret\n"
    for cut in (11, 15, len(stream)):
        writer = LogWriter(f"{root}out/", f"{root}cursors", masker)
        list(feed(writer, stream[:cut], int(writer.resume().get("host-0", 0)), []))
        writer.flush()
        if cut == 11:
            growing = GrowingFile(url := stored_logs(f"{root}out/")["host-0"])
        assert b"".join(growing.chunks(2)).count(b"\n") == 1
    assert storage.find(f"{root}out/") == []
    assert b"".join(read_log(url)) == b"one ***\ntwo\nthree ***\n"
    assert b"".join(unmasked(url, masker)) == stream
    assert (last_lines(url, 2), last_lines(url, 2, max_bytes=4)) == (["two", "three ***"], ["***"])
    assert last_lines(f"{root}absent.log", 2) == []


def test_a_log_of_format_1_opens_and_an_adopted_workload_goes_on_writing_it(root):
    storage.write(url := f"{root}out/logs/host-0.log", b"one\n")
    storage.write(f"{root}cursors", b'{"logs": {"host-0": [4, "4"]}}')
    assert (stored_logs(f"{root}out/"), last_lines(url, 5)) == ({"host-0": url}, ["one"])
    for stream in (b"one\ntwo\n", b"one\ntwo\nthree\n"):
        writer = LogWriter(f"{root}out/", f"{root}cursors", Masker())
        list(feed(writer, stream, int(writer.resume()["host-0"]), []))
        writer.flush()
        assert (writer.urls, b"".join(read_log(url))) == ({"host-0": url}, stream)


def test_a_scripts_own_logs_are_not_taken_for_ours(tmp_path):
    storage.write(f"{tmp_path}/out/logs/train.log", b"its own")
    assert stored_logs(f"{tmp_path}/out/") == {}


def test_a_link_leads_to_a_log_or_to_its_parts():
    assert (
        browser_link("gs://b/s/t/logs/host-0.log") == "https://storage.cloud.google.com/b/s/t/logs/host-0.log"
    )
    assert browser_link("gs://b/s/t.logs/host-0.log").endswith("/storage/browser/b/s/t.logs/host-0.log")


@pytest.mark.parametrize("root", ["gs"], indirect=True)
def test_a_log_of_format_2_opens(root):
    stored = {
        "host-0.log/000000000000000": b"one\n",
        "host-0.log/000000000000004": b"two ***\n",
        "host-0.log.masks/000000000000000": b"8 KEY bytes-quoted\n",
    }
    for name, data in stored.items():
        storage.write(f"{root}run.logs/{name}", data)
    [url] = stored_logs(f"{root}run/").values()
    assert b"".join(unmasked(url, Masker({"KEY": SECRET}))) == b"one\ntwo s3cret\n"
