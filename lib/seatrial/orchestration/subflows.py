"""Run each test as a Prefect subflow, and end the subflows that a lost process left open."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import datetime
from operator import attrgetter
from typing import Any
from uuid import UUID

import httpx
from prefect import State, get_client, get_run_logger
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import Abort
from prefect.states import Cancelled, Completed, Crashed, Failed, Running, Scheduled

from seatrial import clock
from seatrial.orchestration import compat, signals
from seatrial.spec.errors import InfraError
from seatrial.spec.result import Result

# All tests share one flow. Prefect's client remembers 100 flows, and past that asks again for every event.
FLOW_NAME = "seatrial-test"
# More subflows starting, or ending, at once only make the server refuse them and its client quadratic.
SUBFLOWS_AT_ONCE = 4
QUEUED_CHECK_SECONDS = 2.0
REFRESH_SECONDS = 15.0  # on average, between two calls of one run that only correct a Queued message
UNFINISHED = (StateType.SCHEDULED, StateType.PENDING, StateType.RUNNING, StateType.CANCELLING)
CUT_SHORT = (StateType.CANCELLED, StateType.CRASHED)


class Subflows:
    """Calls the subflows of one run, and limits how many start and end at once."""

    def __init__(self) -> None:
        self._links: dict[str, object] = {}  # by the name of each subflow that has ended
        self._outdated: set[UUID] = set()  # the subflows whose Queued message no longer holds
        self._limits: dict[tuple[asyncio.AbstractEventLoop, str], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(SUBFLOWS_AT_ONCE)
        )

    async def call(self, name: str, body: Callable[[], Awaitable[Result]], after: Sequence[str]) -> Result:
        """Run `body` as a subflow that the UI links to those in `after`. Once begun, it outlasts an outage."""
        result: Result | None = None
        loop, limit = asyncio.get_running_loop(), AsyncExitStack()

        async def subflow() -> State[Any]:
            nonlocal result
            await limit.aclose()
            result = await body()
            await limit.enter_async_context(self._limits[loop, "ending"])
            return state_of(result)

        flow = compat.unmatched_flow(subflow, FLOW_NAME, name)
        try:
            async with limit:
                await limit.enter_async_context(self._limits[loop, "starting"])
                state = await flow(
                    return_state=True, wait_for=[self._links[id] for id in after if id in self._links]
                )
        except (Exception, Abort) as error:
            if stop := signals.cancel_behind(error):
                raise stop from None
            trouble = f"{type(error).__name__}: {error}"
            get_run_logger().warning("Prefect did not take the state of %s: %s", name, trouble)
            if result is None:
                message = f"Prefect did not run its subflow: {trouble}"
                raise InfraError(message, retry=_is_outage(error)) from error
            return result
        if result is None:
            raise InfraError(f"Prefect did not run its subflow: {state.message}")
        self._links[name] = compat.link_to_subflow(state)
        return result

    @asynccontextmanager
    async def showing_waits(self, subflow: FlowRun, reason: Callable[[], str | None]) -> AsyncIterator[None]:
        """Show the subflow as Queued whenever there is a `reason`. A test that never waits costs no call."""
        ended, sending = asyncio.Event(), self._limits[asyncio.get_running_loop(), "waiting"]

        async def show() -> None:
            shown, shown_at = None, 0.0
            while not ended.is_set():
                why = reason()
                is_outdated = bool(why and shown and why != shown)
                (self._outdated.add if is_outdated else self._outdated.discard)(subflow.id)
                is_due = clock.monotonic() - shown_at >= REFRESH_SECONDS * len(self._outdated)
                if bool(why) != bool(shown) or (is_outdated and is_due):
                    async with sending:
                        why = reason()
                        if not ended.is_set() and await _show_wait(subflow.id, subflow.created, why):
                            shown, shown_at = why, clock.monotonic()
                with suppress(TimeoutError):
                    async with asyncio.timeout(QUEUED_CHECK_SECONDS):
                        await ended.wait()

        showing = asyncio.create_task(show())
        try:
            yield
            ended.set()
            await asyncio.wait([showing], timeout=10)  # or a state in flight could replace the final one
        finally:
            showing.cancel()
            self._outdated.discard(subflow.id)


async def _show_wait(subflow_id: UUID, created: datetime | None, reason: str | None) -> bool:
    """Set the state, and say whether Prefect answered. It is not forced, so it never undoes a cancel."""
    state: State[Any] = (
        Scheduled(name="Queued", message=reason, scheduled_time=created) if reason else Running()
    )
    with suppress(Exception):
        async with get_client() as client:
            await client.set_flow_run_state(subflow_id, state)
        return True
    return False


def state_of(result: Result) -> State[Any]:
    if result.passed:
        return Completed(message=result.headline)
    kind = Failed if result.verdict in ("failed", "error") else Cancelled
    return kind(name="Paused" if result.paused else result.verdict.title(), message=result.headline)


def _is_outage(error: BaseException | None) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error or error.response.status_code == httpx.codes.TOO_MANY_REQUESTS
    return isinstance(error, httpx.TransportError) or bool(error and _is_outage(error.__cause__))


async def read_subflows(client: PrefectClient, flow_run_id: object, **criteria: Any) -> list[FlowRun]:
    """Return the subflows of a flow run's tests, oldest first."""
    wanted = FlowRunFilter.model_validate({"parent_flow_run_id": {"any_": [flow_run_id]}, **criteria})
    ours = FlowFilter.model_validate({"name": {"any_": [FLOW_NAME]}})
    found: list[FlowRun] = []
    while page := await client.read_flow_runs(
        flow_filter=ours, flow_run_filter=wanted, sort=FlowRunSort.ID_DESC, offset=len(found)
    ):
        found += page
    return sorted(found, key=attrgetter("created"))


async def unfinished_subflows(client: PrefectClient, flow_run_id: object) -> list[FlowRun]:
    """Return the subflows that Prefect takes for live, as those of a killed process stay."""
    return await read_subflows(client, flow_run_id, state={"type": {"any_": UNFINISHED}})


async def close_leftovers(flow_run: FlowRun, result_of: Callable[[str], Awaitable[Result | None]]) -> None:
    """End the subflows that Prefect still takes for live. Call this only while none is.

    A stop between a test's verdict and its subflow's end leaves the subflow Cancelled or Crashed. That test
    does not run again, so its subflow is given the state of its verdict.
    """
    lost: State[Any] = Crashed(message="It was interrupted. If the run goes on, a later subflow takes over.")
    async with get_client() as client:
        found = await read_subflows(client, flow_run.id)
        latest = {subflow.name: subflow for subflow in found}
        for subflow in found:
            is_open = subflow.state_type in UNFINISHED
            if is_open or (subflow is latest[subflow.name] and subflow.state_type in CUT_SHORT):
                result = await result_of(subflow.name)
                if is_open or (result and (result.verdict in ("passed", "failed") or result.paused)):
                    state = state_of(result) if result else lost
                    await client.set_flow_run_state(subflow.id, state, force=True)
