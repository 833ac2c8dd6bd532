"""The queue for a target's capacity, shared by all suites through the states that their runs publish.

Each run has one ticket in the queue, for its next test, and then goes to the back: a large suite starves no
other. A test may pass those ahead only if room is left for them too: small tests starve no large one.
What is taken is counted from live workloads, so no crash can leave it wrong.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager

from seatrial import clock
from seatrial.backends.base import Resource
from seatrial.engine.progress import ProgressReporter
from seatrial.engine.workloads import Workloads
from seatrial.orchestration.locks import lock
from seatrial.records import live
from seatrial.records.live import LiveRun, LiveTests, Ticket
from seatrial.retry import Backoff, poll
from seatrial.site.model import Site
from seatrial.spec.errors import InfraError
from seatrial.spec.names import distinct_slug
from seatrial.spec.test import Test

PAUSES = Backoff(first=0.25, longest=10, factor=1.5)
OUTAGE_SECONDS = 600


def lock_name(site: str, target: str) -> str:
    """Return the name of the Prefect limit under which a run counts what is taken and creates its workload."""
    return f"seatrial-{site}-{distinct_slug(target)}"


def reason_to_wait(
    ticket: Ticket, target: str, others: Iterable[LiveRun], held: Sequence[Resource], capacity: int
) -> str | None:
    """Return why a ticket must wait for a target, or None if there is room for it."""
    ahead = [
        (f"{run.suite}/{id}", test.ticket.size)
        for run in others
        for id, test in run.tests.items()
        if test.target == target and test.ticket and test.ticket.since < ticket.since and run.is_alive
    ]
    holders = [
        (f"{each.suite}/{each.test_id}", each.size) for each in held if each.target == target and each.size
    ]
    taken = sum(size for _, size in holders)
    if taken + sum(size for _, size in ahead) + ticket.size <= capacity:
        return None
    reasons = [f"needs {ticket.size}, and {max(0, capacity - taken)} of {capacity} are free"]
    for words, tests in (("held by", holders), ("behind", ahead)):
        if names := [name for name, _ in tests]:
            more = f" and {len(names) - 3} more" if names[3:] else ""
            reasons.append(f"{words} {', '.join(names[:3])}{more}")
    return "; ".join(reasons)


class CapacityQueue:
    def __init__(self, site: Site, run_id: str, workloads: Workloads, live_tests: LiveTests) -> None:
        self._site, self._run_id, self._workloads, self._live = site, run_id, workloads, live_tests
        # One test of the run at a time has a ticket for a target.
        self._locks: dict[tuple[asyncio.AbstractEventLoop, str], asyncio.Lock] = defaultdict(asyncio.Lock)

    @asynccontextmanager
    async def reserved(self, test: Test) -> AsyncIterator[None]:
        """Wait until the target has room, which no timeout limits. Create the workload inside the block."""
        target = self._site.targets[test.target]
        if (capacity := target.capacity) is None:
            yield
            return
        progress, answered = ProgressReporter(test.id), 0.0

        async def has_room() -> bool:
            nonlocal answered
            try:
                # In this order: a ticket is given up only once its workload can be seen.
                runs = await asyncio.to_thread(live.runs(self._site).list)
                held = await self._workloads.backend(target).owned()
                others = [run for id, run in runs.items() if id != self._run_id]
                reason = reason_to_wait(ticket, test.target, others, held, capacity)
                answered = clock.monotonic()
            except InfraError as error:
                if error.cause != "network" or clock.monotonic() - answered > OUTAGE_SECONDS:
                    raise
                reason = f"cannot count what is taken: {error}"
            if reason:
                progress.queued(f"target {test.target!r}: {reason}")
            # Also with room: two runs that find a dead holder's lock may both take it.
            self._live.set_ticket(test.id, ticket)
            return not reason

        own_queue = self._locks[asyncio.get_running_loop(), test.target]
        if own_queue.locked():
            ProgressReporter(test.id).queued(f"target {test.target!r}: behind other tests of this suite")
        async with own_queue:
            ticket, answered = Ticket(size=test.size, since=clock.now()), clock.monotonic()
            try:
                while True:
                    await poll(has_room, PAUSES)
                    async with lock(lock_name(self._site.name, test.target)):
                        if await has_room():  # two runs may have seen the same room at once
                            yield
                            return
            finally:
                self._live.set_ticket(test.id, None)
