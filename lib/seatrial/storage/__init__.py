"""Read and write files by local path, or by gs:// or s3:// URL. These calls block, so make them in a thread."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from mimetypes import guess_type
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import BinaryIO
from uuid import uuid4

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from seatrial.storage import gcs, s3
from seatrial.storage.disk import FULL, DiskFull

CHUNK_BYTES = 1 << 20
# By scheme. Each has `filesystem`, `as_os_errors`, `size`, `objects`, `remove_folder` and `CONTENT_TYPE`.
BUCKETS = {"gs": gcs, "s3": s3}


@dataclass(frozen=True)
class File:
    url: str
    size: int
    modified: datetime


def home() -> Path:
    """Return the folder where this machine keeps the embedded site and the state of local workloads."""
    return Path(os.environ.get("SEATRIAL_HOME") or ".seatrial").expanduser().absolute()


def state_home() -> Path:
    """Return the folder for this user's state that must outlast a project's folder, or stay out of it."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "seatrial"


def is_url(path: str) -> bool:
    return "://" in path


def bucket_of(url: str) -> ModuleType | None:
    """Return the module for the kind of bucket that a URL is in."""
    return BUCKETS.get(url.partition("://")[0]) if is_url(url) else None


@contextmanager
def _filesystem(url: str) -> Iterator[AbstractFileSystem]:
    """Yield the file system for a URL, and turn its errors into OSError."""
    if bucket := bucket_of(url):
        with bucket.as_os_errors():
            yield bucket.filesystem(url)
    elif is_url(url) and not url.startswith("file://"):
        raise OSError(f"cannot reach {url}; use a local path, gs:// or s3://")
    else:
        try:
            yield LocalFileSystem()
        except OSError as error:
            if error.errno in FULL:
                raise DiskFull(Path(url).parent) from error
            raise


@contextmanager
def open_file(url: str) -> Iterator[BinaryIO]:
    # Left alone, gcsfs fetches up to 256 MiB ahead of a reader.
    with _filesystem(url) as filesystem, filesystem.open(url, "rb", cache_type="readahead") as file:
        yield file


def read(url: str) -> bytes | None:
    """Return a file's bytes, or None if there is no such file."""
    with suppress(FileNotFoundError), _filesystem(url) as filesystem:
        return bytes(filesystem.cat_file(url))
    return None


def size(url: str) -> int:
    """Return a file's size, or 0 if there is no such file."""
    with suppress(FileNotFoundError), _filesystem(url) as filesystem:
        return int((bucket_of(url) or filesystem).size(url))
    return 0


def write(url: str, data: bytes, durable: bool = False) -> None:
    """Replace a file atomically. A `durable` write is on the disk when this returns."""
    with _filesystem(url) as filesystem:
        if is_url(url):
            # So that a browser shows a report, and does not download it.
            filesystem.pipe_file(url, data, **_typed(url, guess_type(url)[0] or "application/octet-stream"))
        else:
            draft = Path(url).with_name(f".{uuid4().hex}.tmp")
            try:
                append(str(draft), data)
                if durable:
                    _sync(draft)
                draft.replace(url)
                if durable:
                    _sync(draft.parent)
            except OSError:
                with suppress(OSError):
                    draft.unlink()
                raise


def create(objects: dict[str, bytes]) -> None:
    """Upload text objects to one bucket, in parallel. None replaces one that exists: that raises FileExistsError."""
    with _filesystem(first := next(iter(objects))) as filesystem:
        filesystem.pipe(objects, mode="create", **_typed(first, "text/plain; charset=utf-8"))


def read_ranges(ranges: list[tuple[str, int, int]]) -> list[bytes]:
    """Download ranges of objects of one bucket, in parallel."""
    with _filesystem(ranges[0][0]) as filesystem:
        found: list[bytes] = filesystem.cat_ranges(*map(list, zip(*ranges, strict=True)))
    for each in found:
        if isinstance(each, Exception):  # not raised as it is, or a part that is gone would be an empty file
            raise OSError(f"cannot read {ranges[0][0]} and the parts after it: {each!r}") from each
    return found


def _typed(url: str, content_type: str) -> dict[str, str]:
    return {bucket.CONTENT_TYPE: content_type} if (bucket := bucket_of(url)) else {}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot
            raise
    finally:
        os.close(descriptor)


def append(path: str, data: bytes) -> None:
    """Append to a local file. `storage.parts` has files that can grow in a bucket too."""
    with _filesystem(path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with Path(path).open("ab") as file:
            file.write(data)


def upload(path: str, url: str) -> None:
    """Copy a local file of any size."""
    with _filesystem(url) as filesystem:
        if not is_url(url):
            Path(url).parent.mkdir(parents=True, exist_ok=True)
        filesystem.put_file(path, url)


def remove(url: str) -> None:
    with suppress(FileNotFoundError), _filesystem(url) as filesystem:
        filesystem.rm_file(url)


def remove_folder(url: str) -> None:
    """Remove a folder and all that is in it. A link is removed, and not followed."""
    with suppress(FileNotFoundError), _filesystem(url) as filesystem:
        if bucket := bucket_of(url):
            bucket.remove_folder(url)
        else:
            filesystem.rm(url, recursive=True)


def objects(prefix: str, first: str = "") -> list[File]:
    """Return the objects whose URLs start with a prefix, from `prefix + first` on.

    This does not go through fsspec's listings, which take some refusals for an empty folder.
    """
    scheme, _, path = prefix.partition("://")
    bucket, _, key = path.partition("/")
    with _filesystem(prefix) as filesystem:
        listed = BUCKETS[scheme].objects(filesystem, bucket, key, first)
        return [File(f"{scheme}://{bucket}/{name}", size, modified) for name, size, modified in listed]


def find(pattern: str) -> list[File]:
    """Return the files that match a glob or lie in a folder that matches it, in name order."""
    found = _find_objects(pattern) if bucket_of(pattern) else _find_on_disk(pattern)
    return sorted(found, key=lambda file: file.url)


def _find_objects(pattern: str) -> Iterator[File]:
    start = re.match(r"(\[[*?[]\]|[^*?[])*", pattern)
    assert start
    if start[0] != pattern and start[0].count("/") < 3:
        raise OSError(f"{pattern} has a wildcard in its bucket's name")
    matches = re.compile(glob_translate(pattern.rstrip("/").partition("://")[2])).match
    for file in objects(re.sub(r"\[(.)\]", r"\1", start[0])):
        name = file.url.partition("://")[2]
        is_match = matches(name) or any(matches(str(folder)) for folder in PurePosixPath(name).parents)
        if is_match and not name.endswith("/"):  # TensorFlow marks a folder with an empty object
            yield file


def _find_on_disk(pattern: str) -> Iterator[File]:
    with _filesystem(pattern) as filesystem:
        matches = filesystem.glob(pattern, detail=True)
        folders = {name for name, info in matches.items() if info["type"] == "directory"}
        found = {name: info for name, info in matches.items() if name not in folders}
        for name in folders:
            if folders.isdisjoint(map(str, PurePosixPath(name).parents)):
                found |= filesystem.find(name, detail=True)
    return (
        File(name, info["size"], datetime.fromtimestamp(info["mtime"], UTC)) for name, info in found.items()
    )
