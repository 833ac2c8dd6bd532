"""A target that fails a call now and then."""

import asyncio
from pathlib import Path

import pytest
from prefect import flow

from seatrial import Json, JsonLines, LogContains, Result, Site, Test, Threshold, provision, run_test, storage
from seatrial.backends.local.backend import LocalBackend
from seatrial.engine import attempts
from seatrial.engine.lifecycle import run_of
from seatrial.engine.results import Results
from seatrial.engine.workloads import Workloads
from seatrial.spec.errors import InfraError
from tests.backends.contract import until
from tests.engine.running import night_of, processes_of, run_tests, suite_of
from tests.helpers import result_file


@pytest.fixture
def fail_once(monkeypatch):
    def fail_once(method):
        real = getattr(LocalBackend, method)

        async def fail(*_):
            monkeypatch.setattr(LocalBackend, method, real)
            raise InfraError("no answer", retry=True)

        monkeypatch.setattr(LocalBackend, method, fail)

    return fail_once


def test_an_outage_on_re_attaching_does_not_run_it_again(prefect, tmp_path, fail_once):
    test = Test(name="long", run=f"echo >> {tmp_path}/ran")

    @flow
    async def interrupted():
        await provision(test)
        fail_once("owned")
        fail_once("provision")
        return await run_test(test)

    result = asyncio.run(interrupted())
    assert (result.verdict, result.attempts, (tmp_path / "ran").read_text()) == ("passed", 1, "\n")


def test_an_attempt_that_vanished_unseen_gets_a_result_too(prefect):
    test = Test(name="lost", run="true")

    @flow
    async def interrupted():
        first = await provision(test)
        await Site(name=first.site).backend("local").delete(first.name)
        return first, await run_test(test)

    first, result = asyncio.run(interrupted())
    lost = Result.model_validate_json(result_file(first.output).read_text())
    assert (lost.verdict, lost.cause, result.verdict, result.attempts) == ("error", "node_lost", "passed", 2)


def test_a_delete_that_failed_is_repeated_while_others_wait(prefect, tmp_path, home, fail_once):
    site = tmp_path / "site.py"
    site.write_text("from seatrial import *\nsite = Site(name='one', targets={'local': Local(capacity=1)})")
    fail_once("delete")
    first = Test(name="first", run="echo begun; sleep 600", stall_timeout="PT0.1S")
    night = run_tests(first, Test(name="second", run="true", after=[first]), site=str(site))
    assert night.verdicts == {"first": "failed", "second": "passed"}
    assert "could not delete workload" in night.results["first"].warnings[0]
    assert not processes_of(home)


def test_our_files_and_the_scripts_are_kept_apart(prefect):
    flushed = 'until [ -e "${SEATRIAL_OUTPUT%/}.logs" ]; do echo .; sleep 0.2; done; sleep 0.2'
    judged = {"metrics": [Json("result.json")], "checks": [Threshold("tps", at_least=7)]}
    night = run_tests(
        Test(name="none", run=flushed, metrics=[JsonLines("*.json")]),
        Test(name="own", run="""echo '{"tps": 7}' > "$SEATRIAL_OUTPUT/result.json" """, **judged),
    )
    assert night.verdicts == {"none": "failed", "own": "passed"}
    assert Path(night.results["own"].output, "result.json").read_text() == '{"tps": 7}\n'


async def test_a_stop_between_the_delete_and_the_result_still_gives_a_result(prefect, home, monkeypatch):
    news, real = [], Results.save

    async def cut_short(*_):
        monkeypatch.setattr(Results, "save", real)
        raise asyncio.CancelledError

    monkeypatch.setattr(Results, "save", cut_short)
    night = asyncio.create_task(night_of(suite_of(Test(name="long", run="sleep 600")), news))
    await until(lambda: any(each.phase == "running" for each in news), "it to run")
    night.cancel()
    await until(night.done, "the run to end")
    [file] = home.glob("output/sample/long-*.result.json")
    assert Result.model_validate_json(file.read_text()).verdict == "cancelled"


@pytest.mark.parametrize("dies_in", [(Workloads, "delete"), (Results, "save")], ids=["delete", "save"])
def test_a_cancel_stands_although_its_process_died_before_the_result(prefect, home, monkeypatch, dies_in):
    test = Test(name="long", run=f"[ -e {home}/again ] || sleep 600")

    async def die(*_):
        raise ProcessLookupError

    @flow
    async def interrupted():
        first = await provision(test)
        with monkeypatch.context() as patch, pytest.raises(ProcessLookupError):
            patch.setattr(*dies_in, die)
            await attempts.abandon(run_of(first), first, asyncio.CancelledError())
        (home / "again").touch()
        return first, await run_test(test)

    first, result = asyncio.run(interrupted())
    ended = Result.model_validate_json(result_file(first.output).read_text())
    assert (ended.verdict, result.verdict, result.attempts) == ("cancelled", "passed", 2)
    assert not processes_of(home)


def test_one_storage_error_as_following_starts_or_ends_costs_nothing(prefect, monkeypatch):
    failed = set()

    def fail_first(name):
        real = getattr(storage, name)

        def call(url, *rest):
            if ".logs/" in url and name not in failed:
                failed.add(name)
                raise OSError("storage is down")
            return real(url, *rest)

        monkeypatch.setattr(storage, name, call)

    fail_first("find")
    fail_first("append")
    [result] = run_tests(Test(name="a", run="echo done", checks=[LogContains("done")])).results.values()
    assert (result.verdict, result.attempts, result.warnings) == ("passed", 1, ())
    assert failed == {"find", "append"}
