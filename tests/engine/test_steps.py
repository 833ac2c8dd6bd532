"""A test's own steps and checks."""

import asyncio
from datetime import timedelta
from functools import partial
from pathlib import Path
from threading import Event

import pytest
from prefect import states, task
from prefect.flow_engine import run_flow_async

from seatrial import (
    BadInput,
    GkeOptions,
    LogContains,
    LogPattern,
    Test,
    Threshold,
    interrupt,
    provision,
    provisioned,
    run_workload,
    validate_metrics,
    wait_for_log,
)
from seatrial.engine.logs import LogWriter
from seatrial.engine.progress import on_progress
from seatrial.engine.steps import _LineSearch
from seatrial.orchestration import restarts
from seatrial.records.run_record import Entry
from seatrial.spec.errors import InfraError
from tests.backends.contract import Gate, until
from tests.engine.running import night_of, processes_of, run_tests, suite_of

LOSS = LogPattern(r"step (?P<step>\d+) loss (?P<loss>\S+)")


@pytest.fixture
def short_limit(monkeypatch):
    limit = property(lambda test: timedelta(seconds=3) if test.name in ("hangs", "hung") else test.timeout)
    monkeypatch.setattr(Test, "function_timeout", limit)


async def usual(test):
    async with provisioned(test) as workload:
        outcome = await run_workload(workload)
    return await validate_metrics(workload, outcome)


def test_how_steps_end_decides_the_verdict(prefect, home, short_limit):
    outages = [InfraError("no route", retry=True)]

    async def with_a_task(test):
        async with provisioned(test.replace(env={"WORD": task(lambda: "ready")()})) as workload:
            Path(workload.output, (await wait_for_log(workload, r"(\w+) to go"))[1]).touch()
            outcome, _ = await asyncio.gather(run_workload(workload), wait_for_log(workload, "gone$"))
        return await validate_metrics(workload, outcome)

    async def raises_midway(test):
        await provision(test)
        raise KeyError("mine")

    async def raises_after_a_pass(test):
        result = await usual(test)
        if result.metrics["loss"] > 1:
            raise AssertionError("the loss is high")

    async def never_validates(test):
        async with provisioned(test) as workload:
            await run_workload(workload)

    async def forges(test):
        return (await usual(test.replace(name=test.name))).model_copy(update={"headline": "fine"})

    async def waits_in_vain(test):
        async with provisioned(test) as workload:
            await wait_for_log(workload, "never")

    async def meets_an_outage(test):
        if outages:
            raise outages.pop()
        return await usual(test)

    async def kills_for_good(test):
        async with provisioned(test) as workload:
            await interrupt(workload)
            outcome = await run_workload(workload)
        return await validate_metrics(workload, outcome)

    async def hangs(test):
        async with provisioned(test):
            await asyncio.Event().wait()

    def of(steps, run="echo step 1 loss 2", **fields):
        return Test(**{"name": steps.__name__, "run": run, "steps": steps} | fields)

    gated = 'echo $WORD to go; until [ -e "$SEATRIAL_OUTPUT/ready" ]; do sleep 0.05; done; printf gone'
    night = run_tests(
        of(with_a_task, gated),
        of(raises_midway, "sleep 600"),
        of(raises_after_a_pass, metrics=[LOSS]),
        of(never_validates),
        of(forges),
        of(waits_in_vain),
        of(waits_in_vain, "echo 'ValueError: no data'; exit 3", name="crashes"),
        of(meets_an_outage),
        of(kills_for_good, "sleep 600"),
        of(hangs, "sleep 600"),
    )
    headlines = {id: result.headline for id, result in night.results.items() if result.verdict == "failed"}
    assert headlines.pop("crashes").endswith("ValueError: no data")
    assert headlines == {
        "raises_midway": "in its steps: KeyError: 'mine'",
        "raises_after_a_pass": "in its steps: the loss is high",
        "never_validates": "in its steps: never_validates did not return the result of validate_metrics",
        "forges": "in its steps: forges did not return the result of validate_metrics",
        "waits_in_vain": "in its steps: the workload ended before a line matched never",
        "kills_for_good": "host 0 was interrupted and not restarted; see GkeOptions(max_restarts=…)",
        "hangs": "in its steps: they called none of Seatrial's tasks for 3 s",
    }
    assert (night.verdicts["with_a_task"], night.verdicts["meets_an_outage"]) == ("passed", "passed")
    assert night.state.is_failed() and not processes_of(home)
    [record] = home.glob("output/records/*/tests/raises-after*.json")
    assert Entry.model_validate_json(record.read_text()).result.verdict == "failed"


