"""Tell why a flow run starts again: a crash, an eviction, a person's Retry, or a retry of its parent."""

import asyncio
import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import dropwhile, pairwise
from typing import Any
from uuid import uuid5

from prefect import State, get_client
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.settings import get_current_settings

from seatrial.orchestration import compat
from seatrial.spec.names import fingerprint

MAX_RESTARTS = 3
REVIVED = "Seatrial brings it back after a crash."


def count(states: Sequence[State[Any]]) -> int:
    """Count the automatic restarts since a person last started the run."""
    restarts, tried, previous = 0, False, None
    for state in sorted(states, key=lambda state: state.timestamp):
        if state.is_scheduled() and previous and not previous.is_scheduled():
            if (previous.is_final() or previous.is_paused()) and state.message != REVIVED:
                restarts = 0
            elif tried:  # a worker may report one crash twice
                restarts += 1
            tried = False
        tried = tried or state.is_pending() or state.is_running()
        previous = state
    return restarts


def last_retry(states: Sequence[State[Any]]) -> str | None:
    """Return the id of the state with which a person last retried the run after its end or a cancel."""
    meant = sorted((state for state in states if not state.is_crashed()), key=lambda state: state.timestamp)
    retries = [
        str(state.id)
        for before, state in pairwise(dropwhile(lambda state: not state.is_running(), meant))
        if state.is_scheduled() and (before.is_final() or before.is_cancelling())
    ]
    return retries[-1] if retries else None


def server() -> str:
    """Return a fingerprint of the Prefect server in use."""
    return fingerprint(get_current_settings().api.url)


async def read_runs(client: PrefectClient, ids: Iterable[object]) -> list[FlowRun]:
    """Return the flow runs that have not been deleted. A read by id would take any proxy's 404 for that."""
    return await client.read_flow_runs(
        flow_run_filter=FlowRunFilter.model_validate({"id": {"any_": list(ids)}})
    )


async def is_evicted(flow_run: FlowRun) -> bool:
    """Say whether this process is stopping only to start again in another pod. A cancel sends SIGTERM too."""
    if not compat.is_rescheduled_on_sigterm():
        return False
    try:
        async with asyncio.timeout(10), get_client() as client:
            found = await read_runs(client, [flow_run.id])
    except Exception:
        return True  # hours of training are not thrown away on a guess; the deadline still holds
    return any(
        each.state_type not in (StateType.CANCELLING, StateType.CANCELLED, StateType.PAUSED) for each in found
    )


async def stable_id(flow_run: FlowRun) -> str:
    """Return an id that stays the same when a flow that called this one is retried.

    A subflow gets a new id then, so it is known by the outermost run and by each call that led to it.
    """
    calls: list[tuple[str, int | None, Mapping[str, Any]]] = []
    async with get_client() as client:
        while flow_run.parent_task_run_id:
            call = await client.read_task_run(flow_run.parent_task_run_id)
            if not call.flow_run_id:
                break
            calls.append((str(flow_run.flow_id), compat.call_number(call), flow_run.parameters))
            flow_run = await client.read_flow_run(call.flow_run_id)
    return str(uuid5(flow_run.id, json.dumps(calls, sort_keys=True)) if calls else flow_run.id)
