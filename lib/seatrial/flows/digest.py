"""The morning's flow, which publishes the report and tells teams of suites that did not run."""

import asyncio
import datetime as dt
from pathlib import Path
from typing import Any
from urllib.parse import quote

from prefect import State, flow, get_client, get_run_logger
from prefect.artifacts import acreate_link_artifact
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.sorting import FlowRunSort
from prefect.states import Completed, Failed

from seatrial import clock
from seatrial.engine.lifecycle import site_for, this_flow_run
from seatrial.orchestration.schedules import cancel_if_overdue, last_due
from seatrial.records import paths
from seatrial.report import notify
from seatrial.report.build import write_report
from seatrial.report.markdown import literal
from seatrial.site.model import Site
from seatrial.spec.errors import explain
from seatrial.spec.text import one_line
from seatrial.storage import is_url

GRACE = dt.timedelta(hours=1)  # for a worker to take a run, and for its pod to start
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
        key = f"seatrial-report-{opened.name}"
        await acreate_link_artifact(_link(url), f"The report of {now:%Y-%m-%d}", key, literal(summary))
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
    missed, problems = [], []
    async with get_client() as client:
        for deployment in await _deployments(client, site):
            suite = (await client.read_flow(deployment.flow_id)).name
            key = f"missed-{suite}"
            try:
                if not (due := last_due(deployment.schedules, now - GRACE)):
                    continue
                if not (why := await _why_missed(client, site, suite, deployment, due, now)):
                    await notify.forget(site, key)
                    continue
                missed.append(suite)
                tagged = next((tag for tag in deployment.tags if tag in site.notify), None)
                team = await notify.team_of(site, suite) or tagged
                line = f"It was due at {due:%Y-%m-%d %H:%M %Z}, and {why}"
                await notify.once(site, team, f"{suite} did not run", {key: line})
            except Exception as error:
                problems.append(f"{suite}: could not check or tell whether it ran: {explain(error)}")
    return sorted(missed), problems


async def _deployments(client: PrefectClient, site: Site) -> list[DeploymentResponse]:
    ours = DeploymentFilter.model_validate({"tags": {"all_": [suite_tag(site.name)]}})
    found: list[DeploymentResponse] = []
    while page := await client.read_deployments(deployment_filter=ours, limit=PAGE, offset=len(found)):
        found += page
    return [deployment for deployment in found if not deployment.paused]


async def _why_missed(
    client: PrefectClient,
    site: Site,
    suite: str,
    deployment: DeploymentResponse,
    due: dt.datetime,
    now: dt.datetime,
) -> str | None:
    """Say why a suite has no verdicts. To Prefect, a run that failed before its first test is like any other."""
    runs = await client.read_flow_runs(
        deployment_filter=DeploymentFilter.model_validate({"id": {"any_": [deployment.id]}}),
        flow_run_filter=FlowRunFilter.model_validate(
            {"expected_start_time": {"after_": due, "before_": now}}
        ),
        sort=FlowRunSort.EXPECTED_START_TIME_ASC,
        limit=1,
    )
    state = runs[0].state if runs else None
    # The results of one that is completed may still wait for the janitor.
    if state and (state.is_running() or (state.is_completed() and runs[0].auto_scheduled)):
        return None
    if not (state and state.is_crashed()):
        day = due.astimezone(dt.UTC).date()
        results = await asyncio.to_thread(lambda: site.open_history().read(since=day, suite=suite))
        if any(result.suite == suite and not result.trial and result.ended_at >= due for result in results):
            return None
    if not state:
        return "Prefect made no run for it; check the server's scheduler"
    if state.is_final():
        return f"its run ended {state.name}: {state.message or 'see its log'}"
    return f"its run is still {state.name}; check the workers of its pool"


def _link(url: str) -> str:
    if url.startswith("gs://"):
        return f"https://storage.cloud.google.com/{quote(url.removeprefix('gs://'))}"
    return url if is_url(url) else Path(url).as_uri()
