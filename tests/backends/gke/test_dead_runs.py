"""The sweep of runs whose process is gone, on a cluster."""

from uuid import uuid4

from seatrial import Site
from seatrial.flows.janitor import sweep_dead_runs
from seatrial.records.hardware import Leases
from tests.backends.gke.on_cluster import OnCluster


class TestDeadRuns(OnCluster):
    async def test_only_a_dead_runs_workloads_go_even_after_an_outage(
        self, cluster, backend, describe, site, target, monkeypatch, tmp_path
    ):
        site = Site(name=site, targets={"gke": target})
        made = [describe("sleep 300").model_copy(update={"run_id": str(uuid4())}) for _ in range(3)]
        dead, alive, elsewhere = made
        leases = [Leases(site, each.run_id, each.run_id) for each in (dead, alive)]
        for lease in leases:
            lease.take(["gke"])
        for each in made:
            await backend.provision(each, {})
        cluster.proxy.requests.clear()
        assert ((await sweep_dead_runs(site)).removed, cluster.proxy.requests) == ([], [])

        leases[0].release(still_in_use=["gke"])  # as its death does
        monkeypatch.setenv("SEATRIAL_HOME", str(tmp_path / "another folder"))
        cluster.proxy.answer(400, method="DELETE")
        assert "could not remove" in (await sweep_dead_runs(site)).problems[0]
        assert [each.name for each in (await sweep_dead_runs(site)).removed] == [dead.name]
        assert {each.name for each in await backend.owned()} == {alive.name, elsewhere.name}

        leases[1].release(still_in_use=[])
        cluster.proxy.requests.clear()
        assert ((await sweep_dead_runs(site)).removed, cluster.proxy.requests) == ([], [])
