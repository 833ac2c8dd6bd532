"""Read one container's log to its end, so that each byte comes exactly once across any number of connections.

A cursor is the latest time seen so far, and the bytes since the first line that had it. That works for lines
with equal times, for lines a little out of order, as stdout's and stderr's are, and within a line.
"""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from seatrial.backends.kubernetes.api import RECONNECT, REQUEST_SECONDS, Json, Kube, status_of
from seatrial.backends.kubernetes.manifests import labels
from seatrial.backends.kubernetes.watch import CachedObject, Watch
from seatrial.retry import Pauses
from seatrial.spec.errors import InfraError
from seatrial.spec.events import Output

GAP = b"[seatrial: the node rotated this log while it was out of reach, so lines may be missing here]\n"
_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d) ")
_LONGEST_STAMP = 36
# Whole lines with stamps as a kubelet in UTC writes them, which sort as text.
_USUAL_LINES = re.compile(rb"(?:\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}Z .*\n)+")
_USUAL_STAMP = 31
_SECOND = 10**9
_DISORDER = _SECOND // 4  # how far a line's time may be behind that of an earlier line


class LogDecoder:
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


_MARK = labels.SCRIPT_ENDED.encode()


class EndReport:
    """Finds the wrapper's report of its script's end in a log.

    A later reader must find the report too. So a cursor is a place in the log before the report, and the
    count of the bytes after that place that have been returned.
    """

    def __init__(self, cursor: str) -> None:
        self.place, _, returned = cursor.partition("+")
        self._returned = self._to_skip = int(returned or 0)
        self.terminated: Json | None = None  # as Kubernetes would report it
        self._held = b""

    @property
    def cursor(self) -> str:
        return f"{self.place}+{self._returned}" if self._returned else self.place

    def take(self, data: bytes, place: str, at: datetime) -> bytes:
        """Return the new output that comes before the report. `place` is the log's cursor after `data`."""
        output = self._before_report(data, at)
        new, self._to_skip = output[self._to_skip :], max(0, self._to_skip - len(output))
        if self._held or self.terminated:
            self._returned += len(new)
        elif output:
            self.place, self._returned = place, self._to_skip
        return new

    def _before_report(self, data: bytes, at: datetime) -> bytes:
        data, self._held = self._held + data, b""
        before, mark, report = data.partition(_MARK)
        if mark and b"\n" in report:
            code, _, message = report.partition(b"\n")[0].decode(errors="replace").partition(" ")
            ended = at.replace(microsecond=0).isoformat()
            self.terminated = {
                "exitCode": int(code),
                "finishedAt": ended,
                "message": message.replace("\t", "\n"),
            }
            return before
        start = len(before) if mark else data.rfind(_MARK[:1], -len(_MARK))
        if start >= 0 and _MARK.startswith(data[start : start + len(_MARK)]):
            data, self._held = data[:start], data[start:]
        return data


# A quiet connection cannot be told from a dead one, so it is opened again after this long: the first
# where silence can fail the test. Each time costs a TLS handshake, and the node a pass over the whole log.
QUIET_SECONDS, LONG_QUIET_SECONDS = 30.0, 120.0
# With nothing new for this long, all that was written has come.
IDLE_SECONDS = 0.25
# How long to try for the end of a log while the cluster answers: one that is needed, and any other.
NEEDED_SECONDS, OTHER_SECONDS = 60.0, 3.0
# A kubelet rotates a log at most every 10 s. It takes a reader that is two files behind straight to the newest.
BEHIND = timedelta(seconds=7)  # less, since the cluster's clock is read every 2 s and in whole seconds
_CLOSED = "closed"


