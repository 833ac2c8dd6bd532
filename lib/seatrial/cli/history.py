"""`seatrial history`, `compare` and `report`, which show recorded results."""

import datetime as dt
import glob
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from seatrial import clock, storage
from seatrial.cli import options, output
from seatrial.cli.embedded import site_of
from seatrial.history.nights import by_date, was_tried
from seatrial.report import text
from seatrial.report.documents import history_document
from seatrial.report.markdown import literal, table
from seatrial.site.model import Site
from seatrial.spec.errors import BadInput, suggest
from seatrial.spec.names import pick
from seatrial.spec.result import Result
from seatrial.spec.text import one_line, printable

# A change on the first day listed shows only against the days before it.
LEAD_DAYS = 60
MIN_NIGHTS_FOR_A_CHANGE = 10  # as in judge/changes.py

Dataset = Annotated[str | None, Parameter(help="The suite's BigQuery dataset, if it is not the site's.")]
Days = Annotated[
    int,
    Parameter(
        validator=validators.Number(gte=1, lte=36_500), help="How many days to look back. Default: 14."
    ),
]


def history(
    suite: str | None = None,
    /,
    *,
    only: options.Only = (),
    days: Days = 14,
    dataset: Dataset = None,
    site: options.SiteRef = None,
    json: options.Json = False,
) -> None:
    """List recorded results, oldest first, and the metrics that have changed level.

    Parameters
    ----------
    suite
        A suite's name. Default: all.
    """
    since = _ago(days)
    opened = site_of(site)
    matching = read_history(opened, dataset, suite, days if json else days + LEAD_DAYS, only)
    results = [result for result in matching if result.date >= since]
    if json:
        output.print_json(history_document(results))
    elif not results:
        print(f"No results in the last {text.count(days, 'day')} on the site {opened.name!r}.")
    else:
        rows = [
            {
                "date": result.date.isoformat(),
                "suite": result.suite,
                "test": result.id,
                "verdict": text.verdict(result) + (" (trial)" if result.trial else ""),
                "time": text.duration(result.duration),
                "headline": result.headline,
            }
            for result in results
        ]
        output.print_table(rows)
        if len({result.date for result in matching if result.measurements}) < MIN_NIGHTS_FOR_A_CHANGE:
            return
        from seatrial.report.changes import changes_since  # NumPy is slow to import

        if lines := changes_since(since, matching):
            output.console().print("", *lines, sep="\n", soft_wrap=True)


def read_history(
    site: Site, dataset: str | None, suite: str | None, days: int, only: Sequence[str] = ()
) -> list[Result]:
    """Return the last days' results. `only` holds ids or globs, by which the store itself filters."""
    with output.stdout_reserved():
        store = site.open_history(dataset)
    since = _ago(days)
    known = store.ids(since=since) if any(map(glob.has_magic, only)) else set(only)
    wanted = {id for pattern in only for id in pick(pattern, known)} if only else None
    results = store.read(since=since, suite=suite, ids=wanted)
    output.warn(*store.left_out(bool(results)))
    if suite:  # xlml's rows that name no suite belong to it by id
        ids = {result.id for result in results if result.suite}
        results = [result for result in results if result.id in ids]
    if not suite or results or any(each.suite for each in store.scan(since=since, suite=suite)):
        return results
    if not store.other_sites and (suites := {result.suite for result in store.scan(since=since)}):
        raise BadInput(f"suite {suite!r} has no results in the last {days} days; {suggest(suite, suites)}")
    return results


def read_test(
    site: Site, dataset: str | None, suite: str | None, days: int, test: str, run: str = ""
) -> list[Result]:
    """Return the results of the one test that an id or a glob picks, in the order in which they ended."""
    if not (found := read_history(site, dataset, suite, days, [test])):
        nearest = suggest(test, {result.id for result in read_history(site, dataset, suite, days)})
        raise BadInput(f"no test {test!r} has a result in the last {days} days (see --days); {nearest}")
    if not (found := [result for result in found if result.run_id.startswith(run)]):
        raise BadInput(f"no run of {test!r} has an id that starts with {run!r}; leave out --run")
    require_one_test(test, [(result.suite, result.id) for result in found])
    return sorted(found, key=lambda result: result.ended_at)


def require_one_test(test: str, found: Sequence[tuple[str, str]], noun: str = "tests") -> None:
    """Refuse an id or a glob that has found several tests, each given by its suite and its id."""
    if len(ids := {id for _, id in found}) > 1:
        raise BadInput(f"{test!r} matches {len(ids)} {noun}; {suggest('', ids)}")
    if len(suites := {suite for suite, _ in found if suite}) > 1:
        raise BadInput(f"{test!r} is in several suites; add --suite, and {suggest('', suites)}")


def _ago(days: int) -> dt.date:
    return clock.today() - dt.timedelta(days)


def parse_date(text: str) -> dt.date:
    try:
        return dt.date.fromisoformat(text.strip())
    except ValueError:
        raise BadInput(f"{text!r} is not a date; write YYYY-MM-DD") from None


