"""`seatrial status`."""

import asyncio
import datetime as dt

from seatrial.cli import options, output
from seatrial.cli.embedded import site_of
from seatrial.report import text
from seatrial.report.status import Row, read_status
from seatrial.report.terminal import print_table
from seatrial.spec.text import one_line, printable


def status(*, site: options.SiteRef = None, json: options.Json = False) -> int:
    """List the site's live and kept tests, and what each target holds of its capacity."""
    opened = site_of(site)
    found = asyncio.run(read_status(opened))
    for problem in found.problems:
        output.warn(problem)
    if json:
        output.print_json([_document(row) for row in found.rows])
        return 1 if found.problems else 0
    console, now = output.console(), dt.datetime.now(dt.UTC)
    if found.rows:
        print_table(console, [_cells(row, now) for row in found.rows])
    else:
        print(f"No test is live on the site {opened.name!r}.")
    for row in found.rows:
        if row.enter:
            print(f"\nTo enter {one_line(row.id)}:", *map(printable, row.enter), sep="\n  ")
    print()
    targets = [
        {
            "target": name,
            "holds": str(found.held.get(name, "unknown")),
            "capacity": str(each.capacity or "no limit"),
        }
        for name, each in opened.targets.items()
    ]
    if targets:
        print_table(console, targets)
    return 1 if found.problems else 0


def _document(row: Row) -> dict[str, str | None]:
    since = row.since.isoformat(timespec="seconds") if row.since else None
    return {
        "suite": row.suite,
        "id": row.id,
        "state": row.state,
        "target": row.target,
        "since": since,
        "waiting_for": row.waiting_for,
    }


def _cells(row: Row, now: dt.datetime) -> dict[str, str]:
    return {
        "suite": row.suite,
        "test": row.id,
        "run": row.run_id[:8] + (" (trial)" if row.run and row.run.trial else ""),
        "state": row.state,
        "target": row.target,
        "since": f"{row.since:%H:%M} UTC ({text.duration(now - row.since)})" if row.since else "",
        "waiting for": row.waiting_for or "",
    }
