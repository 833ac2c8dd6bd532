"""Read one container's log to its end, across any number of connections."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta

from seatrial.backends.gke.api import RECONNECT, REQUEST_SECONDS, Json, Kube, status_of
from seatrial.backends.gke.cache import CachedObject
from seatrial.backends.gke.keep import ScriptEnd
from seatrial.backends.gke.lines import Lines, time_of_first_line
from seatrial.backends.gke.manifests.labels import FIRST_LINE
from seatrial.backends.gke.watch import Watch
from seatrial.retry import Pauses
from seatrial.spec.errors import InfraError
from seatrial.spec.events import Output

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


class Log:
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
        has_first_line = any(FIRST_LINE in word for word in commands.get(container, []))
        self._on_script_end, self._script_end = on_script_end, ScriptEnd("" if self._lost else cursor or "")
        self._lines = Lines(self._script_end.place, f"{FIRST_LINE}\n".encode() * has_first_line)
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
