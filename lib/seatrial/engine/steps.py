"""Wait for a line of a running workload's log, and kill one of its hosts: `wait_for_log` and `interrupt`."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from seatrial.engine.attempts import entry_of
from seatrial.engine.monitor import StopCondition, monitor
from seatrial.engine.run import Run
from seatrial.orchestration.signals import uninterrupted
from seatrial.records.logs import LineSplitter, stored_logs, unmasked
from seatrial.spec.errors import BadInput, InfraError, StepsError
from seatrial.spec.events import Event, Output, Started, Tick, Waiting, host_of
from seatrial.spec.search import TimedPattern, TooSlow
from seatrial.spec.workload import Workload


async def wait_for_line(run: Run, workload: Workload, pattern: str, host: int | None) -> re.Match[str] | None:
    """Return the first match in a line of a host, or None if the workload ends without one."""
    search = _LineSearch(run, workload, pattern, host)
    if await monitor(run, workload, search):
        await search.in_whole_logs()
    return search.match


async def interrupt_host(run: Run, workload: Workload, host: int) -> bool:
    """Kill a host once in an attempt, as soon as it runs. Return False if the workload ends first."""
    returned = (await entry_of(run, workload)).interrupts.get(host)
    if returned is False:
        message = (
            f"the flow's process was lost as it interrupted host {host}, which may or may not have happened"
        )
        raise InfraError(message, "node_lost", retry=True)
    if returned:
        return True
    killer = _HostKiller(run, workload, host)
    await monitor(run, workload, killer)
    return killer.done


class _LineSearch(StopCondition):
    def __init__(self, run: Run, workload: Workload, pattern: str, host: int | None) -> None:
        self._masker, self._output, self._host = run.masker, workload.output, host
        self._pattern = TimedPattern(pattern)
        self._lines: dict[str, LineSplitter] = defaultdict(LineSplitter)
        self.match: re.Match[str] | None = None

    async def in_stored_logs(self, urls: Mapping[str, str], lengths: Mapping[str, int]) -> bool:
        return await asyncio.to_thread(self._search_stored, urls, lengths)

    async def at(self, event: Event) -> bool:
        return isinstance(event, Output) and await asyncio.to_thread(self._search, event.log, [event.data])

    async def without_events(self) -> bool:
        return await self.in_stored_logs(await asyncio.to_thread(stored_logs, self._output), {})

    async def in_whole_logs(self) -> bool:
        """Search the logs of a workload that has ended, whose last lines may have no end."""
        return await self.without_events() or await asyncio.to_thread(
            any, (self._search(log, [b"\n"]) for log in list(self._lines))
        )

    def _search_stored(self, urls: Mapping[str, str], lengths: Mapping[str, int]) -> bool:
        self._lines.clear()
        return any(
            self._search(log, unmasked(url, self._masker, lengths.get(log))) for log, url in urls.items()
        )

    def _search(self, log: str, chunks: Iterable[bytes]) -> bool:
        if host_of(log) is not None and self._host in (None, host_of(log)):
            lines = (line for chunk in chunks for line in self._lines[log].feed(chunk))
            printed = (line for line in lines if not line.startswith("\x1e"))  # not the prelude's reports
            try:
                self.match = next((match for line in printed for match in self._pattern.matches(line)), None)
            except TooSlow as error:
                raise StepsError(f"in wait_for_log, {error}") from None
        return bool(self.match)


class _HostKiller(StopCondition):
    """Kills a host, and is met at the restart, so that the old pods' logs are stored before they are deleted."""

    def __init__(self, run: Run, workload: Workload, host: int) -> None:
        self._run, self._workload, self._host = run, workload, host
        self._is_running = False
        self.done = False

    async def at(self, event: Event) -> bool:
        if isinstance(event, Started | Waiting):
            self._is_running = isinstance(event, Started)
        if self._is_running and not self.done and isinstance(event, Started | Tick):
            await self.without_events()
        return self.done and isinstance(event, Waiting)

    async def without_events(self) -> bool:
        self.done = await uninterrupted(self._kill())
        return self.done

    async def _kill(self) -> bool:
        await self._record(False)
        try:
            killed = await self._run.workloads.backend(self._workload.target).interrupt(
                self._workload, self._host
            )
        except BadInput:
            await self._record(None)
            raise
        await self._record(killed or None)
        return killed

    async def _record(self, returned: bool | None) -> None:
        """Record that the kill was sent (False), has happened (True), or did nothing (None)."""
        entry = await entry_of(self._run, self._workload)
        calls = {
            host: state
            for host, state in (entry.interrupts | {self._host: returned}).items()
            if state is not None
        }
        await self._run.record.save(entry.model_copy(update={"interrupts": calls}))