def days_back_to(date: dt.date) -> int:
    return min(36_500, (clock.today() - date).days)


def on_date(results: list[Result], date: dt.date) -> Result:
    """Return the result that stands for one of a test's nights."""
    if date not in (nights := by_date(results)):
        nearest = ", ".join(map(str, sorted(nights, key=lambda day: abs(day - date))[:3]))
        raise BadInput(f"{results[0].id!r} has no result of {date}; the nearest are of {nearest}")
    return nights[date]


DAYS = 366


def compare(
    test: options.Test | None = None,
    first: str | None = None,
    second: str | None = None,
    /,
    *,
    runs: tuple[str, str] | None = None,
    markdown: options.Markdown = None,
    suite: options.SuiteOfTest = None,
    dataset: Dataset = None,
    site: options.SiteRef = None,
    json: options.Json = False,
) -> int:
    """Set two runs of a test side by side: by default, its last pass and its latest run.

    Parameters
    ----------
    first
        The date of the first run, as YYYY-MM-DD.
    second
        The date of the second run. Default: the latest run.
    runs
        Two labels or dates, to compare all their tests in place of one.
    """
    if runs and not test:
        output.truncate(markdown, "--markdown")
        return _compare_runs(site_of(site), runs, suite, markdown, json)
    if runs or not test:
        raise BadInput("name one test, or two runs with --runs BASE HEAD")
    output.truncate(markdown, "--markdown")
    dates = [parse_date(each) for each in (first, second) if each is not None]
    days, opened = max([DAYS, *map(days_back_to, dates)]), site_of(site)
    results = read_test(opened, dataset, suite, days, test)
    # A skip or a cancel has nothing to compare.
    newest = max(results, key=lambda each: (was_tried(each), each.date, each.ended_at))
    after = on_date(results, dates[1]) if dates[1:] else newest
    others = [each for each in results if each is not after]
    if not (dates or others):
        raise BadInput(f"{after.id!r} has run only once, so there is nothing to compare")
    before = on_date(results, dates[0]) if dates else max(others, key=_as_reference)
    from seatrial.report.compare import comparison, rows  # NumPy is slow to import

    document = comparison(opened.output_root, before, after)
    if markdown:
        markdown.write_text(table(rows(before, after)), "utf-8")
    if json:
        output.print_json(document)
        return 0
    console = output.console()
    console.print(one_line(f"{after.suite}/{after.id}"), style="bold")
    output.print_table(rows(before, after))
    lines = [printable(line).replace("\n", "\n    ") for line in document["changes"]]
    heading = "What differs:" if lines else "Nothing that was recorded differs in what ran."
    console.print(f"\n{heading}", *lines, sep="\n  ", soft_wrap=True)
    return 0


def _compare_runs(
    site: Site, runs: tuple[str, str], suite: str | None, markdown: Path | None, json: bool
) -> int:
    from seatrial.report.releases import compare_runs, read_runs

    compared = compare_runs(site, *(read_runs(site, name) for name in runs))
    if not (rows := [row for row in compared if suite in (None, row["suite"])]):
        raise BadInput(f"neither run has the suite {suite!r}; leave out --suite to see theirs")
    if markdown:
        markdown.write_text(f"### {literal(runs[1])} against {literal(runs[0])}\n\n{table(rows)}", "utf-8")
    if json:
        output.print_json(rows)
    else:
        output.print_table(rows)
    return int(any(row["change"] in ("worse", "missing") for row in rows))


def _as_reference(result: Result) -> tuple[bool, bool, bool, dt.date, dt.datetime]:
    """Rank results so that the last pass outside a trial wins or, with no pass, the run before."""
    return result.passed, was_tried(result), not result.trial, result.date, result.ended_at


def report(
    *,
    file: Annotated[str | None, Parameter(name=["--output", "-o"])] = None,
    days: int = 30,
    label: str | None = None,
    site: options.SiteRef = None,
    json: bool = False,
) -> None:
    """Write one HTML page that says what broke, whose fault it is, and since when.

    Parameters
    ----------
    file
        A file, or a gs:// or s3:// URL. Default: report.html.
    days
        How many days to look back. Default: 30.
    label
        Show the runs with this label, in place of the nights.
    json
        Print the accelerator-hours by test, team and kind of chip. The page is then written only with -o.
    """
    opened = site_of(site)  # before the import, since it settles Prefect's settings
    from seatrial.report.build import hours_document, write_page, write_report
    from seatrial.report.releases import read_runs

    if file or not json:
        where = file or "report.html"
        where = where if storage.is_url(where) else str(Path(where).expanduser().absolute())
        if label:
            tests = read_runs(opened, label)
            unjudged = [key for key, result in tests.items() if not result]
            summary = write_page(opened, where, list(filter(None, tests.values())), unjudged)
        else:
            summary = write_report(opened, where, days)
        print(summary, f"Report: {printable(where)}", sep="\n", file=sys.stderr if json else sys.stdout)
    if json:
        output.print_json(hours_document(opened, days))
