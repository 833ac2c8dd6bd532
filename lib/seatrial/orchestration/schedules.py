"""Work out when a deployment is due, for every kind of schedule that Prefect takes."""

from datetime import UTC, date, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from prefect import State, get_client
from prefect.client.schemas.objects import DeploymentSchedule, FlowRun
from prefect.states import Cancelled

from seatrial import clock
from seatrial.orchestration.compat import schedule_times

# Prefect lists times only forwards, and 1,000 at most, so the last one is sought in ever longer spans.
LOOK_BACK = [timedelta(minutes=10**power) for power in range(7)]


async def cancel_if_overdue(flow_run: FlowRun) -> State[Any] | None:
    """Return Cancelled for a scheduled run that starts only when the next one is due. A retry always runs."""
    scheduled = flow_run.expected_start_time
    if not (flow_run.auto_scheduled and flow_run.deployment_id and scheduled) or flow_run.run_count > 1:
        return None
    async with get_client() as client:
        schedules = await client.read_deployment_schedules(flow_run.deployment_id)
    after, now = scheduled + timedelta(seconds=1), clock.now()
    times = [time for each in schedules if each.active for time in schedule_times(each.schedule, after, now)]
    if not times:
        return None
    return Cancelled(
        message=f"It was due at {scheduled:%Y-%m-%d %H:%M %Z}, and the run of {min(times):%Y-%m-%d %H:%M %Z} "
        "is due already. Schedules do not catch up."
    )


async def date_of(flow_run: FlowRun) -> date:
    """Return the date on which a run was due: in the zone of the schedule that made it, and otherwise in UTC."""
    due = flow_run.expected_start_time or clock.now()
    if not (flow_run.auto_scheduled and flow_run.deployment_id):
        return due.astimezone(UTC).date()
    async with get_client() as client:
        return date_due(await client.read_deployment_schedules(flow_run.deployment_id), due)


def date_due(schedules: list[DeploymentSchedule], due: datetime) -> date:
    """Return the date of a time in the zone of the schedule that is due then, or else of the first."""
    ranked = sorted(
        schedules, key=lambda each: (not schedule_times(each.schedule, due, due, 1), not each.active)
    )
    zone = next((getattr(each.schedule, "timezone", None) for each in ranked), None)
    return due.astimezone(ZoneInfo(zone or "UTC")).date()


async def next_due(flow_run: FlowRun, after: datetime) -> datetime | None:
    """Return when a schedule of this run's deployment is next due, within a year."""
    if not flow_run.deployment_id:
        return None
    async with get_client() as client:
        return next_time(await client.read_deployment_schedules(flow_run.deployment_id), after)


def next_time(schedules: list[DeploymentSchedule], after: datetime) -> datetime | None:
    end = after + timedelta(days=366)
    times = [
        time for each in schedules if each.active for time in schedule_times(each.schedule, after, end, 1)
    ]
    return min(times, default=None)


def last_due(schedules: list[DeploymentSchedule], before: datetime) -> datetime | None:
    """Return when a deployment was last due, unless that was before its schedule was made, changed or resumed."""
    for span in LOOK_BACK:
        times = [
            time
            for each in schedules
            if each.active
            for time in schedule_times(each.schedule, before - span, before)
            if (since := each.updated or each.created) is None or time > since
        ]
        if times:
            return max(times)
    return None
