"""A VM that exists already."""

import asyncio
from datetime import timedelta

import pytest

from seatrial.backends.vms import gpu
from seatrial.retry import Backoff
from seatrial.spec.errors import InfraError
from seatrial.spec.options import VmOptions
from tests.backends.contract import codes, follow
from tests.backends.vms.on_vms import OnAnExistingVm, deletes, waiting_for
from tests.standins.vms.compute_api import metadata_in


class TestLocking(OnAnExistingVm):
    def assert_as_found(self, vms):
        assert metadata_in(vms.compute.instances["lent"]) == self.METADATA
        assert (list(vms.workers[0].home.iterdir()), deletes(vms.compute)) == ([], [])

    async def test_it_takes_one_test_at_a_time(self, vms, connect, describe, site, monkeypatch):
        monkeypatch.setattr(gpu.ExistingVm, "backoff", Backoff(first=0.05, factor=1))
        pairs = [(connect(name), describe("mkdir only-one", site=name)) for name in (site, f"{site}-2")]
        await asyncio.gather(*(backend.provision(workload, {}) for backend, workload in pairs))
        if not await connect().owned():
            pairs.reverse()
        await waiting_for(*pairs[1], "VM lent is held by sample/contract")
        for backend, workload in pairs:
            assert codes(await follow(backend, workload)) == {0: 0}
            assert [resource.name for resource in await connect(workload.site).owned()] == [workload.name]
            (vms.workers[0].home / "only-one").rmdir()
            await backend.delete(workload.name)
        self.assert_as_found(vms)

    async def test_the_janitor_ends_the_scripts_and_tears_down(self, vms, backend, connect, start, sleepers):
        script = f"touch made; setsid {sleepers.command} & {sleepers.command}"
        workload = await start(script, options=VmOptions(teardown="rm made"))
        await sleepers.reach(2)
        await backend.close()
        await connect().delete(workload.name)
        await sleepers.reach(0)
        self.assert_as_found(vms)

    @pytest.mark.slow
    async def test_an_expired_hold_is_broken(self, vms, backend, describe, run, sleepers):
        old = describe(sleepers.command)
        old = old.model_copy(update={"created_at": old.created_at - timedelta(days=1)})
        await backend.provision(old, {})
        await sleepers.reach(1)
        assert codes(await run("true")) == {0: 0}
        await sleepers.reach(0)

    async def test_it_stays_held_while_it_cannot_be_cleaned(self, vms, backend, start, sleepers, monkeypatch):
        workload = await start(sleepers.command)
        await sleepers.reach(1)
        vms.workers[0].cut()
        with monkeypatch.context() as patch, pytest.raises(InfraError, match="stays held"):
            patch.setattr(gpu, "CLEAN_SECONDS", 0)
            await backend.delete(workload.name)
        assert len(await backend.owned()) == 1
        vms.workers[0].mend()

    async def test_it_is_given_back_if_we_never_got_in(self, vms, backend, start):
        vms.keys_are_late = True
        workload = await start("true")
        await waiting_for(backend, workload, "does not accept the key")
        await backend.delete(workload.name)
        self.assert_as_found(vms)

    @pytest.mark.parametrize(
        ("spoil", "words"),
        [
            (lambda api: api.project_metadata.update({"enable-oslogin": "true"}), "uses OS Login"),
            (lambda api: api.become("lent", "TERMINATED"), "is TERMINATED"),
            (lambda api: api.vanish("lent"), "does not exist"),
            (lambda api: api.instances["lent"]["metadata"]["items"].pop(0), "publishes no host key"),
        ],
    )
    async def test_one_that_cannot_be_used_is_named(self, vms, backend, start, spoil, words):
        assert not any(finding.problem for finding in await backend.check([]))
        spoil(vms.compute)
        finding = (await backend.check([]))[-1]
        assert words in finding.problem and finding.fix
        with pytest.raises(InfraError, match=words):
            await start("true")
