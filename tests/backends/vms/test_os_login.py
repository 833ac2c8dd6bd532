"""Logging in as an OS Login user, with a key that was registered beforehand."""

import json
from datetime import UTC, datetime

import pytest

from seatrial import Site, Test
from seatrial.plan.build import load_secrets
from seatrial.spec.errors import InfraError
from tests.backends.contract import follow, printed
from tests.backends.vms.on_vms import OnAnExistingVm, OnGpus, OnTpus, waiting_for
from tests.standins.vms.sshd import new_host_key

LOGIN = {"ssh_user": "sa_104729", "os_login_key": "LOGIN_KEY"}


@pytest.fixture(autouse=True)
def private_key(vms, monkeypatch):
    private, public = new_host_key()
    vms.os_login, vms.compute.requires_os_login = f"sa_104729:{' '.join(public)}", True
    monkeypatch.setenv("LOGIN_KEY", private.decode().replace("\n", "\r\n"))
    return private.decode().splitlines()[2]


class AnyVm:
    async def test_it_runs_as_that_user_and_adds_no_key(self, vms, backend, connect, start, private_key):
        workload = await start("whoami; echo ${LOGIN_KEY:-no key}")
        assert printed(await follow(backend, workload)) == b"sa_104729\nno key\n"
        assert printed(await follow(connect(), workload)) == b"sa_104729\nno key\n"
        assert not [finding for finding in await backend.check([workload]) if finding.problem]
        await connect().delete(workload.name)
        assert not await backend.owned()
        sent = repr(vms.tpu.requests + vms.compute.requests) + json.dumps(backend.render(workload))
        assert "ssh-keys" not in sent
        assert private_key not in sent


@pytest.mark.slow
class TestGpus(AnyVm, OnGpus):
    @pytest.fixture
    def target(self, vms):
        return vms.gpu_target(**LOGIN)


@pytest.mark.slow
class TestAnExistingVm(AnyVm, OnAnExistingVm):
    @pytest.fixture
    def target(self, vms, private_key):
        vms.compute.add("lent", "sa_104729", **{"enable-guest-attributes": "TRUE", "enable-oslogin": "TRUE"})
        return vms.gpu_target(instance="lent", **LOGIN)


class TestTpus(AnyVm, OnTpus):
    @pytest.fixture
    def target(self, vms):
        return vms.tpu_target(**LOGIN)

    async def test_an_unregistered_key_is_refused(self, backend, start, monkeypatch):
        monkeypatch.setenv("LOGIN_KEY", new_host_key()[0].decode())
        await waiting_for(backend, await start("true"), "does not accept the key of user sa_104729")

    async def test_a_bad_key_takes_no_hardware(self, vms, target, start, monkeypatch):
        monkeypatch.setenv("LOGIN_KEY", "ssh-ed25519 AAAA the public half")
        with pytest.raises(InfraError, match="LOGIN_KEY is not a private SSH key"):
            await start("true")
        assert not vms.tpu.requests
        monkeypatch.delenv("LOGIN_KEY")
        site = Site(name="a", targets={"tpu": target})
        _, [problem] = await load_secrets([Test(name="t", run="true", target="tpu")], site)
        assert "secret LOGIN_KEY is missing" in problem

    async def test_keeping_writes_no_key(self, backend, start):
        await follow(backend, workload := await start("false"))
        [command] = await backend.keep(workload, datetime.now(UTC))
        assert "sa_104729@" in command
        assert " -i " not in command

    @pytest.mark.slow
    @pytest.mark.parametrize(("replicas", "endings"), [(1, [""] * 2), (2, ["-0", "-0", "-1", "-1"])])
    async def test_each_worker_knows_its_tpus_name(self, backend, start, replicas, endings):
        workload = await start("echo $SEATRIAL_TPU_NAME", hosts=2, replicas=replicas)
        names = printed(await follow(backend, workload)).decode().split()
        assert sorted(names) == [workload.name + ending for ending in endings]
