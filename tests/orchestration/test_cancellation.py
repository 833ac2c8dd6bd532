"""Cancelling in Prefect, where no worker sends a signal."""

import asyncio

import pytest
from prefect._flow_run_suspension import mark_flow_run_suspension_requested
from prefect.states import Cancelling, Suspended

from seatrial import Test
from seatrial.engine.lifecycle import runs
from seatrial.orchestration import cancellation
from tests.backends.contract import Gate, until
from tests.engine.running import night_of, processes_of, subflows, suite_of


@pytest.fixture(params=["by an event", "by a poll"])
async def running(request, prefect, tmp_path, monkeypatch):
    monkeypatch.setattr(cancellation, "SHORTEST_PAUSE", 0.2)
    monkeypatch.setattr(cancellation, "SECONDS_A_TEST", 3600 if request.param == "by an event" else 0)
    if request.param == "by a poll":
        monkeypatch.setattr(cancellation, "EVENTS", ["none.of.them"])
    gate, news, before = Gate(tmp_path / "gate"), [], set(runs)
    tests = [Test(name=name, run=gate.wait) for name in ("one", "other")]
    night = asyncio.create_task(
        night_of(suite_of(*tests, Test(name="later", run="true", after=["one"])), news)
    )
    await until(
        lambda: {each.id for each in news if each.phase == "running"} == {"one", "other"}, "both to run"
    )
    [run_id] = {runs[id].id for id in set(runs) - before}
    yield night, run_id, gate, news
    gate.open()


async def test_cancelling_a_subflow_stops_that_test_alone(prefect, running, home):
    night, run_id, gate, news = running
    [one] = [subflow for subflow in subflows(prefect, run_id) if subflow.name == "one"]
    prefect.set_flow_run_state(one.id, Cancelling())
    await until(lambda: any(each.id == "one" and each.result for each in news), "it to end")
    assert not processes_of(home / "output/sample/one-")
    assert processes_of(home / "output/sample/other-")
    gate.open()
    assert (await night).verdicts == {"one": "cancelled", "other": "passed", "later": "passed"}
    assert prefect.read_flow_run(one.id).state.is_cancelled()
    assert prefect.read_flow_run(run_id).state.is_failed()


async def test_a_deleted_run_is_a_cancelled_one(prefect, running, home):
    night, run_id, _, news = running
    prefect.delete_flow_run(run_id)
    await asyncio.wait([night])
    assert {each.result.verdict for each in news if each.result} == {"cancelled"}
    assert not processes_of(home)


async def test_a_paused_run_says_so(prefect, tmp_path, home):
    gate, news, before = Gate(tmp_path / "gate"), [], set(runs)
    tests = [Test(name="ends", run=gate.wait), Test(name="long", run="sleep 600")]
    night = asyncio.create_task(
        night_of(suite_of(*tests, Test(name="later", run="true", after=["long"])), news)
    )
    await until(
        lambda: {each.id for each in news if each.phase == "running"} == {"ends", "long"}, "both to run"
    )
    [run] = [runs[id] for id in set(runs) - before]
    prefect.set_flow_run_state(run.id, paused := Suspended(), force=True)
    mark_flow_run_suspension_requested(run.flow_run.id, paused)  # as the observer of a deployed run does
    gate.open()
    await asyncio.wait([night])
    [table] = [each for each in prefect.read_artifacts() if each.flow_run_id == run.flow_run.id]
    assert table.description == "3 paused"
    assert {each.state_name for each in subflows(prefect, run.id)} == {"Paused"}
    assert prefect.read_flow_run(run.id).state.is_paused() and not processes_of(home)


async def test_cancelling_the_run_stops_all(prefect, running, home):
    night, run_id, _, _ = running
    prefect.set_flow_run_state(run_id, Cancelling())
    assert (await night).verdicts == dict.fromkeys(["one", "other", "later"], "cancelled")
    assert prefect.read_flow_run(run_id).state.is_cancelled()
    assert not processes_of(home)


async def test_without_events_the_first_look_comes_soon(monkeypatch):
    def no_events(*_, **__):
        raise ConnectionError

    async def look(_):
        looked.set()
        return True

    monkeypatch.setattr(cancellation, "SHORTEST_PAUSE", 0.01)
    monkeypatch.setattr(cancellation, "SECONDS_A_TEST", 3600)
    monkeypatch.setattr(cancellation, "get_events_subscriber", no_events)
    monkeypatch.setattr(cancellation.Cancellation, "read_states", look)
    looked = asyncio.Event()
    with cancellation.Cancellation(None, print).watching("subflow", "test"):
        await until(looked.is_set, "a look")


async def test_an_answer_about_eviction_holds_for_one_shutdown_only(monkeypatch):
    async def is_evicted(flow_run):
        return answers.pop(0)

    answers, watcher = [True, False], cancellation.Cancellation(None, print)
    monkeypatch.setattr(cancellation.restarts, "is_evicted", is_evicted)
    assert await watcher.is_evicted() and await watcher.is_evicted()
    monkeypatch.setattr(cancellation, "SHUTDOWN_SECONDS", -1)
    assert not await watcher.is_evicted()  # a person has cancelled the run since
