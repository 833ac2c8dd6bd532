"""Find a site's live tests, from what its runs publish and what its targets hold. It needs no Prefect server."""

import asyncio
import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from seatrial.backends.base import Resource
from seatrial.records import live
from seatrial.records.hardware import Kept, kept_workloads
from seatrial.site.model import Site
from seatrial.spec.errors import InfraError, explain

LISTING_SECONDS = 30
NO_FLOW = "its flow, whose process is gone"


@dataclass(frozen=True)
class LiveRow:
    """One live test, or one workload that no run follows."""

    suite: str
    id: str
    state: live.State
    target: str
    since: dt.datetime | None
    waiting_for: str | None
    run_id: str
    workload: str | None = None  # its name
    run: live.LiveRun | None = None  # if that has published it, even before its process went
    enter: Sequence[str] = ()


@dataclass
class SiteStatus:
    rows: list[LiveRow] = field(default_factory=list, repr=False)  # asyncio.run takes the repr of its result
    held: dict[str, int] = field(default_factory=dict)  # of the capacity of each target that has answered
    problems: list[str] = field(default_factory=list)


async def read_status(site: Site) -> SiteStatus:
    status = SiteStatus()
    listed = await asyncio.gather(*(_list(site, name, status) for name in site.targets))
    unclaimed = {each.name: each for resources in listed for each in resources if each.size}
    unpublished = NO_FLOW
    try:
        runs = await asyncio.to_thread(live.runs(site).list)
        records = await asyncio.to_thread(kept_workloads(site).list)
    except InfraError as error:
        runs, records, unpublished = {}, {}, "unknown, as its run's state cannot be read"
        status.problems.append(f"cannot read the states of tests from {site.output_root}: {explain(error)}")
    for each in records.values():
        if unclaimed.pop(each.name, None) or not (each.target in status.held or each.has_expired):
            status.rows.append(_kept_row(each))
    for run in runs.values():
        is_alive = run.is_alive
        for id, test in run.tests.items():
            if (unclaimed.pop(test.workload or "", None) or is_alive) and test.workload not in records:
                why = test.waiting_for if is_alive else NO_FLOW
                row = LiveRow(
                    run.suite, id, test.state, test.target, test.since, why, run.run_id, test.workload
                )
                status.rows.append(replace(row, run=run))
    # A run publishes a workload a moment after it creates it.
    published = {(row.suite, row.id, row.run_id) for row in status.rows if row.run and row.run.is_alive}
    status.rows += [
        LiveRow(each.suite, each.test_id, "running", each.target, None, unpublished, each.run_id, each.name)
        for each in unclaimed.values()
        if (each.suite, each.test_id, each.run_id) not in published
    ]
    status.rows.sort(key=lambda row: (row.suite, row.id, row.run_id))
    return status


def _kept_row(record: Kept) -> LiveRow:
    end = "the janitor, since it expired" if record.has_expired else "its expiry"
    until = f"{end} at {record.until:%Y-%m-%d %H:%M:%S} UTC"
    row = LiveRow(record.suite, record.test_id, "kept", record.target, record.since, until, record.run_id)
    return replace(row, workload=record.name, enter=record.enter)


async def _list(site: Site, target: str, status: SiteStatus) -> list[Resource]:
    backend = site.backend(target)
    try:
        async with asyncio.timeout(LISTING_SECONDS):
            resources = [each for each in await backend.owned() if each.target == target]
    except (InfraError, OSError) as error:
        status.problems.append(f"target {target!r} cannot be listed: {explain(error)}")
        return []
    finally:
        await backend.close()
    status.held[target] = sum(each.size for each in resources)
    return resources
