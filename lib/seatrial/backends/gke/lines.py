"""From a log as Kubernetes serves it, with a time before each line, to its bytes, each exactly once.

A place in a log is the latest time seen so far, and the bytes since the first line that had it. That holds
for lines with equal times, for lines a little out of order, as stdout's and stderr's are, and within a line.
"""

import re
from datetime import UTC, datetime
from functools import lru_cache

GAP = b"[seatrial: the node rotated this log while it was out of reach, so lines may be missing here]\n"
_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d) ")
_LONGEST_STAMP = 36
_SECOND = 10**9
_DISORDER = _SECOND // 4  # how far a line's time may be behind that of an earlier line


class Lines:
    def __init__(self, cursor: str | None = None) -> None:
        self._latest, self._bytes, self._ends_a_line = map(int, (cursor or "0:0:1").split(":"))
        self.restart()

    def restart(self) -> None:
        """What is fed next is a new reply, from `since`."""
        self._head = b""  # the start of a line, too short yet to tell its time
        self._in_line = False
        self._wanted = False
        self._to_skip: int | None = None if self._latest else 0  # None until our place is found
        self._stray = b""

    @property
    def cursor(self) -> str:
        return f"{self._latest}:{self._bytes}:{self._ends_a_line}"

    @property
    def at(self) -> datetime:
        return datetime.fromtimestamp(self._latest / _SECOND, UTC)

    @property
    def since(self) -> str | None:
        second = datetime.fromtimestamp(max(self._latest - _DISORDER, 0) // _SECOND, UTC)
        return f"{second:%Y-%m-%dT%H:%M:%SZ}" if self._latest else None

    @property
    def complaint(self) -> str:
        """What the reply ends with that has no time: a node writes its own errors so."""
        return (self._stray + self._head).decode(errors="replace").strip()

    def feed(self, chunk: bytes) -> bytes:
        data, self._head, start = self._head + chunk, b"", 0
        fresh = bytearray()
        while start < len(data):
            end = data.find(b"\n", start) + 1 or len(data)
            if not self._in_line:
                if stamp := _STAMP.match(data, start):
                    start = stamp.end()
                    fresh += self._begin(
                        _seconds(stamp[1] + stamp[3]) + int((stamp[2] or b"").ljust(9, b"0"))
                    )
                elif end - start < _LONGEST_STAMP and not data.endswith(b"\n", start, end):
                    self._head = data[start:]
                    break
                else:
                    self._wanted, self._stray = False, data[start:end][:500]
            self._in_line = not data.endswith(b"\n", start, end)
            if self._wanted and self._to_skip is not None:
                skipped = min(self._to_skip, end - start)
                self._to_skip -= skipped
                if start + skipped < end:
                    fresh += data[start + skipped : end]
                    self._bytes += end - start - skipped
                    self._ends_a_line = int(not self._in_line)
            start = end
        return bytes(fresh)

    def _begin(self, time: int) -> bytes:
        self._wanted, self._stray = True, b""
        if time == self._latest and self._to_skip is None:
            self._to_skip = self._bytes
        if time <= self._latest:
            return b""
        note = b"" if self._to_skip == 0 else self.note(GAP)
        self._latest, self._bytes, self._to_skip = time, 0, 0
        return note

    def note(self, line: bytes) -> bytes:
        start, self._ends_a_line = b"" if self._ends_a_line else b"\n", 1
        return start + line


@lru_cache(maxsize=256)
def _seconds(stamp: bytes) -> int:
    return int(datetime.fromisoformat(stamp.decode()).timestamp()) * _SECOND
