"""Schedules never catch up, and nights do not pile up on the same hardware."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

from cronsim import CronSim
from prefect import State, get_client
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.schedules import CronSchedule
from prefect.states import Cancelled

from seatrial.backends.base import Resource
from seatrial.engine.run import Run
from seatrial.spec.errors import InfraError
from seatrial.spec.test import Test


async def overtaken(flow_run: FlowRun) -> State[Any] | None:
    """The end of a scheduled run that starts only when its successor is due. A retry always runs."""
    scheduled = flow_run.expected_start_time
    if not (flow_run.auto_scheduled and flow_run.deployment_id and scheduled) or flow_run.run_count > 1:
        return None
    async with get_client() as client:
        schedules = await client.read_deployment_schedules(flow_run.deployment_id)
    for cron in (
        each.schedule for each in schedules if each.active and isinstance(each.schedule, CronSchedule)
    ):
        due = next(CronSim(cron.cron, scheduled.astimezone(ZoneInfo(cron.timezone or "UTC"))), None)
        if due and due <= datetime.now(UTC):
            return Cancelled(
                message=f"It was due at {scheduled:%Y-%m-%d %H:%M %Z}, and the run of {due:%Y-%m-%d %H:%M %Z} "
                "is due already. Schedules do not catch up."
            )
    return None


async def still_live(run: Run, test: Test) -> Resource | None:
    """The test's workload from an earlier night. A trial neither waits for one nor holds one up."""
    if run.trial:
        return None
    backend = run.backend(run.site.targets[test.target])

    def earlier(resources: list[Resource]) -> list[Resource]:
        return [
            other
            for other in resources
            if (other.suite, other.trial) == (run.suite, False)
            and other.run_id != run.id
            and other.size
            and other.expires_at > datetime.now(UTC)
            and (other.date < run.date or (other.scheduled and run.flow_run.auto_scheduled))
        ]

    with suppress(InfraError):  # the attempt meets the same error, and reports it
        # One listing a target, and another only for a test that was in it.
        async with run.listing:
            known = run.from_earlier_nights.get(test.target)
            if known is None or any(other.test_id == test.id for other in known):
                known = run.from_earlier_nights[test.target] = earlier(await backend.owned())
        return next((other for other in known if other.test_id == test.id), None)
    return None
