"""The uses of Prefect's internals. tests/orchestration/test_compat.py names the one that an upgrade breaks.

One more is in site/model.py, which cannot import from here: it passes `_sync=True` to `Block.load`.
"""

import logging
import os
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any
from uuid import uuid4

from prefect import Flow, State
from prefect.blocks.core import Block
from prefect.client.schemas.objects import FlowRun, TaskRun
from prefect.client.schemas.schedules import SCHEDULE_TYPES
from prefect.context import FlowRunContext
from prefect.utilities.engine import link_state_to_flow_run_result
from prefect.utilities.templating import apply_values
from prefect.utilities.urls import url_for
from pydantic import TypeAdapter
from starlette.types import ASGIApp

SIGTERM_BEHAVIOR = "PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR"


class Link:
    """A placeholder for the result of a subflow, to pass in `wait_for`."""


def enclosing_flows() -> list[tuple[Flow[..., Any], FlowRun]]:
    """Return the flow that is running, and then each flow of this process that called it."""
    found = []
    context = FlowRunContext.get()
    while isinstance(context, FlowRunContext) and context.flow and context.flow_run:
        found.append((context.flow, context.flow_run))
        context = context._token and context._token.old_value
    return found


def is_deployed() -> bool:
    """Say whether a deployment started the flow that is running, or one that called it."""
    return any(flow_run.deployment_id for _, flow_run in enclosing_flows())


def unmatched_flow(function: Callable[[], Awaitable[State[Any]]], name: str, run_name: str) -> Flow[[], Any]:
    """Return a flow that Prefect never takes for an earlier subflow when its parent is retried."""
    function.__qualname__ = f"test_{uuid4().hex}"  # Prefect matches by this name and the order of calls
    return Flow(
        function,
        name=name,
        flow_run_name=lambda: run_name,
        persist_result=False,
        retries=0,
        validate_parameters=False,
    )


def link_to_subflow(state: State[Any]) -> object:
    """Return an object that, in `wait_for`, draws an edge from the subflow that ended in this state.

    It is empty because Prefect also links an object's members, which the results of unrelated tests share.
    """
    link_state_to_flow_run_result(state, link := Link())
    return link


def call_number(call: TaskRun) -> int | None:
    """Return which of a flow's calls of one subflow this is. Prefect does not number the calls inside a task."""
    return int(call.dynamic_key) if call.dynamic_key.isdigit() else None


def job_manifest(template: dict[str, Any], variables: dict[str, Any]) -> dict[str, Any]:
    """Return the Job that a worker makes of a work pool's template."""
    manifest: dict[str, Any] = apply_values(template["job_configuration"]["job_manifest"], variables)
    return manifest


def schema_checksum(block: type[Block]) -> str:
    checksum: str = block._calculate_schema_checksum()
    return checksum


def drop_stale_ending() -> None:
    """Keep Prefect from logging "Finished in state Running()" as an error. The worker sets a stopped run's state."""
    logging.getLogger("prefect.flow_runs").addFilter(_is_not_stale)


def _is_not_stale(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("Finished in state Running(")


def ui_url(flow_run: FlowRun) -> str | None:
    return url_for(flow_run)


def schedule_times(
    schedule: SCHEDULE_TYPES, start: datetime, end: datetime, most: int = 1000
) -> list[datetime]:
    """Return the first times from `start` to `end` at which a schedule is due, by the scheduler's own code."""
    from prefect.server.schemas import schedules

    adapter: TypeAdapter[schedules.SCHEDULE_TYPES] = TypeAdapter(schedules.SCHEDULE_TYPES)
    on_server = adapter.validate_python(schedule.model_dump())
    return [
        time for time in on_server._get_dates_generator(n=most, start=start, end=end) if start <= time <= end
    ]


def is_rescheduled_on_sigterm() -> bool:
    """Say whether the worker starts this run in another pod after SIGTERM, as the Kubernetes worker does."""
    return os.environ.get(SIGTERM_BEHAVIOR) in ("reschedule", "relinquish")


def create_server_app(ui: bool) -> ASGIApp:
    """Return Prefect's server: with its UI, or else with the services that record runs."""
    from prefect.server.api.server import create_app

    return create_app(ephemeral=not ui, webserver_only=ui)


async def migrate_server_database() -> None:
    from prefect.server.database import provide_database_interface

    await provide_database_interface().create_db()