class LogReader:
    def __init__(
        self,
        kube: Kube,
        watch: Watch,
        pod: CachedObject,
        container: str,
        name: str,
        cursor: str | None,
        stall: timedelta | None,
        emit: Callable[[Output], Awaitable[None]],
        on_script_end: Callable[[Json], None] | None = None,
    ) -> None:
        """`on_script_end` is for a container that outlives its script. Its log ends with the script."""
        self._kube, self._watch, self._emit = kube, watch, emit
        self._quiet = min(QUIET_SECONDS, max(stall.total_seconds() / 2, 5)) if stall else LONG_QUIET_SECONDS
        self._pod, self._container, self._name = pod, container, name
        self._restarts = pod.containers[container].get("restartCount", 0)
        self._lost = "it was out of reach" if cursor == _CLOSED else None  # why its end could not be read
        commands = {each["name"]: each.get("command", []) for each in pod.body["spec"]["containers"]}
        has_first_line = any(labels.FIRST_LINE in word for word in commands.get(container, []))
        self._on_script_end, self._script_end = on_script_end, EndReport("" if self._lost else cursor or "")
        self._lines = LogDecoder(self._script_end.place, f"{labels.FIRST_LINE}\n".encode() * has_first_line)
        self._connected = False
        self._is_behind = False  # the last lines were read long after the node could have sent them
        self._idle_since: float | None = None
        self._reported: datetime | None = None
        self._ending = asyncio.Event()
        self._finished_at, self._retry_seconds = 0.0, OTHER_SECONDS
        self._read: asyncio.Timeout | None = None
        self.task = asyncio.create_task(self._follow())

    @property
    def incomplete_reason(self) -> str | None:
        """The reason why part of the log is missing, if any is."""
        return self._lost or (
            "its node rotated it while it was out of reach" if self._lines.has_gap else None
        )

    def reported_until(self, now: datetime) -> datetime | None:
        """Return the time up to which the whole log has been emitted, if that is known."""
        if self.task.done() or (self._idle_since and time.monotonic() - self._idle_since > IDLE_SECONDS):
            return now
        return self._reported if self._connected else None

    def finish(self, needed: bool) -> None:
        """Tell the reader to read what has been written so far, and then stop."""
        if not self._ending.is_set():
            self._ending.set()
            self._finished_at = time.monotonic()
            self._retry_seconds = NEEDED_SECONDS if needed else OTHER_SECONDS
            if self._read and not self._read.expired():
                self._read.reschedule(asyncio.get_running_loop().time() + self._silence(following=True))

    def _silence(self, following: bool) -> float:
        if not following:
            return min(self._retry_seconds, REQUEST_SECONDS)
        if not self._ending.is_set():
            return self._quiet
        # A pod that is on its way out may be gone before a second request, so this one gets more time.
        return 1 if self._pod.terminating else IDLE_SECONDS

    def _is_overdue(self) -> bool:
        """Return whether a running container has kept printing for too long after `finish`."""
        waited = time.monotonic() - self._finished_at
        return not self._pod.state(self._container, "terminated") and waited > self._silence(following=True)

    async def _follow(self) -> None:
        pauses, failing_since = Pauses(RECONNECT), None
        while not self._lost:
            is_last, before, began = self._ending.is_set(), self._lines.cursor, time.monotonic()
            if self._pod.containers.get(self._container, {}).get("restartCount", 0) != self._restarts:
                return  # the same request would now give the next container's log
            try:
                await self._request(following=not is_last)
                if self._on_script_end and self._script_end.terminated:
                    self._on_script_end(self._script_end.terminated)
                    return
                if is_last:
                    self._lines.was_disconnected |= self._is_behind
                    if note := self._lines.end():
                        await self._emit(Output(self._lines.at, self._name, note, self._lines.cursor))
                    return
                pause = 1.0  # most likely the container has ended, and its pod is about to say so
            except InfraError as error:
                if self._lines.cursor != before or time.monotonic() - began > 5:
                    pauses.reset()
                pause, status = pauses.next(), status_of(error)
                if status == 403 and self._watch.fresh and pause > 2:
                    raise
                if is_last:
                    if not failing_since or self._lines.cursor != before or not self._watch.fresh:
                        failing_since = began
                    if status == 404 or time.monotonic() - failing_since >= self._retry_seconds:
                        # A stopped host's pod is expected to be gone.
                        await self._give_up(
                            str(error), say=status != 404 or self._retry_seconds == NEEDED_SECONDS
                        )
                        return
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await (asyncio.Event() if is_last else self._ending).wait()

    async def _request(self, following: bool) -> None:
        params: Json = {"container": self._container, "timestamps": "true", "follow": following}
        if since := self._lines.since:
            params["sinceTime"] = since
        self._lines.restart()
        opened_at = self._watch.now
        path, clock = await self._kube.path("Pod", self._pod.name, "log"), asyncio.get_running_loop().time
        try:
            async with (
                asyncio.timeout(min(self._silence(following), QUIET_SECONDS)) as self._read,
                self._kube.stream(path, params, silence=None) as response,
            ):
                self._connected, self._idle_since = True, time.monotonic()
                self._read.reschedule(clock() + self._silence(following))
                async for chunk in response.aiter_bytes():
                    self._idle_since = None
                    data, cursor = await self._decode(chunk, opened_at), self._lines.cursor
                    if self._on_script_end:
                        data = self._script_end.take(data, cursor, self._lines.at)
                        cursor = self._script_end.cursor
                    if data:
                        with self._untimed():
                            await self._emit(Output(self._lines.at, self._name, data, cursor))
                        self._reported = self._lines.at
                    if self._script_end.terminated:
                        return
                    self._idle_since = time.monotonic()
                    if following and self._ending.is_set() and self._is_overdue():
                        return
                    self._read.reschedule(clock() + self._silence(following))
        except TimeoutError:
            self._lines.was_disconnected |= not self._connected
            raise InfraError("its node did not answer", retry=True) from None
        except InfraError:
            self._lines.was_disconnected = True
            raise
        finally:
            self._connected, self._idle_since, self._read = False, None, None
        if self._lines.node_error:
            raise InfraError(f"its node said: {self._lines.node_error}", retry=True)

    async def _decode(self, chunk: bytes, opened_at: datetime | None) -> bytes:
        """Return a chunk's new output, with a note if the node may have skipped a file before it."""
        before, data = self._lines.at, self._lines.feed(chunk)
        if self._is_behind and self._lines.at - before >= BEHIND:
            with self._untimed():
                if not await self._is_in_newest_file(before):
                    data += self._lines.mark_gap()
        if data and opened_at and self._watch.now:
            self._is_behind = self._watch.now - max(self._lines.at, opened_at) >= BEHIND
        return data

    async def _is_in_newest_file(self, at: datetime) -> bool:
        path = await self._kube.path("Pod", self._pod.name, "log")
        query = {"container": self._container, "timestamps": "true", "limitBytes": 64}
        try:
            start = await self._kube.send("GET", path, params=query)
        except InfraError:
            return False
        return (first := time_of_first_line(start.content)) is not None and first <= at

    @contextmanager
    def _untimed(self) -> Iterator[None]:
        """Pause the read timeout, since time spent on our side is not a silent log."""
        read, self._read = self._read, None
        assert read
        if not read.expired():
            read.reschedule(None)
        yield
        self._read = read

    async def _give_up(self, why: str, say: bool) -> None:
        self._lost = why
        if say:
            note = self._lines.note(f"[seatrial: the rest of this log could not be read: {why}]\n".encode())
            await self._emit(Output(self._lines.at, self._name, note, _CLOSED))
