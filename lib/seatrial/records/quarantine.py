"""Tests that run and are recorded, but do not turn their suite red. These calls block."""

import datetime as dt
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from pydantic import BaseModel, Field

from seatrial import clock
from seatrial.history.nights import FLAKY_WINDOW, by_date, by_test, clean_passes, flaky_dates, judged
from seatrial.records import packages
from seatrial.site.model import Site
from seatrial.spec.names import file_name, pick
from seatrial.spec.result import Result
from seatrial.storage.store import Store

RELEASE_AFTER = 7  # passes in a row
FLAKY_AFTER = 2  # one failure that went away is more often a regression that was fixed


class Quarantine(BaseModel):
    """One quarantine, in a stored format. Each has its own file, so two people never undo each other's change."""

    suite: str
    glob: str
    reason: str = Field(min_length=1)
    until: dt.date  # the last night that it covers
    site: str | None = None  # format 1 may have none, and then holds for every site of its output
    exact: bool = False  # the glob was a test's id, and stays one after that test is renamed
    owner: str | None = None  # who is to end it
    ticket: str | None = None  # where the fix is tracked

    @property
    def description(self) -> str:
        """The reason, with the owner and the ticket."""
        known = [
            f"{name}: {value}" for name, value in (("owner", self.owner), ("ticket", self.ticket)) if value
        ]
        return f"{self.reason} ({', '.join(known)})" if known else self.reason

    def matches(self, test_id: str, all_ids: Collection[str] = ()) -> bool:
        is_id = self.exact or self.glob in all_ids
        return test_id in pick(self.glob, [test_id, self.glob] if is_id else [test_id])


@dataclass(frozen=True)
class Advice:
    kind: Literal["expired", "release", "flaky"]
    suite: str
    id: str  # a test's, or the glob of a quarantine that has expired
    message: str


def read(site: Site, suite: str | None = None, damaged: list[str] | None = None) -> list[Quarantine]:
    """Return the quarantines of a site or of one suite, also those that have expired."""
    found = _store(site).list(f"{file_name(suite) if suite else '*'}/*", damaged).values()
    return [entry for entry in found if entry.site in (None, site.name, *site.former_names)]


def add(site: Site, entry: Quarantine) -> None:
    """Store a quarantine, in place of one with the same suite and glob."""
    others = [each for each in read(site, entry.suite) if each.glob == entry.glob and each.site != site.name]
    entry = entry.model_copy(update={"site": site.name})
    _store(site).put(_name(entry), entry)
    for other in others:
        remove(site, other)


def remove(site: Site, entry: Quarantine) -> None:
    _store(site).remove(_name(entry))


def _name(entry: Quarantine) -> str:
    return f"{file_name(entry.suite)}/{file_name(entry.glob)}{f'.{entry.site}' if entry.site else ''}"


def _store(site: Site) -> Store[Quarantine]:
    return Store(f"{site.output_root}records/quarantine/", Quarantine)


def covering(
    entries: Iterable[Quarantine], test_id: str, date: dt.date, all_ids: Collection[str] = ()
) -> Quarantine | None:
    return next((entry for entry in entries if date <= entry.until and entry.matches(test_id, all_ids)), None)


def applied_now(entries: Sequence[Quarantine], results: Sequence[Result]) -> list[Result]:
    """Return the results with today's quarantines on each test's latest night, which may have come before them."""
    today, ids = clock.today(), {result.id for result in results}
    latest = {(each.suite, each.id): each.date for each in sorted(results, key=lambda each: each.date)}
    now = {
        (suite, id, date): covering((each for each in entries if each.suite == suite), id, today, ids)
        for (suite, id), date in latest.items()
    }
    return [
        result.model_copy(update={"quarantine": entry.description})
        if (entry := now.get((result.suite, result.id, result.date)))
        else result
        for result in results
    ]


def advice(
    site: Site, results: Sequence[Result], entries: Sequence[Quarantine] | None = None
) -> list[Advice]:
    """Say what has expired, what has passed long enough to come out, and what is flaky enough to go in."""
    today = clock.today()
    found = []
    by_suite = defaultdict(list)
    for entry in read(site) if entries is None else entries:
        by_suite[entry.suite].append(entry)
        if entry.until < today:
            message = f"its quarantine ended on {entry.until} ({entry.description}); remove or extend it"
            found.append(Advice("expired", entry.suite, entry.glob, message))
    tests = by_test([result for result in results if result.suite and not result.trial])
    ids = defaultdict(set)
    for suite, id in tests:
        ids[suite].add(id)
    for suite, id in sorted(tests):
        nights = judged(by_date(tests[suite, id]).values())
        if (passes := clean_passes(nights)) >= RELEASE_AFTER:
            if covering(by_suite[suite], id, today, ids[suite]):
                message = f"it has passed {passes} nights in a row; take it out of quarantine"
                found.append(Advice("release", suite, id, message))
        elif (
            flakes := len(flaky_dates(nights, partial(packages.load, site.output_root)))
        ) >= FLAKY_AFTER and not any(entry.matches(id, ids[suite]) for entry in by_suite[suite]):
            message = f"it failed and then passed {flakes} times in {len(nights[-FLAKY_WINDOW:])} nights"
            found.append(Advice("flaky", suite, id, f"{message}, with nothing changed; fix or quarantine it"))
    return found
