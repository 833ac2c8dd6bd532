import pytest

from tests.backends.contract import BackendContract, RestartContract
from tests.backends.gke.on_cluster import IMAGE, OnCluster


class TestJobSet(OnCluster, BackendContract, RestartContract):
    @pytest.mark.slow
    async def test_a_quiet_leftover_is_named_and_runs_out_no_clock(self, run, sleepers, real_ticks):
        await super().test_a_quiet_leftover_is_named_and_runs_out_no_clock(run, sleepers, real_ticks)


class TestPlainJob(OnCluster):
    """Only what differs from a JobSet, and from the Job of a KubernetesCluster."""

    settings = {"jobset": False, "queue": None}  # noqa: RUF012

    test_hosts = BackendContract.test_each_host_knows_its_place

    def fields_for(self, hosts):
        self.cluster.add_nodes("a100-40gb-8", hosts, pool=f"gpus-{len(self.cluster.list('Node'))}")
        return {"accelerator": "a100-40gb-8", "replicas": hosts, "image": IMAGE}
