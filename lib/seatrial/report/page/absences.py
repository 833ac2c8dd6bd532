"""Find the suites and tests that have no result for a night on which they were due."""

import datetime as dt
from collections.abc import Mapping, Sequence
from dataclasses import replace

from seatrial import clock
from seatrial.records.suite_starts import Start
from seatrial.report.page.rows import NO_RECENT_RESULT, NO_TEAM, NOT_RUN, Row

GRACE = dt.timedelta(hours=1)  # for a worker to take a run, and for its pod to start
# After this a suite that never starts was most likely removed. Its tests then have no recent result.
OVERDUE_FOR = dt.timedelta(days=7)


def mark_absent(rows: Sequence[Row], starts: Mapping[str, Start]) -> tuple[list[Row], list[tuple[str, str]]]:
    """Return the rows, none of them passing on an old result, and a team and a line for each suite that did not run."""
    newest: dict[str, Row] = {}
    for row in sorted(rows, key=lambda row: (row.latest.date, row.latest.ended_at)):
        newest[row.latest.suite] = row
    tonight = max(
        [row.latest.date for row in rows] + [start.date for start in starts.values()], default=dt.date.min
    )
    missed = {
        suite: found
        for suite, start in starts.items()
        if (found := _missed(start, newest.get(suite), tonight))
    }

    def marked(row: Row) -> Row:
        result, start = row.latest, starts.get(row.latest.suite)
        due, reason = missed.get(result.suite, (dt.date.min, ""))
        if start and start.tests and result.id not in start.tests:
            return replace(row, section=NO_RECENT_RESULT) if result.date < start.date else row
        if due <= result.date and start and not start.failure and result.date < start.date:
            due, reason = start.date, f"its suite's run of {start.date} has no result for it"
        if result.date < due:
            return replace(row, section=row.section if row.since else NOT_RUN, not_run=reason)
        # One day's grace, as suites run on both sides of midnight.
        is_old = (tonight - result.date).days > 1 or (
            not start and result.date < newest[result.suite].latest.date and result.passed
        )
        return replace(row, section=NO_RECENT_RESULT) if is_old else row

    lines = [
        (starts[suite].team or NO_TEAM, f"{suite} {reason}") for suite, (_, reason) in sorted(missed.items())
    ]
    return list(map(marked, rows)), lines


def _missed(start: Start, newest: Row | None, tonight: dt.date) -> tuple[dt.date, str] | None:
    """Return the night that a suite has missed, and the reason."""
    now, last = clock.now(), newest.latest if newest else None
    if (
        start.failure
        and now - start.at < OVERDUE_FOR
        and not (last and (last.date, last.ended_at) > (start.date, start.at))
    ):
        return start.date, f"could not start on {start.date}: {start.failure}"
    due = start.next_due and start.next_due.astimezone(dt.UTC)
    # A suite that is run by hand is missed only on a night when others ran.
    if due and GRACE < now - due < OVERDUE_FOR and (start.scheduled or due.date() <= tonight):
        return due.date(), f"was due at {due:%Y-%m-%d %H:%M} UTC, and no run has started"
    return None
