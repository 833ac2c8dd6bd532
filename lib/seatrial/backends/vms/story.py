"""Turns what the workers say into events, and does between them what no one worker can."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from seatrial.backends.vms import worker
from seatrial.backends.vms.collect import collect
from seatrial.backends.vms.job import Job
from seatrial.backends.vms.provider import Pace, lost
from seatrial.backends.vms.ssh import Unreachable
from seatrial.backends.vms.worker import Exit, Status
from seatrial.spec.errors import InfraError
from seatrial.spec.events import Event, HostExit, Interrupted, Output, Started, Tick, Waiting
from seatrial.spec.sources import FileSource

ROUND_BYTES, MIN_CHUNK_BYTES = 8 << 20, 64 << 10
TICK_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 1.0
UNREACHABLE_SECONDS = 600.0
# Ticks are held back while scripts are being ended, but not for ever: a process may be stuck in a driver.
PATIENCE = timedelta(minutes=1)


@dataclass
class _Look:
    status: Status
    data: dict[str, bytes]  # the next bytes of each of its logs


class Story:
    def __init__(self, job: Job, cursors: Mapping[str, str]) -> None:
        self._job, self._test = job, job.workload.test
        self._offsets = {log: int(cursor) for log, cursor in cursors.items()}
        self._started: datetime | None = None
        self._ticked = self._heard = datetime.fromtimestamp(0, UTC)
        self._exits: dict[int, Exit] = {}  # those that have been told
        self._must_collect = bool(job.options.collect)

    async def events(self) -> AsyncGenerator[Event]:
        try:
            for part in (self._wait, self._run):
                async with aclosing(part()) as events:
                    async for event in events:
                        yield event
        except InfraError as error:
            # A VM that is lost during teardown takes nothing from a pass.
            if self._must_collect or not self._has_passed:
                yield Interrupted(datetime.now(UTC), error.cause, str(error), error.retry)
        self._job.is_over = True

    @property
    def _has_passed(self) -> bool:
        return 0 < len(self._exits) == len(self._job.workers) and not any(map(_failed, self._exits.values()))

    async def _wait(self) -> AsyncGenerator[Event]:
        job, told = self._job, ""
        starting = job.starting()
        while not starting.done():
            if job.reason != told:
                yield Waiting(job.workload.created_at, told := job.reason)
            if job.is_queued:
                yield Tick(datetime.now(UTC))
            await asyncio.wait([starting], timeout=TICK_SECONDS)
        if starting.cancelled():
            raise lost(job.workload.name)
        starting.result()

    async def _run(self) -> AsyncGenerator[Event]:
        job, pace, down, ticked = self._job, Pace(LONGEST_PAUSE_SECONDS), None, 0.0
        while True:
            if job.deleted:
                raise lost(job.workload.name)
            try:
                looks = await asyncio.gather(
                    *map(self._look, range(len(job.workers))), return_exceptions=True
                )
                seen = {host: look for host, look in enumerate(looks) if isinstance(look, _Look)}
                statuses = [look.status for look in seen.values()]
                if trouble := next((look for look in looks if isinstance(look, BaseException)), None):
                    for output in self._outputs(seen) if self._started else ():
                        yield output
                    raise trouble
                down, told = None, len(self._exits)
                for event in self._tell(seen):
                    yield event
                for event in await self._collect(statuses[0]):
                    yield event
                acted = await self._direct(statuses)
            except Unreachable as trouble:
                down = await self._endure(trouble, down or Pace())
                continue
            if any(self._is_behind(host, look.status) for host, look in seen.items()):
                continue
            now, ending = min(status.now for status in statuses), self._ending_since(statuses)
            stuck = ending and now - ending > PATIENCE
            if all(status.done for status in statuses) or (stuck and any(map(_failed, self._exits.values()))):
                break
            if acted or len(self._exits) > told:
                pace = Pace(LONGEST_PAUSE_SECONDS)
            elif (not ending or stuck) and time.monotonic() - ticked >= TICK_SECONDS:
                self._ticked, ticked = now, time.monotonic()
                yield Tick(now)
            await pace.pause()
        if not self._has_passed:
            await job.provider_answers()  # scripts fail as their VM, or another slice, is taken away
        if stalled := _stalled_at(statuses):
            yield Tick(stalled)

    async def _look(self, host: int) -> _Look:
        try:
            link = await self._job.workers[host].link()
            status = await worker.look(link)
            self._must_be_whole(host, status)
            chunk, data = max(MIN_CHUNK_BYTES, ROUND_BYTES // len(self._job.workers)), {}
            for name, log in status.logs.items():
                offset = self._offsets.get(f"{name}-{host}", 0)
                data[name] = await worker.read(link, name, offset, max(0, min(chunk, log.size - offset)))
            return _Look(status, data)
        except Unreachable as trouble:
            raise Unreachable(f"worker {host}: {trouble}") from None

    def _must_be_whole(self, host: int, status: Status) -> None:
        if not status.started or (status.stop and status.stop[0] == "deleted"):
            raise lost(self._job.workload.name)
        if status.exit and status.exit.phase != "run" and not _failed(status.exit):
            raise InfraError(f"worker {host} ended without starting the run", "node_lost", retry=True)
        if not (status.alive or status.done):
            message = f"worker {host} restarted, or the process that watches its scripts was killed"
            raise InfraError(message, "node_lost", retry=True)

    def _tell(self, seen: dict[int, _Look]) -> Iterator[Event]:
        statuses = [look.status for look in seen.values()]
        if not self._started:
            self._started = self._heard = min(status.started for status in statuses if status.started)
            yield Started(self._started, len(seen))
        yield from self._outputs(seen)
        for host, status in enumerate(statuses):
            exit, log = status.exit, f"host-{host}"
            unread = "host" in status.logs and self._offsets.get(log, 0) < status.logs["host"].size
            # After a stall, the clock gives the verdict: with all exits told, it would not be read.
            if not exit or host in self._exits or unread or exit.reason == "stalled":
                continue
            if exit.phase == "barrier" and exit.reason == "deadline" and all(each.ready for each in statuses):
                raise InfraError("set-up ended, and no flow was there to start the run", retry=True)
            self._exits[host] = exit
            yield HostExit(
                exit.at,
                host,
                log,
                exit.code,
                "run" if exit.phase == "run" else "setup",
                "deadline" if exit.reason == "deadline" else "stopped" if exit.reason else None,
            )

    def _outputs(self, seen: dict[int, _Look]) -> Iterator[Output]:
        assert self._started
        stalled = _stalled_at([look.status for look in seen.values()])
        for host, look in seen.items():
            for name, data in look.data.items():
                log, at = f"{name}-{host}", max(look.status.logs[name].written, self._started)
                if data:
                    # Last words, and teardown's, do not undo a stall.
                    at = self._started if stalled else max(at, self._ticked)
                    self._offsets[log] = self._offsets.get(log, 0) + len(data)
                    yield Output(at, log, data, str(self._offsets[log]))
                self._heard = max(self._heard, at)

    def _is_behind(self, host: int, status: Status) -> bool:
        return any(self._offsets.get(f"{name}-{host}", 0) < log.size for name, log in status.logs.items())

    async def _direct(self, statuses: list[Status]) -> bool:
        """Stop the workers, or let them go on from set-up. Says whether anything was asked of them."""
        running = {host: status for host, status in enumerate(statuses) if not (status.exit or status.stop)}
        silence, limit = min(status.now for status in statuses) - self._heard, self._test.stall_timeout
        if any(status.exit and _failed(status.exit) for status in statuses):
            order = ("stop", "stalled" if _stalled_at(statuses) else "stopped")
        elif all(status.ready for status in statuses) and not all(status.released for status in statuses):
            order = ("go", "yes")
        elif limit and silence > limit and not self._ending_since(statuses):
            order = ("stop", "stalled")
        else:
            return False
        for host in running:
            await (await self._job.workers[host].link()).ask("note", *order)
        return bool(running)

    def _ending_since(self, statuses: list[Status]) -> datetime | None:
        """Since when scripts are being ended. A tick now could end the story before `collect`."""
        assert self._started
        deadline = self._started + self._test.timeout
        times = [status.stop[1] for status in statuses if status.stop and not status.exit]
        times += [deadline for status in statuses if not status.exit and status.now >= deadline]
        if not times and _stalled_at(statuses):
            return min(status.now for status in statuses)  # teardown has a limit of its own
        return min(times, default=None)

    async def _collect(self, status: Status) -> list[Output]:
        notes = []
        if status.has_files and self._must_collect:
            try:
                await collect(await self._job.workers[0].link(), self._job.workload.output)
            except OSError as error:
                message = f"could not store what collect found: {error}"
                reads_files = any(isinstance(source, FileSource) for source in self._test.metrics)
                if reads_files and status.exit and not _failed(status.exit):  # it would fail for want of them
                    raise InfraError(message) from error
                if not self._offsets.get("collect"):
                    notes.append(Output(self._started or status.now, "collect", f"{message}\n".encode(), "1"))
        self._must_collect &= not (status.has_files or status.done)
        return notes

    async def _endure(self, trouble: Unreachable, down: Pace) -> Pace:
        if not await self._job.provider_answers():
            down = Pace()
        if down.waited > UNREACHABLE_SECONDS:
            message = f"no contact for {UNREACHABLE_SECONDS:.0f} s with {trouble}"
            raise InfraError(message, "node_lost", retry=True)
        await down.pause()
        return down


def _failed(exit: Exit) -> bool:
    return bool(exit.code or exit.reason)


def _stalled_at(statuses: list[Status]) -> datetime | None:
    stops = [status.stop for status in statuses if not status.exit or status.exit.reason == "stalled"]
    return max((stop[1] for stop in stops if stop and stop[0] == "stalled"), default=None)
