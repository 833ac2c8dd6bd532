"""The provider for an existing GPU VM. A workload locks it with an entry in its metadata."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from seatrial.backends.base import Finding, Request, Resource
from seatrial.backends.google import Google, GoogleError
from seatrial.backends.vms import checks
from seatrial.backends.vms.compute import ROLE, Compute, items_of, metadata_in
from seatrial.backends.vms.provider import (
    KEYS,
    OS_LOGIN_FIX,
    RESOURCE,
    SITE,
    ApiPauses,
    Json,
    NotReady,
    Refused,
    lost,
    resource_in,
    with_key,
)
from seatrial.backends.vms.ssh import Login, Machine, Shell, Unreachable
from seatrial.backends.vms.target import GpuVms
from seatrial.retry import Backoff
from seatrial.spec.errors import InfraError
from seatrial.spec.workload import Workload

CLEAN_SECONDS = 120.0
TEARDOWN_SECONDS = 10


class ExistingVm:
    backoff = Backoff(first=1, longest=15)

    def __init__(self, site: str, target: GpuVms, google: Google) -> None:
        assert target.instance
        self._site, self._target, self._google, self._name = site, target, google, target.instance
        self._compute = Compute(target, google)
        self._api, self._path = self._compute.api, self._compute.path(target.instance)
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

        await self._compute.edit(instance, take)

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
        return [await self._compute.machine(instance, login)]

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
            await self._compute.edit(instance, release)

    async def _clean(self, login: Login) -> None:
        """End the workload's scripts and remove its files. The VM stays locked if that fails."""
        pauses = ApiPauses()
        while (instance := await self._held_by(login.workload)) and instance["status"] == "RUNNING":
            try:
                shell = await Shell.open(await self._compute.machine(instance, login), login)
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

    async def check(self, workloads: Sequence[Workload]) -> list[Finding]:
        findings = await checks.access(self._google, "Compute Engine API", self.owned, ROLE)
        if findings[-1].problem:
            return findings
        try:
            await self._compute.reach(await self._usable())
        except InfraError as error:
            problem, _, fix = str(error).partition("; ")
            return [*findings, Finding(f"VM {self._name}", problem, fix or None)]
        except NotReady as error:
            fix = "check the target's connect_by, and that the VM first booted with guest attributes on"
            return [*findings, Finding(f"VM {self._name}", str(error), fix)]
        return [*findings, Finding(f"VM {self._name}")]


def _holder(instance: Json) -> Resource | None:
    return resource_in(metadata_in(instance))


def _is_on(value: str) -> bool:
    return value.strip().lower() in ("true", "1", "y", "yes")
