import pytest

from tests.backends.contract import BackendContract, InterruptContract, RestartContract
from tests.backends.kubernetes.on_cluster import OnAnyCluster


class TestJob(OnAnyCluster):
    """The cases in which a Job differs from a JobSet, whose whole contract runs on GKE."""

    test_hosts = BackendContract.test_each_host_knows_its_place
    test_coordinator = BackendContract.test_hosts_meet_at_the_coordinator
    test_failure = BackendContract.test_one_host_of_four_fails_the_workload
    test_adoption = BackendContract.test_provision_adopts_before_during_and_after
    test_delete = BackendContract.test_delete_can_be_repeated_from_anywhere
    test_interrupt = InterruptContract.test_a_host_that_is_interrupted_is_the_tests_own_exit


@pytest.mark.slow
class TestWholeJob(OnAnyCluster, BackendContract, InterruptContract):
    async def test_a_quiet_leftover_is_named_and_runs_out_no_clock(self, run, sleepers, real_ticks):
        await super().test_a_quiet_leftover_is_named_and_runs_out_no_clock(run, sleepers, real_ticks)


@pytest.mark.slow
class TestJobSetInAQueue(OnAnyCluster, RestartContract):
    settings = {"jobset": True, "queue": "multislice-queue"}  # noqa: RUF012

    test_hosts = BackendContract.test_each_host_knows_its_place
    test_failure = BackendContract.test_one_host_of_four_fails_the_workload