def test_steps_that_stop_themselves_fail_alone_and_are_no_eviction(prefect, home, monkeypatch):
    async def is_evicted(flow_run):
        asked.append(flow_run)
        return True  # as in a pod of the Kubernetes worker, whose run nobody has cancelled

    async def times_out(test):
        async with asyncio.timeout(None) as limit, provisioned(test) as workload:
            limit.reschedule(0)
            await run_workload(workload)

    async def exits(test):
        async with provisioned(test):
            exit(3)

    async def awaits_what_it_cancelled(test):
        (helper := asyncio.create_task(asyncio.Event().wait())).cancel()
        await helper

    async def uses_pytest(test):
        pytest.fail("not so")

    async def runs_two_scripts(test):
        await usual(test.replace(run="true"))
        return await usual(test.replace(run="false"))

    asked = []
    monkeypatch.setattr(restarts, "is_evicted", is_evicted)
    every = (times_out, exits, awaits_what_it_cancelled, uses_pytest, runs_two_scripts)
    night = run_tests(*(Test(name=steps.__name__, run="sleep 600", steps=steps) for steps in every))
    assert night.verdicts == {steps.__name__: "failed" for steps in every}
    assert night.results["exits"].headline == "in its steps: SystemExit: 3"
    assert "one workload" in night.results["runs_two_scripts"].headline
    assert not (asked or processes_of(home))


def test_a_wait_that_the_steps_give_up_doubles_no_log(prefect, tmp_path, monkeypatch):
    gate, flush, printed, may_flush = Gate(tmp_path / "gate"), LogWriter.flush, [], Event()

    def slow_flush(logs, routine=False):
        if not routine:
            assert may_flush.wait(120)
            flush(logs)

    def resume(logs, resume=LogWriter.resume):
        cursors = resume(logs)
        if printed:  # a second follower has come before the first one's flush
            may_flush.set()
        return cursors

    async def without_events(search):
        may_flush.set()

    async def steps(test):
        on_progress.set(lambda progress: progress.detail and printed.append(progress))
        async with provisioned(test) as workload:
            waiting = asyncio.create_task(wait_for_log(workload, "never"))
            await until(lambda: printed, "the first line")
            waiting.cancel()
            await asyncio.wait([waiting])
            gate.open()
            await wait_for_log(workload, "two")
            outcome = await run_workload(workload)
        return await validate_metrics(workload, outcome)

    monkeypatch.setattr(LogWriter, "flush", slow_flush)
    monkeypatch.setattr(LogWriter, "resume", resume)
    monkeypatch.setattr(_LineSearch, "without_events", without_events)
    result = run_tests(Test(name="a", run=f"echo one; {gate.wait}; echo two", steps=steps)).results["a"]
    assert (result.passed, Path(result.log).read_text()) == (True, "one\ntwo\n")


async def test_an_eviction_re_attaches_and_interrupts_once_and_a_cancel_deletes(
    prefect, home, tmp_path, monkeypatch
):
    gate, news, interrupted, evicted = Gate(tmp_path / "gate"), [], [], []

    async def steps(test):
        async with provisioned(test) as workload:
            await wait_for_log(workload, "start 1")
            await interrupt(workload)
            await wait_for_log(workload, "start 2")
            interrupted.append(test.id)
            outcome = await run_workload(workload)
        return await validate_metrics(workload, outcome)

    async def is_evicted(flow_run):
        evicted.append(flow_run.id)
        return len(evicted) == 1

    def counting(name, wait):
        run = f"echo >> {tmp_path}/{name}; echo start $(wc -l < {tmp_path}/{name}); {wait}"
        return Test(name=name, run=run, steps=steps, options=GkeOptions(max_restarts=1))

    monkeypatch.setattr(restarts, "is_evicted", is_evicted)
    suite = suite_of(counting("passes", gate.wait), counting("stays", "sleep 600"))
    first = asyncio.create_task(night_of(suite))
    await until(lambda: len(interrupted) == 2, "both restarts")
    first.cancel()
    await asyncio.wait([first])
    assert processes_of(home / "output/sample/passes-") and processes_of(home / "output/sample/stays-")

    prefect.set_flow_run_state(evicted[0], states.AwaitingRetry(), force=True)
    on_progress.set(news.append)
    second = asyncio.create_task(run_flow_async(suite, prefect.read_flow_run(evicted[0]), {}))
    await until(lambda: len(interrupted) == 4, "the steps to start from the top")
    gate.open()
    await until(lambda: any(each.result for each in news), "a result")
    second.cancel()
    await asyncio.wait([second])
    assert [
        (each.result.verdict, each.result.attempts) for each in news if each.id == "passes" and each.result
    ] == [("passed", 1)]
    assert [(tmp_path / name).read_text() for name in ("passes", "stays")] == ["\n\n"] * 2
    assert not processes_of(home)


