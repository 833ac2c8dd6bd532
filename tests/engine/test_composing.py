"""The four tasks in a flow of the user's own."""

import asyncio
from pathlib import Path

import pytest
from prefect import flow

from seatrial import BadInput, Result, Test, provisioned, run_test, run_workload, validate_metrics
from tests.engine.running import processes_of
from tests.helpers import wait_for


def test_a_step_between(prefect):
    @flow
    async def with_a_step_between(test: Test) -> Result:
        async with provisioned(test) as workload:
            Path(workload.output, "warm").touch()
            outcome = await run_workload(workload)
        return await validate_metrics(workload, outcome)

    test = Test(name="waits", run='until [ -e "$SEATRIAL_OUTPUT/warm" ]; do sleep 0.05; done')
    result = asyncio.run(with_a_step_between(test))
    assert (result.verdict, result.suite) == ("passed", "with-a-step-between")


def test_a_failing_step_leaves_no_process(prefect, home):
    @flow
    async def clumsy():
        async with provisioned(Test(name="long", run="sleep 600")):
            wait_for(lambda: processes_of(home), "the workload")
            raise KeyError("my step")

    with pytest.raises(KeyError, match="my step"):
        asyncio.run(clumsy())
    assert not processes_of(home)


def test_a_retried_flow_runs_only_what_did_not_pass(prefect, tmp_path):
    env = {"HERE": str(tmp_path)}

    @flow(retries=1)
    async def twice():
        steady = await run_test(Test(name="steady", run='echo >> "$HERE/steady"', env=env))
        shaky = await run_test(Test(name="shaky", run='! mkdir "$HERE/mark"', env=env))
        assert shaky.passed
        return steady, shaky

    steady, shaky = asyncio.run(twice())
    assert (steady.attempts, steady.flaky, shaky.attempts, shaky.flaky) == (1, False, 2, True)
    assert (tmp_path / "steady").read_text() == "\n"


def test_another_test_with_the_same_id_is_not_handed_the_pass(prefect):
    @flow
    async def confused():
        await run_test(Test(name="same", run="true"))
        await run_test(Test(name="same", run="false"))

    with pytest.raises(BadInput, match="duplicate id"):
        asyncio.run(confused())
