import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import psutil
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule, RRuleSchedule

from seatrial.backends.local.backend import Local
from seatrial.site.model import Site
from seatrial.spec.workload import Workload

SCHEDULES = [
    CronSchedule(cron="@daily"),
    CronSchedule(cron="0 4 * * mon-sun", timezone="Asia/Tokyo"),
    CronSchedule(cron="* * * * * */5"),
    IntervalSchedule(interval=timedelta(hours=24)),
    RRuleSchedule(rrule="DTSTART:20200101T040000\nRRULE:FREQ=DAILY"),
]


def workload_of(test, output_root, **fields):
    now = datetime.now(UTC)
    defaults = {"target": Local(), "site": "testing", "suite": "sample", "run_id": str(uuid4()), "attempt": 1}
    defaults |= {"date": now.date(), "created_at": now, "image": test.image}
    return Workload(test=test, output_root=f"{output_root}/", **defaults | fields)


def wait_for(condition, what, seconds=120):
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def kill_all(processes):
    """Any of them may have ended since it was listed, if only because another was killed."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def backend_for(site, target, new_google):
    """The target's backend, with a client for stand-ins in place of Google's."""

    class OnStandIns(Site):
        def google(self):
            return new_google()

    return OnStandIns(name=site).backend(target)
