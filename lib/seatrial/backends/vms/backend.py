"""The backend for TPU VMs and GPU VMs."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from datetime import datetime
from typing import Any

from seatrial.backends.base import Backend, Finding, Request, Resource, finding_for
from seatrial.backends.google import Google
from seatrial.backends.remote.ssh import LoadSecret
from seatrial.backends.vms.gpu import ExistingVm, Gpus
from seatrial.backends.vms.monitor import Launcher, Monitor
from seatrial.backends.vms.provider import NotReady, Provider, Queued
from seatrial.backends.vms.ssh import Login, remove_keys, save_keys
from seatrial.backends.vms.target import GpuVms, TpuVms
from seatrial.backends.vms.tpu import Tpus
from seatrial.spec.errors import InfraError
from seatrial.spec.events import Event, Output
from seatrial.spec.names import slug
from seatrial.spec.workload import Workload


class VmBackend(Backend):
    def __init__(self, site: str, target: TpuVms | GpuVms, google: Google, load_secret: LoadSecret) -> None:
        self._target, self._google, self._load_secret = target, google, load_secret
        kind: type[Provider[Any]] = (
            Tpus if isinstance(target, TpuVms) else ExistingVm if target.instance else Gpus
        )
        self._provider = kind(site, target, google)
        self._launchers: dict[str, Launcher] = {}

    def render(self, workload: Workload) -> list[Request]:
        key = f"{self._target.ssh_user}:ssh-ed25519 (a new key) {workload.name}"
        return [self._provider.render(workload, "" if self._target.os_login_key else key)]

    async def provision(self, workload: Workload, secrets: Mapping[str, str]) -> None:
        await self._launcher(workload).provision(secrets)

    def follow(self, workload: Workload, cursors: Mapping[str, str]) -> AsyncGenerator[Event]:
        return Monitor(self._launcher(workload), cursors).events()

    async def keep(self, workload: Workload, until: datetime) -> list[str]:
        """Neither API can set a time limit on a running VM, so the janitor ends it."""
        launcher = self._launcher(workload)
        await launcher.stop()
        try:
            return await save_keys(launcher.login, await self._provider.machines(workload, launcher.login))
        except (NotReady, Queued) as error:
            raise InfraError(f"its VMs are not ready: {error}") from None

    def _launcher(self, workload: Workload) -> Launcher:
        if (name := workload.name) not in self._launchers:
            self._launchers[name] = Launcher(self._provider, self._target, workload, self._login(name))
        return self._launchers[name]

    def _login(self, name: str) -> Login:
        return Login(self._target, name, self._load_secret)

    def stop(self, workload: Workload, cursors: Mapping[str, str]) -> AsyncGenerator[Output]:
        return self._launcher(workload).last_output(
            cursors, is_ours=not getattr(self._target, "instance", None)
        )

    async def delete(self, name: str) -> None:
        if slug(name, 63) != name:
            return  # no workload has such a name, and as a path it could mean something else
        if launcher := self._launchers.pop(name, None):
            await launcher.stop()
        await self._provider.delete(name, launcher.login if launcher else self._login(name))
        remove_keys(name)

    async def owned(self) -> list[Resource]:
        # One that was refused will ask again, so it keeps its share of the target's capacity.
        waiting = {
            name: Resource.of(launcher.workload)
            for name, launcher in self._launchers.items()
            if launcher.refusal
        }
        return list((waiting | {each.name: each for each in await self._provider.owned()}).values())

    async def check(self, workloads: Sequence[Workload]) -> list[Finding]:
        findings = await self._provider.check(workloads)
        if secret := self._target.os_login_key:
            findings.append(await finding_for(f"OS Login key {secret}", self._login("").key(), "correct it"))
        return findings

    async def close(self) -> None:
        launchers, self._launchers = self._launchers, {}
        await asyncio.gather(*(launcher.close() for launcher in launchers.values()))
        await self._google.close()
