"""The morning's flow, which publishes the report and tells teams of suites that did not run."""

import asyncio
import datetime as dt
import shlex
from typing import Any

from prefect import State, flow, get_client, get_run_logger
from prefect.artifacts import acreate_link_artifact, acreate_markdown_artifact
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.sorting import FlowRunSort
from prefect.states import Completed, Failed

from seatrial import clock
from seatrial.engine.lifecycle import site_for, this_flow_run
from seatrial.history.nights import GRACE, MISSED_FOR, SuiteStart
from seatrial.orchestration.schedules import cancel_if_overdue, date_due, last_due, next_time
from seatrial.records import paths, starts
from seatrial.records.logs import browser_link
from seatrial.records.run_record import RunRecord
from seatrial.report import notify
from seatrial.report.build import write_report
from seatrial.report.markdown import literal
from seatrial.site.model import Site
from seatrial.spec.errors import explain
from seatrial.spec.text import one_line
from seatrial.storage import is_url

PAGE = 200  # the most deployments that Prefect gives at once


def suite_tag(site: str) -> str:
    """Return the tag by which automations and the digest know a suite's deployments and runs."""
    return f"seatrial-suite:{site}"


@flow(name="seatrial-digest", persist_result=False)
async def digest(site: str | None = None) -> State[Any]:
    """Write the morning's report under the site's output, and tell teams of suites that did not run."""
    flow_run = this_flow_run()
    if overdue := await cancel_if_overdue(flow_run):
        return overdue
    opened, now = await site_for(flow_run, site), clock.now()
    missed, problems = await find_missed_suites(opened, now)
    absent = f"Did not run: {', '.join(missed)}. " if missed else ""
    url = paths.report(opened.output_root, opened.name, now)
    try:
        summary = absent + await asyncio.to_thread(write_report, opened, url)
        await publish(opened, url, f"The report of {now:%Y-%m-%d}", summary)
    except Exception as error:
        summary = absent
        problems.append(f"could not publish the report: {explain(error)}")
    for problem in problems:
        get_run_logger().error("%s", problem)
    if problems:
        return Failed(message=one_line(f"{problems[0]}. {summary}", 1000))
    return Completed(message=f"{one_line(summary, 1000)} ({url})")


async def find_missed_suites(site: Site, now: dt.datetime) -> tuple[list[str], list[str]]:
    """Return the suites that did not run when they were last due, and the trouble met in checking or telling."""
    problems: list[str] = []
    known = await asyncio.to_thread(starts.of_suites(site).list)
    by_suite = {start.suite: start for start in known.values()}
    deployed = []
    async with get_client() as client:
        for deployment in await _deployments(client, site):
            deployed.append(suite := (await client.read_flow(deployment.flow_id)).name)
            try:
                if start := await _as_prefect_has_it(
                    client, site, suite, by_suite.get(suite), deployment, now
                ):
                    await asyncio.to_thread(starts.save_suite, site, start)
            except Exception as error:
                problems.append(f"{suite}: could not check whether it ran: {explain(error)}")
    missed = await asyncio.to_thread(starts.missed_suites, site, now, problems)
    for suite in {*by_suite, *deployed}:
        try:
            if suite in missed:
                team, found = missed[suite]
                await notify.once(
                    site, team, f"{suite} did not run", {f"missed-{suite}": f"It {found.reason}"}
                )
            else:
                await notify.forget(site, f"missed-{suite}")
        except Exception as error:
            problems.append(f"{suite}: could not tell that it did not run: {explain(error)}")
    return sorted(missed), problems


async def _deployments(client: PrefectClient, site: Site) -> list[DeploymentResponse]:
    ours = DeploymentFilter.model_validate({"tags": {"all_": [suite_tag(site.name)]}})
    found: list[DeploymentResponse] = []
    while page := await client.read_deployments(deployment_filter=ours, limit=PAGE, offset=len(found)):
        found += page
    return found


async def _as_prefect_has_it(
    client: PrefectClient,
    site: Site,
    suite: str,
    start: SuiteStart | None,
    deployment: DeploymentResponse,
    now: dt.datetime,
) -> SuiteStart | None:
    """Return a suite's start with what only Prefect knows: its schedule, and a run that never got to record one."""
    schedules = [] if deployment.paused else deployment.schedules
    due = last_due(schedules, now - GRACE)
    run = await _run_since(client, deployment, due, now)
    state = run and run.state
    if run and state and state.is_crashed() and not due:  # as on an import that fails
        has_begun = await RunRecord(site.output_root, str(run.id)).stored_header()
        due = None if has_begun else run.expected_start_time
    has_started = start and not start.seen_at and due and start.at >= due
    if not due or has_started or (state and (state.is_running() or state.is_completed())):
        upcoming = next_time(schedules, now - GRACE)
        is_stale = (
            start and start.scheduled and start.next_due != upcoming and (not upcoming or start.at < upcoming)
        )
        return start.model_copy(update={"next_due": upcoming}) if start and is_stale else None
    if not state:
        why = "Prefect made no run for it; check the server's scheduler"
    elif state.is_final():
        why = f"its run ended {state.name}: {state.message or 'see its log'}"
    else:
        why = f"its run is still {state.name}; check the workers of its pool"
    team = (start and start.team) or next((tag for tag in deployment.tags if tag in site.notify), None)
    failure = one_line(f"it was due at {due:%Y-%m-%d %H:%M %Z}, and {why}")
    return SuiteStart(
        suite=suite, team=team, date=date_due(schedules, due), at=due, seen_at=now, failure=failure
    )


async def _run_since(
    client: PrefectClient, deployment: DeploymentResponse, due: dt.datetime | None, now: dt.datetime
) -> FlowRun | None:
    """Return the first run since a deployment was due or, with no schedule, its latest."""
    runs = await client.read_flow_runs(
        deployment_filter=DeploymentFilter.model_validate({"id": {"any_": [deployment.id]}}),
        flow_run_filter=FlowRunFilter.model_validate(
            {"expected_start_time": {"after_": due or now - MISSED_FOR, "before_": now}}
        ),
        sort=FlowRunSort.EXPECTED_START_TIME_ASC if due else FlowRunSort.EXPECTED_START_TIME_DESC,
        limit=1,
    )
    return runs[0] if runs else None


async def publish(site: Site, url: str, title: str, summary: str) -> None:
    """Link to the report from an artifact or, where a browser cannot follow a link, say how to open it."""
    key = f"seatrial-report-{site.name}"
    if link := browser_link(url):
        await acreate_link_artifact(link, title, key, literal(summary))
        return
    fetch = shlex.join(["aws", "s3", "cp", url, "report.html"]) if is_url(url) else None
    where = f"Fetch it with:\n\n    {fetch}" if fetch else f"It is on the worker's machine, in:\n\n    {url}"
    text = f"{title}. {where}\n\nOr write a new one:\n\n    {site.command('report')}"
    await acreate_markdown_artifact(text, key, literal(summary))
