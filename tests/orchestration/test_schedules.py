from datetime import UTC, date, datetime, timedelta
from uuid import uuid4

import pytest
from prefect import get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.objects import DeploymentSchedule, FlowRun
from prefect.client.schemas.schedules import CronSchedule

from seatrial.orchestration.compat import schedule_times
from seatrial.orchestration.schedules import date_due, date_of

LONDON = CronSchedule(cron="30 0 * * *", timezone="Europe/London")
TOKYO = CronSchedule(cron="0 4 * * *", timezone="Asia/Tokyo")


@pytest.mark.parametrize("schedule", [LONDON, TOKYO])
@pytest.mark.parametrize("start", [datetime(2026, 3, 27, tzinfo=UTC), datetime(2026, 10, 23, tzinfo=UTC)])
def test_each_night_has_its_own_date_when_the_clocks_change(schedule, start):
    schedules = [
        DeploymentSchedule(schedule=each) for each in (CronSchedule(cron="0 9 * * *"), TOKYO, LONDON)
    ]
    dates = [
        date_due(schedules, due) for due in schedule_times(schedule, start, start + timedelta(days=9), 5)
    ]
    assert dates == [dates[0] + timedelta(days=n) for n in range(5)]


async def test_only_a_run_that_a_schedule_made_takes_its_zone(prefect):
    async with get_client() as client:
        flow = await client.create_flow_from_name(f"zones-{uuid4()}")
        schedules = [DeploymentScheduleCreate(schedule=TOKYO, active=False)]
        deployment = await client.create_deployment(flow, "tokyo", schedules=schedules)
    due = datetime(2026, 7, 1, 19, tzinfo=UTC)
    for scheduled, day in ((True, 2), (False, 1)):
        run = FlowRun(
            flow_id=flow, deployment_id=deployment, auto_scheduled=scheduled, expected_start_time=due
        )
        assert await date_of(run) == date(2026, 7, day)
