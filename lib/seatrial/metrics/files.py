"""What all parsers share: finding files, reading their text while they grow, and collecting values."""

import codecs
import glob
import gzip
import io
import posixpath
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from seatrial import storage
from seatrial.spec.series import Series, is_null

MAX_SERIES = 100_000

Dimensions = tuple[tuple[str, str], ...]
Key = tuple[str, Dimensions]  # a metric and its row's dimensions
_OUR_START = b'{\n  "format": 1,\n  "suite": '
CHUNK_BYTES = 4 << 20
TEXT_BYTES = 64 << 10  # decoded and split, text takes many times as much memory
MAX_DOCUMENT_BYTES = 256 << 20
MAX_LINE = 4 << 20
_MARK_BYTES = 256
# The kernel stamps files from a clock that lags by up to one tick, which is 10 ms at most.
CLOCK_LAG = timedelta(milliseconds=20)


class Malformed(Exception):
    """A file is there, but cannot be read correctly. The message names the cause and the fix."""


@dataclass
class Points:
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))
    about: dict[str, Any] = field(default_factory=dict)  # the other fields of its `Series`


class PointTable(dict[Key, Points]):
    """The values that one process or file wrote, by metric and dimensions."""

    def add(self, metric: str, step: int | None, value: float, dimensions: Dimensions = ()) -> None:
        """Add a value. Those with no step are numbered from 0."""
        points = self[metric, dimensions]
        points.steps.append(len(points.steps) if step is None else step)
        points.values.append(value)

    def without_needless(self, optional: Iterable[str]) -> "PointTable":
        """Drop each optional dimension, in the order given, from the metrics that are distinct without it."""
        keys = list(self)
        for name in optional:
            shorter = [(metric, tuple(pair for pair in pairs if pair[0] != name)) for metric, pairs in keys]
            needed = {metric for (metric, _), count in Counter(shorter).items() if count > 1}
            keys = [key if key[0] in needed else short for key, short in zip(keys, shorter, strict=True)]
        return PointTable(zip(keys, self.values(), strict=True))

    def __missing__(self, key: Key) -> Points:
        if len(self) >= MAX_SERIES:
            raise Malformed(f"over {MAX_SERIES:,} series; keep steps and times out of names, or give by=")
        return self.setdefault(key, Points())


def as_step(number: float) -> int:
    if not (abs(number) < 2**63 and number == int(number)):
        raise Malformed(f"the step {number} is not a whole number of 64 bits")
    return int(number)


def quote(text: object) -> str:
    """Return a value's repr, shortened for a message."""
    shown = repr(text)
    return shown if len(shown) <= 60 else f"{shown[:59]}…"


def merge(writers: Mapping[str, PointTable], dimension: str) -> PointTable:
    """Join the tables of several writers. A series that several wrote gets `dimension` to tell them apart."""
    written = Counter(key for table in writers.values() for key in table)
    merged = PointTable()
    for writer, table in writers.items():
        for (metric, pairs), points in table.items():
            name = f"_{dimension}" if dimension in dict(pairs) else dimension
            merged[metric, (*pairs, (name, writer)) if written[metric, pairs] > 1 else pairs] = points
    return merged


def series_of(writers: Mapping[str, PointTable], dimension: str) -> list[Series]:
    """Return the writers' series, less each metric that is `null` everywhere.

    Writers' values are never mixed, or a good one could hide a bad one.
    """
    found = [
        Series(metric, np.asarray(p.steps), np.asarray(p.values), dict(pairs), **p.about)
        for (metric, pairs), p in merge(writers, dimension).items()
    ]
    unset = {s.metric for s in found if len(s.values) and is_null(s.values[0])}
    unset -= {s.metric for s in found if s.metric in unset and len(s.without_nulls().values)}
    return [series for series in found if series.metric not in unset]


class Parser:
    """Reads what one writer wrote. A format that is streamed has `feed`, and any other its own `read`."""

    chunk_bytes = TEXT_BYTES
    columns: Collection[str] = ()  # that a table's header names, filled or not

    def __init__(self) -> None:
        self.table = PointTable()
        self.skipped: dict[str, str] = {}  # why each other field is not a metric

    def read(self, url: str, chunks: Iterable[bytes], final: bool) -> None:
        """Take what is new in a file. `final` says that it will grow no more."""
        for chunk in chunks:
            self.feed(url, chunk)
        if final:
            self.feed(url, b"", final=True)

    def feed(self, url: str, chunk: bytes, final: bool = False) -> None:
        """Take a file's next bytes, which may end anywhere."""
        raise NotImplementedError

    def finish(self, growing: bool = False) -> PointTable:
        """Return the values so far."""
        return self.table

    def row_keys(self) -> dict[str, bool]:
        """Return the keys of its rows, and whether each is a metric."""
        metrics = {metric: metric not in self.skipped for metric, _ in self.table}
        return metrics | dict.fromkeys({*self.columns, *self.skipped} - metrics.keys(), False)


