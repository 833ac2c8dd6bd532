"""Record that a suite has started, or why it could not, for the report."""

import asyncio
import datetime as dt
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, TypeVar

from cronsim import CronSim
from prefect.client.schemas.objects import FlowRun

from seatrial import clock
from seatrial.orchestration.schedules import next_due
from seatrial.plan.build import options_of
from seatrial.plan.definition import Definition
from seatrial.records import suite_starts
from seatrial.site.model import Site
from seatrial.spec.errors import BadInput
from seatrial.spec.text import one_line

T = TypeVar("T")


async def recording_failure(
    planning: Awaitable[T],
    suite: Definition,
    site: Site,
    parameters: dict[str, Any],
    flow_run: FlowRun | None,
) -> T:
    """Await a suite's plan. If that fails for a run of the whole suite that is no trial, record why."""
    try:
        return await planning
    except BadInput as error:
        with suppress(Exception):  # the error that matters is raised below
            values, problems = suite.bind(parameters)
            is_mistyped = set(problems) - set(suite.bind({})[1])
            is_trial = is_mistyped or values["image"] or suite.is_changed(values)
            if not (is_trial or values["only"] or options_of(suite, parameters).failed):
                today = clock.today()
                date = min(values["date"] or today, today)
                await record_start(suite, site, date, flow_run, failure=one_line(str(error)))
        raise


async def record_start(
    suite: Definition, site: Site, date: dt.date, flow_run: FlowRun | None, **fields: Any
) -> None:
    now = clock.now()
    due = scheduled = flow_run and await next_due(flow_run, now)
    if suite.cron and not (scheduled or "failure" in fields):
        due = next(CronSim(suite.cron, dt.datetime.combine(date, dt.time.max, dt.UTC)), None)
    fields |= {"date": date, "at": now, "next_due": due, "scheduled": bool(scheduled)}
    start = suite_starts.Start(suite=suite.name, team=suite.team, **fields)
    await asyncio.to_thread(suite_starts.save, site, start)
