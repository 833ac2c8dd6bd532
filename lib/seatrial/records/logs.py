"""Find and read stored logs. These calls block.

An attempt's logs lie beside its output folder, so that its script finds that folder empty. Each is a file
of `storage.parts`, so read it only through this module.

A verdict goes by the log as its host printed it, so that masking never changes one.
Beside a log in which a secret was masked lies a file with a line for each mask: its offset in the log, the
secret's name, and how it was spelled. With the secret's value, which is never stored, that undoes the mask.
"""

import codecs
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from urllib.parse import quote

from seatrial import storage
from seatrial.spec.masking import MASK, Masker
from seatrial.spec.text import printable
from seatrial.storage import parts

MAX_LINE = 1 << 20


def log_folder(output: str) -> str:
    """Return the folder for the logs of the attempt that has this output folder."""
    return f"{output.removesuffix('/')}.logs/"


def format_1_folder(output: str) -> str:
    """Return where format 1 kept an attempt's logs, each as one file or object."""
    return f"{output}logs/"


def log_url(folder: str, name: str) -> str:
    return f"{folder}{name}.log"


def masks_url(log_url: str) -> str:
    return f"{log_url}.masks"


def logs_among(urls: Iterable[str]) -> dict[str, str]:
    """Return the URLs that are logs, by name."""
    return {PurePosixPath(url).stem: url for url in urls if url.endswith(".log")}


def stored_logs(output: str) -> dict[str, str]:
    """Return the URLs of an attempt's logs, by name."""
    if found := logs_among(parts.sizes(log_folder(output))):
        return found
    older = logs_among(parts.sizes(format_1_folder(output)))  # where a script may keep logs of its own
    return older if any(re.match(r"host-\d", name) for name in older) else {}


def sibling(url: str, name: str) -> str | None:
    """Return the URL of another log of the same attempt, if it has one of that name."""
    other = log_url(f"{url.rpartition('/')[0]}/", name)
    return other if parts.size(other) else None


def read_log(url: str, start: int = 0) -> Iterator[bytes]:
    """Yield a stored log, masked, from an offset to its present end. It may raise FileNotFoundError."""
    return parts.chunks(url, start)


def last_lines(url: str, count: int, max_bytes: int = 16_384) -> list[str]:
    """Return the last lines of a stored log, masked."""
    return b"".join(_chunks(url, -max_bytes)).decode(errors="replace").rstrip().splitlines()[-count:]


def is_in_parts(url: str) -> bool:
    return bool(storage.bucket_of(url)) and PurePosixPath(url).parent.name.endswith(".logs")


def browser_link(url: str) -> str | None:
    """Return the address at which a browser shows a log, or the list of its parts."""
    if url.startswith("gs://"):
        site = "console.cloud.google.com/storage/browser" if is_in_parts(url) else "storage.cloud.google.com"
        return f"https://{site}/{quote(url.removeprefix('gs://'))}"
    return None  # a browser follows no file:// link from a page that is served, or was sent on


class UnmaskedLogs:
    """The logs of one host's starts, joined in order, as a stream for the readers of metrics."""

    def __init__(self, urls: Sequence[str], masker: Masker) -> None:
        self._urls, self._masker = urls, masker

    def chunks(self, size: int = storage.CHUNK_BYTES) -> Iterator[bytes]:
        chunk = b"\n"
        for url in self._urls:
            if not chunk.endswith(b"\n"):  # a host that was killed stops in mid-line
                yield b"\n"
            for chunk in unmasked(url, self._masker):
                yield from (chunk[start : start + size] for start in range(0, len(chunk), size))


def unmasked(url: str, masker: Masker, end: int | None = None) -> Iterator[bytes]:
    """Yield a stored log with its secrets restored, up to an offset. What this yields must never be stored."""
    masks = (line.partition(" ") for line in lines(_chunks(masks_url(url)) if masker.secrets else ()))
    upcoming = ((int(offset), masker.spelling(key)) for offset, _, key in masks)
    mask, start, done = next(upcoming, None), 0, 0  # `done` is past `start` if a mask spans two chunks
    for chunk in _chunks(url):
        chunk, pieces = chunk if end is None else chunk[: end - start], []
        while mask and mask[0] < start + len(chunk):
            pieces += [chunk[done - start : mask[0] - start], mask[1]]
            done, mask = mask[0] + len(MASK), next(upcoming, None)
        if data := b"".join([*pieces, chunk[done - start :]]):
            yield data
        start += len(chunk)
        done = max(done, start)
        if start == end:
            return


class LineSplitter:
    """Splits a growing log into lines, which end at LF, CRLF or CR, and drops colours. A very long line is cut up."""

    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)
        self._unfinished = ""

    def feed(self, data: bytes, final: bool = False) -> list[str]:
        text = self._newlines.decode(self._decode(data, final), final)
        *whole, self._unfinished = (self._unfinished + text).split("\n")
        if self._unfinished and (final or len(self._unfinished) > MAX_LINE):
            whole.append(self._unfinished)
            self._unfinished = ""
        return [printable(line) if "\x1b" in line else line for line in whole]


def lines(chunks: Iterable[bytes]) -> Iterator[str]:
    splitter = LineSplitter()
    for chunk in chunks:
        yield from splitter.feed(chunk)
    yield from splitter.feed(b"", final=True)


def _chunks(url: str, start: int = 0) -> Iterator[bytes]:
    with suppress(FileNotFoundError):  # the host printed nothing, or no secret
        yield from read_log(url, start)
