"""Notice that a run or one of its subflows was cancelled in Prefect, which only changes a subflow's state."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.events.clients import get_events_subscriber
from prefect.events.filters import EventFilter, EventNameFilter

from seatrial import clock
from seatrial.orchestration import restarts

# Events trigger a read of the states. In case one is lost, a run also polls: every 240 s / its live tests.
SECONDS_A_TEST = 240
SHORTEST_PAUSE = 15
SHUTDOWN_SECONDS = 60  # a process that is stopping has ended by then
CANCELLED = (StateType.CANCELLING, StateType.CANCELLED)
EVENTS = [
    f"prefect.flow-run.{name}"
    for name in ("Cancelling", "Cancelled", "AwaitingRetry", "Scheduled", "deleted")
]


class Cancellation:
    """Watches the states of one run and its live subflows, and cancels the tests that a person has stopped."""

    def __init__(self, flow_run: FlowRun, cancel_test: Callable[[str], None]) -> None:
        self.flow_run, self._cancel_test = flow_run, cancel_test
        self.run_cancelled = False  # whether a person stopped the whole run
        self.run_paused = False
        self._evicted: asyncio.Task[bool] | None = None
        self._evicted_at = 0.0
        self._subflows: dict[str, str] = {}  # the id of each one's test, by its own
        self._tasks: list[asyncio.Task[None]] = []
        self._changed = asyncio.Event()

    @contextmanager
    def watching(self, subflow_id: str, test_id: str) -> Iterator[None]:
        """Cancel the test if a person cancels the subflow or the run while this block lasts."""
        self._subflows[subflow_id] = test_id
        if not self._tasks:
            self._changed = asyncio.Event()  # an event belongs to one loop, and this may be another
            self._tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._poll())]
        try:
            yield
        finally:
            del self._subflows[subflow_id]
            while self._tasks and not self._subflows:
                self._tasks.pop().cancel()

    async def is_evicted(self) -> bool:
        """Say whether the process is stopping only to start again elsewhere. One shutdown asks Prefect once."""
        if not self._evicted or clock.monotonic() - self._evicted_at > SHUTDOWN_SECONDS:
            self._evicted = asyncio.create_task(restarts.is_evicted(self.flow_run))
            self._evicted_at = clock.monotonic()
        return await asyncio.shield(self._evicted)

    async def _listen(self) -> None:
        wanted = EventFilter(event=EventNameFilter(name=EVENTS))
        await asyncio.sleep(SHORTEST_PAUSE)  # a short test needs no connection
        while True:
            connected = False
            with suppress(Exception):
                async with get_events_subscriber(wanted, reconnection_attempts=0) as events:
                    connected = True
                    self._changed.set()  # whatever came before was not heard
                    async for event in events:
                        id = event.resource.id.removeprefix("prefect.flow-run.")
                        if id in self._subflows or id == str(self.flow_run.id):
                            self._changed.set()
            if connected:
                self._changed.set()  # the server may have restarted, and have taken us for dead
            await asyncio.sleep(SHORTEST_PAUSE if connected else self._pause())

    async def _poll(self) -> None:
        pause: float = 2 * SHORTEST_PAUSE  # in case no connection for events can be made
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._changed.wait()
            heard = self._changed.is_set()  # an event can come before its state is stored, so read twice
            self._changed.clear()
            pause = self._pause() if await self.read_states() and not heard else SHORTEST_PAUSE

    def _pause(self) -> float:
        return max(SHORTEST_PAUSE, SECONDS_A_TEST / max(1, len(self._subflows)))

    async def read_states(self) -> bool:
        """Cancel what has been cancelled in Prefect, and say whether that answered."""
        cancelled = {"id": {"any_": list(self._subflows)}, "state": {"type": {"any_": CANCELLED}}}
        try:
            async with get_client() as client:
                self._see_run(*await restarts.read_runs(client, [self.flow_run.id]))
                found = await client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(cancelled))
        except Exception:
            return False
        self._cancel([str(subflow.id) for subflow in found])
        return True

    def _see_run(self, now: FlowRun | None = None) -> None:
        requeued = now and now.state_type in (StateType.SCHEDULED, StateType.PENDING)
        if not now or now.state_type in CANCELLED:  # a deleted run is a cancelled one
            self.run_cancelled = True
            self._cancel(list(self._subflows))
        elif self.flow_run.deployment_id and (requeued or now.run_count > self.flow_run.run_count):
            # Prefect has taken this process for dead and starts another, so no workload may be deleted.
            os._exit(0)

    def _cancel(self, subflow_ids: list[str]) -> None:
        for test_id in filter(None, map(self._subflows.get, subflow_ids)):
            self._cancel_test(test_id)
