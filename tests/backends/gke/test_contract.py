import pytest

from tests.backends.contract import BackendContract, InterruptContract, RestartContract
from tests.backends.gke.on_cluster import IMAGE, OnCluster


class TestJobSet(OnCluster, BackendContract, RestartContract):
    @pytest.mark.slow
    async def test_a_quiet_leftover_is_named_and_runs_out_no_clock(self, run, sleepers, real_ticks):
        await super().test_a_quiet_leftover_is_named_and_runs_out_no_clock(run, sleepers, real_ticks)


class TestPlainJob(OnCluster):
    """Only the cases in which a Job differs from a JobSet."""

    settings = {"jobset": False, "queue": None}  # noqa: RUF012

    test_hosts = BackendContract.test_each_host_knows_its_place
    test_failure = BackendContract.test_one_host_of_four_fails_the_workload
    test_adoption = BackendContract.test_provision_adopts_before_during_and_after
    test_delete = BackendContract.test_delete_can_be_repeated_from_anywhere
    test_interrupt = InterruptContract.test_a_host_that_is_interrupted_is_the_tests_own_exit

    def fields_for(self, hosts):
        self.cluster.add_nodes("a100-40gb-8", hosts, pool=f"gpus-{len(self.cluster.list('Node'))}")
        return {"accelerator": "a100-40gb-8", "replicas": hosts, "image": IMAGE}
