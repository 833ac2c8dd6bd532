"""What is red, flaky and a trial, over several runs of one night."""

import asyncio
import datetime as dt
import multiprocessing
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from prefect import flow
from prefect.flow_engine import run_flow_async
from prefect.states import AwaitingRetry

from seatrial import LogPattern, NoRegression, Site, Test, clock, provisioned, run_test, suite, wait_for_log
from seatrial.flows.janitor import sweep
from seatrial.history.nights import RunStart
from seatrial.plan.build import prepare
from seatrial.plan.definition import RunOptions
from seatrial.records import starts
from seatrial.report.build import write_report
from seatrial.spec.errors import BadInput
from tests.cli.conftest import seatrial  # noqa: F401
from tests.engine.running import night_of, run_tests, suite_of
from tests.helpers import workload_of
from tests.report.helpers import result_of
from tests.report.pages import nights, shown_on

SITE = Site(name="embedded")


def site_file(folder, name, **fields):
    (file := folder / f"{name}.py").write_text(
        f"from seatrial import Site\nsite = Site(name={name!r}, **{fields})"
    )
    return str(file)


def until_fixed(folder, *names):
    return [Test(name=name, run=f"test -e {folder}/{name}") for name in names]


def sections(site, folder):
    summary = write_report(site, str(path := folder / "report.html"))
    return summary, {test["id"]: test["section"] for test in shown_on(path)}


async def test_a_site_reads_only_its_own_results_and_those_of_its_former_names(prefect, tmp_path):
    sample, prod = suite_of(*until_fixed(tmp_path, "one")), site_file(tmp_path, "prod")
    await night_of(sample, site=prod)
    with pytest.raises(BadInput, match=r"only of site 'prod'.*former_names"):
        await prepare(sample.definition, SITE, {"failed": True})
    assert "only of site 'prod'" in sections(SITE, tmp_path)[0]
    (tmp_path / "one").touch()
    assert not (await night_of(sample)).results["one"].flaky
    assert sections(Site(name="prod"), tmp_path)[1] == {"one": "New failures"}
    for site in (Site(name="prod"), Site(name="renamed", former_names=["prod"])):
        assert len((await prepare(sample.definition, site, {"failed": True}))[0].tests) == 1


async def test_a_renamed_site_still_has_its_red_tests_and_its_leftovers(home):
    renamed, sample = Site(name="new", former_names=["old"]), suite_of(*until_fixed(home, "a", "b"))
    yesterday = clock.now() - dt.timedelta(1)
    for name, at, ids in (("old", yesterday, ["a", "b"]), ("new", clock.now(), ["a"])):
        start = RunStart(run_id=name, date=at.date(), at=at, tests=ids, is_whole=len(ids) == 2)
        starts.save_run(Site(name=name), "sample", starts.NIGHT, start)
        SITE.open_history().record(
            result_of("a", site=name, run_id=name, date=at.date(), ended_at=clock.now())
        )
    assert [test.id for test in (await prepare(sample.definition, renamed, {"failed": True}))[0].tests] == [
        "b"
    ]
    left = workload_of(Test(name="left", run="sleep 600"), home / "output", site="old", created_at=yesterday)
    await Site(name="old").backend("local").provision(left, {})
    assert [each.name for each in (await sweep(renamed, False)).removed] == [left.name]


async def test_a_check_says_when_only_another_site_has_its_history(prefect):
    for night in nights("speed", "..", site="prod"):
        SITE.open_history().record(night)
    judged = {"metrics": [LogPattern(r"(?P<speed>\d+)")], "checks": [NoRegression("speed", better="higher")]}
    result = (await night_of(suite_of(Test(name="speed", run="echo 1", **judged)))).results["speed"]
    assert result.checks[0].state == "not_judged" and "only of site 'prod'" in result.warnings[0]


async def test_failed_runs_all_that_is_still_red_and_names_what_it_cannot(prefect, tmp_path):
    sample = suite_of(*until_fixed(tmp_path, "one", "two", "three"))
    await night_of(sample)
    (tmp_path / "one").touch()
    first = await night_of(sample, failed=True, only="one")
    assert first.state.is_completed() and first.results["one"].flaky
    (tmp_path / "two").touch()
    renamed = suite_of(*until_fixed(tmp_path, "one", "two", "thrice"))
    rest = await night_of(renamed, failed=True)
    assert rest.verdicts == {"two": "passed"}
    assert rest.state.is_failed() and "three: it is red since" in rest.state.message
    assert (await night_of(renamed, failed=True)).state.is_failed()
    assert (await night_of(renamed, failed=True, only="two")).state.is_completed()


async def test_failed_takes_a_trial_with_the_same_parameters(prefect):
    @suite(team="testing")
    def sample(code: int = 0):
        yield Test(name="one", run=f"exit {code}")

    await night_of(sample)
    await night_of(sample, code=3)
    assert (await night_of(sample, code=3, failed=True)).verdicts == {"one": "failed"}
    for parameters in ({}, {"code": 4}):
        assert (await prepare(sample.definition, SITE, parameters | {"failed": True}))[0].tests == []


async def test_a_run_that_died_before_its_first_verdict_is_red(prefect, tmp_path):
    sample = suite_of(Test(name="one", run="true"))
    await night_of(sample)
    killed = RunStart(run_id="killed", date=clock.today(), at=clock.now(), tests=["one"], is_whole=True)
    starts.save_run(SITE, "sample", starts.NIGHT, killed)
    summary, rows = sections(SITE, tmp_path)
    assert summary.startswith("1 suite did not run") and rows == {"one": "Not run"}
    assert (await night_of(sample, failed=True)).verdicts == {"one": "passed"}
    assert sections(SITE, tmp_path)[1] == {"one": "Passing"}


