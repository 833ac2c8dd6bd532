"""GPU VMs on Compute Engine: a new instance, which deletes itself if nobody else does, or an existing one.

A workload locks an existing VM with an entry in its metadata.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from seatrial.backends.base import Finding, Request, Resource
from seatrial.backends.google import Google, GoogleError
from seatrial.backends.vms.provider import (
    KEYS,
    OS_LOGIN_FIX,
    RESOURCE,
    SITE,
    ApiPauses,
    Json,
    NotReady,
    Provider,
    Queued,
    Refused,
    labels_of,
    longest_run,
    lost,
    machine_of,
    metadata_of,
    resource_in,
    with_key,
)
from seatrial.backends.vms.ssh import Login, Machine, Shell, Unreachable
from seatrial.backends.vms.target import GpuVms
from seatrial.retry import Backoff
from seatrial.spec.errors import InfraError
from seatrial.spec.workload import Workload

EDIT_SECONDS = 120


def metadata_in(holder: Json, field: str = "metadata") -> dict[str, str]:
    return {item["key"]: item.get("value", "") for item in holder.get(field, {}).get("items", [])}


def items_of(metadata: Mapping[str, str]) -> list[Json]:
    return [{"key": key, "value": value} for key, value in metadata.items()]


class Compute(Provider[GpuVms]):
    """What new and existing VMs share: edit an instance's metadata, and read its address and host keys."""

    api_name, role = "Compute Engine API", "roles/compute.instanceAdmin.v1"
    host, version, zones = "compute.googleapis.com", "compute/v1", "zones"

    def path(self, name: str) -> str:
        return f"{self._zone}/instances/{name}"

    async def edit(self, instance: Json, change: Callable[[dict[str, str]], dict[str, str]]) -> None:
        """Apply `change` to the instance's metadata, again if another process changed it meanwhile."""
        path, pauses = self.path(instance["name"]), ApiPauses()
        error: Json | None = None
        while (wanted := change(metadata_in(instance))) != metadata_in(instance):
            body = {"fingerprint": instance["metadata"].get("fingerprint"), "items": items_of(wanted)}
            try:
                operation = await self._api.find(f"{path}/setMetadata", "POST", json=body)
                if operation and not (error := await self._api.finish(operation, EDIT_SECONDS)):
                    return
            except GoogleError as refused:
                if refused.status != 412 and "not ready" not in refused.detail:
                    raise
                error = {"message": refused.detail}
            if not (latest := await self._api.find(path)):
                raise lost(instance["name"])
            if pauses.waited > EDIT_SECONDS:
                raise InfraError(f"cannot change the metadata of {instance['name']}: {error}", retry=True)
            instance = latest
            await pauses.pause()

    async def machine(self, instance: Json, login: Login) -> Machine:
        """Add the login's key and return the machine. Raise if the instance is another workload's."""

        def add_key(metadata: dict[str, str]) -> dict[str, str]:
            if not (holder := resource_in(metadata)) or holder.name != login.workload:
                raise lost(login.workload)
            return with_key(metadata, login)

        await self.edit(instance, add_key)
        return await self.reach(instance)

    async def reach(self, instance: Json) -> Machine:
        path = f"{self.path(instance['name'])}/getGuestAttributes"
        reply = await self._api.find(path, params={"queryPath": "hostkeys/"}) or {}
        interface = instance["networkInterfaces"][0]
        external = (interface.get("accessConfigs") or [{}])[0].get("natIP")
        address = external if self._target.connect_by == "external" else interface.get("networkIP")
        return machine_of(address, interface.get("networkIP"), reply.get("queryValue", {}).get("items", []))


DISK_GB = 100
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


class Gpus(Compute):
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
        await self._api.create(self.path(workload.name), self.render(workload, login.line))

    async def machines(self, workload: Workload, login: Login) -> list[Machine]:
        name, path = workload.name, self.path(workload.name)
        created = await self._api.created(path)
        instance = await self._api.find(path)
        status = instance["status"] if instance else "gone"
        # One that finds no stock comes and goes before its operation says so.
        if status in ("PENDING", "PROVISIONING", "STAGING") or not (created or status == "RUNNING"):
            raise Queued("the VM is being made")
        if status == "REPAIRING":
            raise NotReady("the VM is being repaired")
        if instance and status == "RUNNING":
            return [await self.machine(instance, login)]
        if self._target.billing == "spot":
            raise InfraError(f"spot VM {name} was preempted, or deleted", "preempted", retry=True)
        raise InfraError(f"VM {name} is {status}", "node_lost", retry=True) if instance else lost(name)

    async def delete(self, name: str, login: Login) -> None:
        await self._api.remove(self.path(name))

    async def owned(self) -> list[Resource]:
        path, ours = f"{self._zone}/instances", f'labels.{SITE} = "{self._site}"'
        return [
            resource
            for instance in await self._api.list(path, "items", filter=ours)
            if (resource := resource_in(metadata_in(instance))) and resource.name == instance["name"]
        ]

    async def _check_hardware(self, workloads: Sequence[Workload]) -> list[Finding]:
        project, wanted = f"projects/{self._target.project}", set()
        for body in (self.render(workload, "") for workload in workloads):
            wanted |= {
                ("machine type", f"{project}/{body['machineType']}"),
                ("accelerator type", f"{project}/{body['guestAccelerators'][0]['acceleratorType']}"),
                ("boot image", body["disks"][0]["initializeParams"]["sourceImage"]),
            }
        return await self._check_new_vms(wanted)


def _in(collection: str, name: str) -> str:
    return name if "/" in name else f"{collection}/{name}"