class Tail:
    """The `Stream` of one file. A name that ends in `.gz` is decompressed."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._offset = 0
        self._mark = b""  # the last bytes read: still there if it was appended to, or uploaded again

    def chunks(self, size: int = CHUNK_BYTES) -> Iterator[bytes]:
        with _open(self.url) as file:
            file.seek(self._offset - len(self._mark))
            if file.read(len(self._mark)) != self._mark:
                raise Malformed(f"{self.url} was rewritten, not appended to")
            while chunk := file.read(size):
                self._offset += len(chunk)
                self._mark = (self._mark + chunk[-_MARK_BYTES:])[-_MARK_BYTES:]
                yield chunk


def is_gzipped(url: str) -> bool:
    return url.lower().endswith(".gz")


@contextmanager
def _open(url: str) -> Iterator["io.BufferedIOBase | io.RawIOBase"]:
    with storage.open_file(url) as raw, gzip.open(raw) if is_gzipped(url) else nullcontext(raw) as file:
        try:
            yield file  # type: ignore[misc]
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise Malformed(f"{url} is cut off, or is not a gzip file: {error}") from None


def read_document(url: str) -> bytes:
    """Return a whole JSON or XML file, which must fit in memory."""
    data = bytearray()
    for chunk in Tail(url).chunks(TEXT_BYTES):
        data += chunk
        if len(data) > MAX_DOCUMENT_BYTES:
            fix = "write less to it, or use JSON Lines"
            raise Malformed(f"{url} is over {MAX_DOCUMENT_BYTES >> 20} MiB; {fix}")
    return bytes(data)


def text_decoder() -> io.IncrementalNewlineDecoder:
    """Return a decoder of UTF-8 in chunks. CRLF and CR become LF, and bad bytes `\\xe9`."""
    return io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")("backslashreplace"), True)


class NumberedLines:
    """Splits a file into lines, chunk by chunk, and holds back a line until it has ended."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._decoder = text_decoder()
        self._held = ""
        self._count = 0

    def feed(self, chunk: bytes, final: bool = False) -> list[tuple[int, str]]:
        """Return the lines that this chunk completes, each with its number."""
        lines = (self._held + self._decoder.decode(chunk, final)).split("\n")
        self._held = "" if final else lines.pop()
        numbered = list(enumerate(lines, self._count + 1))
        self._count += len(lines)
        for number, line in (*numbered[:1], (self._count + 1, self._held)):
            if len(line) > MAX_LINE:
                raise Malformed(f"{self._url}, line {number}: it is over {MAX_LINE:,} characters; split it")
            if number == 1 and "\0" in line[:16]:
                raise Malformed(f"{self._url} is not UTF-8 text; save it as UTF-8")
        return numbered


def _is_ours(url: str, output: str) -> bool:
    """Say whether a file is Seatrial's own result, which format 1 of outputs has in the script's folder."""
    if url != f"{output}result.json":
        return False
    with storage.open_file(url) as file:
        return file.read(len(_OUR_START)) == _OUR_START


def find_files(
    path: str, output: str, since: datetime | None, takes: Callable[[str, str], bool], absent: str
) -> tuple[str, list[storage.File]]:
    """Return where a path looks, in words, and the files written since that time that a source `takes`."""
    looked_in, pattern = _locate(path, output)
    found = {file.url: file for file in storage.find(pattern)}
    if posixpath.splitext(pattern)[1][1:].isalnum():
        found |= {file.url: file for file in storage.find(f"{pattern}.gz")}
    files = [found[url] for url in sorted(found) if takes(url, pattern) and not _is_ours(url, output)]
    fresh = {file.url: file for file in files if not _is_stale(file, since)}
    if stale := len(files) - len(fresh):
        looked_in += f" (ignored {stale} file{'s' * (stale > 1)} last written before this attempt began)"
    elif not files:
        looked_in += f" ({absent})"
    # `gzip --keep` leaves two copies.
    return looked_in, [file for url, file in fresh.items() if not (url.endswith(".gz") and url[:-3] in fresh)]


def _locate(path: str, output: str) -> tuple[str, str]:
    """Return where to look, in words and as a glob."""
    folder = f"{output.rstrip('/')}/"
    if f"{path}/".startswith(folder):
        path = path[len(folder) :].lstrip("/")
    elif storage.is_url(path) or path.startswith("/"):
        return path, path
    path = posixpath.normpath(path)
    while f"{path}/".startswith("../"):
        folder, path = f"{posixpath.dirname(folder[:-1])}/", path[3:] or "."
    path = "" if path == "." else path
    return folder + path, glob.escape(folder) + path


def _is_stale(file: storage.File, since: datetime | None) -> bool:
    if since is None:
        return False
    earliest = since - CLOCK_LAG
    # Some file systems keep whole seconds.
    return file.modified < (earliest if file.modified.microsecond else earliest.replace(microsecond=0))


def short_names(paths: Collection[str]) -> dict[str, str]:
    """Return each path without the folders that all share, whose names change every night."""
    shared = len(posixpath.commonprefix([path.split("/") for path in paths]))
    return {path: "/".join(path.split("/")[shared:]) or "." for path in paths}
