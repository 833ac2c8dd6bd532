import os
from datetime import UTC, datetime
from stat import S_ISDIR

import pytest
from pydantic import RootModel

from seatrial import storage
from seatrial.storage import parts
from seatrial.storage.store import Store


@pytest.fixture
def url(tmp_path):
    return str(tmp_path / "new folder" / "é.log")


def test_a_missing_file_is_nothing(url):
    assert (storage.read(url), storage.size(url), storage.find(url)) == (None, 0, [])


def test_write_replaces_whole_and_leaves_no_draft(url, tmp_path):
    storage.write(url, b"old")
    with storage.open_file(url) as reader:
        storage.write(url, b"newer")
        assert reader.read() == b"old"
    assert storage.read(url) == b"newer"
    assert [path.name for path in (tmp_path / "new folder").iterdir()] == ["é.log"]


def test_what_is_appended_comes_back_in_bounded_chunks(url):
    storage.append(url, b"a" * storage.CHUNK_BYTES)
    storage.append(url, b"b")
    assert list(parts.chunks(url)) == [b"a" * storage.CHUNK_BYTES, b"b"]
    assert storage.size(url) == storage.CHUNK_BYTES + 1


@pytest.mark.parametrize(
    ("pattern", "names"),
    [("a", ["a/1.txt", "a/deep/2.log"]), ("*.log", ["b.log"]), ("**/*.log", ["a/deep/2.log", "b.log"])],
)
def test_find_takes_globs_and_searches_folders(tmp_path, pattern, names):
    for name in ("b.log", "a/deep/2.log", "a/1.txt"):
        storage.write(str(tmp_path / name), b"abc")
        os.utime(tmp_path / name, (0, 86_400))
    modified = datetime(1970, 1, 2, tzinfo=UTC)
    expected = [storage.File(str(tmp_path / name), 3, modified) for name in names]
    assert storage.find(f"{tmp_path}/{pattern}") == expected


def test_home_is_absolute_and_follows_its_variable(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("SEATRIAL_HOME", "~/trials")
    assert storage.home() == tmp_path / "user" / "trials"
    monkeypatch.setenv("SEATRIAL_HOME", "")
    assert storage.home() == tmp_path / ".seatrial"


def test_a_write_that_fails_leaves_no_draft(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError):
        storage.write(str(tmp_path / "folder"), b"1")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


def test_a_record_is_on_the_disk_before_it_replaces_the_last(tmp_path, monkeypatch):
    synced, store = [], Store(f"{tmp_path}/", RootModel[int])
    monkeypatch.setattr(
        os, "fsync", lambda file: synced.append((S_ISDIR(os.fstat(file).st_mode), store.get("a")))
    )
    store.put("a", one := RootModel[int](1))
    assert synced == [(False, None), (True, one)]
