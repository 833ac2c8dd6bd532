"""Mark the rows of the tests that have no result for a night on which they were due."""

import datetime as dt
from collections.abc import Mapping, Sequence
from dataclasses import replace

from seatrial.history.nights import Missed
from seatrial.report.page.rows import NO_RECENT_RESULT, NOT_RUN, Row
from seatrial.spec.starts import SuiteStart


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
