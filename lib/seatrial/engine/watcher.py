"""Notice what is done to a run in Prefect. Cancelling a subflow there only changes its state."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, StateType

from seatrial.engine.run import Run
from seatrial.spec.result import Result

POLL_SECONDS = 15
CANCELLED = (StateType.CANCELLING, StateType.CANCELLED)


@contextmanager
def watched(run: Run, subflow_id: str, test_id: str, work: asyncio.Task[Result]) -> Iterator[None]:
    """Inside, `work` is cancelled if a person cancels the subflow or the run. One call covers all tests."""
    run.subflows[subflow_id] = (test_id, work)
    run.watcher = run.watcher or asyncio.create_task(_watch(run))
    try:
        yield
    finally:
        del run.subflows[subflow_id]
        if not run.subflows:
            run.watcher.cancel()
            run.watcher = None


async def _watch(run: Run) -> None:
    out_of_touch = False
    for poll in count():
        await asyncio.sleep(POLL_SECONDS)
        try:
            async with get_client() as client:
                if out_of_touch or poll % 4 == 0:  # a run that another process has taken is Running too
                    _react(run, await client.read_flow_run(run.flow_run.id))
                changed = {
                    "id": {"any_": [run.id, *run.subflows]},
                    "state": {"type": {"not_any_": ["RUNNING"]}},
                }
                for flow_run in await client.read_flow_runs(
                    flow_run_filter=FlowRunFilter.model_validate(changed)
                ):
                    _react(run, flow_run)
            out_of_touch = False
        except Exception:
            out_of_touch = True


def _react(run: Run, flow_run: FlowRun) -> None:
    whole = flow_run.id == run.flow_run.id
    if flow_run.state_type in CANCELLED:
        run.stopped = run.stopped or whole
        for subflow_id, (test_id, work) in run.subflows.items():
            if (whole or subflow_id == str(flow_run.id)) and test_id not in run.cancelled:
                run.cancelled.add(test_id)
                work.cancel()
    elif whole and flow_run.deployment_id and not run.composed:
        requeued = flow_run.state_type in (StateType.SCHEDULED, StateType.PENDING)
        if requeued or flow_run.run_count > run.flow_run.run_count:
            # We were taken for dead, and another process takes over. It must find all as after a kill.
            os._exit(0)
