import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from itertools import accumulate
from types import SimpleNamespace

import pytest
from google.oauth2.credentials import Credentials

from seatrial import Site, storage
from seatrial.engine.logs import LogWriter
from seatrial.site.block import load_site
from seatrial.spec.events import Output
from seatrial.spec.masking import Masker
from seatrial.storage import gcs as connection
from seatrial.storage import parts


@pytest.fixture
def bucket(gcs):
    connection.configure("gs://b/", lambda: {"token": "anon", "endpoint_url": gcs.url})
    return gcs.bucket("b")


def append(url, *pieces):
    for piece in pieces:
        parts.append({url: parts.Part(parts.size(url), piece)})


def test_write_upload_and_read(bucket, tmp_path):
    url = f"{bucket}/run/file"
    assert (storage.read(url), storage.size(url)) == (None, 0)
    storage.write(url, b"old")
    (tmp_path / "file").write_bytes(b"newer")
    storage.upload(str(tmp_path / "file"), url)
    assert (storage.read(url), storage.size(url)) == (b"newer", 5)


def test_parts_are_joined_from_any_offset_and_never_replaced(gcs, bucket, monkeypatch):
    monkeypatch.setattr(parts, "BATCH_PARTS", 2)
    monkeypatch.setattr(storage, "CHUNK_BYTES", 5)
    append(url := f"{bucket}/run [1] é/log", b"one\n", b"two\n", b"three\n")
    append(f"{url}.masks", b"other")
    assert len([request for request in gcs.requests if not request.startswith("GET")]) == 1 + 4
    for start in (0, 3, 4, 13, 14, 20, -1, -7, -99):
        assert b"".join(parts.chunks(url, start)) == b"one\ntwo\nthree\n"[start:]
    assert parts.sizes(f"{bucket}/run [1] é/") == {url: 14, f"{url}.masks": 5}
    with pytest.raises(FileExistsError):
        parts.append({url: parts.Part(4, b"other")})


def test_a_growing_file_lists_only_its_new_parts(gcs, bucket, monkeypatch):
    listed, objects = [], storage.objects
    monkeypatch.setattr(storage, "objects", lambda *args: listed.append(objects(*args)) or listed[-1])
    growing = parts.GrowingFile(url := f"{bucket}/log")
    assert list(growing.chunks()) == []
    append(url, b"one\n", b"two\n")
    assert b"".join(growing.chunks()) == b"one\ntwo\n"
    assert (list(growing.chunks()), listed[-1]) == ([], [])
    append(url, b"three\n")
    assert next(growing.chunks(2)) == b"th"  # and it stops in the middle of a part
    assert (b"".join(growing.chunks()), len(listed[-1])) == (b"ree\n", 1)


def test_a_part_that_is_missing_or_unreadable_is_an_error(gcs, bucket):
    append(url := f"{bucket}/log", b"one\n", b"two\n", b"three\n")
    gcs.fail(403, "no access", "alt=media")
    with pytest.raises(OSError, match="no access"):
        list(parts.chunks(url))
    storage.remove(storage.find(f"{url}/")[1].url)
    with pytest.raises(OSError, match="lost its part at byte 4"):
        list(parts.chunks(url))


def test_find_takes_globs_and_folders_and_sees_new_files(bucket):
    assert storage.find(f"{bucket}/out/") == []
    for name in ("a/tb/x", "b/tb/deep/y", "b/other"):
        storage.write(f"{bucket}/out/{name}", b"1")
    found = storage.find(f"{bucket}/out/*/tb")
    assert [file.url for file in found] == [f"{bucket}/out/a/tb/x", f"{bucket}/out/b/tb/deep/y"]
    assert found[0].modified.tzinfo


def test_a_page_is_served_as_one(bucket):
    storage.write(f"{bucket}/report.html", b"<p>")
    assert connection.filesystem("gs://b/").info(f"{bucket}/report.html")["contentType"] == "text/html"


def test_trouble_is_an_os_error(bucket):
    with pytest.raises(OSError, match="no-such-bucket"):
        storage.write("gs://no-such-bucket/file", b"1")
    with pytest.raises(OSError, match="use a local path, gs:// or s3://"):
        storage.read("az://bucket/file")


