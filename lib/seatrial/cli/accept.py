"""`seatrial accept` and `golden`, which set what a test's checks compare with."""

import datetime as dt
import math
from collections.abc import Sequence
from itertools import takewhile
from statistics import median

from seatrial.cli import options, output
from seatrial.cli.embedded import site_of
from seatrial.cli.history import Dataset, Days, read_test
from seatrial.cli.plan import make_plans
from seatrial.history.nights import nightly, ran_to_the_end
from seatrial.report import text
from seatrial.spec.errors import BadInput, suggest
from seatrial.spec.result import Result
from seatrial.spec.text import one_line

# A long run of failures may span several levels, and only the latest is meant.
MAX_NIGHTS = 5


def accept(
    test: options.Test,
    /,
    *,
    metric: Sequence[str] = (),
    suite: options.SuiteOfTest = None,
    days: Days = 14,
    dataset: Dataset = None,
    site: options.SiteRef = None,
) -> None:
    """Accept a test's latest level as the baseline of its NoRegression checks.

    Parameters
    ----------
    metric
        A metric to accept. Repeat it for more. Default: those that failed or were suspect on the latest night.
    """
    opened = site_of(site)
    from seatrial.records import baselines

    results = read_test(opened, dataset, suite, days, test)
    id = results[-1].id
    nights = nightly(result for result in results if result.suite and ran_to_the_end(result))
    if not nights:
        raise BadInput(f"{id!r} has not run to its end in {days} days, but for trials; see --days")
    metrics = sorted(set(metric) or _failed(nights[-1]))
    if not metrics:
        raise BadInput(f"{id!r} failed no check on {nights[-1].date}; name a metric with --metric")
    shown = {name: _nights_of_level(name, nights) for name in metrics}
    levels = [
        baselines.Acceptance(metric=name, first=level[0].date, last=level[-1].date)
        for name, level in shown.items()
    ]
    url = baselines.accept(opened, nights[-1].suite, id, levels)
    for name, level in shown.items():
        for label in (m.label for m in level[-1].measurements if m.metric == name):
            values = [night.metrics[label] for night in level if label in night.metrics]
            source = f"from {text.count(len(values), 'night')} to {level[-1].date}"
            print(one_line(f"{id}: the baseline of {label} is now {median(values):.6g}, {source}"))
    output.say(f"Only NoRegression checks use it. To undo it, remove it from {url}")


def _failed(night: Result) -> set[str]:
    """Return the metrics whose checks failed or were suspect."""
    return {check.metric for check in night.checks if check.state in ("failed", "suspect")}


def _nights_of_level(metric: str, nights: list[Result]) -> list[Result]:
    """Return the latest nights in a row on which a metric failed or was suspect, or else the latest night."""

    def has_values(night: Result) -> bool:
        values = [m.value for m in night.measurements if m.metric == metric]
        return bool(values) and all(map(math.isfinite, values))

    last = nights[-1]
    if metric not in (recorded := {m.metric for m in last.measurements}):
        raise BadInput(f"{last.id!r} recorded no {metric!r} on {last.date}; {suggest(metric, recorded)}")
    if not has_values(last):
        raise BadInput(f"{metric} was not finite on {last.date}, which is no level; fix the test")
    failing = takewhile(lambda night: metric in _failed(night) and has_values(night), reversed(nights))
    return list(failing)[:MAX_NIGHTS][::-1] or [last]


DAYS = 14


def golden(
    suite: options.Suite, test: str, /, *, date: dt.date | None = None, site: options.SiteRef = None
) -> None:
    """Record or update a test's golden curves from its latest run.

    Parameters
    ----------
    test
        The test's id.
    date
        Take the run of this date.
    """
    chosen = site_of(site)
    tests = {
        each.id: (plan.definition, each) for plan in make_plans(suite, chosen, {}) for each in plan.tests
    }
    from seatrial.records.curves import record_golden

    if test not in tests:
        raise BadInput(f"{suite} has no test {test!r}; {suggest(test, tests)}")
    definition, described = tests[test]
    since = date or dt.datetime.now(dt.UTC).date() - dt.timedelta(DAYS)
    results = chosen.open_history(definition.dataset).read(since=since, suite=definition.name, ids=[test])
    if not (results := [result for result in results if result.output and date in (None, result.date)]):
        when = f"on {date}" if date else f"in the last {DAYS} days"
        raise BadInput(f"test {test!r} did not run {when}; run it, or choose another --date")
    results.sort(key=lambda result: result.ended_at)
    while results and results[-1].trial and not results[-1].unrecorded:
        passed_over = results.pop()
        output.say(f"Passed over {passed_over.output}, as it had a changed parameter or image")
    if not results:
        raise BadInput(
            f"test {test!r} has run only with a changed parameter or image; run it as it is written"
        )
    result = results[-1]
    written = record_golden(described, result, chosen.output_root)
    output.say(f"From the {'trial' if result.trial else 'run'} of {result.date}, in {result.output}")
    output.say(*written)
