"""The queue for a target's capacity, shared by all suites through the site's output.

Each run has one ticket in the queue, for its next test, and then goes to the back: a large suite starves no
other. A test may pass those ahead only if room is left for them too: small tests starve no large one.
What is taken is counted from live workloads, so no crash can leave it wrong.
"""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta

from pydantic import AwareDatetime, BaseModel, ValidationError

from seatrial import storage
from seatrial.backends.base import Backend, Resource
from seatrial.engine.progress import ProgressReporter
from seatrial.engine.workloads import Workloads
from seatrial.orchestration.locks import lock
from seatrial.records import paths
from seatrial.retry import Backoff, poll
from seatrial.site.model import Site
from seatrial.spec.errors import InfraError
from seatrial.spec.names import distinct_slug, slug
from seatrial.spec.test import Test
from seatrial.storage import documents

PAUSES = Backoff(first=0.25, longest=10, factor=1.5)
RENEW_AFTER = timedelta(seconds=30)
ABANDONED_AFTER = timedelta(minutes=3)
OUTAGE_SECONDS = 600


class Ticket(BaseModel):
    run_id: str
    suite: str
    test_id: str
    size: int
    since: AwareDatetime
    renewed: AwareDatetime


def lock_name(site: str, target: str) -> str:
    """Return the name of the Prefect limit under which a run counts what is taken and creates its workload."""
    return f"seatrial-{site}-{distinct_slug(target)}"


def reason_to_wait(
    ticket: Ticket, tickets: Sequence[Ticket], held: Sequence[Resource], capacity: int
) -> str | None:
    """Return why a ticket must wait, or None if there is room for it."""
    ahead = [
        other
        for other in tickets
        if (other.since, other.run_id) < (ticket.since, ticket.run_id)
        and ticket.renewed - other.renewed < ABANDONED_AFTER
    ]
    taken = sum(resource.size for resource in held)
    if taken + sum(other.size for other in ahead) + ticket.size <= capacity:
        return None
    reasons = [f"needs {ticket.size}, and {max(0, capacity - taken)} of {capacity} are free"]
    for words, others in (("held by", held), ("behind", ahead)):
        if names := [f"{other.suite}/{other.test_id}" for other in others]:
            reasons.append(
                f"{words} {', '.join(names[:3])}" + (f" and {len(names) - 3} more" if names[3:] else "")
            )
    return "; ".join(reasons)


class CapacityQueue:
    def __init__(self, site: Site, suite: str, run_id: str, workloads: Workloads) -> None:
        self._site, self._suite, self._run_id, self._workloads = site, suite, run_id, workloads
        # One test of the run at a time has a ticket for a target.
        self._locks: dict[tuple[asyncio.AbstractEventLoop, str], asyncio.Lock] = defaultdict(asyncio.Lock)

    @asynccontextmanager
    async def reserved(self, test: Test) -> AsyncIterator[None]:
        """Wait until the target has room, which no timeout limits. Create the workload inside the block."""
        target = self._site.targets[test.target]
        if target.capacity is None:
            yield
            return
        own_queue = self._locks[asyncio.get_running_loop(), test.target]
        if own_queue.locked():
            ProgressReporter(test.id).queued(f"target {test.target!r}: behind other tests of this suite")
        async with own_queue:
            name, now = lock_name(self._site.name, test.target), datetime.now(UTC)
            ticket = Ticket(
                run_id=self._run_id,
                suite=self._suite,
                test_id=test.id,
                size=test.size,
                since=now,
                renewed=now,
            )
            folder = paths.queue(self._site.output_root, name)
            waiter = _Waiter(ticket, folder, test.target, target.capacity, self._workloads.backend(target))
            try:
                while True:
                    await poll(waiter.has_room, PAUSES)
                    async with lock(name):  # two runs may have seen the same room at once
                        if await waiter.has_room():
                            yield
                            return
            finally:
                await waiter.leave()


class _Waiter:
    """Keeps one ticket in the queue, and compares it with the other tickets and the live workloads."""

    def __init__(self, ticket: Ticket, folder: str, target: str, capacity: int, backend: Backend) -> None:
        self._ticket, self._folder, self._backend = ticket, folder, backend
        self._target, self._capacity = target, capacity
        # A submitted task has a thread and a ticket of its own. A restarted run replaces its old ticket.
        self._url = f"{folder}{ticket.run_id}-{slug(threading.current_thread().name, 60)}.json"
        self._progress = ProgressReporter(ticket.test_id)
        self._written: datetime | None = None
        self._answered = time.monotonic()

    async def has_room(self) -> bool:
        if reason := await self._reason_to_wait():
            self._progress.queued(f"target {self._target!r}: {reason}")
        return not reason

    async def _reason_to_wait(self) -> str | None:
        try:
            # In this order: a ticket is removed only once its workload can be seen.
            tickets = await asyncio.to_thread(self._renew_and_list)
            held = [each for each in await self._backend.owned() if each.target == self._target and each.size]
        except (OSError, InfraError) as error:
            lasting = isinstance(error, InfraError) and error.cause != "network"
            if lasting or time.monotonic() - self._answered > OUTAGE_SECONDS:
                raise
            return f"cannot count what is taken: {error}"
        self._answered = time.monotonic()
        return reason_to_wait(self._ticket, tickets, held, self._capacity)

    def _renew_and_list(self) -> list[Ticket]:
        self._ticket.renewed = now = datetime.now(UTC)
        if not self._written or now - self._written > RENEW_AFTER:
            storage.write(self._url, self._ticket.model_dump_json().encode())
            self._written = now
        tickets = []
        for file in documents.files_in(self._folder):
            if now - file.modified > 10 * ABANDONED_AFTER:
                storage.remove(file.url)
            elif file.url != self._url and (data := storage.read(file.url)):
                with suppress(ValidationError):  # its run, if it has one, writes it again
                    tickets.append(Ticket.model_validate_json(data))
        return tickets

    async def leave(self) -> None:
        with suppress(OSError):  # it is passed over once it is no longer renewed
            await asyncio.to_thread(storage.remove, self._url)
