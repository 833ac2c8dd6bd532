"""`seatrial compare`."""

import datetime as dt

from seatrial.cli import options, output
from seatrial.cli.embedded import site_of
from seatrial.cli.history import Dataset, days_back_to, latest, of_test, on_date, parse_date, read_test
from seatrial.history.nights import was_tried
from seatrial.report.compare import comparison, rows
from seatrial.report.terminal import print_table
from seatrial.spec.errors import BadInput
from seatrial.spec.result import Result
from seatrial.spec.text import one_line, printable

DAYS = 366


def compare(
    test: str,
    first: str | None = None,
    second: str | None = None,
    /,
    *,
    suite: str | None = None,
    dataset: Dataset = None,
    site: options.SiteRef = None,
    json: options.Json = False,
) -> None:
    """Set two runs of a test side by side: by default, its last pass and its latest run.

    Parameters
    ----------
    test
        A test's id, or a glob that matches one.
    first
        The date of the first run, as YYYY-MM-DD.
    second
        The date of the second run. Default: the latest run.
    suite
        Its suite's name, if several suites have this id.
    """
    dates = [parse_date(each) for each in (first, second) if each is not None]
    days, opened = max([DAYS, *map(days_back_to, dates)]), site_of(site)
    results = read_test(opened, dataset, suite, days, test)
    results = of_test(results, latest(results, test, days))
    # A skip or a cancel has nothing to compare.
    newest = max(results, key=lambda each: (was_tried(each), each.date, each.ended_at))
    after = on_date(results, dates[1]) if dates[1:] else newest
    others = [each for each in results if each is not after]
    if not (dates or others):
        raise BadInput(f"{after.id!r} has run only once, so there is nothing to compare")
    before = on_date(results, dates[0]) if dates else max(others, key=_as_reference)
    document = comparison(opened.output_root, before, after)
    if json:
        output.print_json(document)
        return
    console = output.console()
    console.print(one_line(f"{after.suite}/{after.id}"), style="bold")
    print_table(console, rows(before, after))
    lines = [printable(line).replace("\n", "\n    ") for line in document["changes"]]
    heading = "What differs:" if lines else "Nothing that was recorded differs in what ran."
    console.print(f"\n{heading}", *lines, sep="\n  ", soft_wrap=True)


def _as_reference(result: Result) -> tuple[bool, bool, bool, dt.date, dt.datetime]:
    """Rank results so that the last pass outside a trial wins or, with no pass, the run before."""
    return result.passed, was_tried(result), not result.trial, result.date, result.ended_at
