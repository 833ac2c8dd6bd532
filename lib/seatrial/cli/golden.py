"""`seatrial golden`."""

import datetime as dt

from seatrial.cli import options, output
from seatrial.cli.embedded import site_of
from seatrial.cli.plan import make_plans
from seatrial.spec.errors import BadInput, suggest
from seatrial.spec.text import printable

DAYS = 14


def golden(suite: str, test: str, /, *, date: dt.date | None = None, site: options.SiteRef = None) -> None:
    """Record or update a test's golden curves from its latest run.

    Parameters
    ----------
    suite
        A suite's name under ./flows, or a .py file.
    test
        The test's id.
    date
        Take the run of this date.
    """
    chosen = site_of(site)
    with output.stdout_reserved():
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
        print(printable(f"Passed over {passed_over.output}, as it had a changed parameter or image"))
    if not results:
        raise BadInput(
            f"test {test!r} has run only with a changed parameter or image; run it as it is written"
        )
    result = results[-1]
    written = record_golden(described, result, chosen.output_root)
    print(printable(f"From the {'trial' if result.trial else 'run'} of {result.date}, in {result.output}"))
    print("\n".join(map(printable, written)))
