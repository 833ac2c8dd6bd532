"""GPU VMs: a workload is one Compute Engine instance, which deletes itself if nobody else does."""

from collections.abc import Sequence

from seatrial.backends.base import Finding, Request, Resource
from seatrial.backends.google import Google
from seatrial.backends.vms import checks
from seatrial.backends.vms.compute import ROLE, Compute, items_of, metadata_in
from seatrial.backends.vms.provider import (
    SITE,
    Json,
    NotReady,
    Queued,
    labels_of,
    longest_run,
    lost,
    metadata_of,
    resource_in,
)
from seatrial.backends.vms.ssh import Login, Machine
from seatrial.backends.vms.target import GpuVms
from seatrial.retry import Backoff
from seatrial.spec.errors import InfraError
from seatrial.spec.workload import Workload

DISK_GB = 100
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


class Gpus:
    backoff = Backoff(first=30, longest=300)

    def __init__(self, site: str, target: GpuVms, google: Google) -> None:
        self._site, self._target, self._google = site, target, google
        self._compute = Compute(target, google)
        self._api = self._compute.api

    def render(self, workload: Workload, key: str) -> Request:
        target, test = self._target, workload.test
        options, gpu, zone = target.options_for(test), test.hardware, f"zones/{target.zone}"
        assert gpu
        metadata = metadata_of(workload, key)
        if options.install_driver:
            metadata["install-nvidia-driver"] = "True"
        # The machines that have RDMA take no Persistent Disk.
        disk_type = "hyperdisk-balanced" if gpu.gpu_network == "rdma" else "pd-ssd"
        boot = {
            "sourceImage": options.boot_image,
            "diskSizeGb": str(options.disk_gb or DISK_GB),
            "diskType": f"{zone}/diskTypes/{disk_type}",
        }
        local = {"type": "SCRATCH", "interface": "NVME", "autoDelete": True}
        local["initializeParams"] = {"diskType": f"{zone}/diskTypes/local-ssd"}
        return {
            "name": workload.name,
            "description": f"{workload.suite}/{test.id}",
            "machineType": f"{zone}/machineTypes/{options.machine_type or gpu.machine_type}",
            "guestAccelerators": [
                {"acceleratorType": f"{zone}/acceleratorTypes/{gpu.label}", "acceleratorCount": gpu.chips}
            ],
            "disks": [
                {"boot": True, "autoDelete": True, "initializeParams": boot},
                *[local] * (options.local_ssds or 0),
            ],
            "networkInterfaces": [self._interface()],
            "serviceAccounts": [{"email": target.service_account or "default", "scopes": [_SCOPE]}],
            "scheduling": {
                "provisioningModel": target.provisioning_model(test),
                "onHostMaintenance": "TERMINATE",
                "automaticRestart": False,
                "maxRunDuration": {"seconds": str(longest_run(workload))},
                "instanceTerminationAction": "DELETE",
            },
            "reservationAffinity": self._reservation(),
            "labels": labels_of(workload),
            "metadata": {"items": items_of(metadata)},
        }

    def _interface(self) -> Json:
        target, interface = self._target, Json()
        if target.network != "default" or not target.subnetwork:  # a subnetwork implies its network
            interface["network"] = _in("global/networks", target.network)
        if target.subnetwork:
            interface["subnetwork"] = _in(f"regions/{target.region}/subnetworks", target.subnetwork)
        if target.external_ips:
            interface["accessConfigs"] = [{"type": "ONE_TO_ONE_NAT", "name": "External NAT"}]
        return interface

    def _reservation(self) -> Json:
        if not (name := self._target.reservation):
            reserved = self._target.billing == "reserved"
            return {"consumeReservationType": "ANY_RESERVATION" if reserved else "NO_RESERVATION"}
        parts = name.split("/")
        return {
            "consumeReservationType": "SPECIFIC_RESERVATION",
            "key": "compute.googleapis.com/reservation-name",
            "values": [f"projects/{parts[1]}/reservations/{parts[-1]}" if parts[1:] else name],
        }

    async def request(self, workload: Workload, login: Login) -> None:
        await self._api.create(self._compute.path(workload.name), self.render(workload, login.line))

    async def machines(self, workload: Workload, login: Login) -> list[Machine]:
        name, path = workload.name, self._compute.path(workload.name)
        created = await self._api.created(path)
        instance = await self._api.find(path)
        status = instance["status"] if instance else "gone"
        # One that finds no stock comes and goes before its operation says so.
        if status in ("PENDING", "PROVISIONING", "STAGING") or not (created or status == "RUNNING"):
            raise Queued("the VM is being made")
        if status == "REPAIRING":
            raise NotReady("the VM is being repaired")
        if instance and status == "RUNNING":
            return [await self._compute.machine(instance, login)]
        if self._target.billing == "spot":
            raise InfraError(f"spot VM {name} was preempted, or deleted", "preempted", retry=True)
        raise InfraError(f"VM {name} is {status}", "node_lost", retry=True) if instance else lost(name)

    async def delete(self, name: str, login: Login) -> None:
        await self._api.remove(self._compute.path(name))

    async def owned(self) -> list[Resource]:
        path, ours = f"{self._compute.zone}/instances", f'labels.{SITE} = "{self._site}"'
        return [
            resource
            for instance in await self._api.list(path, "items", filter=ours)
            if (resource := resource_in(metadata_in(instance))) and resource.name == instance["name"]
        ]

    async def check(self, workloads: Sequence[Workload]) -> list[Finding]:
        findings = await checks.access(self._google, "Compute Engine API", self.owned, ROLE)
        if findings[-1].problem:
            return findings
        project, wanted = f"projects/{self._target.project}", set()
        for body in (self.render(workload, "") for workload in workloads):
            wanted |= {
                ("machine type", f"{project}/{body['machineType']}"),
                ("accelerator type", f"{project}/{body['guestAccelerators'][0]['acceleratorType']}"),
                ("boot image", body["disks"][0]["initializeParams"]["sourceImage"]),
            }
        return findings + await checks.for_new_vms(self._google, self._api, self._target, wanted)


def _in(collection: str, name: str) -> str:
    return name if "/" in name else f"{collection}/{name}"
