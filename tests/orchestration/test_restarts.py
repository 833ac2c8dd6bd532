import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from prefect import states
from prefect.flow_engine import run_flow_async

from seatrial import Test
from seatrial.flows import test as subflow
from seatrial.orchestration.restarts import last_retry
from seatrial.records.run_record import Entry, RunRecord
from tests.backends.contract import until
from tests.engine.running import night_of, subflows, suite_of
from tests.helpers import workload_of
from tests.report.helpers import result_of


@pytest.mark.parametrize(
    ("history", "retry"),
    [
        ("Scheduled Pending Running", None),
        ("Running Crashed AwaitingRetry Running", None),
        ("Scheduled Cancelled AwaitingRetry Running AwaitingRetry Running", None),
        ("Running Failed AwaitingRetry Running", 2),
        ("Running Cancelling Crashed AwaitingRetry Running", 3),
        ("Running Cancelled AwaitingRetry Running Crashed AwaitingRetry Running", 2),
        ("Running Failed AwaitingRetry Running Failed AwaitingRetry Running", 5),
    ],
)
def test_only_a_retry_after_an_end_or_a_cancel_begins_a_round(history, retry):
    began = datetime(2026, 3, 14, tzinfo=UTC)
    made = [getattr(states, name)(timestamp=began + timedelta(n)) for n, name in enumerate(history.split())]
    assert last_retry(made[::-1]) == (retry and str(made[retry].id))


@pytest.mark.parametrize(("verdict", "outlives"), [("passed", True), ("failed", False), ("cancelled", False)])
async def test_only_a_pass_outlives_its_round(tmp_path, verdict, outlives):
    record, result = RunRecord(f"{tmp_path}/", "run"), result_of("one", verdict)
    await record.begin(result.date)
    workload = workload_of(Test(name="one", run="true"), tmp_path)
    await record.save(Entry(workload=workload, round=1, result=result))
    assert await record.current_result("one") == result
    await record.begin_round("a state's id")
    assert await record.current_result("one") == (result if outlives else None)


async def test_a_run_comes_back_although_prefect_cannot_say_why(prefect, tmp_path, monkeypatch):
    async def no_answer(*_):
        raise TimeoutError

    suite = suite_of(Test(name="once", run=f"echo >> {tmp_path}/ran"))
    first = await night_of(suite)
    prefect.set_flow_run_state(first.id, states.AwaitingRetry(), force=True)
    monkeypatch.setattr("prefect.client.orchestration.PrefectClient.read_flow_run_states", no_answer)
    state = await run_flow_async(suite, prefect.read_flow_run(first.id), {}, return_type="state")
    assert (
        state.is_completed() and "could not find out why the run began again: TimeoutError" in state.message
    )
    assert (tmp_path / "ran").read_text() == "\n"


@pytest.mark.parametrize(("script", "state"), [("true", "Completed"), ("false", "Failed")])
async def test_a_stop_just_after_a_verdict_leaves_it_on_the_subflow(prefect, monkeypatch, script, state):
    async def slow_to_end(run, *rest):
        await real(run, *rest)
        judged.append(run.id)
        await asyncio.Event().wait()

    real, judged = subflow._unless_cancelled, []
    monkeypatch.setattr(subflow, "_unless_cancelled", slow_to_end)
    night = asyncio.create_task(night_of(suite_of(Test(name="quick", run=script))))
    await until(lambda: judged, "the verdict")
    night.cancel()
    await until(night.done, "the run to end")
    assert [each.state_name for each in subflows(prefect, judged[0])] == [state]


async def test_retry_shows_a_pass_on_the_last_subflow_alone(prefect, tmp_path):
    async def cancel_the_last_and_retry():
        prefect.set_flow_run_state(subflows(prefect, first.id)[-1].id, states.Cancelled(), force=True)
        prefect.set_flow_run_state(first.id, states.AwaitingRetry(), force=True)
        await run_flow_async(suite, prefect.read_flow_run(first.id), {}, return_type="state")
        return [each.state_name for each in subflows(prefect, first.id)]

    suite = suite_of(
        Test(name="second-time", run=f"echo >> {tmp_path}/ran; [ $(wc -l < {tmp_path}/ran) = 2 ]")
    )
    first = await night_of(suite)
    assert await cancel_the_last_and_retry() == ["Cancelled", "Completed"]
    assert await cancel_the_last_and_retry() == ["Cancelled", "Completed"]