def test_a_bad_request_is_an_os_error_and_the_readers_own_error_is_not(gcs, bucket):
    gcs.fail(400, "the name is invalid")
    with pytest.raises(OSError, match="the name is invalid"):
        storage.write(f"{bucket}/file", b"1")
    storage.write(f"{bucket}/file", b"one")
    with pytest.raises(ValueError, match="one"), storage.open_file(f"{bucket}/file") as file:
        int(file.read())


@pytest.fixture
def no_pauses(monkeypatch):
    """Between gcsfs's tries."""
    monkeypatch.setattr("gcsfs.retry.asyncio", SimpleNamespace(sleep=lambda _: asyncio.sleep(0)))


def test_a_part_whose_reply_is_lost_lands_once(gcs, bucket, no_pauses):
    writer = LogWriter(f"{bucket}/out/", f"{bucket}/cursors", Masker())
    for host in range(3):
        writer.add(Output(datetime.now(UTC), f"host-{host}", b"one\n", "4"))
    gcs.lose_reply("uploadType")
    assert "not whole" in writer.finish()
    with suppress(FileExistsError):  # an upload that was given up may land late
        writer.flush()
    assert writer.finish() is None
    assert [b"".join(parts.chunks(url)) for url in writer.urls.values()] == [b"one\n"] * 3


def test_a_log_that_grows_replaces_no_object(gcs, bucket):
    """Under soft delete, a bucket bills for each object that was replaced."""
    writer, before = LogWriter(f"{bucket}/out/", f"{bucket}/cursors", Masker()), {}
    for number in (1, 2, 3):
        writer.add(Output(datetime.now(UTC), "host-0", b"one\n", str(4 * number)))
        writer.flush()
        stored = gcs.read_all("b", prefix="out")
        assert before.items() <= stored.items() and b"".join(stored.values()) == b"one\n" * number
        before = stored


def test_the_last_parts_of_all_hosts_are_sent_at_once(bucket, monkeypatch):
    """The workload's delete waits for them."""
    filesystem, steps = connection.filesystem("gs://b/"), []
    request = filesystem._request

    async def counted(*args, **options):
        steps.append(1)
        try:
            return await request(*args, **options)
        finally:
            steps.append(-1)

    monkeypatch.setattr(filesystem, "_request", counted)
    writer = LogWriter(f"{bucket}/out/", f"{bucket}/cursors", Masker())
    for host in range(64):
        writer.add(Output(datetime.now(UTC), f"host-{host}", b"one\n", "4"))
    assert writer.finish() is None
    at_once, in_all = max(accumulate(steps)), steps.count(1)
    assert (at_once, in_all) == (64, 64)


def test_a_reader_fetches_no_further_ahead_than_a_block(gcs, bucket):
    storage.write(f"{bucket}/log", bytes(12 << 20))
    with storage.open_file(f"{bucket}/log") as file:
        file.read(1 << 20)
        assert len(file.cache.cache) <= 6 << 20
    assert sum("alt=media" in request for request in gcs.requests) == 1


@pytest.mark.parametrize("pattern", ["out", "out/", "out/**"])
def test_folders_inside_a_folder_are_not_listed_again(gcs, bucket, pattern):
    urls = [f"{bucket}/out/{n}/deep/file" for n in range(5)]
    for url in [*urls, f"{bucket}/outside"]:
        storage.write(url, b"1")
    gcs.requests.clear()
    assert [file.url for file in storage.find(f"{bucket}/{pattern}")] == urls
    assert len(gcs.requests) <= 2
    assert [file.url for file in storage.find(urls[0])] == urls[:1]


async def test_each_site_in_a_process_keeps_its_own_credentials(gcs, tmp_path, monkeypatch):
    monkeypatch.setattr(Site, "_google_credentials", lambda site: Credentials(token=site.name))
    bucket, other = gcs.bucket("b"), gcs.bucket("other")

    async def load(name, output):
        fields = {"name": name, "output": output, "endpoints": {"storage.googleapis.com": gcs.url}}
        (file := tmp_path / f"{name}.py").write_text(f"from seatrial import Site\nsite = Site(**{fields!r})")
        await load_site(str(file))

    async def token_for(url):
        await asyncio.to_thread(storage.write, url, b"1")
        return gcs.tokens[-1]

    await load("prod", f"{bucket}/")
    await asyncio.create_task(load("dev", f"{bucket}/dev"))  # as a flow of its own would
    urls = [f"{bucket}/file", f"{bucket}/dev/file", f"{other}/file"]
    assert [await token_for(url) for url in urls] == ["Bearer prod", "Bearer dev", "Bearer prod"]
