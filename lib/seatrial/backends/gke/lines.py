"""Decode a timestamped Kubernetes log so that each byte comes exactly once across reconnections.

A cursor is the latest time seen so far, and the bytes since the first line that had it. That works for lines
with equal times, for lines a little out of order, as stdout's and stderr's are, and within a line.
"""

import re
from datetime import UTC, datetime
from functools import lru_cache

GAP = b"[seatrial: the node rotated this log while it was out of reach, so lines may be missing here]\n"
_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d) ")
_LONGEST_STAMP = 36
# Whole lines with stamps as a kubelet in UTC writes them, which sort as text.
_USUAL_LINES = re.compile(rb"(?:\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}Z .*\n)+")
_USUAL_STAMP = 31
_SECOND = 10**9
_DISORDER = _SECOND // 4  # how far a line's time may be behind that of an earlier line


class Lines:
    def __init__(self, cursor: str | None = None, first_line: bytes = b"") -> None:
        """A log that is read from its start must begin with `first_line`, which is left out."""
        self._expected = b"" if cursor else first_line
        self._latest, self._bytes, self._ends_a_line, *gap = map(int, (cursor or "0:0:1").split(":"))
        # A place can also be lost by a rotation that was followed, and then no line is missing.
        self.was_disconnected, self.has_gap = bool(cursor), bool(gap)
        self.restart()

    def restart(self) -> None:
        """Prepare for a new response, which was requested with `since`."""
        self._head = b""  # the start of a line, too short yet to tell its time
        self._in_line = False
        self._wanted = False
        self._to_skip: int | None = None if self._latest else 0  # None until our place is found
        self._unstamped = b""

    @property
    def cursor(self) -> str:
        return f"{self._latest}:{self._bytes}:{self._ends_a_line}{':1' * self.has_gap}"

    @property
    def at(self) -> datetime:
        return datetime.fromtimestamp(self._latest / _SECOND, UTC)

    @property
    def since(self) -> str | None:
        second = datetime.fromtimestamp(max(self._latest - _DISORDER, 0) // _SECOND, UTC)
        return f"{second:%Y-%m-%dT%H:%M:%SZ}" if self._latest else None

    @property
    def node_error(self) -> str:
        """The text without a timestamp that ends the response, which is how a node reports errors."""
        return (self._unstamped + self._head).decode(errors="replace").strip()

    def feed(self, chunk: bytes) -> bytes:
        data, self._head, start = self._head + chunk, b"", 0
        fresh, try_batch = bytearray(), True
        while start < len(data):
            if try_batch and not self._in_line:
                try_batch, lines = False, _USUAL_LINES.match(data, start)
                if lines and (text := self._feed_batch(lines[0])) is not None:
                    fresh += text
                    start = lines.end()
                    continue
            end = data.find(b"\n", start) + 1 or len(data)
            if not self._in_line:
                if stamp := _STAMP.match(data, start):
                    start = stamp.end()
                    fresh += self._begin(_time(stamp))
                elif end - start < _LONGEST_STAMP and not data.endswith(b"\n", start, end):
                    self._head = data[start:]
                    break
                else:
                    self._wanted, self._unstamped = False, data[start:end][:500]
            self._in_line = not data.endswith(b"\n", start, end)
            if self._wanted:
                fresh += self._take(data[start:end])
            start = end
        return self._without_first_line(bytes(fresh))

    def _without_first_line(self, text: bytes) -> bytes:
        if not (self._expected and text):
            return text
        if self._expected.startswith(start := text[: len(self._expected)]):
            self._expected = self._expected[len(start) :]
            return text[len(start) :]
        self._expected, self.has_gap = b"", True
        return GAP + text

    def end(self) -> bytes:
        """Return a note of a gap if the last response did not reach the cursor, as after a rotation."""
        self.has_gap |= bool(self._expected)
        is_new = self.was_disconnected and self._to_skip != 0 and not self.has_gap
        return self._gap() if is_new else b""

    def _feed_batch(self, block: bytes) -> bytes | None:
        """Decode many whole lines at once, or return None if they may cross the cursor."""
        lines = block.split(b"\n")
        stamp = _STAMP.match(max(lines))
        assert stamp
        time = _time(stamp)
        if self._to_skip != 0 and time > self._latest:
            return None
        first = block.count(b"\n", 0, (b"\n" + block).index(b"\n" + stamp[0]))
        texts = [line[_USUAL_STAMP:] for line in lines]
        earlier = self._take(b"\n".join([*texts[:first], b""]))
        return earlier + self._begin(time) + self._take(b"\n".join(texts[first:]))

    def _take(self, text: bytes) -> bytes:
        if self._to_skip is None:
            return b""
        text, self._to_skip = text[self._to_skip :], max(0, self._to_skip - len(text))
        if text:
            self._bytes += len(text)
            self._ends_a_line, self.was_disconnected = int(text.endswith(b"\n")), False
        return text

    def _begin(self, time: int) -> bytes:
        self._wanted, self._unstamped = True, b""
        if time == self._latest and self._to_skip is None:
            self._to_skip = self._bytes
        if time <= self._latest:
            return b""
        note = b"" if self._to_skip == 0 else self._gap()
        self._latest, self._bytes, self._to_skip = time, 0, 0
        return note

    def _gap(self) -> bytes:
        self.has_gap |= self.was_disconnected
        return self.note(GAP)

    def mark_gap(self) -> bytes:
        self.has_gap = True
        return self.note(GAP)

    def note(self, line: bytes) -> bytes:
        start, self._ends_a_line = b"" if self._ends_a_line else b"\n", 1
        return start + line


def time_of_first_line(log: bytes) -> datetime | None:
    stamp = _STAMP.match(log)
    return datetime.fromtimestamp(_time(stamp) / _SECOND, UTC) if stamp else None


def _time(stamp: re.Match[bytes]) -> int:
    return _seconds(stamp[1] + stamp[3]) + int((stamp[2] or b"").ljust(9, b"0"))


@lru_cache(maxsize=256)
def _seconds(stamp: bytes) -> int:
    return int(datetime.fromisoformat(stamp.decode()).timestamp()) * _SECOND
