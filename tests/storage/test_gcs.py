import pytest

from seatrial import storage
from seatrial.storage import gcs as connection


@pytest.fixture
def bucket(gcs):
    connection.configure(lambda: {"token": "anon", "endpoint_url": gcs.url})
    return gcs.bucket("b")


def test_write_append_and_read(bucket):
    url = f"{bucket}/run/logs/host-0.log"
    assert (storage.read(url), storage.size(url), storage.tail(url, 1)) == (None, 0, [])
    for line in (b"one\n", b"two\n", b"three\n"):
        storage.append(url, line)
    assert b"".join(storage.chunks(url)) == b"one\ntwo\nthree\n"
    assert storage.tail(url, 5, max_bytes=6) == ["three"]
    assert [file.url for file in storage.find(f"{bucket}/run/logs/")] == [url]
    storage.write(url, b"new")
    assert storage.read(url) == b"new"


def test_find_takes_globs_and_folders_and_sees_new_files(bucket):
    assert storage.find(f"{bucket}/out/") == []
    for name in ("a/tb/x", "b/tb/deep/y", "b/other"):
        storage.write(f"{bucket}/out/{name}", b"1")
    found = storage.find(f"{bucket}/out/*/tb")
    assert [file.url for file in found] == [f"{bucket}/out/a/tb/x", f"{bucket}/out/b/tb/deep/y"]
    assert found[0].modified.tzinfo


def test_a_page_is_served_as_one(bucket):
    storage.write(f"{bucket}/report.html", b"<p>")
    assert connection.filesystem().info(f"{bucket}/report.html")["contentType"] == "text/html"


def test_trouble_is_an_os_error(bucket):
    with pytest.raises(OSError, match="no-such-bucket"):
        storage.write("gs://no-such-bucket/file", b"1")
    with pytest.raises(OSError, match="use a local path or gs://"):
        storage.read("s3://bucket/file")
