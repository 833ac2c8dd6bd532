"""Sources and checks from outside the package, and functions in their place."""

import datetime as dt
import sys

import pytest

from seatrial import BadInput, Evidence, LogPattern, Site, Test, Threshold
from seatrial.metrics.files import Malformed
from seatrial.metrics.sources import read
from seatrial.report.page.charts import trends
from seatrial.spec import search
from tests.engine.running import run_flow, run_tests, suite_of
from tests.metrics.reading import judge


def falling(values):
    from acme_trials.metrics import Falls, Properties

    run = f"echo 'loss = {values}' > $SEATRIAL_OUTPUT/m"
    return Test(name="a", run=run, metrics=[Properties(path="m")], checks=[Falls("loss", by=1)])


def test_an_outside_check_has_a_value_a_history_and_a_chart(installed, prefect):
    dates = [dt.date(2026, 1, 1), dt.date(2026, 1, 2)]
    for date, values in zip(dates, ["5 4 2", "5 4.5"], strict=True):
        run_flow(suite_of(falling(values)), date=date)
    nights = sorted(Site(name="embedded").open_history().read(since=dt.date.min), key=lambda each: each.date)
    assert [(night.verdict, night.metrics) for night in nights] == [
        ("passed", {"loss": 2}),
        ("failed", {"loss": 4.5}),
    ]
    assert nights[1].headline == "it fell by 0.5 after 1 nights"
    [chart] = trends(nights, dates)
    assert (chart.label, chart.limits) == ("the fall of loss", {"at least": 1})


@pytest.mark.parametrize(
    ("text", "message"), [("loss = 5 nan 1", "loss is NaN"), ("a = 1", "loss is missing")]
)
def test_an_outside_check_obeys_the_rules_of_ours(installed, tmp_path, text, message):
    (tmp_path / "m").write_text(text)
    test = Test.model_validate_json(falling("").model_dump_json())
    [result] = judge(test.checks, [read(test.metrics[0], Evidence(str(tmp_path)))])
    assert (result.passed, result.message.startswith(message)) == (False, True)


def test_a_kind_that_no_package_has_is_refused():
    with pytest.raises(BadInput, match="no installed package has a check of kind 'fall'"):
        Test(name="a", run="true", checks=[{"kind": "fall", "metric": "loss"}])


@pytest.mark.parametrize("returned", [None, [1], {"a": "fast"}, {"a": [1, 2]}, {"a": [(0.5, 1)]}])
def test_a_function_in_metrics_must_return_numbers(returned):
    [source] = Test(name="a", run="true", metrics=[lambda _: returned]).metrics
    with pytest.raises(Malformed):
        read(source, Evidence())


def test_a_users_function_or_pattern_decides_only_its_own_test(prefect, monkeypatch):
    def doubled(evidence):
        return {
            "twice": [(step, 2 * value) for step, value in evidence.metrics["loss"]],
            "hosts": evidence.hosts,
        }

    def test(name, *metrics, checks=()):
        return Test(name=name, run=f"echo loss 2; echo {'a' * 80}b", metrics=metrics, checks=checks)

    monkeypatch.setattr(search, "SECONDS", 0.2)
    night = run_tests(
        test("function", LogPattern(r"loss (?P<loss>\S+)"), doubled, checks=[Threshold("twice", at_most=4)]),
        test("source exits", lambda _: sys.exit(0)),
        test("check exits", checks=[lambda _: sys.exit(0)]),
        test("backtracks", LogPattern(r"(a|aa)+$(?P<loss>\S*)")),
    )
    assert night.results.pop("function").metrics == {"loss": 2, "twice": 4, "hosts": 1}
    assert set(night.verdicts.values()) == {"failed"}
    assert (
        night.results["source exits"].headline
        == night.results["check exits"].headline
        == "<lambda>: SystemExit: 0"
    )
    assert "the pattern takes too long" in night.results["backtracks"].headline