def test_functions_and_log_checks(prefect, short_limit):
    released = Event()

    def sees_everything(evidence):
        assert list(evidence.log(host=1)) == ["step 1 loss 2", "host 1 is green", "step 2 loss 1"]
        assert evidence.metrics["loss{log=host-0}"] == [(1, 2), (2, 1)] and len(evidence.metrics["loss"]) == 4
        assert Path(evidence.output, "mine").exists() and not processes_of(evidence.output)

    def bare(evidence):
        raise AssertionError

    async def awaited(evidence):
        return False

    script = r"""touch "$SEATRIAL_OUTPUT/mine"
    printf 'step 1 loss 2\r\nhost %s is \033[32mgreen\033[0m\nstep 2 loss 1' $SEATRIAL_HOST_INDEX"""
    good = [
        sees_everything,
        LogContains("host 1 is green"),
        LogContains("is", hosts="all"),
        LogContains("Error", absent=True),
    ]
    bad = [bare, awaited, lambda e: e.metrics["typo"], lambda _: exit(0), LogContains("Done")]
    bad += [LogContains("host 0", hosts="all"), LogContains("host 1", absent=True)]
    test = Test(name="good", run=script, replicas=2, metrics=[LOSS], checks=good)
    hung = Test(name="hung", run="true", checks=[lambda _: released.wait()])
    results = run_tests(test, test.replace(name="bad", checks=bad), hung).results
    released.set()
    assert results["good"].passed, results["good"].headline
    assert [check.message for check in results["bad"].checks if not check.passed] == [
        "bare: raise AssertionError",
        "awaited: it returned False",
        "<lambda>: KeyError: 'typo'",
        "<lambda>: SystemExit: 0",
        "no line of the log matches Done",
        "no line of host 1 matches host 0",
        "no line may match host 1, and host 1 printed: host 1 is green",
    ]
    assert (results["bad"].verdict, results["bad"].cause) == ("failed", "check")
    assert results["hung"].headline == "<lambda>: it did not return within 3 s"


def test_masking_changes_no_verdict(prefect, home, monkeypatch):
    monkeypatch.setenv("PIN", "1234")
    test = Test(
        name="over",
        run='echo "pin $PIN"; echo "step 1234 loss 2.1234"',
        secrets=["PIN"],
        metrics=[LogPattern(r"step (?P<step>\d+) loss (?P<loss>[\d.]+)")],
        checks=[Threshold("loss", at_most=2)],
    )
    under = test.replace(
        name="under", checks=[Threshold("loss", at_most=3, min_step=1234), LogContains(r"pin \d+")]
    )
    cut = test.replace(name="cut", run='echo "step 1 loss 2.1234"')  # masked, it would read as 2
    night = run_tests(test, under, cut)
    assert night.verdicts == {"over": "failed", "under": "passed", "cut": "failed"}
    assert Path(night.results["over"].log).read_text() == "pin ***\nstep *** loss 2.***\n"
    assert "1234" not in night.results["over"].headline


def yields(evidence):
    yield


@pytest.mark.parametrize(
    ("fields", "fix"),
    [
        ({"steps": lambda test: None}, "must be an async function"),
        ({"checks": [yields]}, "would never run"),
        ({"checks": [lambda: None]}, "must take one argument"),
        ({"checks": [Threshold]}, "is a class"),
    ],
)
def test_a_function_that_cannot_work_is_refused(fields, fix):
    with pytest.raises(BadInput, match=fix):
        Test(name="a", run="true", **fields)


def test_a_functions_source_and_constants_are_part_of_the_definition():
    def below(limit):
        calls = []
        return lambda evidence: calls.append(1) or evidence.metrics["loss"][-1][1] < limit

    def with_check(check):
        return Test(name="a", run="true", checks=[check])

    def limited(evidence, limit):
        return limit

    assert with_check(below(1)).has_definition_of(with_check(below(1)))
    assert not with_check(below(1)).has_definition_of(with_check(below(2)))
    assert not with_check(partial(limited, limit=1)).has_definition_of(with_check(partial(limited, limit=2)))
    stored = Test.model_validate_json(with_check(below(1)).model_dump_json())
    assert stored.has_definition_of(with_check(below(1)))
