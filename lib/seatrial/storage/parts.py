"""Files that grow. These calls block.

A local one is an ordinary file. An object cannot grow, and a bucket may bill for each one that
is replaced, so in a bucket it is a folder of parts. A part is written once, and is named by its offset in the file.
An object with the file's own name is read as the part at offset 0.
"""

import glob
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from seatrial import storage

_PART = re.compile(r"(.*)/(\d{15})", re.DOTALL)
# A reader fetches this many parts at once, or this many bytes of them.
BATCH_PARTS, BATCH_BYTES = 64, 4 << 20


@dataclass(frozen=True)
class Part:
    offset: int
    data: bytes


def append(parts: Mapping[str, Part]) -> None:
    """Add a part to the end of each file, all at once. After an OSError, any of them may have been added."""
    remote = {f"{url}/{part.offset:015}": part.data for url, part in parts.items() if storage.bucket_of(url)}
    if remote:
        storage.create(remote)
    for url, part in parts.items():
        if not storage.bucket_of(url):
            storage.append(url, part.data)


def sizes(folder: str) -> dict[str, int]:
    """Return the size of each file in a folder, by URL."""
    if not storage.bucket_of(folder):
        return {file.url: file.size for file in storage.find(glob.escape(folder))}
    found: Counter[str] = Counter()
    for each in storage.objects(folder):
        found[_locate(each.url)[0]] += each.size
    return dict(found)


def size(url: str) -> int:
    """Return a file's size, or 0 if there is no such file."""
    return sizes(url).get(url, 0) if storage.bucket_of(url) else storage.size(url)


def chunks(url: str, start: int = 0, skip: int = 0) -> Iterator[bytes]:
    """Yield a file from an offset on, or its last bytes if that is negative. It may raise FileNotFoundError.

    `skip` is a size that the file once had: the parts before it are not listed.
    """
    if not storage.bucket_of(url):
        with storage.open_file(url) as file:
            file.seek(start if start >= 0 else max(0, storage.size(url) + start))
            yield from iter(lambda: file.read(storage.CHUNK_BYTES), b"")
        return
    batch: list[tuple[str, int, int]] = []
    for each in _ranges(url, start, storage.objects(url, f"/{skip:015}" if skip else "")):
        batch.append(each)
        if len(batch) == BATCH_PARTS or sum(end - begin for _, begin, end in batch) >= BATCH_BYTES:
            yield from storage.read_ranges(batch)
            batch.clear()
    yield from storage.read_ranges(batch) if batch else ()


class GrowingFile:
    """A file as a stream that yields only what is new each time that it is read."""

    def __init__(self, url: str) -> None:
        self._url, self._offset, self._last_end = url, 0, 0

    def chunks(self, size: int = storage.CHUNK_BYTES) -> Iterator[bytes]:
        with suppress(FileNotFoundError):  # nothing is new
            for chunk in chunks(self._url, self._offset, self._last_end):
                for start in range(0, len(chunk), size):
                    piece = chunk[start : start + size]
                    self._offset += len(piece)
                    yield piece
            self._last_end = self._offset


def _ranges(url: str, start: int, listed: list[storage.File]) -> Iterator[tuple[str, int, int]]:
    """Yield the objects to read for a file, each with a range of at most one chunk."""
    located = ((*_locate(each.url), each.url, each.size) for each in listed)
    parts = sorted((offset, name, length) for file, offset, name, length in located if file == url)
    if not parts:
        raise FileNotFoundError(url)
    position = start if start >= 0 else max(0, parts[-1][0] + parts[-1][2] + start)
    for offset, name, length in parts:
        if offset > position:
            raise OSError(f"{url} has lost its part at byte {position:,}")
        for begin in range(position - offset, length, storage.CHUNK_BYTES):
            yield name, begin, min(begin + storage.CHUNK_BYTES, length)
        position = max(position, offset + length)


def _locate(name: str) -> tuple[str, int]:
    """Return the file that an object belongs to, and its offset there."""
    match = _PART.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, 0)
