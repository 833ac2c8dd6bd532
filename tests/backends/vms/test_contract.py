import asyncio

import pytest

from seatrial.spec.errors import BadInput
from tests.backends.contract import BackendContract
from tests.backends.vms.on_vms import OnAnExistingVm, OnGpus, OnTpus


class TestTpuVms(OnTpus, BackendContract):
    @pytest.mark.slow
    async def test_a_quiet_leftover_is_named_and_runs_out_no_clock(self, run, sleepers, real_ticks):
        await super().test_a_quiet_leftover_is_named_and_runs_out_no_clock(run, sleepers, real_ticks)

    async def test_interrupt_is_refused(self, backend, describe):
        with pytest.raises(BadInput, match="cannot be interrupted on target"):
            await backend.interrupt(describe("true"), 0)


class OneHost:
    """Only the cases in which the provider has a part. The rest goes over SSH, as on a TPU."""

    test_pass = BackendContract.test_a_pass_is_told_in_order
    test_adoption = BackendContract.test_provision_adopts_before_during_and_after
    test_missing = BackendContract.test_a_missing_workload_is_interrupted
    test_delete_under_a_follower = BackendContract.test_a_delete_under_a_follower_is_no_verdict

    async def test_delete_can_be_repeated_from_anywhere(self, backend, connect, start, sleepers):
        workload = await start(f"setsid {sleepers.command} &\n{sleepers.command}")
        await sleepers.reach(2)
        await asyncio.gather(connect().delete(workload.name), connect().delete(workload.name))
        await backend.delete(workload.name)
        await backend.delete("never-existed")
        await sleepers.reach(0)
        assert await backend.owned() == []


class TestGpuVms(OnGpus, OneHost):
    test_ownership = BackendContract.test_a_site_owns_only_its_own


class TestExistingVm(OnAnExistingVm, OneHost):
    pass
