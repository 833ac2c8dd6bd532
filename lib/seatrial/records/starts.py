"""Store the starts of a site's runs, and find the suites that did not run. These calls block."""

import datetime as dt
from collections import defaultdict
from contextlib import suppress
from itertools import groupby

from seatrial.history import nights
from seatrial.history.nights import RunStart, SuiteStart
from seatrial.records import live
from seatrial.records.history_writer import read_with_unrecorded
from seatrial.site.model import Site
from seatrial.spec.names import file_name
from seatrial.storage.store import Damaged, Store

# The series of the runs that count, of those that only do not, and of those with a workdir or a base.
# A trial that changes parameters has a fingerprint of them.
NIGHT, TRIAL, PATCH = "night", "trial", "patch"
# How far back `recent` looks for a run of the whole suite.
LOOK_BACK = dt.timedelta(days=31)


def of_suites(site: Site) -> Store[SuiteStart]:
    return Store(f"{site.output_root}records/starts/{site.name}/", SuiteStart)


def of_runs(site: Site) -> Store[RunStart]:
    """Return the store whose names are SUITE/DATE-SERIES-RUN_ID."""
    return Store(f"{site.output_root}records/runs/{site.name}/", RunStart)


def save_run(site: Site, suite: str, series: str, start: RunStart) -> None:
    of_runs(site).put(f"{file_name(suite)}/{start.date}-{series}-{start.run_id}", start)


def save_suite(site: Site, start: SuiteStart) -> None:
    """Store a suite's start, unless one of a later date is there."""
    name, before = file_name(start.suite), None
    with suppress(Damaged):  # it is replaced
        before = of_suites(site).get(name)
    if before and before.date == start.date and before.scheduled and not start.scheduled:
        start = start.model_copy(update={"next_due": before.next_due, "scheduled": True})
    if before and start.failure:
        start = start.model_copy(update={"tests": before.tests, "file": start.file or before.file})
    if not before or before.date <= start.date:
        of_suites(site).put(name, start)


def names_of(site: Site) -> list[Site]:
    """Return the site under its name, and under each of its former names."""
    return [site, *(site.model_copy(update={"name": name, "former_names": []}) for name in site.former_names)]


def has_other_run(site: Site, suite: str, date: dt.date, run_id: str) -> bool:
    return any(
        not name.endswith(run_id) for name in of_runs(site).files(f"{file_name(suite)}/{date}-{NIGHT}-*")
    )


def recent(
    site: Site, suite: str, series: str, alive: set[str], until: dt.date, damaged: list[str]
) -> list[RunStart]:
    """Return the runs of a series up to a date, oldest first, from the date of its last whole one that has ended."""
    runs: list[RunStart] = []
    stores = [of_runs(each) for each in names_of(site)]
    names = sorted(
        (name for store in stores for name in store.files(f"{file_name(suite)}/*-{series}-*")), reverse=True
    )
    for prefix, _ in groupby(names, lambda name: name.rpartition(f"-{series}-")[0]):
        if prefix.rpartition("/")[2] <= until.isoformat():
            runs += [run for store in stores for run in store.list(f"{prefix}-{series}-*", damaged).values()]
            if any(run.is_whole and run.run_id not in alive for run in runs):
                break
            if runs and runs[0].date - runs[-1].date > LOOK_BACK:
                break
    return sorted(runs, key=lambda run: run.order)


def missed_suites(
    site: Site, now: dt.datetime, damaged: list[str]
) -> dict[str, tuple[str | None, nights.Missed]]:
    """Return the team and the reason of each suite that did not run. The report and the alerts both go by this."""
    starts = {start.suite: start for start in of_suites(site).list(damaged=damaged).values()}
    alive = {id for id, run in live.runs(site).list().items() if run.is_alive}
    runs = {suite: recent(site, suite, NIGHT, alive, dt.date.max, damaged) for suite in starts}
    dates = [start.date for start in starts.values()] + [run.date for each in runs.values() for run in each]
    if not dates:
        return {}
    earliest = (now - nights.MISSED_FOR).date() - dt.timedelta(1)
    failed = [
        start.date
        for start in starts.values()
        if start.failure and (start.seen_at or start.at).date() > earliest
    ]
    results = defaultdict(list)
    for result in read_with_unrecorded(site, site.open_history(), min([max(min(dates), earliest), *failed])):
        if not result.trial:
            results[result.suite].append(result.model_copy(update={"texts": {}, "measurements": ()}))
    tonight = max(dates + [result.date for each in results.values() for result in each])
    found = {}
    for suite, start in starts.items():
        # While a whole run is under way, what came before it no longer matters.
        ended = [] if start.run_id in alive else [run for run in runs[suite] if run.run_id not in alive]
        if missed := nights.missed(start, ended, results[suite], now, tonight):
            found[suite] = start.team, missed
    return found
