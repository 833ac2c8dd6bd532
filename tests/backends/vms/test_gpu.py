"""Compute Engine VMs that are made for one test."""

import asyncio
import json
from datetime import timedelta

import pytest

from seatrial.backends.vms import monitor
from seatrial.backends.vms.gpu import Gpus
from seatrial.retry import Backoff
from seatrial.spec.errors import InfraError
from seatrial.spec.options import VmOptions
from tests.backends.contract import follow, printed, until
from tests.backends.vms.on_vms import OnGpus, deletes, interruption, waiting_for
from tests.standins.google_auth import Request
from tests.standins.vms import discovery
from tests.standins.vms.compute_api import STOCK_OUT, quota


class TestANewVm(OnGpus):
    def test_the_request(self, vms, describe):
        target = vms.gpu_target(
            billing="reserved",
            reservation="projects/other/zones/us-central1-a/reservations/ours",
            subnetwork="inner",
            external_ips=False,
        )
        workload = describe("true", timeout=timedelta(hours=2), options=VmOptions(local_ssds=2, disk_gb=500))
        [body] = vms.backend("testing", target).render(workload)
        request = Request("POST", "/compute/v1/projects/p/zones/z/instances", {}, "", json.dumps(body))
        assert discovery.problems(discovery.DOCUMENTS / "compute.v1.json", request) == []
        assert body["machineType"] == "zones/us-central1-a/machineTypes/g2-standard-12"
        assert body["scheduling"]["maxRunDuration"] == {"seconds": "10800"}
        assert body["scheduling"]["instanceTerminationAction"] == "DELETE"
        assert [disk["autoDelete"] for disk in body["disks"]] == [True] * 3
        assert body["disks"][0]["initializeParams"]["diskSizeGb"] == "500"
        assert body["networkInterfaces"] == [{"subnetwork": "regions/us-central1/subnetworks/inner"}]
        assert body["reservationAffinity"]["values"] == ["projects/other/reservations/ours"]
        [kept] = vms.backend("testing", target).render(
            workload.model_copy(update={"keep": timedelta(hours=1)})
        )
        assert kept["scheduling"]["maxRunDuration"] == {"seconds": "14400"}

    @pytest.mark.parametrize(
        ("accelerator", "billing", "model"),
        [
            ("h100-80gb-8", "reserved", "STANDARD"),
            ("h200-141gb-8", "reserved", "RESERVATION_BOUND"),
            ("b200-8", "reserved", "RESERVATION_BOUND"),
            ("b200-8", "flex_start", "FLEX_START"),
            ("b200-8", "spot", "SPOT"),
        ],
    )
    def test_the_provisioning_model(self, vms, describe, accelerator, billing, model):
        target = vms.gpu_target(billing=billing, reservation="ours" if billing == "reserved" else None)
        [body] = vms.backend("testing", target).render(describe("true", accelerator=accelerator))
        assert body["scheduling"]["provisioningModel"] == model

    @pytest.mark.slow
    async def test_it_waits_for_the_driver_through_a_restart(self, vms, backend, start):
        vms.program("nvidia-smi", "exit 9")
        workload = await start("nvidia-smi", options=VmOptions(install_driver=True))
        await waiting_for(backend, workload, "driver")
        vms.workers[0].stop()
        vms.program("nvidia-smi", "echo L4")
        vms.workers[0].boot()
        assert printed(await follow(backend, workload)) == b"L4\n"

    async def test_a_driver_that_never_comes(self, vms, run, monkeypatch):
        monkeypatch.setattr(monitor, "DRIVER_SECONDS", 0)
        vms.program("nvidia-smi", "exit 9")
        assert interruption(await run("true", options=VmOptions(install_driver=True))) == ("config", False)

    @pytest.mark.slow
    @pytest.mark.parametrize(("error", "words"), [(STOCK_OUT, "stock-out"), (quota(8), "out of quota")])
    async def test_scarcity_is_waited_out(self, vms, backend, start, monkeypatch, error, words):
        monkeypatch.setattr(Gpus, "backoff", Backoff(first=0.05, factor=1))
        vms.compute.operation_errors = [error] * 10_000
        workload = await start("echo ran")
        await waiting_for(backend, workload, words)
        vms.compute.operation_errors = []
        assert printed(await follow(backend, workload)) == b"ran\n"

    async def test_enforced_os_login_is_named(self, vms, start):
        vms.compute.requires_os_login = True
        with pytest.raises(InfraError, match=r"OS Login is enforced.*os_login_key"):
            await start("true")

    @pytest.mark.parametrize("status", [None, "STAGING"])
    async def test_a_cancel_before_it_runs_waits_to_delete_it(self, vms, backend, start, status):
        vms.compute.first_status = status
        workload = await start("true")
        deleting = asyncio.create_task(backend.delete(workload.name))
        await until(lambda: len(deletes(vms.compute)) >= 2, "a second delete")
        vms.compute.become(workload.name, "RUNNING")
        await deleting
        assert vms.left() == []

    async def test_a_listing_of_several_pages(self, vms, connect, start):
        vms.compute.first_status, vms.compute.page_size = "TERMINATED", 2
        names = [(await start("true")).name for _ in range(3)]
        assert [resource.name for resource in await connect().owned()] == names

    async def test_check(self, vms, backend, describe):
        vms.compute.not_offered = {"nvidia-l4", "sample-gpu"}
        findings = await backend.check([describe("true")])
        assert [f.subject for f in findings if f.problem] == [
            "accelerator type nvidia-l4",
            "boot image sample-gpu",
        ]


class TestASpotVm(OnGpus):
    @pytest.fixture
    def target(self, vms):
        return vms.gpu_target(billing="spot", connect_by="external")

    async def test_it_is_reached_from_outside_and_preempted(self, vms, backend, start, sleepers, tmp_path):
        workload = await start(f"echo $SSH_CONNECTION > {tmp_path}/route; {sleepers.command}")
        await sleepers.reach(1)
        assert (tmp_path / "route").read_text().split()[2] == vms.workers[0].external
        vms.compute.vanish(workload.name)
        assert interruption(await follow(backend, workload)) == ("preempted", True)
