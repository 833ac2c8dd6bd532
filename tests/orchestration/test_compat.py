"""Each use of Prefect's internals has a test here, so that an upgrade names what it broke."""

import asyncio
import inspect
from datetime import UTC, datetime, timedelta

from prefect import flow, task
from prefect.blocks.system import Secret
from prefect.client.schemas.schedules import CronSchedule
from prefect.states import Completed
from prefect_kubernetes import worker

from seatrial.orchestration import compat
from tests.engine.running import subflows


def test_enclosing_flows_follows_the_contexts_token(prefect):
    @task
    def names():
        return [each.name for each, _ in compat.enclosing_flows()]

    inner = flow(lambda: names.submit().result(), name="inner")
    assert flow(lambda: inner(), name="outer")() == ["inner", "outer"]
    assert compat.enclosing_flows() == []


def test_unmatched_flow_is_run_again_and_link_to_subflow_draws_an_edge(prefect):
    calls = []

    @flow(retries=1)
    async def parent():
        async def body():
            calls.append(1)
            return Completed(data=1)

        def child(name):
            return compat.unmatched_flow(body, "seatrial-test", name).with_options(persist_result=True)

        link = compat.link_to_subflow(await child("first")(return_state=True))
        await child("second")(wait_for=[link])
        assert len(calls) == 4

    state = asyncio.run(parent(return_state=True))
    *_, first, second = subflows(prefect, state.state_details.flow_run_id)
    assert state.is_completed() and (first.name, second.name) == ("first", "second")
    assert [each.id for each in prefect.read_task_run(second.parent_task_run_id).task_inputs["wait_for"]] == [
        first.id
    ]


def test_call_number_counts_a_flows_calls_of_one_subflow(prefect):
    child = flow(lambda: None, name="child")
    state = flow(lambda: [child(), child(), task(lambda: child())()], name="parent")(return_state=True)
    calls = [
        prefect.read_task_run(each.parent_task_run_id)
        for each in subflows(prefect, state.state_details.flow_run_id)
    ]
    assert list(map(compat.call_number, calls)) == [0, 1, None]


def test_job_manifest_fills_in_a_template():
    template = {"job_configuration": {"job_manifest": {"image": "{{ image }}", "unset": "{{ other }}"}}}
    assert compat.job_manifest(template, {"image": "a"}) == {"image": "a"}


async def test_a_block_loads_synchronously_in_a_thread_of_an_async_flow(prefect):
    @flow
    async def load():
        await Secret(value="a").asave("synchronous", overwrite=True)
        return (await asyncio.to_thread(Secret.load, "synchronous", _sync=True)).get()

    assert await load() == "a"


def test_ui_url(prefect):
    run = prefect.create_flow_run(flow(lambda: None, name="any"))
    assert compat.ui_url(run).endswith(f"/runs/flow-run/{run.id}")


def test_schedule_times_uses_the_servers_schedules():
    start = datetime(2030, 1, 1, 12, tzinfo=UTC)
    times = compat.schedule_times(CronSchedule(cron="@daily"), start, start + timedelta(2))
    assert times == [datetime(2030, 1, day, tzinfo=UTC) for day in (2, 3)]


def test_is_rescheduled_on_sigterm_reads_what_the_kubernetes_worker_sets(monkeypatch):
    assert compat.SIGTERM_BEHAVIOR in inspect.getsource(worker) and '"reschedule"' in inspect.getsource(
        worker
    )
    monkeypatch.setenv(compat.SIGTERM_BEHAVIOR, "reschedule")
    assert compat.is_rescheduled_on_sigterm()


def test_the_embedded_servers_app_and_database(prefect):
    """The fixture's server is made by `create_server_app`, on a database from `migrate_server_database`."""
    assert prefect.api_healthcheck() is None and isinstance(prefect.read_flows(), list)


def test_schema_checksum_is_the_one_that_the_server_stores(prefect):
    saved = prefect.read_block_document(Secret(value="any").save("checksum", overwrite=True))
    assert saved.block_schema.checksum == compat.schema_checksum(Secret)
