"""Edit a Compute Engine instance's metadata, and read its address and host keys."""

from collections.abc import Callable, Mapping

from seatrial.backends.google import Google, GoogleError
from seatrial.backends.vms.api import Api
from seatrial.backends.vms.provider import ApiPauses, Json, lost, machine_of, resource_in, with_key
from seatrial.backends.vms.ssh import Login, Machine
from seatrial.backends.vms.target import GpuVms
from seatrial.spec.errors import InfraError

ROLE = "roles/compute.instanceAdmin.v1"
EDIT_SECONDS = 120


def metadata_in(holder: Json, field: str = "metadata") -> dict[str, str]:
    return {item["key"]: item.get("value", "") for item in holder.get(field, {}).get("items", [])}


def items_of(metadata: Mapping[str, str]) -> list[Json]:
    return [{"key": key, "value": value} for key, value in metadata.items()]


class Compute:
    def __init__(self, target: GpuVms, google: Google) -> None:
        self._target = target
        self.zone = f"projects/{target.project}/zones/{target.zone}"
        self.api = Api(google, "compute.googleapis.com", "compute/v1", self.zone)

    def path(self, name: str) -> str:
        return f"{self.zone}/instances/{name}"

    async def edit(self, instance: Json, change: Callable[[dict[str, str]], dict[str, str]]) -> None:
        """Apply `change` to the instance's metadata, again if another process changed it meanwhile."""
        path, pauses = self.path(instance["name"]), ApiPauses()
        error: Json | None = None
        while (wanted := change(metadata_in(instance))) != metadata_in(instance):
            body = {"fingerprint": instance["metadata"].get("fingerprint"), "items": items_of(wanted)}
            try:
                operation = await self.api.find(f"{path}/setMetadata", "POST", json=body)
                if operation and not (error := await self.api.finish(operation, EDIT_SECONDS)):
                    return
            except GoogleError as refused:
                if refused.status != 412 and "not ready" not in refused.detail:
                    raise
                error = {"message": refused.detail}
            if not (latest := await self.api.find(path)):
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
        reply = await self.api.find(path, params={"queryPath": "hostkeys/"}) or {}
        interface = instance["networkInterfaces"][0]
        external = (interface.get("accessConfigs") or [{}])[0].get("natIP")
        address = external if self._target.connect_by == "external" else interface.get("networkIP")
        return machine_of(address, reply.get("queryValue", {}).get("items", []))