def test_a_suite_that_dies_on_import_did_not_run(prefect, seatrial, tmp_path):  # noqa: F811
    (file := tmp_path / "flows/sample.py").parent.mkdir()
    file.write_text("from seatrial import suite\nimport absent_module")
    asyncio.run(night_of(suite_of(Test(name="one", run="true"))))
    assert seatrial("run", "sample")[0] == 2
    assert sections(SITE, tmp_path)[1] == {"one": "Not run"}
    assert "absent_module" in (tmp_path / "report.html").read_text()


async def test_a_run_from_python_counts_on_a_production_site_only_if_asked(prefect, tmp_path):
    test, prod = Test(name="one", run="true"), site_file(tmp_path, "prod", production=True)
    assert (await night_of(suite_of(test), site=prod)).results["one"].trial
    assert not (await night_of(suite_of(test), site=prod, record=True)).results["one"].trial

    @flow(persist_result=False)
    async def plain():
        return await run_test(test, prod)

    assert (await plain()).trial
    plan, _ = await prepare(
        suite_of(test).definition, Site(name="prod", production=True), {}, RunOptions(deployed=True)
    )
    assert not plan.trial


async def test_a_pass_that_an_edit_has_undone_does_not_stay_in_the_history(prefect, retry):
    train = Test(name="train", run="true", needs=["convert"])
    night = await night_of(suite_of(Test(name="convert", run="true"), train))
    await retry(night, suite_of(Test(name="convert", run="false"), train))
    verdicts = {result.id: result.verdict for result in SITE.open_history().read(since=dt.date.min)}
    assert verdicts == {"convert": "failed", "train": "skipped"}


async def exits_in_a_task(test):
    async def leave():
        sys.exit(0)

    await asyncio.gather(leave())


async def test_an_exit_in_a_task_of_steps_fails_only_that_test(prefect):
    night = await night_of(
        suite_of(Test(name="exits", run="true", steps=exits_in_a_task), Test(name="b", run="true"))
    )
    assert night.verdicts == {"exits": "failed", "b": "passed"}
    assert "SystemExit" in night.results["exits"].headline


def uses_a_pool(evidence):
    for _ in range(10):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.apply_async(time.sleep, [60])  # so that a worker is there to be terminated
            assert pool.apply(abs, [-1]) == 1


def test_a_check_may_use_a_pool_of_processes(prefect):
    assert run_tests(Test(name="pool", run="true", checks=[uses_a_pool])).verdicts == {"pool": "passed"}


async def waits_with_a_slow_pattern(test):
    async with provisioned(test) as workload:
        await wait_for_log(workload, r"(?:(?:\w+ ?)+)+(?:loss|lost)=\d|(a|aa)+(?=b)c")


async def test_a_pattern_that_backtracks_fails_only_its_test(prefect, monkeypatch):
    monkeypatch.setattr("seatrial.spec.search.SECONDS", 0.05)
    slow = Test(name="slow", run=f"echo {'a' * 80}; sleep 600", steps=waits_with_a_slow_pattern)
    night = await night_of(suite_of(slow, Test(name="b", run="true")))
    assert (
        night.verdicts == {"slow": "failed", "b": "passed"} and "too long" in night.results["slow"].headline
    )


async def test_no_result_is_lost_to_a_damaged_history(prefect, home):
    home.mkdir()
    (home / "history.db").write_text("no database" * 100)
    result = (await night_of(suite_of(Test(name="one", run="true")))).results["one"]
    assert "not a Seatrial history" in result.warnings[0]
    (home / "history.db").unlink()
    assert not (await sweep(SITE, False)).problems
    assert [each.id for each in SITE.open_history().read(since=dt.date.min)] == ["one"]


def test_a_damaged_row_or_file_is_named_and_the_rest_is_read(seatrial, home):  # noqa: F811
    for night in nights("cut", ".") + nights("whole", "F"):
        SITE.open_history().record(night)
    with closing(sqlite3.connect(home / "history.db")) as database, database:
        database.execute("UPDATE results SET result = substr(result, 1, 40) || x'ff' WHERE id = 'cut'")
    assert (
        seatrial("quarantine", "sample", "whole", "--reason", "known", "--until", str(clock.today()))[0] == 0
    )
    (home / "output/records/quarantine/sample/empty.json").touch()
    status, out, err = seatrial("history")
    assert status == 0 and "whole" in out and "the result of sample/cut of" in err
    status, out, _ = seatrial("report")
    assert status == 0 and "1 quarantined" in out and "sample/cut" in out and "empty.json is damaged" in out
    status, out, err = seatrial("quarantine")
    assert status == 0 and "known" in out and "empty.json is damaged" in err


async def test_a_cut_off_header_is_named(prefect, retry, home):
    night = await night_of(sample := suite_of(Test(name="one", run="false")))
    header = Path(home, "output/records", str(night.id), "run.json")
    header.write_text(header.read_text()[:20])
    assert "run.json is damaged" in (await retry(night, sample)).message
    assert (await night_of(sample, failed=True)).verdicts == {"one": "failed"}


@pytest.fixture
def retry(prefect):
    async def retry(night, sample):
        prefect.set_flow_run_state(night.id, AwaitingRetry(), force=True)
        return await run_flow_async(sample, prefect.read_flow_run(night.id), {}, return_type="state")

    return retry
