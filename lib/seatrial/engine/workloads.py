"""Create, adopt, keep and delete the workloads of a run, and hold the connections to their backends."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime

from seatrial import clock
from seatrial.backends.base import Backend, Resource
from seatrial.engine.logs import LogWriter
from seatrial.engine.prelude import with_prelude
from seatrial.engine.progress import Warnings
from seatrial.orchestration.signals import uninterrupted
from seatrial.records.hardware import Kept, UsedTarget, kept_workloads, name_of_place, used_targets
from seatrial.retry import Backoff, with_retries
from seatrial.site.model import Site
from seatrial.spec.errors import InfraError
from seatrial.spec.target import Target
from seatrial.spec.test import Test
from seatrial.spec.workload import Workload

OUTAGE = Backoff(factor=4)


@dataclass
class _Connections:
    """What belongs to one event loop. Prefect runs a submitted task in a loop of its own."""

    users: int = 0
    backends: dict[str, Backend] = field(default_factory=dict)  # by the target's JSON
    deleting: dict[str, asyncio.Task[None]] = field(default_factory=dict)  # by name: retries and expiries
    listing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Workloads:
    def __init__(self, site: Site, secrets: Mapping[str, str], warnings: Warnings) -> None:
        self._site, self._secrets, self._warnings = site, secrets, warnings
        self._kept = kept_workloads(site)
        self._by_loop: dict[asyncio.AbstractEventLoop, _Connections] = defaultdict(_Connections)
        self._listed: dict[str, list[Resource]] = {}  # by target
        self._remembered: set[str] = set()  # the targets that the janitor has been told of
        self.followers: dict[str, object] = {}  # the one caller that follows each workload, by name
        self.open_logs: dict[str, LogWriter] = {}  # of those that were not followed to their end, by name
        self.live: dict[str, Workload] = {}  # those that may hold hardware, by name

    @property
    def _connections(self) -> _Connections:
        return self._by_loop[asyncio.get_running_loop()]

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Keep this event loop's backends open. They are closed when its last user leaves."""
        connections = self._connections
        connections.users += 1
        try:
            yield
        finally:
            connections.users -= 1
            if not connections.users:
                del self._by_loop[asyncio.get_running_loop()]
                await uninterrupted(_close(connections))

    def backend(self, target: Target) -> Backend:
        """Return the backend of a target. A workload has its own copy, as the site may have changed since."""
        key, backends = target.model_dump_json(), self._connections.backends
        if key not in backends:
            backends[key] = self._site.backend(target)
        return backends[key]

    def live_of(self, test: Test) -> list[Workload]:
        return [workload for workload in list(self.live.values()) if workload.test.id == test.id]

    async def create(self, workload: Workload) -> None:
        self.live[workload.name] = workload
        secrets = {name: self._secrets.get(name, "") for name in workload.test.secrets}
        await self.backend(workload.target).provision(with_prelude(workload), secrets)
        if not workload.target.is_local and (name := workload.test.target) not in self._remembered:
            self._remembered.add(name)
            remember = asyncio.to_thread(
                used_targets(self._site).put,
                name_of_place(workload.target),
                UsedTarget(name=name, target=workload.target),
            )
            await self._warnings.warn_on_error(
                workload.suite, f"note target {name!r} for the janitor", remember
            )

    async def adopt(self, workload: Workload) -> bool:
        """Take over a workload, and say whether it still exists. It may be hours old, so an outage is waited out."""

        async def attach() -> bool:
            if not any(each.name == workload.name for each in await self.backend(workload.target).owned()):
                del self.live[workload.name]
                return False
            await self.create(workload)  # it may have been left half made
            return True

        def is_transient(error: Exception) -> bool:
            is_outage = isinstance(error, InfraError) and error.cause == "network" and error.retry
            return is_outage and clock.now() <= workload.expires_at

        self.live[workload.name] = workload
        return await with_retries(attach, is_transient, OUTAGE)

    async def delete(self, workload: Workload) -> None:
        """Delete a workload. A failure is a warning, and is retried in the background to free the hardware."""

        async def delete() -> None:
            await self.backend(workload.target).delete(workload.name)
            self.live.pop(workload.name, None)

        logs = self.open_logs.pop(workload.name, None)
        deleting = logs.read_to_end(self.backend(workload.target), workload, delete) if logs else delete()
        deleted = await self._warnings.warn_on_error(
            workload.test.id, f"delete workload {workload.name}", deleting
        )
        if not deleted and workload.name not in self._connections.deleting:
            again = with_retries(delete, lambda error: isinstance(error, InfraError), OUTAGE)
            self._connections.deleting[workload.name] = asyncio.create_task(again)

    async def keep_or_delete(self, workload: Workload, has_failed: bool) -> Kept | None:
        """Keep a workload that has failed, or else delete it. A kept one is not deleted when the run ends."""
        record = None

        async def keep() -> None:
            nonlocal record
            record = await self._keep(workload)

        if has_failed:
            await self._warnings.warn_on_error(workload.test.id, "keep its hardware", keep())
        if not record:
            await self.delete(workload)
            return None
        self.live.pop(workload.name, None)
        # Other tests of this run may be waiting for the hardware, with no janitor around.
        self._connections.deleting[workload.name] = asyncio.create_task(self._expire(workload, record.until))
        return record

    async def _keep(self, workload: Workload) -> Kept:
        now = clock.now()
        if earlier := await asyncio.to_thread(self._kept.get, workload.name):
            return earlier  # by a process that died before it recorded the verdict
        until = min(now + workload.extra_time, workload.expires_at)
        if not (commands := await self.backend(workload.target).keep(workload, until)):
            raise InfraError("its hosts had already ended")
        record = Kept(
            name=workload.name,
            run_id=workload.run_id,
            suite=workload.suite,
            test_id=workload.test.id,
            target=workload.test.target,
            since=now,
            until=until,
            enter=commands,
        )
        await asyncio.to_thread(self._kept.put, record.name, record)
        return record

    async def _expire(self, workload: Workload, until: datetime) -> None:
        await asyncio.sleep((until - clock.now()).total_seconds())
        with suppress(InfraError, OSError):  # the janitor tries again
            await self.backend(workload.target).delete(workload.name)
            await asyncio.to_thread(self._kept.remove, workload.name)

    async def of_other_runs(self, test: Test, suite: str, flow_run_id: str) -> list[Resource]:
        """Return the live workloads that other runs of the suite have for this test, but for trials and kept ones."""

        def of_this_test() -> list[Resource]:
            return [other for other in self._listed[test.target] if other.test_id == test.id]

        # A target is listed once, and again only for a test that was in the list.
        async with self._connections.listing:
            if test.target not in self._listed or of_this_test():
                self._listed[test.target] = [
                    other
                    for other in await self.backend(self._site.targets[test.target]).owned()
                    if (other.suite, other.trial) == (suite, False)
                    and other.run_id != flow_run_id
                    and other.size
                    and other.expires_at > clock.now()
                ]
        if not any(other.may_be_kept for other in of_this_test()):
            return of_this_test()
        with suppress(InfraError):
            names = await asyncio.to_thread(self._kept.list)
            return [other for other in of_this_test() if other.name not in names]
        return []


async def _close(connections: _Connections) -> None:
    for task in connections.deleting.values():
        task.cancel()
    await asyncio.gather(*(each.close() for each in connections.backends.values()), return_exceptions=True)
