"""Text files as people save them."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from seatrial import storage


@contextmanager
def open_text(url: str) -> Iterator[TextIO]:
    """UTF-8, or UTF-16 with a BOM. LF, CRLF and CR all end a line. Other bytes show as \\xe9."""
    with storage.open_file(url) as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        file.seek(0)
        with io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", errors="backslashreplace") as text:
            yield text
