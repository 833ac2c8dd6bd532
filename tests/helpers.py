import time
from datetime import timedelta
from pathlib import Path

from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule, RRuleSchedule

from seatrial.site.model import Site
from seatrial.testing.contract import kill_all as kill_all
from seatrial.testing.contract import workload_of as workload_of

SCHEDULES = [
    CronSchedule(cron="@daily"),
    CronSchedule(cron="0 4 * * mon-sun", timezone="Asia/Tokyo"),
    CronSchedule(cron="* * * * * */5"),
    IntervalSchedule(interval=timedelta(hours=24)),
    RRuleSchedule(rrule="DTSTART:20200101T040000\nRRULE:FREQ=DAILY"),
]


def wait_for(condition, what, seconds=120):
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def backend_for(site, target, new_google):
    """The target's backend, with a client for stand-ins in place of Google's."""

    class OnStandIns(Site):
        def google(self):
            return new_google()

    return OnStandIns(name=site).backend(target)


def result_file(output):
    return Path(f"{output.removesuffix('/')}.result.json")


def pretend_to_pull_images(monkeypatch):
    """Have `Local` stand in for a target that runs a test in its image, with no registry."""

    async def pinned(_, test):
        return test.image

    monkeypatch.setattr("seatrial.Local.pulls_images", True)
    monkeypatch.setattr("seatrial.engine.images.Images.pinned", pinned)
