"""Sum up each test's nights as a row, in the order in which the person on call should read them."""

import datetime as dt
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from seatrial import clock
from seatrial.history import nights as rules
from seatrial.history.nights import Missed, Packages, SuiteStart
from seatrial.judge.differences import first_bad_night
from seatrial.report.page.charts import Trend, trends
from seatrial.spec.result import Result

NO_TEAM = "no team"
NEW, STILL, NOT_RUN, NO_RECENT_RESULT = "New failures", "Still failing", "Not run", "No recent result"
SECTIONS = (
    NEW,
    STILL,
    NOT_RUN,
    "In quarantine",
    "Skipped or cancelled",
    NO_RECENT_RESULT,
    "Passing, but suspect",
    "Passing, but not judged",
    "Passing, but a metric moved",
    "Recovered",
    "Passing",
)


@dataclass(frozen=True)
class Row:
    """The page's row for one test. It holds no earlier result, as thousands of tests must fit in memory."""

    latest: Result
    verdicts: dict[dt.date, str]  # of each night, oldest first; or "flaky" or "suspect"
    trends: list[Trend]  # from the first of those nights to the last
    section: str
    since: dt.date | None  # the first night of its present trouble
    last_pass: dt.date | None  # before that night, or earlier on it
    is_flaky: bool  # on one of its recent nights
    last_failure: Result | None = None  # if the nights since gave no verdict on the code
    not_run: str | None = None  # why it has no result for a night on which it was due

    @property
    def is_current(self) -> bool:
        return not self.not_run and self.section != NO_RECENT_RESULT


def rows_of(results: Sequence[Result], packages: Packages) -> list[Row]:
    """Return a row for each test. `results` must hold all the results of each id that it has."""
    return [_row(runs, packages) for runs in rules.by_test(results).values()]


def by_need(row: Row) -> tuple[object, ...]:
    """Return the key that puts first the rows whose curves and excerpts are most wanted."""
    has_failed = (row.last_failure or row.latest).verdict == "failed"
    place = len(SECTIONS) if row.section == NOT_RUN else SECTIONS.index(row.section)
    return not (has_failed and row.section in (NEW, STILL)), place, row.latest.suite, row.latest.id


def days_between(first: dt.date, last: dt.date) -> list[dt.date]:
    return [first + dt.timedelta(n) for n in range((last - first).days + 1)]


def _row(runs: list[Result], packages: Packages) -> Row:
    nights = list(rules.by_date(runs).values())
    latest, judged = nights[-1], rules.judged(nights)
    failure, streak = rules.standing_failure(nights), rules.streak(nights)
    first = judged[first_bad_night(judged)] if failure else streak[0]  # a regression's first nights passed
    since = first.date if failure or latest.verdict == "error" else None
    if latest.passed and latest.doubts:
        section = "Passing, but suspect" if rules.is_suspect(latest) else "Passing, but not judged"
    elif latest.passed:
        section = "Recovered" if len(streak) == 1 < len(judged) else "Passing"
    elif latest.quarantine is not None:
        section = "In quarantine"
    elif since:
        section = NEW if streak == [latest] else STILL
    else:
        section = "Skipped or cancelled"
    slow = {
        night.date for night in nights if night.passed and (rules.is_suspect(night) or night.date == since)
    }
    flaky = rules.flaky_dates(nights, packages)
    verdicts = {n.date: "flaky" if n.flaky or n.date in flaky else n.verdict for n in nights}
    verdicts |= dict.fromkeys(slow, "suspect")
    good = [r.date for r in runs if r.passed and r.date not in slow and r.date <= (since or latest.date)]
    drawn = trends(nights, days_between(nights[0].date, latest.date))
    earlier = None if failure is latest else failure
    return Row(latest, verdicts, drawn, section, since, max(good, default=None), bool(flaky), earlier)


def mark_absent(
    rows: Sequence[Row], starts: Mapping[str, SuiteStart], missed: Mapping[str, Missed]
) -> list[Row]:
    """Return the rows, with each test that has only an old result moved out of the passing ones."""
    newest = {row.latest.suite: row.latest.date for row in sorted(rows, key=lambda row: row.latest.date)}
    tonight = max([*newest.values(), *(start.date for start in starts.values())], default=dt.date.min)

    def marked(row: Row) -> Row:
        result, start, absence = row.latest, starts.get(row.latest.suite), missed.get(row.latest.suite)
        reason = None
        if absence and (result.id in absence.ids or not absence.ids):
            reason = absence.reason
        elif start and start.tests and result.id not in start.tests:
            return replace(row, section=NO_RECENT_RESULT) if result.date < start.date else row
        elif start and not start.failure and result.date < start.date:
            reason = f"its suite's run of {start.date} has no result for it"
        if row.section == NEW and rules.is_outdated(result, bool(reason), tonight, clock.now()):
            row = replace(row, section=STILL)
        if reason:
            return replace(row, section=row.section if row.since else NOT_RUN, not_run=reason)
        # One day's grace, as suites run on both sides of midnight.
        is_old = (tonight - result.date).days > 1 or (
            not start and result.date < newest[result.suite] and result.passed
        )
        return replace(row, section=NO_RECENT_RESULT) if is_old else row

    return list(map(marked, rows))
