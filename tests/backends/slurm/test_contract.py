"""CI runs the cases in which Slurm and SSH have the largest part. `make test-slow` runs all of them, both ways."""

import pytest

from tests.backends.contract import BackendContract
from tests.backends.slurm.on_slurm import OnSlurm, OverSsh


@pytest.mark.slow
class TestOnTheLoginNode(OnSlurm, BackendContract):
    pass


@pytest.mark.slow
class TestOverSsh(OverSsh, BackendContract):
    pass


class TestSomeOnTheLoginNode(OnSlurm):
    test_one_of_four = BackendContract.test_one_host_of_four_fails_the_workload
    test_adoption = BackendContract.test_provision_adopts_before_during_and_after
    test_stop = BackendContract.test_stop_gives_the_rest_of_the_log_with_what_the_trap_prints


class TestSomeOverSsh(OverSsh):
    test_keep = BackendContract.test_a_kept_workload_ends_as_usual_and_has_its_workdir
    test_values = BackendContract.test_scripts_and_values_arrive_unchanged
    test_delete_under_a_follower = BackendContract.test_a_delete_under_a_follower_is_no_verdict
