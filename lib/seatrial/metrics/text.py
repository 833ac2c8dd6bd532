"""Text files as people save them."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from seatrial import storage
from seatrial.metrics.points import Malformed


@contextmanager
def open_text(url: str) -> Iterator[TextIO]:
    """UTF-8, or UTF-16 with a BOM. LF, CRLF and CR all end a line. Other bytes show as \\xe9."""
    with storage.open_file(url) as file:
        encoding = _encoding(file.read(2))
        file.seek(0)
        with io.TextIOWrapper(file, encoding, errors="backslashreplace") as text:
            yield text


def _encoding(start: bytes) -> str:
    return "utf-16" if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"


class WholeLines:
    """Decodes a growing file as `open_text` would, and holds back a line until it has ended."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._start = b""
        self._decoder: io.IncrementalNewlineDecoder | None = None
        self._held = ""
        self.count = 0

    def feed(self, chunk: bytes) -> TextIO:
        if not self._decoder:
            chunk, self._start = self._start + chunk, (self._start + chunk)[:2]
            if len(chunk) < 2:
                return io.StringIO()
            decoder = codecs.getincrementaldecoder(_encoding(chunk))("backslashreplace")
            self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
        whole, end, self._held = (self._held + self._decoder.decode(chunk)).rpartition("\n")
        if len(self._held) > self._limit:
            raise Malformed(f"a line is over {self._limit:,} characters")
        self.count += whole.count("\n") + len(end)
        return io.StringIO(whole + end)
