import json

import pytest

from seatrial.backends.kubernetes.manifests import labels
from tests.deployed.runs import GEMMA, LLAMA, PATIENCE
from tests.helpers import wait_for
from tests.standins.cluster.api import name_of


@pytest.fixture
def no_comebacks(deployed):
    shipped = deployed.automations()
    for automation in shipped:
        deployed.replace_automation(automation, enabled=False)
    yield
    for automation in shipped:
        deployed.replace_automation(automation)


def lookalike(owner, kind, name, site):
    """The same in all but its name and its site's label, and long expired."""
    resource = json.loads(owner["metadata"]["annotations"][labels.RESOURCE])
    resource |= {"name": name, "expires_at": "2020-01-01T00:00:00Z"}
    metadata = {"name": name, "annotations": {labels.RESOURCE: json.dumps(resource)}}
    metadata["labels"] = {labels.SITE: site} if site else {}
    spec = {"template": {"spec": owner["spec"]["template"]["spec"]}} if kind == "Job" else owner["spec"]
    return {"kind": kind, "metadata": metadata, "spec": spec | {"suspend": True}}


@pytest.mark.slow
def test_the_janitor_removes_what_a_killed_flow_never_heard_of(deployed, desk, no_comebacks, monkeypatch):
    cluster, kind = deployed.cluster, deployed.kind

    def workloads():  # without the Jobs of the flow pods
        return cluster.list(kind, "!prefect.io/flow-run-id")

    # One test is caught at its Job or JobSet, and the other at its Secret, which is made later.
    held = [cluster.proxy.hold_reply(method="POST", path=f"/{each.lower()}s") for each in (kind, "Secret")]
    monkeypatch.setattr(cluster, "url_for_pods", cluster.proxy.url)
    run = deployed.start("maxtext_pretraining", only=[GEMMA, LLAMA])
    wait_for(lambda: all(rule.hits for rule in held), "the creates", PATIENCE)
    cluster.oom_kill(run.pods[0].pod)
    assert run.ended().is_crashed()
    cluster.proxy.clear()
    ours = workloads()
    assert (len(ours), len(cluster.list("Secret", labels.SITE))) == (2, 1)
    cluster.create(lookalike(ours[0], kind, "a-neighbours", None))
    cluster.create(lookalike(ours[0], kind, "another-sites", "staging"))

    assert deployed.start("seatrial-janitor").ended().message == "Removed nothing"
    assert len(workloads()) == 4

    with deployed.site_edited(janitor_grace="PT1S"):
        state = deployed.start("seatrial-janitor").ended()
    assert state.is_completed(), state.message
    assert all(name_of(owner) in state.message for owner in ours)
    wait_for(lambda: not cluster.list("Secret", labels.SITE), "the Secret to go")
    assert [name_of(owner) for owner in workloads()] == ["a-neighbours", "another-sites"]
    for name in ("a-neighbours", "another-sites"):
        cluster.delete(kind, name)
    assert [sub.state_name for sub in run.subflows] == ["Crashed"] * 2
    assert len(run.pods) == 1
