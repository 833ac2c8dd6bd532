import time
from contextlib import contextmanager

import pytest
from prefect.states import Cancelling, Pending

from tests.deployed.runs import GEMMA, LLAMA, PATIENCE
from tests.helpers import wait_for


def evict(deployed, pod):
    """As a node's drain does."""
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.pod}}
    deployed.cluster.request("POST", "Pod", f"{pod.pod}/eviction", json=eviction)


def kill(deployed, pod):
    deployed.cluster.oom_kill(pod.pod)


def lose_its_node(deployed, pod):
    deployed.cluster.lose_node(pod.node)


@contextmanager
def crashing_after(deployed, seconds):
    """The shipped automation waits ten minutes."""
    (shipped,) = [each for each in deployed.automations() if each["trigger"]["posture"] == "Proactive"]
    deployed.replace_automation(shipped, trigger=shipped["trigger"] | {"within": seconds})
    try:
        yield
    finally:
        deployed.replace_automation(shipped)


@pytest.fixture
def short_silence(deployed):
    with crashing_after(deployed, 90):  # a heartbeat comes every minute
        yield


@pytest.mark.slow
@pytest.mark.only_on("gke")
def test_a_run_whose_pod_never_reached_prefect_starts_again(deployed, desk):
    desk.finish({"gemma-2b": 2.41})
    client, deployment = deployed.client, deployed.deployments["maxtext_pretraining"]
    with crashing_after(deployed, 10):
        made = client.create_flow_run_from_deployment(
            deployment.id, parameters={"only": [GEMMA]}, state=Pending()
        )
        run = deployed.run(made.id)
        client.set_flow_run_state(run.id, Pending(name="Submitting"))  # the last that its worker says
        wait_for(lambda: run.read().state.is_crashed(), "it to be taken for crashed", 60)
    wait_for(lambda: run.read().state.is_completed(), "it to pass", PATIENCE)
    assert (len(run.pods), desk.ran) == (1, ["gemma-2b"])


@pytest.mark.slow
@pytest.mark.parametrize("blow", [evict, kill, pytest.param(lose_its_node, marks=pytest.mark.long)])
def test_a_run_that_loses_its_pod_comes_back_to_the_same_workload(deployed, desk, blow, request):
    if blow is lose_its_node:
        request.getfixturevalue("short_silence")
    run = deployed.start("maxtext_pretraining", only=[GEMMA])
    desk.wait_until_ran("gemma-2b")
    began = time.monotonic()
    blow(deployed, run.pods[0])
    wait_for(lambda: run.read().run_count == 2, "it to come back", PATIENCE)
    print(f"running again {time.monotonic() - began:.0f} s after: {blow.__name__}")
    wait_for(lambda: [sub.state_name for sub in run.subflows][1:] == ["Running"], "a new subflow", PATIENCE)
    desk.finish({"gemma-2b": 2.41})

    assert run.ended(tries=2).is_completed()
    assert (len(run.pods), len(desk.created), desk.ran) == (2, 1, ["gemma-2b"])
    ((verdict, attempts),) = run.history_rows
    assert (verdict, attempts) == ("passed", 1)
    assert [line[:19] for line in deployed.read(run.results[GEMMA].log).splitlines()] == [
        "training gemma-2b o",
        "completed step: 0, ",
        "completed step: 100",
    ]
    crashed = any(state.is_crashed() for state in deployed.client.read_flow_run_states(run.id))
    assert crashed == (blow is not evict)
    if blow is evict:
        jobs = deployed.cluster.list("Job", f"prefect.io/flow-run-id={run.id}")
        assert not any(job["status"].get("failed") for job in jobs), "the worker would take that for a crash"
    assert [sub.state.is_final() for sub in run.subflows] == [True, True]


@pytest.mark.slow
def test_cancelling_the_run_deletes_every_workload_in_time(deployed, desk):
    run = deployed.start("maxtext_pretraining")
    desk.wait_until_ran("gemma-2b", "llama2-7b")
    began = time.monotonic()
    deployed.client.set_flow_run_state(run.id, Cancelling())
    wait_for(lambda: not deployed.workloads(), "the deletes")
    print(f"no workload {time.monotonic() - began:.1f} s after the cancel")

    # Past its 30 s the flow is killed, and records nothing.
    assert run.ended().is_cancelled()
    assert run.verdicts == {GEMMA: "cancelled", LLAMA: "cancelled"}
    assert [sub.state_name for sub in run.subflows] == ["Cancelled"] * 2
    assert (len(run.pods), len(desk.created)) == (1, 2)


@pytest.mark.slow
def test_cancelling_a_subflow_stops_that_test_alone(deployed, desk):
    run = deployed.start("maxtext_pretraining", only=[GEMMA, LLAMA])
    desk.wait_until_ran("gemma-2b", "llama2-7b")
    (subflow,) = [sub for sub in run.subflows if sub.name == LLAMA]
    began = time.monotonic()
    deployed.client.set_flow_run_state(subflow.id, Cancelling())
    wait_for(lambda: len(deployed.workloads()) == 1, "its delete")
    print(f"its workload went {time.monotonic() - began:.1f} s after the cancel")
    desk.finish({"gemma-2b": 2.41})

    assert run.ended().is_failed()
    assert run.verdicts == {GEMMA: "passed", LLAMA: "cancelled"}
    assert {sub.name: sub.state_name for sub in run.subflows} == {GEMMA: "Completed", LLAMA: "Cancelled"}
    assert len(desk.created) == 2
