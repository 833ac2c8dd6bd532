"""Prefect raises SIGTERM in whatever line is running. The promises hold whichever that is."""

import asyncio
import multiprocessing
import os
import random
import signal

import pytest
from prefect import flow, states
from prefect.exceptions import TerminationSignal

from seatrial import Result, Test, provision, run_test
from seatrial.engine.lifecycle import run_of
from seatrial.flows import suite
from seatrial.flows import test as subflow
from seatrial.orchestration import restarts, signals
from tests.backends.contract import until
from tests.engine import signalled
from tests.engine.running import night_of, processes_of, suite_of

GRACE_SECONDS = 30
LONG = Test(name="long", run="sleep 600")


def drop_a_signal():
    """In a callback, asyncio only logs what Prefect raises."""
    asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGTERM)


@flow
async def composed():
    await run_test(LONG)


@pytest.mark.parametrize("nightly", [suite_of(LONG), composed], ids=["suite", "composed"])
async def test_a_dropped_signal_stops_the_run(prefect, home, nightly):
    news = []
    running = asyncio.create_task(night_of(nightly, news))
    await until(lambda: any(each.phase == "running" for each in news), "it to run")
    drop_a_signal()
    await until(running.done, "the run to end")
    assert running.cancelled() and not processes_of(home)
    assert signal.set_wakeup_fd(-1) == -1


async def test_a_signal_dropped_before_the_first_test_starts_none(prefect, home, monkeypatch):
    async def planning(*_, **__):
        drop_a_signal()
        await asyncio.Event().wait()

    monkeypatch.setattr(suite, "prepare", planning)
    running = asyncio.create_task(night_of(suite_of(LONG)))
    await until(running.done, "the run to end")
    assert running.cancelled()


async def test_a_program_goes_on_hearing_its_own_signals():
    heard, loop = [], asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGUSR1, heard.append, "it")
    with signals.sigterm_cancels_this_task():
        signal.raise_signal(signal.SIGUSR1)
        await until(lambda: heard, "the handler")
    loop.remove_signal_handler(signal.SIGUSR1)
    assert heard == ["it"]


@pytest.mark.parametrize("step", ["run_workload", "validate_metrics"])
def test_a_signal_behind_an_error_of_prefects_is_no_verdict(prefect, monkeypatch, step):
    """As when SIGTERM comes while Prefect is starting a task."""

    async def hit(*_, **__):
        try:
            raise TerminationSignal(signal.SIGTERM)
        finally:
            raise ValueError("Task run is not set")

    async def evicted(_):
        return True

    @flow
    async def interrupted():
        workload = await provision(test)
        run = run_of(workload)
        with pytest.raises(TerminationSignal):
            await subflow._attempt(run, test)
        live = list(run.workloads.live)
        await run.workloads.delete(workload)
        return run.latest, bool(live)

    test = Test(name="quick", run="true")
    monkeypatch.setattr(subflow, step, hit)
    monkeypatch.setattr(restarts, "is_evicted", evicted)
    assert asyncio.run(interrupted()) == ({}, step == "run_workload")


@pytest.fixture
def start(prefect, prefect_url, home, tmp_path):
    def start(run_id, environment, cpu_seconds=None):
        """Says whether the process ended by itself. A worker, too, kills one that does not."""
        environment = environment | {"SEATRIAL_HOME": str(home)}
        arguments = (prefect_url, run_id, tmp_path, environment, cpu_seconds)
        process = forks.Process(target=signalled.run, args=arguments)
        process.start()
        process.join(GRACE_SECONDS)
        ended = not process.is_alive()
        process.kill()
        process.join()
        return ended

    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload([signalled.__name__])
    yield start
    (tmp_path / "gate").touch()


@pytest.mark.slow
@pytest.mark.parametrize("evicted", [True, False], ids=["evicted", "stopped"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("SIGNALS", 10))))
def test_a_signal_in_any_line(prefect, start, home, tmp_path, seed, evicted):
    run_id = prefect.create_flow_run(signalled.suite_in(tmp_path)).id
    environment = {"PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR": "reschedule"} if evicted else {}
    ended = start(run_id, environment, random.Random(f"{seed}{evicted}").uniform(0.001, 0.4))
    if not evicted:
        assert not (ended and processes_of(home))
        prefect.set_flow_run_state(run_id, states.Cancelled(), force=True)

    (tmp_path / "gate").touch()
    prefect.set_flow_run_state(run_id, states.AwaitingRetry(), force=True)
    start(run_id, environment)
    assert prefect.read_flow_run(run_id).state.is_completed() and not processes_of(home)

    rows = [Result.model_validate_json(line) for line in (tmp_path / "rows").read_text().splitlines()]
    endings = {(row.id, row.attempts, row.verdict, row.cause) for row in rows}
    allowed = {("passed", None), ("error", "node_lost") if evicted else ("cancelled", None)}
    assert {ending[2:] for ending in endings} <= allowed
    assert len(endings) == len({ending[:2] for ending in endings})
    everything = sorted(["long", *signalled.QUICK])
    assert sorted(id for id, _, verdict, _ in endings if verdict == "passed") == everything
    assert not evicted or sorted((tmp_path / "ran").read_text().split()) == everything
