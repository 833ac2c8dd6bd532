"""The queue for a target's hardware, shared by all suites through the site's output.

Each run stands in the line once, for its next test, and then goes to the back: a large suite starves no
other. A test may pass those ahead only if room is left for them too: small tests starve no large one.
What is taken is counted from live workloads, so no crash can leave it wrong.
"""

import asyncio
import glob
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta

import httpx
from prefect import get_client
from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate
from pydantic import BaseModel

from seatrial import storage
from seatrial.backends.base import Resource
from seatrial.engine.narrator import Narrator
from seatrial.engine.run import Run
from seatrial.spec.errors import InfraError
from seatrial.spec.names import distinct_slug
from seatrial.spec.test import Test

FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 10
RENEW_AFTER = timedelta(seconds=30)
ABANDONED_AFTER = timedelta(minutes=3)
OUTAGE_SECONDS = 600
STUCK_GUARD_SECONDS = 60


class Ticket(BaseModel):
    run_id: str
    suite: str
    test_id: str
    size: int
    since: datetime
    renewed: datetime


def guard_name(site: str, target: str) -> str:
    """The Prefect limit, of one slot, that lets one run at a time count and then create."""
    return f"seatrial-{site}-{distinct_slug(target)}"


def obstacle(
    ticket: Ticket, tickets: Sequence[Ticket], held: Sequence[Resource], capacity: int
) -> str | None:
    """What the ticket waits behind, or None if it may go."""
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


@asynccontextmanager
async def turn(run: Run, test: Test) -> AsyncIterator[None]:
    """Wait, on no clock of the test's, until the target has room. Create the workload inside."""
    capacity = run.site.targets[test.target].capacity
    if capacity is None:
        yield
        return
    own_line = run.lines.setdefault(test.target, asyncio.Lock())
    if own_line.locked():
        Narrator(test.id).queued(f"target {test.target!r}: behind other tests of this suite")
    async with own_line:
        # A new narrator, or what the test waits behind now would reach Prefect only minutes later.
        place, narrator = _Place(run, test, capacity), Narrator(test.id)
        try:
            while True:
                await place.wait(narrator)
                async with _guard(guard_name(run.site.name, test.target)):
                    if not await place.obstacle():
                        yield
                        return
        finally:
            await place.leave()


class _Place:
    def __init__(self, run: Run, test: Test, capacity: int) -> None:
        self._target, self._capacity = test.target, capacity
        self._backend = run.backend(run.site.targets[test.target])
        self._folder = f"{run.site.output_root}records/queues/{guard_name(run.site.name, test.target)}/"
        self._url = f"{self._folder}{run.id}.json"
        now = datetime.now(UTC)
        self._ticket = Ticket(
            run_id=run.id, suite=run.suite, test_id=test.id, size=test.size, since=now, renewed=now
        )
        self._written: datetime | None = None
        self._answered = time.monotonic()

    async def wait(self, narrator: Narrator) -> None:
        pause = FIRST_PAUSE_SECONDS
        while reason := await self.obstacle():
            narrator.queued(f"target {self._target!r}: {reason}")
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, LONGEST_PAUSE_SECONDS)

    async def obstacle(self) -> str | None:
        try:
            # In this order: a ticket is removed only once its workload can be seen.
            tickets = await asyncio.to_thread(self._stand_in_line)
            held = [each for each in await self._backend.owned() if each.target == self._target and each.size]
        except (OSError, InfraError) as error:
            lasting = isinstance(error, InfraError) and error.cause != "network"
            if lasting or time.monotonic() - self._answered > OUTAGE_SECONDS:
                raise
            return f"cannot count what is taken: {error}"
        self._answered = time.monotonic()
        return obstacle(self._ticket, tickets, held, self._capacity)

    def _stand_in_line(self) -> list[Ticket]:
        self._ticket.renewed = now = datetime.now(UTC)
        if not self._written or now - self._written > RENEW_AFTER:
            storage.write(self._url, self._ticket.model_dump_json().encode())
            self._written = now
        tickets = []
        for file in storage.find(f"{glob.escape(self._folder)}*.json"):
            if now - file.modified > 10 * ABANDONED_AFTER:
                storage.remove(file.url)
            elif file.url != self._url and (data := storage.read(file.url)):
                tickets.append(Ticket.model_validate_json(data))
        return tickets

    async def leave(self) -> None:
        with suppress(OSError):  # it is passed over once it is no longer renewed
            await asyncio.to_thread(storage.remove, self._url)


@asynccontextmanager
async def _guard(name: str) -> AsyncIterator[None]:
    """It settles only ties, which tickets cannot. Without Prefect, or without the limit, tickets must do.

    It takes no lease, since a server forgets leases when it restarts and leaves their slots taken.
    """
    async with get_client() as client:
        began, taken = time.monotonic(), False
        with suppress(httpx.HTTPError):
            while not taken:
                try:
                    await client.increment_concurrency_slots([name], 1, "concurrency")
                    taken = True
                except httpx.HTTPStatusError as error:
                    if error.response.status_code != httpx.codes.LOCKED:
                        raise
                    waited = time.monotonic() - began
                    await asyncio.sleep(min(0.5 + waited / 2, LONGEST_PAUSE_SECONDS))
                    if waited > STUCK_GUARD_SECONDS:  # its holder died
                        await client.update_global_concurrency_limit(
                            name, GlobalConcurrencyLimitUpdate(active_slots=0)
                        )
                        began = time.monotonic()
        try:
            yield
        finally:
            with suppress(httpx.HTTPError, TimeoutError):
                async with asyncio.timeout(10):
                    if taken:
                        await client.release_concurrency_slots([name], 1, time.monotonic() - began)
