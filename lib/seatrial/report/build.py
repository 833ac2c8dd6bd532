"""Write the morning's report from a site's history. These calls block: make them in a thread."""

import datetime as dt
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from typing import Any

from seatrial import clock, storage
from seatrial.history.base import History
from seatrial.records import packages, paths, quarantine, starts
from seatrial.records.curves import read_curves
from seatrial.records.hardware import kept_seconds
from seatrial.records.run_record import RunRecord
from seatrial.report.page.charts import MAX_CHARTS, Curve, points
from seatrial.report.page.hours import Hours
from seatrial.report.page.render import render, summary
from seatrial.report.page.rows import NO_TEAM, Row, by_need, mark_absent, rows_of
from seatrial.site.model import Site
from seatrial.spec.checks import Check
from seatrial.spec.errors import BadInput, InfraError
from seatrial.spec.names import workload_name
from seatrial.spec.result import Result
from seatrial.spec.series import Series
from seatrial.spec.test import Test
from seatrial.spec.text import one_line

MAX_DAYS = 366
BATCH_RESULTS = 5000  # in memory at a time
TESTS_WITH_CURVES = 60  # each takes a few reads from storage
_KINDS = {"expired": "Expired", "release": "Healthy", "flaky": "Flaky"}


def write_report(site: Site, path_or_url: str, days: int = 30) -> str:
    """Write the report of the last days, without trials. Return a summary of one line."""
    history, hours = site.open_history(), Hours(partial(kept_seconds, site))
    return _write(site, path_or_url, _batches(_tests(history, days), hours), hours, history, [])


def hours_document(site: Site, days: int) -> dict[str, Any]:
    """Return the accelerator-hours of the last days, as the JSON of `report --json`."""
    hours = Hours(partial(kept_seconds, site))
    hours.add(chain.from_iterable(_tests(site.open_history(), days)))
    return {"days": days, "accelerator_hours": hours.document()}


def _tests(history: History, days: int) -> Iterator[list[Result]]:
    if not 1 <= days <= MAX_DAYS:
        raise BadInput(f"a report cannot cover {days} days; choose from 1 to {MAX_DAYS}")
    today = clock.today()
    return (
        # A mistyped date far ahead would make every real result look old.
        [result for result in results if (result.date - today).days <= 1]
        for results in history.read_by_test(since=today - dt.timedelta(days))
    )


def write_page(
    site: Site, path_or_url: str, results: Sequence[Result], unjudged: Sequence[tuple[str, str]] = ()
) -> str:
    """Write a report of just these results, and of the suites and ids that should have had one."""
    (hours := Hours(partial(kept_seconds, site))).add(results)
    absent = [(NO_TEAM, f"{suite}/{id} got no verdict") for suite, id in unjudged]
    return _write(site, path_or_url, [results], hours, None, absent)


def _batches(tests: Iterable[list[Result]], hours: Hours) -> Iterator[list[Result]]:
    """Add up the hours, and join whole tests into batches, without trials or texts, which are never shown."""
    batch: list[Result] = []
    for results in tests:
        hours.add(results)
        batch += [r.model_copy(update={"texts": {}}) if r.texts else r for r in results if not r.trial]
        if len(batch) >= BATCH_RESULTS:
            yield batch
            batch = []
    yield batch


