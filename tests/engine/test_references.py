"""Golden, SameAs and NoRegression through the engine."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from prefect.flow_engine import run_flow_async
from prefect.states import AwaitingRetry

from seatrial import (
    BadInput,
    Golden,
    JsonLines,
    LogPattern,
    NoRegression,
    Result,
    SameAs,
    Site,
    Test,
    Threshold,
)
from seatrial.cli.accept import golden
from seatrial.flows.discover import find_suites
from seatrial.flows.suite import launch
from seatrial.plan.build import make_plan, prepare
from seatrial.plan.definition import RunOptions
from seatrial.records import curves
from seatrial.site.block import load_site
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


def test_a_pass_is_not_flaky_once_the_test_that_it_compares_with_has_run(prefect, home, tmp_path):
    pinned = Test(name="pinned", run=f"echo 1 2; test -e {tmp_path}/up", metrics=[LOSS])
    flow = suite_of(
        pinned, Test(name="same", run="echo 1 2", metrics=[LOSS], checks=[SameAs(pinned, "loss")])
    )
    night = run_flow(flow)
    (tmp_path / "up").touch()
    prefect.set_flow_run_state(night.id, AwaitingRetry(), force=True)
    asyncio.run(run_flow_async(flow, prefect.read_flow_run(night.id), {}, return_type="state"))
    results = Site(name="embedded").open_history().read(since=night.results["same"].date)
    assert {each.id: (each.passed, each.flaky) for each in results} == {
        "pinned": (True, True),
        "same": (True, False),
    }


def test_a_golden_curve_is_recorded_from_a_run_and_then_guards(
    prefect, prefect_url, tmp_path, monkeypatch, capsys
):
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
    assert f"`seatrial golden {tmp_path}/curve.py t --site embedded`" in run_flow(flow).results["t"].headline
    golden("curve.py", "t")
    passed = run_flow(flow).results["t"]
    assert "all 1000 steps agree" in passed.headline and not passed.flaky
    assert "no value at step 1500" in run_flow(flow, last=1499).results["t"].headline

    recorded = (tmp_path / "golden/t.json").read_text()
    golden("curve.py", "t")
    assert "changed parameter or image" in capsys.readouterr().out
    assert (tmp_path / "golden/t.json").read_text() == recorded


@pytest.mark.slow
def test_golden_passes_over_a_changed_image_and_takes_a_run_by_hand(prefect, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prod.py").write_text("from seatrial import Site\nsite = Site(name='prod', production=True)")
    (tmp_path / "curve.py").write_text(f"""from seatrial import *
@suite(team="testing")
def curve():
    yield Test(name="t", run="echo 1 2.5", image="usual", metrics=[LogPattern({LOSS.regex!r})],
               checks=[Golden("loss", "golden/t.json")])
""")
    [flow], site = find_suites("curve.py"), asyncio.run(load_site("prod.py"))

    def run_by_hand(**parameters):
        plan, secrets = asyncio.run(prepare(flow.definition, site, parameters, RunOptions()))
        news = []
        asyncio.run(launch(flow, plan, secrets, parameters, news.append))
        return news[-1].result

    as_written, changed = run_by_hand(), run_by_hand(image="other")
    golden("curve.py", "t", site="prod.py")
    out = capsys.readouterr().out
    assert f"Passed over {changed.output}" in out
    assert f"From the trial of {as_written.date}, in {as_written.output}" in out


def test_no_regression_goes_by_the_history_and_outlasts_its_outage(prefect, home):
    now, store = datetime.now(UTC), Site(name="embedded").open_history()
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


def test_a_history_that_cannot_be_read_is_an_error_and_retry_only_judges(prefect, home, tmp_path):
    slow = Test(
        name="slow",
        run=f"echo ran >> {tmp_path}/runs; echo 1 2",
        metrics=[LOSS],
        checks=[NoRegression("loss", better="lower")],
    )
    flow = suite_of(slow, slow.replace(name="crashed", run="exit 3"))
    home.mkdir(exist_ok=True)
    (home / "history.db").write_text("damaged" * 20)
    night = run_flow(flow)
    assert night.verdicts == {"slow": "error", "crashed": "failed"}
    assert "its history cannot be read" in night.results["slow"].headline

    (home / "history.db").unlink()
    prefect.set_flow_run_state(night.id, AwaitingRetry(), force=True)
    asyncio.run(run_flow_async(flow, prefect.read_flow_run(night.id), {}, return_type="state"))
    [result] = Site(name="embedded").open_history().read(since=night.results["slow"].date, ids=["slow"])
    assert (result.verdict, result.checks[0].state) == ("passed", "not_judged")
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_storage_trouble_is_not_the_tests_fault_and_hides_no_failure(prefect, tmp_path, monkeypatch):
    def down(*_):
        raise OSError("storage is down")

    read = curves.read_curves
    monkeypatch.setattr(curves, "write_curves", down)
    monkeypatch.setattr(curves, "read_curves", lambda url: down() if "golden" in url else read(url))
    pinned = Test(name="pinned", run="echo 1 2", metrics=[LOSS])
    stable = pinned.replace(name="stable", checks=[SameAs(pinned, "loss")])
    crashed = pinned.replace(name="crashed", run="exit 3", checks=[Golden("loss", tmp_path / "golden.json")])
    night = run_tests(pinned, stable, crashed)
    assert night.verdicts == {"pinned": "passed", "stable": "error", "crashed": "failed"}


def test_a_secret_in_a_name_is_not_stored(prefect, home, monkeypatch):
    monkeypatch.setenv("TOKEN", "a-secret-value")
    row = """{\\"metrics\\": {\\"loss\\": 1}, \\"dimensions\\": {\\"$TOKEN\\": 1}}"""
    test = Test(
        name="named",
        run=f'echo "{row}" > $SEATRIAL_OUTPUT/rows.jsonl',
        secrets=["TOKEN"],
        metrics=[JsonLines("rows.jsonl")],
        checks=[Threshold("loss", at_most=2)],
    )
    assert run_tests(test).results["named"].metrics == {"loss{***=1}": 1}
    files = [path for path in home.rglob("*") if path.suffix in (".json", ".db")]
    assert [path.name for path in files if b"a-secret-value" in path.read_bytes()] == []
