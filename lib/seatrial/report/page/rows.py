"""Sum up each test's nights as a row, in the order in which the person on call should read them."""

import datetime as dt
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from seatrial.history.nights import Missed, Packages, SuiteStart, by_date, by_test, flaky_dates, judged
from seatrial.judge.differences import first_bad_night
from seatrial.report.page.charts import Trend, trends
from seatrial.spec.result import Result

NO_TEAM = "no team"
NOT_RUN, NO_RECENT_RESULT = "Not run", "No recent result"
SECTIONS = (
    NOT_RUN,
    "New failures",
    "Still failing",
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
    verdicts: dict[dt.date, str]  # of each night, oldest first; or "flaky"
    trends: list[Trend]  # from the first of those nights to the last
    section: str
    since: dt.date | None  # the first night of its present trouble
    last_pass: dt.date | None  # also if a later run of that date failed
    is_flaky: bool  # on one of its recent nights
    last_failure: Result | None = None  # if the nights since gave no verdict on the code
    not_run: str | None = None  # why it has no result for a night on which it was due

    @property
    def is_current(self) -> bool:
        return not self.not_run and self.section != NO_RECENT_RESULT


def rows_of(results: Sequence[Result], packages: Packages) -> list[Row]:
    """Return a row for each test. `results` must hold all the results of each id that it has."""
    return [
        _row(
            list(by_date(runs).values()),
            max((run.date for run in runs if run.passed), default=None),
            packages,
        )
        for runs in by_test(results).values()
    ]


def in_order(rows: Sequence[Row]) -> list[Row]:
    return sorted(
        rows,
        key=lambda row: (
            SECTIONS.index(row.section),
            row.latest.verdict != "failed",
            row.latest.suite,
            row.latest.id,
        ),
    )


def days_between(first: dt.date, last: dt.date) -> list[dt.date]:
    return [first + dt.timedelta(n) for n in range((last - first).days + 1)]


def _row(nights: list[Result], last_pass: dt.date | None, packages: Packages) -> Row:
    latest = nights[-1]
    # A night without a verdict on the code neither begins a failure nor ends one.
    verdicts_on_code = judged(nights)
    failure = verdicts_on_code[-1] if verdicts_on_code and not verdicts_on_code[-1].passed else None
    leading = failure or latest
    relevant = [night for night in reversed(nights) if night.verdict in ("passed", "failed", leading.verdict)]
    streak = list(takewhile(lambda night: night.verdict == leading.verdict, relevant))
    since = streak[-1].date if leading.verdict in ("failed", "error") else None
    if failure:  # a regression's first slow nights passed
        since = min(streak[-1].date, verdicts_on_code[first_bad_night(verdicts_on_code)].date)
    if latest.passed and latest.doubts:
        suspect = any(check.suspect for check in latest.doubts)
        section = "Passing, but suspect" if suspect else "Passing, but not judged"
    elif latest.passed:
        section = "Recovered" if len(streak) == 1 < len(relevant) else "Passing"
    elif latest.quarantine is not None:
        section = "In quarantine"
    elif since:
        section = "New failures" if streak == [latest] else "Still failing"
    else:
        section = "Skipped or cancelled"
    flaky = flaky_dates(nights, packages)
    verdicts = {
        night.date: "flaky" if night.flaky or night.date in flaky else night.verdict for night in nights
    }
    drawn = trends(nights, days_between(nights[0].date, latest.date))
    return Row(
        latest,
        verdicts,
        drawn,
        section,
        since,
        last_pass,
        bool(flaky),
        None if failure is latest else failure,
    )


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
        if reason:
            return replace(row, section=row.section if row.since else NOT_RUN, not_run=reason)
        # One day's grace, as suites run on both sides of midnight.
        is_old = (tonight - result.date).days > 1 or (
            not start and result.date < newest[result.suite] and result.passed
        )
        return replace(row, section=NO_RECENT_RESULT) if is_old else row

    return list(map(marked, rows))