CLEAN_SECONDS = 120.0
TEARDOWN_SECONDS = 10


class ExistingVm(Compute):
    backoff = Backoff(first=1, longest=15)

    def __init__(self, site: str, target: GpuVms, google: Google) -> None:
        super().__init__(site, target, google)
        assert target.instance
        self._name, self._path = target.instance, self.path(target.instance)
        self._taken: dict[str, Login] = {}  # the workloads for which this process took the VM

    def render(self, workload: Workload, key: str) -> Request:
        """Return the items that are added to the VM's metadata."""
        return {"items": items_of(self._claim(workload) | ({KEYS: key} if key else {}))}

    def _claim(self, workload: Workload) -> dict[str, str]:
        return {SITE: self._site, RESOURCE: Resource.of(workload).model_dump_json()}

    async def request(self, workload: Workload, login: Login) -> None:
        instance = await self._usable()
        holder = _holder(instance)
        if holder and holder.name != workload.name and holder.expires_at < datetime.now(UTC):
            await self.delete(holder.name, login.for_workload(holder.name))
            instance = await self._usable()

        def take(metadata: dict[str, str]) -> dict[str, str]:
            self._taken.pop(workload.name, None)
            if not (holder := resource_in(metadata)):
                self._taken[workload.name] = login
            elif holder.name != workload.name:
                raise Refused(f"VM {self._name} is held by {holder.suite}/{holder.test_id}")
            return with_key(metadata | self._claim(workload), login)

        await self.edit(instance, take)

    async def _usable(self) -> Json:
        if not (instance := await self._api.find(self._path)):
            raise self._unusable("does not exist; correct the target's instance, project or zone")
        if instance["status"] != "RUNNING":
            raise self._unusable(f"is {instance['status']}; start it")
        metadata = metadata_in(instance)
        with suppress(GoogleError):  # few may read the project
            project = await self._api.call("GET", f"projects/{self._target.project}")
            metadata = (
                {"enable-guest-attributes": ""} | metadata_in(project, "commonInstanceMetadata") | metadata
            )
        if _is_on(metadata.get("enable-oslogin", "")) and not self._target.os_login_key:
            raise self._unusable(f"uses OS Login, and so ignores our key; {OS_LOGIN_FIX}")
        if not _is_on(metadata.get("enable-guest-attributes", "TRUE")):
            raise self._unusable("publishes no host key; make it with enable-guest-attributes=TRUE")
        return instance

    def _unusable(self, why: str) -> InfraError:
        return InfraError(f"VM {self._name} {why}", "config")

    async def machines(self, workload: Workload, login: Login) -> list[Machine]:
        if not (instance := await self._held_by(workload.name)):
            raise lost(workload.name)
        if instance["status"] != "RUNNING":
            raise InfraError(f"VM {self._name} is {instance['status']}", "node_lost", retry=True)
        return [await self.machine(instance, login)]

    async def _held_by(self, name: str) -> Json | None:
        instance = await self._api.find(self._path)
        holder = instance and _holder(instance)
        return instance if holder and holder.name == name else None

    async def delete(self, name: str, login: Login) -> None:
        untouched = self._taken.pop(name, None) is login and not login.has_worked
        if not untouched:
            await self._clean(login)

        def release(metadata: dict[str, str]) -> dict[str, str]:
            if not (holder := resource_in(metadata)) or holder.name != name:
                return metadata
            keys = "\n".join(
                key for key in metadata.get(KEYS, "").split("\n") if not key.endswith(f" {name}")
            )
            ours = (SITE, RESOURCE) if keys else (SITE, RESOURCE, KEYS)
            return {key: value for key, value in (metadata | {KEYS: keys}).items() if key not in ours}

        if instance := await self._held_by(name):
            await self.edit(instance, release)

    async def _clean(self, login: Login) -> None:
        """End the workload's scripts and remove its files. The VM stays locked if that fails."""
        pauses = ApiPauses()
        while (instance := await self._held_by(login.workload)) and instance["status"] == "RUNNING":
            try:
                shell = await Shell.open(await self.machine(instance, login), login)
                try:
                    await shell.request("clean", TEARDOWN_SECONDS)
                finally:
                    shell.close()
                return
            except (NotReady, Unreachable) as error:
                if pauses.waited > CLEAN_SECONDS:
                    if (holder := _holder(instance)) and holder.expires_at < datetime.now(UTC):
                        return  # the VM has ended them itself
                    raise InfraError(f"VM {self._name} stays held: {error}", retry=True) from None
            except InfraError as error:
                if error.cause != "node_lost":  # which means that another process has released it
                    raise
            await pauses.pause()

    async def owned(self) -> list[Resource]:
        metadata = metadata_in(await self._api.find(self._path) or {})
        resource = resource_in(metadata)
        return [resource] if resource and metadata.get(SITE) == self._site else []

    async def _check_hardware(self, workloads: Sequence[Workload]) -> list[Finding]:
        try:
            await self.reach(await self._usable())
        except InfraError as error:
            problem, _, fix = str(error).partition("; ")
            return [Finding(f"VM {self._name}", problem, fix or None)]
        except NotReady as error:
            fix = "check the target's connect_by, and that the VM first booted with guest attributes on"
            return [Finding(f"VM {self._name}", str(error), fix)]
        return [Finding(f"VM {self._name}")]


def _holder(instance: Json) -> Resource | None:
    return resource_in(metadata_in(instance))


def _is_on(value: str) -> bool:
    return value.strip().lower() in ("true", "1", "y", "yes")