def _write(
    site: Site,
    path_or_url: str,
    batches: Iterable[Sequence[Result]],
    hours: Hours,
    history: History | None,
    absent: list[tuple[str, str]],
) -> str:
    """Write the page. With the `history` that the batches come from, it covers the whole site."""
    rows: list[Row] = []
    advised: dict[quarantine.Advice, None] = {}  # an expired quarantine comes with every batch
    advice: list[tuple[str, str, str, str]] = []
    damaged: list[str] = []
    try:
        entries = quarantine.read(site, damaged=damaged)
    except (BadInput, InfraError) as error:
        entries, advice = [], [("", "", "The quarantine cannot be read:", str(error))]
    for results in batches:
        rows += rows_of(quarantine.applied_now(entries, results), partial(packages.load, site.output_root))
        advised |= dict.fromkeys(() if advice else quarantine.advice(site, results, entries))
    begun, missed = {}, {}
    try:
        if history:
            begun = {start.suite: start for start in starts.of_suites(site).list().values()}
            for suite, (team, found) in sorted(starts.missed_suites(site, clock.now(), damaged).items()):
                missed[suite] = found
                absent.append((team or NO_TEAM, f"{suite} {found.reason}"))
    except InfraError as error:
        absent.append((NO_TEAM, f"the suites' starts cannot be read: {error}"))
    rows = sorted(mark_absent(rows, begun, missed), key=by_need)
    if history:
        damaged += history.left_out(bool(rows))
    with ThreadPoolExecutor(8) as pool:
        shown = [row.last_failure or row.latest for row in rows[:TESTS_WITH_CURVES]]
        curves = dict(enumerate(pool.map(partial(_curves, site.output_root), shown)))
    teams = {row.latest.suite: row.latest.team for row in sorted(rows, key=lambda row: row.latest.date)}
    advice += [
        (teams.get(each.suite) or NO_TEAM, f"{each.suite}/{each.id}", _KINDS[each.kind], each.message)
        for each in advised
    ]
    advice += [("", "", "Left out:", line) for line in damaged]
    page = render(site, hours.document(), rows, curves, advice, absent)
    try:
        storage.write(path_or_url, page.encode())
    except OSError as error:
        why = error.strerror or error
        raise InfraError(f"cannot write the report to {path_or_url}: {why}; choose another file") from error
    return "; ".join([summary(rows, absent), *map(one_line, damaged[:3])])


def _curves(root: str, result: Result) -> list[Curve]:
    """Return the curves of a result. A damaged record costs one chart, and not the report."""
    try:
        return list(islice(_checked(root, result), MAX_CHARTS)) if result.attempts else []
    except (OSError, BadInput, InfraError) as error:
        return [Curve("Curves", [], note=one_line(f"cannot be read: {error}", 300))]


def _checked(root: str, result: Result) -> Iterator[Curve]:
    name = workload_name(result.run_id, result.id, result.attempts)
    record = RunRecord(root, result.run_id)
    if not (kept := read_curves(paths.curves(root, result.run_id, name))):
        return
    if not (entry := record.stored_entry(result.id)):
        return
    failed = {check.metric: check.message for check in result.checks if not check.passed}
    pairs = [(check, each) for check in entry.workload.test.metric_checks for each in check.among(kept)]
    pairs.sort(key=lambda pair: (pair[1].metric not in failed, pair[1].label not in result.headline))
    for check, whole in pairs:
        series = _as_judged(whole, check, entry.workload.test)
        curve, notes = Curve(one_line(whole.label, 120), points(series)), []
        if (index := series.first_not_finite()) is not None:
            notes.append(f"is not finite at step {series.steps[index]}")
        curve.limits = check.limits
        if check.golden_file or check.other_test:
            against = check.other_test or "the golden curve"
            others = check.among(_references(root, record, result, check))
            if same := others if len(others) == 1 else [o for o in others if o.label == whole.label]:
                curve.reference = points(_as_judged(same[0], check, entry.workload.test))
            notes.append(f"against {against} ({'dashed' if same else 'not found'})")
        curve.note = one_line(", ".join(notes), 300)
        yield curve


def _as_judged(series: Series, check: Check, test: Test) -> Series:
    """Return a series without its warm-up, which for `NoRegression` is that of the source."""
    warm_up = check.warm_up(*(source for source in test.metrics if source.records(series.metric)))
    return series.numbered().without_first(warm_up).by_step()


def _references(root: str, record: RunRecord, result: Result, check: Check) -> list[Series]:
    if not check.other_test:
        return read_curves(check.golden_file or "") or []
    other = record.stored_entry(check.other_test)
    return (other and read_curves(paths.curves(root, result.run_id, other.workload.name))) or []
