"""Record that a suite has started, or why it could not, for the report."""

import asyncio
import datetime as dt
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from cronsim import CronSim
from prefect.client.schemas.objects import FlowRun

from seatrial import clock
from seatrial.orchestration.schedules import date_of, next_due
from seatrial.plan.build import labels_of, options_of
from seatrial.plan.definition import Definition, RunOptions
from seatrial.records import starts
from seatrial.site.model import Site
from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.starts import SuiteStart
from seatrial.spec.text import one_line

T = TypeVar("T")


async def recording_failure(
    planning: Awaitable[T],
    suite: Definition,
    site: Site,
    parameters: dict[str, Any],
    options: RunOptions,
    flow_run: FlowRun | None = None,
) -> T:
    """Await a suite's plan. If that fails for a run of the whole suite that is no trial, record why."""
    try:
        return await planning
    except BadInput as error:
        with suppress(Exception):  # the error that matters is raised below
            (values, problems), options = suite.bind(parameters), options_of(suite, parameters, options)
            is_mistyped = set(problems) - set(suite.bind({})[1])
            if not (
                is_mistyped
                or values["only"]
                or options.where
                or options.failed
                or labels_of(suite, site, parameters, options).trial
            ):
                tonight = await date_of(flow_run) if flow_run else clock.today()
                date = min(values["date"] or tonight, tonight)
                await record_start(suite, site, date, flow_run, failure=one_line(str(error)))
        raise


def record_import_failure(ref: str, site: Site, error: BadInput) -> None:
    """Record why the suite with this name or file cannot be loaded, if it has run before. This blocks."""
    with suppress(InfraError):
        for start in starts.of_suites(site).list().values():
            if ref == start.suite or str(Path(ref).resolve()) == start.file:
                failure = {"date": clock.today(), "at": clock.now(), "failure": one_line(str(error))}
                starts.save_suite(site, start.model_copy(update=failure | {"run_id": None, "seen_at": None}))


async def record_start(
    suite: Definition, site: Site, date: dt.date, flow_run: FlowRun | None, **fields: Any
) -> None:
    now = clock.now()
    due = scheduled = flow_run and await next_due(flow_run, now)
    if suite.cron and not (scheduled or "failure" in fields):
        due = next(CronSim(suite.cron, dt.datetime.combine(date, dt.time.max, dt.UTC)), None)
    fields |= {"date": date, "at": now, "next_due": due, "scheduled": bool(scheduled)}
    start = SuiteStart(suite=suite.name, team=suite.team, file=str(suite.file.resolve()), **fields)
    await asyncio.to_thread(starts.save_suite, site, start)
