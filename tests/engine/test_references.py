"""Golden, SameAs and NoRegression through the engine."""

from datetime import UTC, datetime, timedelta

import pytest

from seatrial import (
    BadInput,
    JsonLines,
    LogPattern,
    NoRegression,
    Result,
    SameAs,
    Site,
    Test,
)
from seatrial.cli.golden import golden
from seatrial.engine.discover import find_suites
from seatrial.engine.plan import make_plan
from tests.engine.running import run_flow, run_tests, suite_of

LOSS = LogPattern(r"(?P<step>\d+) (?P<loss>\S+)")


def test_same_as_compares_what_each_test_wrote_at_the_time(prefect, tmp_path):
    shared = tmp_path / "metrics.jsonl"

    def writing(name, loss, **fields):
        script = f"""echo '{{"step": 1, "loss": {loss}}}' > {shared}"""
        return Test(name=name, **{"run": script, "metrics": [JsonLines(str(shared))]} | fields)

    pinned = writing("pinned", 2)
    drifted = writing("drifted", 3, checks=[SameAs(pinned, "loss")])
    steady = writing("steady", 2.01, checks=[SameAs(pinned, "loss")], after=[drifted])
    crashed = Test(name="crashed", run="echo 1 2; exit 1", metrics=[LOSS])
    alone = Test(name="alone", run="echo 1 2", metrics=[LOSS], checks=[SameAs(crashed, "loss")])
    tests = (steady, drifted, pinned, crashed, alone)
    night = run_tests(*tests)
    assert [id for id, result in night.results.items() if result.passed] == ["pinned", "steady"]
    assert night.results["drifted"].headline.startswith(
        "loss is 3 at step 1; it must be within 0.02 of 2, as in pinned"
    )
    assert night.results["alone"].headline == "loss cannot be compared: crashed did not run to its end"
    with pytest.raises(BadInput, match="SameAs cannot hold without 'pinned'; select that too"):
        make_plan(suite_of(*tests).definition, Site(name="any"), {"only": ["drifted"]})


def test_a_golden_curve_is_recorded_from_a_run_and_then_guards(prefect, prefect_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    (tmp_path / "curve.py").write_text(f"""from seatrial import *
@suite(team="testing")
def curve(last: int = 1500):
    yield Test(name="t", run=f"seq -f '%g 2.5' {{last}}", metrics=[LogPattern({LOSS.regex!r})],
               checks=[Golden("loss", "golden/t.json")])
""")
    [flow] = find_suites("curve.py")
    assert "record that with" in make_plan(flow.definition, Site(name="any"), {}).warnings[0]
    assert "`seatrial golden curve t`" in run_flow(flow).results["t"].headline
    golden("curve.py", "t")
    assert "all 1000 steps agree" in run_flow(flow).results["t"].headline
    assert "no value at step 1500" in run_flow(flow, last=1499).results["t"].headline


def test_no_regression_goes_by_the_history_and_outlasts_its_outage(prefect, home):
    now, store = datetime.now(UTC), Site(name="any").open_history()
    for days in range(1, 31):
        then = now - timedelta(days)
        fields = {
            "suite": "sample",
            "run_id": str(days),
            "date": then.date(),
            "ended_at": then,
            "headline": "",
        }
        measured = [{"metric": "loss", "value": 2 + days % 3 / 100}]
        for id in ("same", "worse"):
            store.record(
                Result(id=id, verdict="passed", attempts=1, exit_code=0, measurements=measured, **fields)
            )
    same = Test(
        name="same",
        run="echo 1 2.01",
        metrics=[LOSS],
        checks=[NoRegression("loss", better="lower", nights=1)],
    )
    worse = same.replace(name="worse", run="echo 1 20")
    assert run_tests(same, worse).verdicts == {"same": "passed", "worse": "failed"}

    (home / "history.db").write_text("damaged")
    result = run_tests(same).results["same"]
    assert result.passed
    assert "NoRegression had nothing to go by" in result.warnings[0]
