"""What a run asks of Prefect, and what it does when Prefect does not answer."""

import asyncio
import logging
from types import SimpleNamespace
from uuid import uuid4

import pytest
from anyio.from_thread import start_blocking_portal
from markdown_it import MarkdownIt
from prefect import flow
from prefect.context import FlowRunContext
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import temporary_settings
from prefect.states import Failed, Running

from seatrial import Test
from seatrial.orchestration import compat
from seatrial.orchestration.artifacts import replace_artifact
from seatrial.orchestration.subflows import REFRESH_SECONDS, Subflows
from seatrial.spec.names import split_globs
from tests.backends.contract import Gate, until
from tests.engine.running import night_of, processes_of, run_tests, subflows, suite_of
from tests.standins.cloud_limits import CloudLimits


@pytest.fixture
def proxy(prefect, prefect_url):
    proxy = CloudLimits(prefect_url)
    with start_blocking_portal() as portal:
        portal.call(proxy.start)
        yield proxy
        APILogWorker.drain_all()
        EventsWorker.drain_all()
        portal.call(proxy.stop)


async def test_a_test_costs_few_calls(proxy):
    async def calls(count):
        before = len(proxy.requests.taken)
        with temporary_settings({"api.url": proxy.url}):
            night = await night_of(suite_of(*(Test(name=f"t{n}", run="true") for n in range(count))))
        assert night.state.is_completed()
        return len(proxy.requests.taken) - before

    first = await calls(1)
    # SQLite refuses a call now and then, which is made again.
    assert (await calls(5) - first) / 4 <= 15


async def test_an_outage_of_prefect_delays_tests_and_changes_no_verdict(prefect, proxy, tmp_path, caplog):
    gate, news = Gate(tmp_path / "gate"), []
    first = Test(name="first", run=gate.wait)
    suite = suite_of(first, Test(name="second", run=f"echo >> {tmp_path}/ran", needs=[first]))
    with temporary_settings({"api.url": proxy.url}):
        night = asyncio.create_task(night_of(suite, news))
        await until(lambda: any(each.phase == "running" for each in news), "the first to run")
        proxy.down = True
        gate.open()
        await until(lambda: "did not take the state of second" in caplog.text, "the second to be refused")
        proxy.down = False
        night = await night
    assert night.verdicts == {"first": "passed", "second": "passed"}
    assert (tmp_path / "ran").read_text() == "\n"
    assert [(each.name, each.state_name) for each in subflows(prefect, night.id)] == [
        ("first", "Completed"),
        ("second", "Completed"),
    ]


async def test_a_run_can_be_stopped_during_an_outage_of_prefect(proxy, home):
    news = []
    with temporary_settings({"api.url": proxy.url}):
        night = asyncio.create_task(night_of(suite_of(Test(name="long", run="sleep 600")), news))
        await until(lambda: any(each.phase == "running" for each in news), "it to run")
        proxy.down = True
        night.cancel()
        await until(night.done, "the run to end")
    proxy.down = False
    assert night.cancelled() or night.exception()
    assert not processes_of(home)


def test_the_graph_has_an_edge_only_where_a_test_follows_another(prefect):
    tests = [Test(name=name, run="true") for name in ("first", "apart", "also-apart")]
    night = run_tests(*tests, Test(name="second", run="true", after=["first"]), max_parallel=1)
    runs = {run.id: run for run in subflows(prefect, night.id)}
    inputs = {run.name: prefect.read_task_run(run.parent_task_run_id).task_inputs for run in runs.values()}
    edges = [(runs[each.id].name, name) for name, its in inputs.items() for each in its.get("wait_for", ())]
    assert edges == [("first", "second")]


async def test_a_stopped_run_has_a_summary(prefect):
    news, name = [], f"stopped-{uuid4().hex}"
    tests = [Test(name="quick", run="true"), Test(name="long", run="sleep 600", after=["quick"])]
    night = asyncio.create_task(night_of(suite_of(*tests, name=name), news))
    await until(lambda: any((each.id, each.phase) == ("long", "running") for each in news), "it to run")
    night.cancel()
    await asyncio.wait([night])
    [table] = [artifact for artifact in prefect.read_artifacts() if artifact.key == name]
    assert table.description == "1 cancelled, 1 passed"


def test_the_help_for_only_says_what_to_type():
    only = suite_of(Test(name="a", run="true")).parameters.properties["only"]
    assert "*int8*, *grain*" in MarkdownIt().render(only["description"]) and only["default"] is None


@pytest.mark.parametrize(
    ("typed", "globs"),
    [
        ("a, b", ["a", "b"]),
        ("a\n", ["a"]),
        (" a*\r\nb,\n", ["a*", "b"]),
        (["a,b", "c d"], ["a", "b", "c d"]),
        ("x, y", ["x, y"]),
        ("[a,b]", ["[a,b]"]),
        (",", [","]),
        (" \n", []),
        (None, []),
    ],
)
def test_only_is_read_as_people_type_it(typed, globs):
    assert split_globs(typed, ["a", "b", "c d", "x, y"]) == globs


async def test_a_later_try_replaces_the_results_of_its_own_run_alone(prefect):
    @flow
    async def publish(*texts: str):
        for text in texts:
            await replace_artifact(FlowRunContext.get().flow_run, key, "", text)

    key = f"tries-{uuid4().hex}"
    await publish("another night")
    await publish("first", "second")
    assert {each.data for each in prefect.read_artifacts() if each.key == key} == {"another night", "second"}


def test_a_stopped_run_does_not_end_its_log_in_state_running(monkeypatch):
    logger = logging.getLogger("prefect.flow_runs")
    monkeypatch.setattr(logger, "filters", [])
    compat.drop_stale_ending()
    records = [logging.makeLogRecord({"msg": f"Finished in state {each}"}) for each in (Running(), Failed())]
    assert [bool(logger.filter(record)) for record in records] == [False, True]


async def test_queued_messages_are_corrected_with_few_calls(monkeypatch):
    now, sent, ended, runs = [0.0], [], asyncio.Event(), Subflows()

    async def show(id, _, reason):
        sent.append((id, reason))
        return True

    async def wait(id):
        async with runs.showing_waits(SimpleNamespace(id=id, created=None), lambda: f"at {now[0]:.0f}"):
            await ended.wait()

    monkeypatch.setattr("seatrial.orchestration.subflows._show_wait", show)
    monkeypatch.setattr("seatrial.orchestration.subflows.QUEUED_CHECK_SECONDS", 0)
    monkeypatch.setattr("seatrial.orchestration.subflows.clock", SimpleNamespace(monotonic=lambda: now[0]))
    waiting = asyncio.gather(*map(wait, range(10)))
    for now[0] in range(0, 600, 2):
        for _ in range(4):
            await asyncio.sleep(0)
    ended.set()
    await waiting
    assert {id for id, reason in sent if reason != "at 0"} == set(range(10))
    assert len(sent) <= 10 + 600 / REFRESH_SECONDS
